"""Every foreign format, as its own library writes it, by every route into mstore."""

import json
import subprocess
import zipfile
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

import mstore

ARRAYS = {"w": np.arange(96, dtype=np.float32).reshape(3, 32), "b": np.array([5, -7], np.int32)}
CHANGED = ARRAYS | {"b": np.array([5, 8], np.int32)}


def torch_zip(path, arrays, **options):
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path, **options)


def torch_zip64(path, arrays):
    torch_zip(path, arrays)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with mock.patch("zipfile.ZIP64_LIMIT", 0), zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def torch_shards(path, arrays):
    path.mkdir()
    shards = {name: f"pytorch_model-0000{i}-of-00002.bin" for i, name in enumerate(arrays, 1)}
    for name, shard in shards.items():
        torch_zip(path / shard, {name: arrays[name]})
    (path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))


def numpy_writer(save):
    def write(path, arrays):
        with path.open("wb") as file:
            save(file, **arrays)

    return write


def gguf_file(path, arrays):
    writer = gguf.GGUFWriter(path, "llama")
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def onnx_file(path, arrays, **options):
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], initializers)), path, **options)


#: The format, its writer, and whether its layout is always one that can be mapped.
KINDS = {
    "torch zip": ("torch", torch_zip, True),
    "torch zip64": ("torch", torch_zip64, False),
    "torch legacy": ("torch", lambda *given: torch_zip(*given, _use_new_zipfile_serialization=False), False),
    "torch shards": ("torch", torch_shards, True),
    "npy": ("npy", numpy_writer(lambda file, b, **_: np.save(file, b)), True),
    "npz": ("npz", numpy_writer(np.savez), False),
    "npz deflated": ("npz", numpy_writer(np.savez_compressed), False),
    "gguf": ("gguf", gguf_file, True),
    "onnx": ("onnx", onnx_file, False),
    "onnx external": ("onnx", lambda *given: onnx_file(*given, save_as_external_data=True, size_threshold=0), True),
    "safetensors": ("safetensors", lambda path, arrays: safetensors.numpy.save_file(arrays, path), True),
}

PERL = """
use v5.36; use JSON::PP; use MStore; use PDL;
my ( $old, $new, $copy ) = @ARGV;
my $model = MStore::open_file( $old, verify => 1 );
MStore::convert( $old, $copy );
print encode_json( {
    format  => $model->format,
    values  => { map { $_ => $model->get($_)->unpdl } $model->names },
    id      => MStore::Store->new->import_model( $old, 'from-perl' )->id,
    changed => $model->diff( MStore::open_file($new) )->{changed},
} );
"""


def values(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def mapped_file(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(end, 16) for end in line.split()[0].split("-"))
        if low <= array.ctypes.data < high:
            return line.split(maxsplit=5)[-1]
    raise AssertionError("the array lies in no mapping")


@pytest.mark.parametrize("kind", KINDS)
def test_every_route_gives_the_same_tensors(kind, tmp_path, store, cli, build_dir):
    name, write, always_mapped = KINDS[kind]
    # With no extensions, only the content can tell the format.
    old, new, copy = tmp_path / "old", tmp_path / "new", tmp_path / "copy.mstore"
    write(old, ARRAYS)
    write(new, CHANGED)
    arrays, changed = ({"": ARRAYS["b"]}, [""]) if kind == "npy" else (ARRAYS, ["b"])

    model = mstore.open_file(old, framework="numpy", verify=True)
    assert values(model) == values(arrays)
    for tensor, array in model.items():
        place = model.locate(tensor)
        assert (place is None) == (kind == "npz deflated")
        if always_mapped or (place and place[1] % array.itemsize == 0):
            assert mapped_file(array) == place[0]

    shown = cli("inspect", old, "--json")
    assert shown["format"] == name
    assert {t["name"]: (t["dtype"], tuple(t["shape"])) for t in shown["tensors"]} == {
        tensor: (array.dtype.name, array.shape) for tensor, array in arrays.items()
    }
    assert cli("import", old, "m", "--json")["id"] == model.id
    assert values(store.open("m")) == values(arrays)
    cli("convert", old, copy)
    assert mstore.open_file(copy).id == model.id
    cli("diff", old, "m")
    assert cli("diff", old, new, "--json", status=1)["changed"] == changed

    copy.unlink()
    perl = ["perl", f"-I{build_dir}/bindings/perl/lib", "-e", PERL, old, new, copy]
    seen = json.loads(subprocess.run(perl, stdout=subprocess.PIPE, check=True).stdout)
    assert seen == {"format": name, "values": values(arrays), "id": model.id, "changed": changed}
    assert mstore.open_file(copy).id == model.id


def test_every_public_file_imports_as_it_opens(fixtures, store):
    paths = [path for path in fixtures.glob("*/*") if not path.name.endswith((".tsv", ".expected.json", ".onnx.data"))]
    assert paths
    for path in paths:
        assert store.import_model(path, "m").id == mstore.open_file(path, verify=True).id
    assert store.verify().ok


@pytest.mark.parametrize("kind", ["torch zip", "torch shards", "npz"])
def test_a_flipped_bit_in_a_zip_stops_verify_import_and_convert(kind, tmp_path, store, cli):
    KINDS[kind][1](path := tmp_path / "m", ARRAYS)
    file, offset, _ = mstore.open_file(path).locate("w")
    data = bytearray(Path(file).read_bytes())
    data[offset + 9] ^= 1
    Path(file).write_bytes(data)

    assert [damage["tensor"] for damage in cli("verify", path, "--json", status=1)["damaged"]] == ["w"]
    assert values(mstore.load_file(path, select="b", verify=True)) == {"b": [5, -7]}
    for attempt in (
        lambda: mstore.load_file(path, verify=True),
        lambda: store.import_model(path, "m"),
        lambda: mstore.convert(path, tmp_path / "out.mstore"),
    ):
        with pytest.raises(mstore.CorruptError, match=f"{Path(file).name}' fails its CRC"):
            attempt()
    assert list(tmp_path.iterdir()) == [path]


def test_a_mistyped_format_gets_a_suggestion(tmp_path):
    mstore.save_file(ARRAYS, path := tmp_path / "m.mstore")
    with pytest.raises(mstore.ArgumentError, match="did you mean 'safetensors'"):
        mstore.convert(path, tmp_path / "out", format="safetensor")
    with pytest.raises(mstore.UnsupportedError, match=r"did you mean '\.safetensors'"):
        mstore.convert(path, tmp_path / "out.safetensor")
