"""mstore.torch and mstore.numpy, beside the modules of safetensors that they stand in for."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import mstore
import mstore.numpy
import mstore.torch

ARRAYS = {
    "b": np.arange(6.0).reshape(2, 3),
    "a": np.array([True]),
    "scalar": np.array(3, "i2"),
    "none": np.ones((0, 2)),
}
TENSORS = {name: torch.from_numpy(array) for name, array in ARRAYS.items()} | {"h": torch.ones(3).bfloat16()}
twins = pytest.mark.parametrize(
    "ours, theirs, values",
    [(mstore.torch, safetensors.torch, TENSORS), (mstore.numpy, safetensors.numpy, ARRAYS)],
    ids=["torch", "numpy"],
)


def shown(values):
    return {name: (type(value), value.dtype, value.shape, value.tolist()) for name, value in values.items()}


@twins
def test_the_signatures_are_theirs(ours, theirs, values):
    for name in "save", "load", "save_file", "load_file":
        mine, other = (inspect.signature(getattr(module, name)).parameters.values() for module in (ours, theirs))
        assert [(p.name, p.kind, p.default) for p in mine] == [(p.name, p.kind, p.default) for p in other]


@twins
def test_bytes(ours, theirs, values):
    data = theirs.save(values, {"k": "v"})
    for loaded in theirs.load(ours.save(values)), ours.load(data), ours.load(bytearray(data)):
        assert shown(loaded) == shown(values)
    ours.load(data)["b"][0] = 9
    assert data == theirs.save(values, {"k": "v"})
    for bad, cause in (data[:-1], "should have"), (data[:20], "for its header"), (b"", "not safetensors"):
        with pytest.raises(mstore.FormatError, match=cause):
            ours.load(bad)
    with pytest.raises(mstore.ArgumentError, match="unlike 'step'"):
        ours.save(values | {"step": 1})


@twins
@pytest.mark.parametrize("name", ["m.safetensors.tmp", "m.sft", "m.bin", "m", "m.mstore.safetensors"])
def test_any_name_gets_safetensors(tmp_path, ours, theirs, values, name):
    ours.save_file(values, tmp_path / name, {"k": "v"})
    assert shown(theirs.load_file(tmp_path / name)) == shown(ours.load_file(tmp_path / name)) == shown(values)
    assert (tmp_path / name).read_bytes() == ours.save(values, {"k": "v"})


@twins
def test_mstores_format_is_asked_for_or_announced(tmp_path, ours, theirs, values):
    for name in "m.mstore", "m.mstore.tmp":
        ours.save_file(values, tmp_path / name)
        assert mstore.open_file(tmp_path / name).format == "mstore"
    for tree, metadata in ({"inner": values, "step": 1}, None), (values, {"step": 1}):
        with pytest.warns(mstore.LossWarning, match="mstore's own format") as caught:
            ours.save_file(tree, tmp_path / "m.pt", metadata)
        assert caught[0].filename == __file__
        assert list(ours.load_file(tmp_path / "m.pt")) == list(tree)
    with pytest.raises(mstore.ArgumentError, match="safetensors holds"):
        ours.save_file({"step": 1}, tmp_path / "m.safetensors.tmp")


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize("writer", [mstore.numpy, safetensors.numpy])
def test_empty_metadata_is_not_none(tmp_path, writer, metadata):
    writer.save_file(ARRAYS, path := tmp_path / "m.safetensors", metadata)
    assert mstore.numpy.safe_open(path, "np").metadata() == safetensors.safe_open(path, "np").metadata() == metadata


@pytest.mark.parametrize("backend", ["mmap", "pread"])
@pytest.mark.parametrize("framework", ["np", "pt"])
def test_a_write_shows_in_later_look_ups_as_it_does_there(tmp_path, framework, backend):
    safetensors.numpy.save_file(ARRAYS, path := tmp_path / "m.safetensors")

    def observe(safe_open):
        with safe_open(path, framework, backend=backend) as file:
            sliced = file.get_slice("b")
            for take in lambda: file.get_tensor("b"), lambda: file.get_tensors()["b"], lambda: sliced[:1]:
                take()[...] += 1
                yield file.get_tensor("b").tolist(), sliced[:].tolist()
            yield shown(file.get_tensors())

    assert list(observe(mstore.torch.safe_open)) == list(observe(safetensors.safe_open))


def test_two_values_for_one_tie_are_reported(tmp_path):
    untied, tied = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    mstore.torch.save_model(untied, path := tmp_path / "m.safetensors")
    assert mstore.torch.load_model(tied, path, False) == safetensors.torch.load_model(tied, path, False)
    with pytest.raises(RuntimeError, match=r'Unexpected.*"1\.weight"'):
        mstore.torch.load_model(tied, path)
    tied[0].weight.data[0, 0] = torch.nan
    mstore.torch.save_file(tied.state_dict(), path)
    assert mstore.torch.load_model(tied.half(), path) == (set(), [])


def test_the_numpy_twin_needs_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, mstore.numpy; assert 'torch' not in sys.modules"], check=True)
