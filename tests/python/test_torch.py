"""mstore.torch against safetensors, on the same calls."""

import inspect
import subprocess
import sys

import pytest
import safetensors
import safetensors.torch
import torch

import mstore
import mstore.torch

DTYPES = sorted(filter(None, safetensors.torch._SIZE), key=str)
both_formats = pytest.mark.parametrize("suffix", [".safetensors", ".mstore"])


def raw(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


def raws(tensors):
    return {name: raw(tensor) for name, tensor in tensors.items()}


@pytest.fixture
def tensors():
    noise = torch.randint(0, 2, (4, 48), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    every = {str(dtype): noise.clone().view(dtype) for dtype in DTYPES}
    return every | {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "a/b é": torch.arange(3)}


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(7, 4)
        self.norm = torch.nn.BatchNorm1d(4)
        self.head = torch.nn.Linear(4, 7)
        self.head.weight = self.embed.weight


@pytest.mark.parametrize("name", ["save_file", "load_file", "save_model", "load_model", "safe_open"])
def test_signatures_are_those_of_safetensors(name):
    def shape(module):
        return [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]

    ours, theirs = shape(mstore.torch), shape(safetensors.torch)
    assert [entry[:2] for entry in ours] == [entry[:2] for entry in theirs]
    assert all(b[2] is ... or a[2] == b[2] for a, b in zip(ours, theirs, strict=True))


def test_importing_mstore_imports_no_framework():
    code = "import mstore, sys; assert not {'torch', 'transformers', 'onnx', 'onnxruntime'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_safetensors_reads_what_we_write(tmp_path, tensors):
    path = tmp_path / "m.safetensors"
    assert mstore.torch.save_file(tensors, path, {"k": "v"}) is None
    assert raws(safetensors.torch.load_file(path)) == raws(tensors)
    assert safetensors.safe_open(path, "pt").metadata() == {"k": "v"}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("backend", ["mmap", "pread"])
@pytest.mark.parametrize("save, name", [(safetensors.torch, "m.safetensors"), (mstore.torch, "m.mstore")])
def test_load_file(tmp_path, tensors, backend, save, name):
    save.save_file(tensors, str(tmp_path / name))
    assert raws(mstore.torch.load_file(str(tmp_path / name), backend=backend)) == raws(tensors)


@both_formats
def test_views_that_safetensors_refuses_are_written(tmp_path, suffix):
    base = torch.arange(24.0).reshape(4, 6)
    views = {"base": base, "tied": base, "t": base.T, "column": base[:, 1], "conj": (base * 1j).conj()}
    mstore.torch.save_file(views, tmp_path / f"m{suffix}")
    loaded = mstore.torch.load_file(tmp_path / f"m{suffix}")
    assert all(torch.equal(loaded[name], view) for name, view in views.items())


@pytest.mark.parametrize("bad", [{"a": {"b": torch.ones(1)}}, {"a": 1}, {"a": torch.eye(2).to_sparse()}, [1]])
def test_what_safetensors_cannot_hold_is_refused(tmp_path, bad):
    with pytest.raises(ValueError, match="safetensors holds"):
        mstore.torch.save_file(bad, tmp_path / "m.safetensors")
    assert not list(tmp_path.iterdir())


@both_formats
@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_safe_open(tmp_path, tensors, suffix, metadata):
    safetensors.torch.save_file(tensors, tmp_path / "theirs.safetensors", metadata)
    mstore.torch.save_file(tensors, tmp_path / f"ours{suffix}", metadata)
    with (
        safetensors.safe_open(tmp_path / "theirs.safetensors", framework="pt") as theirs,
        mstore.torch.safe_open(tmp_path / f"ours{suffix}", framework="pt") as ours,
    ):
        assert ours.keys() == theirs.keys() == sorted(ours.offset_keys())
        assert ours.metadata() == theirs.metadata()
        assert raws(ours.get_tensors()) == raws(theirs.get_tensors())
        for name in tensors:
            assert raw(ours.get_tensor(name)) == raw(theirs.get_tensor(name))
            assert ours.get_slice(name).get_shape() == theirs.get_slice(name).get_shape()
            assert ours.get_slice(name).get_dtype() == theirs.get_slice(name).get_dtype()
        for index in 1, slice(1, 3), (slice(None), slice(0, None, 2)), (..., -1), (2, 3):
            assert raw(ours.get_slice("torch.float32")[index]) == raw(theirs.get_slice("torch.float32")[index])
        with pytest.raises(KeyError, match="absent"):
            ours.get_tensor("absent")
    with pytest.raises(mstore.Error, match="closed"):
        ours.keys()


def test_safe_open_for_numpy_and_by_offset(tmp_path):
    path = tmp_path / "m.safetensors"
    safetensors.torch.save_file({"a": torch.ones(2, dtype=torch.int8), "b": torch.arange(4.0)}, path)
    ours, theirs = mstore.torch.safe_open(path, "np"), safetensors.safe_open(path, "np")
    assert ours.offset_keys() == theirs.offset_keys() == ["b", "a"]
    assert repr(ours.get_slice("b")[1:]) == repr(theirs.get_slice("b")[1:])


def test_save_model_writes_what_safetensors_does(tmp_path):
    model, metadata = Tied(), {"k": "v"}
    mstore.torch.save_model(model, tmp_path / "ours.safetensors", metadata)
    assert metadata == {"k": "v"}
    safetensors.torch.save_model(model, tmp_path / "theirs.safetensors", metadata)
    ours, theirs = (safetensors.safe_open(tmp_path / f"{who}.safetensors", "pt") for who in ("ours", "theirs"))
    assert raws(ours.get_tensors()) == raws(theirs.get_tensors())
    assert ours.metadata() == theirs.metadata()


@both_formats
def test_load_model_keeps_the_tie(tmp_path, suffix):
    saved, model = Tied(), Tied()
    mstore.torch.save_model(saved, tmp_path / f"m{suffix}")
    assert mstore.torch.load_model(model, tmp_path / f"m{suffix}") == (set(), [])
    assert raws(model.state_dict()) == raws(saved.state_dict())
    assert model.head.weight is model.embed.weight


def test_load_model_reports_as_safetensors_does(tmp_path):
    path = tmp_path / "m.safetensors"
    safetensors.torch.save_file({"head.weight": torch.ones(7, 4), "extra": torch.ones(1)}, path)
    assert mstore.torch.load_model(Tied(), path, strict=False) == safetensors.torch.load_model(Tied(), path, False)
    messages = []
    for library in mstore.torch, safetensors.torch:
        with pytest.raises(RuntimeError) as caught:
            library.load_model(Tied(), path)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    with pytest.raises(RuntimeError, match="attach"):
        mstore.torch.load_model(Tied().to("meta"), path, strict=False)
