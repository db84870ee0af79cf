import argparse
import re
import shutil
import struct

import gguf
import numpy as np
import pytest
from gguf.scripts import gguf_convert_endian

import mstore

Type = gguf.GGMLQuantizationType


def write(path, tensors, fill=lambda _: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_gguf_sees(*paths):
    readers = [gguf.GGUFReader(path) for path in paths]
    fields = {
        key: (field.types, [part.tobytes() for part in field.parts])
        for key, field in readers[0].fields.items()
        if not key.startswith(("GGUF.", "split."))
    }
    return fields, [(t.name, t.tensor_type, t.shape.tolist(), t.data.tobytes()) for r in readers for t in r.tensors]


@pytest.mark.parametrize("name", ["all_kv_types", "ferrox_q8_0_moe", "le_v3_align64"])
def test_public_files_read_and_export_as_gguf_sees_them(fixtures, store, tmp_path, name):
    source = fixtures / "gguf" / f"{name}.gguf"
    version = store.import_model(source, "m")
    reader, tree = gguf.GGUFReader(source), store.load(version)
    assert list(tree) == [tensor.name for tensor in reader.tensors]
    for tensor in reader.tensors:
        value = tree[tensor.name]
        array = value.parts["blocks"] if isinstance(value, mstore.Composite) else value
        np.testing.assert_array_equal(array, tensor.data, strict=True)
    expected = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert {key: store.open(version).metadata[key] for key in expected} == expected
    store.export_model(version, tmp_path / "out.gguf")
    assert as_gguf_sees(tmp_path / "out.gguf") == as_gguf_sees(source)


def test_any_part_of_a_split_model_gives_the_whole(fixtures, tmp_path):
    parts = sorted((fixtures / "gguf").glob("dummy-*"))
    assert mstore.open_file(parts[0]).id == mstore.open_file(parts[1]).id
    mstore.convert(parts[1], tmp_path / "out.gguf")
    assert as_gguf_sees(tmp_path / "out.gguf") == as_gguf_sees(*parts)


def test_split_models_in_a_folder_and_with_a_part_missing(tmp_path):
    write(tmp_path / "m.gguf", {name: (np.ones(4, np.float32), None) for name in "abc"}, split_max_tensors=1)
    assert list(mstore.load_file(tmp_path)) == ["a", "b", "c"]
    shutil.move(tmp_path / "m-00002-of-00003.gguf", tmp_path / "renamed.gguf")
    for name, cause in [("m-00001-of-00003.gguf", "00002-of-00003.gguf' is missing"), ("renamed.gguf", "name end in")]:
        with pytest.raises(mstore.FormatError, match=cause):
            mstore.open_file(tmp_path / name)
    with pytest.raises(mstore.FormatError, match=r"00002-of-00003\.gguf' is missing"):
        mstore.open_file(tmp_path)


def test_a_folder_is_exported_as_gguf_unless_safetensors_is_asked_for(store, tmp_path):
    (tmp_path / "in").mkdir()
    tensors = {name: (np.ones((2, 34), np.uint8), Type.Q8_0) for name in "ab"}
    write(tmp_path / "in" / "net.gguf", tensors, split_max_tensors=1)
    version = store.import_model(tmp_path / "in", "m")
    assert store.export_model("m", tmp_path / "out") == [str(tmp_path / "out" / "net.gguf")]
    assert as_gguf_sees(tmp_path / "out" / "net.gguf") == as_gguf_sees(*sorted((tmp_path / "in").iterdir()))
    assert mstore.open_file(tmp_path / "out").id == version.id
    with pytest.warns(mstore.LossWarning):
        written = store.export_model("m", f"{tmp_path}/other/", format="safetensors")
    assert written == [str(tmp_path / "other" / "net.safetensors")]


def test_every_tensor_type_exports_to_the_same_bytes(tmp_path):
    random = np.random.default_rng(0)
    sizes = {kind: size for kind, size in gguf.GGML_QUANT_SIZES.items() if kind != Type.Q8_1}
    tensors = {kind.name: (random.integers(0, 256, (3, 2 * size), np.uint8), kind) for kind, (_, size) in sizes.items()}
    source = write(tmp_path / "in.gguf", tensors, lambda writer: writer.add_array("nested", [[1, 2], ["a"]]))
    model = mstore.open_file(source)
    assert model.tree()["Q4_K"].attrs == {"type": "Q4_K", "shape": [3, 512]}
    assert model.metadata["nested"] == [[1, 2], ["a"]]
    assert model.locate("Q4_K/blocks")[2] == 3 * 2 * 144
    mstore.convert(source, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == source.read_bytes()


def test_edited_metadata_keeps_its_type_and_new_metadata_gets_one(store, tmp_path):
    def fill(writer):
        writer.add_uint16("count", 1)
        writer.add_uint8("outgrown", 1)
        writer.add_float32("eps", 1.0)

    store.import_model(write(tmp_path / "in.gguf", {"w": (np.ones(2, np.float32), None)}, fill), "m")
    edits = {"count": 7, "outgrown": -300, "eps": 1e-5, "new": 5, "exact": 0.1, "typed": np.int8(3), "big": 2**63}
    store.derive("m", metadata=edits | {"tree": {"a": None}})
    with pytest.warns(Warning, match="JSON text: 'tree'"):
        store.export_model("m", tmp_path / "out.gguf")
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    names = ["UINT16", "INT32", "FLOAT32", "UINT32", "FLOAT64", "INT8", "UINT64"]
    assert [fields[key].types[0].name for key in edits] == names
    assert {key: fields[key].contents() for key in edits} == edits | {"eps": float(np.float32(1e-5))}


def test_big_endian_files_give_the_same_model(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    tensors = {name: (random.random((2, 3)).astype(name), None) for name in ("float16", "float32")}
    for kind in Type.BF16, *gguf_convert_endian.byteswap_tensors:
        tensors[kind.name] = (random.integers(0, 256, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)

    def fill(writer):
        writer.add_array("nested", [[1, 2], ["a"], [0.5]])
        writer.add_uint64("big", 2**63)
        writer.add_int16("small", -2)

    big = shutil.copy(little := write(tmp_path / "little.gguf", tensors, fill), tmp_path / "big.gguf")
    monkeypatch.setattr("builtins.input", lambda _: "YES")
    gguf_convert_endian.convert_byteorder(gguf.GGUFReader(big, "r+"), argparse.Namespace(order="big", dry_run=False))
    assert gguf.GGUFReader(big).endianess == gguf.GGUFEndian.BIG
    assert mstore.open_file(big, mode="copy").id == mstore.open_file(little).id
    mstore.convert(big, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == little.read_bytes()


def test_a_type_that_cannot_be_read_hides_no_other_tensor(store, tmp_path):
    tensors = {"odd": (np.arange(64, dtype=np.int8), None), "w": (np.ones(8, np.float32), None)}
    data = write(path := tmp_path / "m.gguf", tensors).read_bytes()
    record = b"odd" + struct.pack("<IQ", 1, 64)
    path.write_bytes(data.replace(record + struct.pack("<I", Type.I8), record + struct.pack("<I", 140)))
    with pytest.warns(mstore.LossWarning, match="ggml type 140.*kept as bytes: 'odd'"):
        store.export_model(store.import_model(path, "m"), tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == path.read_bytes()

    write(path, tensors | {"odd": (np.ones(22, np.uint8), Type.Q5_0)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.warns(mstore.LossWarning, match="big-endian Q5_0"):
        assert store.load(store.import_model(path, "m"))["w"].tolist() == [1] * 8
    with pytest.raises(mstore.UnsupportedError, match="'odd' is big-endian"):
        store.export_model("m", tmp_path / "out.gguf")


def test_inspect_counts_values_and_names_types(cli, tmp_path):
    tensors = {"q": (gguf.quantize(np.ones((100, 64), np.float32), Type.Q4_0), Type.Q4_0)}
    path = write(tmp_path / "m.gguf", tensors | {"w": (np.ones(1600, np.float32), None)})
    cli("import", path, "m")
    for target in path, "m":
        report = cli("inspect", target, "--json")
        assert report["parameters"] == sum(tensor.n_elements for tensor in gguf.GGUFReader(path).tensors)
        assert [(t["ggml_type"], t["parameters"]) for t in report["tensors"]] == [("Q4_0", 6400), (None, 1600)]
        assert re.search(r"Q4_0 80%, float32 20%.*q/blocks +Q4_0 +\[100, ?64\]", cli("inspect", target).stdout, re.S)


def test_what_cannot_be_read_or_written_is_named(tmp_path):
    tensors = {"w": (np.ones(8, np.float32), None)}
    path = write(tmp_path / "short.gguf", tensors)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(mstore.FormatError, match=r"'w'.*cut short"):
        mstore.open_file(path)
    mstore.save_file({"mask": np.ones(2, bool)}, tmp_path / "m.mstore")
    with pytest.raises(mstore.UnsupportedError, match="bool tensor 'mask'"):
        mstore.convert(tmp_path / "m.mstore", tmp_path / "m.gguf")
