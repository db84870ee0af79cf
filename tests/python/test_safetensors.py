"""safetensors files, shard indexes and folders, against the format's own library."""

import json
import os
import struct

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import mstore

DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64"
DTYPES += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"


def described(tensors):
    return {
        name: (t.dtype, t.shape, t.contiguous().reshape(-1).view(torch.uint8).tolist()) for name, t in tensors.items()
    }


def raw_file(path, header, data):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.needs(torch="2.8")
def test_every_dtype_goes_in_and_out(store, tmp_path):
    bits = (torch.arange(48) % 2).to(torch.uint8).reshape(3, 16)
    tensors = {name: bits.clone().view(getattr(torch, name)) for name in DTYPES.split()}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), 'odd "name"\n/é': torch.ones(1)}
    safetensors.torch.save_file(tensors, tmp_path / "in.safetensors", {"note": "ü"})
    assert described(mstore.load_file(tmp_path / "in.safetensors", framework="pt")) == described(tensors)
    version = store.import_model(tmp_path / "in.safetensors", "m")
    assert version.id == mstore.open_file(tmp_path / "in.safetensors").id
    assert store.export_model("m", tmp_path / "out.safetensors") == [str(tmp_path / "out.safetensors")]
    assert described(safetensors.torch.load_file(tmp_path / "out.safetensors")) == described(tensors)
    assert safetensors.safe_open(tmp_path / "out.safetensors", "pt").metadata() == version.metadata == {"note": "ü"}


def test_files_from_other_writers(fixtures):
    paths = sorted((fixtures / "safetensors").glob("*.safetensors"))
    assert paths
    for path in paths:
        assert described(mstore.load_file(path, framework="pt")) == described(safetensors.torch.load_file(path))


def test_a_file_is_mapped_in_place_and_writes_stay_private(tmp_path):
    safetensors.torch.save_file({"x": torch.ones(4), "y": torch.ones(4)}, path := tmp_path / "any.name")
    model = mstore.open_file(path)
    model["x"][:] = 7
    assert (model.locate("x")[0], model.info("x").compacted) == (str(path), False)
    assert (model["x"][0], mstore.load_file(path)["x"][0]) == (7, 1)


def test_a_float_at_an_odd_offset_is_aligned(store, tmp_path):
    header = json.dumps({"a": entry("U8", [1], 0, 1), "b": entry("F32", [2], 1, 9)}).encode().ljust(200)
    path = raw_file(tmp_path / "m", header, b"\x07" + struct.pack("<2f", 1.5, 2.5))
    for loaded in (mstore.load_file(path), store.load(store.import_model(path, "m"))):
        assert (loaded["b"].tolist(), loaded["b"].ctypes.data % 64) == ([1.5, 2.5], 0)


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"a": entry("F32", [2], 0, 8)}, 7, r"has \d+ bytes and should have \d+"),
        ({"a": entry("F32", [3], 0, 8)}, 8, "takes 12"),
        ({"a": entry("F32", [2], 0, 8), "b": entry("F32", [2], 4, 12)}, 12, "overlap"),
        ({"a": entry("F32", [1], 4, 8)}, 8, "gap"),
        ({"a": entry("F32", [2**62, 4], 0, 0)}, 0, "shape"),
        ({"a": entry("F32", [-1], 0, 0)}, 0, "shape"),
        ({"a": entry("F99", [1], 0, 4)}, 4, "F99"),
        (b'{"a": 1, "a": 2}', 0, "twice"),
        (b'{"a": ' + b"[" * 100000, 0, "nested"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_cause(store, tmp_path, header, size, cause):
    with pytest.raises(mstore.Error, match=rf"bad\.safetensors.*{cause}"):
        store.import_model(raw_file(tmp_path / "bad.safetensors", header, bytes(size)), "m")
    assert not os.path.exists(store.path)


@pytest.mark.parametrize(
    ("content", "truth"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><body>404</body></html>", "HTML"),
        (b'{"error": "not found"}', "JSON"),
    ],
)
def test_an_impostor_is_named_for_what_it_is(tmp_path, content, truth):
    (tmp_path / "model.safetensors").write_bytes(content)
    for target in (tmp_path / "model.safetensors", tmp_path):
        with pytest.raises(mstore.FormatError, match=rf"model\.safetensors.*{truth}"):
            mstore.open_file(target)


def test_an_export_writes_ties_under_every_name_and_warns_of_each_loss(store, tmp_path):
    weight = np.arange(6.0).reshape(2, 3).T
    store.save("m", {"a": weight, "sub": {"b": weight}, "step": 5}, metadata={"lr": 0.1}, files={"vocab": b""})
    with pytest.warns(mstore.LossWarning) as warnings:
        store.export_model("m", tmp_path / "m.safetensors")
    assert all(any(word in str(w.message) for w in warnings) for word in ("'step'", "'vocab'", "'lr'", "nesting"))
    exported = safetensors.torch.load_file(tmp_path / "m.safetensors")
    assert exported["a"].tolist() == exported["sub/b"].tolist() == weight.tolist()


@pytest.mark.parametrize("destination", ["m.safetensors", "folder", "m.xyz"])
def test_an_export_that_cannot_be_done_leaves_nothing(store, tmp_path, destination):
    store.save("m", {"x": np.ones(1, np.complex128)})
    with pytest.raises(mstore.UnsupportedError):
        store.export_model("m", tmp_path / destination)
    assert os.listdir(tmp_path) == ["store"]


def test_trailing_bytes_and_unknown_dtypes_hide_no_tensor(tmp_path):
    path = raw_file(tmp_path / "m", {"a": entry("U8", [1], 0, 1)}, b"\7a tag")
    with pytest.warns(mstore.LossWarning, match="5 bytes after its last tensor.*'a tag'"):
        assert mstore.load_file(path)["a"].tolist() == [7]
    path = raw_file(tmp_path / "m", {"a": entry("U8", [1], 0, 1), "b": entry("I4", [4], 1, 3)}, b"\7\1\2")
    with pytest.warns(mstore.LossWarning, match="unknown dtype 'I4'; kept as bytes: 'b'"):
        odd = mstore.load_file(path)["b"]
    assert (odd.parts["bytes"].tolist(), odd.attrs) == ([1, 2], {"type": "I4", "shape": [4]})


@pytest.fixture
def snapshot(tmp_path):
    folder = tmp_path / "snapshot"
    for part in ("vae", ".git"):
        (folder / part).mkdir(parents=True)
    shards = {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}
    for name, shard in shards.items():
        safetensors.torch.save_file({name: torch.rand(4)}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {"total_size": 32}, "weight_map": shards})
    )
    safetensors.torch.save_file({"c": torch.rand(2)}, folder / "vae" / "diffusion.safetensors", {"own": "note"})
    (tmp_path / "blob").write_text("{}")
    (folder / "config.json").symlink_to(tmp_path / "blob")
    (folder / "vae" / "config.json").write_text("[]")
    (folder / ".git" / "HEAD").write_text("main")
    return folder


def listing(folder):
    return sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file() and ".git" not in p.parts)


def test_a_folder_comes_back_with_its_layout_and_shards(store, snapshot, tmp_path):
    version = store.import_model(snapshot, "m")
    assert list(store.open("m")) == ["a", "b", "vae/c"]
    written = store.export_model("m", out := tmp_path / "out")
    assert listing(out) == listing(snapshot) == [os.path.relpath(path, out) for path in written]
    assert safetensors.safe_open(out / "vae" / "diffusion.safetensors", "pt").metadata() == {"own": "note"}
    assert store.import_model(out, "again").id == version.id
    with pytest.raises(mstore.ConflictError, match="not an empty folder"):
        store.export_model("m", out)


def test_an_exported_index_follows_the_tensors(store, snapshot, tmp_path):
    store.derive(store.import_model(snapshot, "m"), tensors={"new": np.ones(1)}, delete="a")
    store.export_model("m", tmp_path / "out")
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    assert (list(index["weight_map"]), index["metadata"]["total_size"]) == (["b", "new"], 24)
    assert sorted(mstore.open_file(tmp_path / "out")) == ["b", "new", "vae/c"]


def test_other_weights_are_reported_and_a_tie_is_an_error(store, snapshot):
    (snapshot / "tf_model.h5").write_bytes(b"weights")
    with pytest.warns(mstore.LossWarning, match="tf_model.h5"):
        store.import_model(snapshot, "m")
    safetensors.torch.save_file({"d": torch.rand(2)}, snapshot / "vae" / "rival.safetensors")
    with pytest.raises(mstore.FormatError, match=r"diffusion\.safetensors.*rival\.safetensors"):
        store.import_model(snapshot, "m")
    with pytest.warns(mstore.LossWarning, match="configuration files.*'vae/config.json'"):
        assert list(store.open(store.import_model(snapshot, "m", select="vae/rival*"))) == ["vae/d"]


@pytest.mark.parametrize(
    ("shard", "cause"),
    [("../blob", "within its folder"), ("absent", "missing"), ("model-1-of-2.safetensors", "does not hold")],
)
def test_a_wrong_index_is_refused(snapshot, shard, cause):
    index = snapshot / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-2-of-2.safetensors", shard))
    with pytest.raises(mstore.FormatError, match=cause):
        mstore.open_file(index)


def test_an_index_as_editors_save_it(snapshot):
    index = snapshot / "model.safetensors.index.json"
    text, expected = json.dumps(json.loads(index.read_text()), indent=2), mstore.open_file(index).id
    index.write_text(text.replace('"model-', '"./model-'), encoding="utf-8-sig", newline="\r\n")
    assert mstore.open_file(index).id == expected
    for data, cause in [(text.encode("utf-16"), "UTF-16"), (text.encode()[:-1] + b",}", "line 9.*comma")]:
        index.write_bytes(data)
        with pytest.raises(mstore.FormatError, match=cause):
            mstore.open_file(index)
