"""What released versions imported must open and export for ever. schema/conventions.md describes it."""

import json
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

import mstore

HERE = Path(__file__).resolve().parent
IDS = {
    "folder": "1861e5625ef0fde6a934a42bf437f7b2",
    "gguf": "e0a8ea39c1b1f90ee0921b8fa0f9eb51",
    "onnx": "1f14b7e0e2f43d0cab6f5a33c64de536",
    "torch": "b931af5f38ca481b6054c4f554b2b40b",
    "mxnet": "a82508132331cf3743bbd51e04fe9e11",
    "sparse": "5bd31e5835978379d80d2f9b61f0c7da",
    "bigdl": "cb25ad2ea0f447a57039a723ce8a38d4",
}
W = np.arange(6, dtype=np.float32).reshape(2, 3)
BLOCKS = np.arange(68, dtype=np.uint8).reshape(2, 34)
SYMBOL = {
    "nodes": [{"op": "null", "name": "w", "inputs": []}, {"op": "relu", "name": "y", "inputs": [[0, 0, 0]]}],
    "arg_nodes": [0],
    "node_row_ptr": [0, 1, 2],
    "heads": [[1, 0, 0]],
    "attrs": {"mxnet_version": ["int", 10901]},
}

pytestmark = pytest.mark.filterwarnings("ignore:.*([sS]parse|quantize)")


def torch_values():
    dense = torch.eye(2)
    values = [torch.nn.Parameter(dense.to_sparse()), dense.to_sparse_csr(), dense.to_sparse_csc()]
    values += [dense.to_sparse_bsr((1, 2)), dense.to_sparse_bsc((1, 2)), torch.qint8]
    scales = torch.tensor([0.5, 0.25], dtype=torch.float64)
    values += [torch.quantize_per_channel(dense, scales, torch.arange(2), 1, torch.qint8)]
    return [*values, torch.quantize_per_tensor(dense, 0.5, 3, torch.quint8)]


def onnx_model():
    constant = onnx.helper.make_node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(np.array(7)))
    graph = onnx.helper.make_graph([constant], "g", [], [], [onnx.numpy_helper.from_array(W, "w")])
    return onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 19)])


def mxnet_lists():
    """A V3 scalar named arg:w; and an unnamed row_sparse array and csr array, each with the one value 5."""
    cpu_float32, five = struct.pack("<3i", 1, 0, 0), struct.pack("<f", 5)

    def shape(*lengths):
        return struct.pack(f"<i{len(lengths)}q", len(lengths), *lengths)

    def sparse(stored, *indexes):
        record = struct.pack("<2I", 0xF993FAC9, len(indexes)) + shape(*stored) + shape(2, 1) + cpu_float32
        record += b"".join(struct.pack("<i", 6) + shape(len(index)) for index in indexes)
        return record + five + b"".join(np.array(index, "<i8").tobytes() for index in indexes)

    scalar = struct.pack("<2I", 0xF993FACA, 0) + shape() + cpu_float32 + five
    return (
        struct.pack("<3Q", 0x112, 0, 1) + scalar + struct.pack("<2Q", 1, 5) + b"arg:w",
        struct.pack("<3Q", 0x112, 0, 2) + sparse((1, 1), [1]) + sparse((1,), [0, 0, 1], [0]) + bytes(8),
    )


def import_all(sources, store):
    """How the golden store was made, less its index.db, locks and tmp."""
    for name in ("vae", "onnx", "gguf"):
        (sources / "folder" / name).mkdir(parents=True)
    folder, shards = sources / "folder", {name: f"pytorch_model-0000{i}-of-00002.bin" for i, name in enumerate("ab", 1)}
    for name, shard in shards.items():
        torch.save({name: torch.from_numpy(W)}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text("{}")
    safetensors.numpy.save_file({"v": W}, folder / "vae" / "own.safetensors", {"note": "inner"})
    onnx.save(onnx_model(), folder / "onnx" / "net.onnx")
    writer = gguf.GGUFWriter(folder / "gguf" / "net.gguf", "llama")
    writer.add_uint16("count", 3)
    writer.add_array("nested", [[1], ["a"]])
    writer.add_tensor("q", BLOCKS, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    torch.save(torch_values(), sources / "torch.pt")
    (sources / "net-symbol.json").write_text(json.dumps(SYMBOL))
    for name, data in zip(("net-0000.params", "sparse.params"), mxnet_lists(), strict=True):
        (sources / name).write_bytes(data)

    paths = {"folder": folder, "gguf": folder / "gguf" / "net.gguf", "onnx": folder / "onnx" / "net.onnx"}
    paths |= {"torch": sources / "torch.pt", "mxnet": sources / "net-0000.params", "sparse": sources / "sparse.params"}
    paths |= {"bigdl": HERE / "bigdl" / "quantized.bigdl"}
    return {name: store.import_model(path, name).id for name, path in paths.items()}


@pytest.fixture
def golden(tmp_path):
    return mstore.Store(shutil.copytree(HERE.parent / "golden" / "format-1" / "imports", tmp_path / "golden"))


def assert_is_the_gguf(path):
    reader = gguf.GGUFReader(path)
    assert (reader.fields["count"].types, reader.fields["count"].contents()) == ([gguf.GGUFValueType.UINT16], 3)
    [tensor] = reader.tensors
    assert (tensor.name, tensor.tensor_type.name, tensor.data.tolist()) == ("q", "Q8_0", BLOCKS.tolist())


def test_the_same_files_still_give_the_same_ids(golden, store, tmp_path):
    assert golden.verify().ok
    assert {name: golden.resolve(name).id for name in golden.names()} == IDS == import_all(tmp_path / "in", store)


def test_the_folder_exports_with_its_layout(golden, tmp_path):
    written = golden.export_model("folder", out := tmp_path / "out")
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    others = ["config.json", "gguf/net.gguf", "model.safetensors.index.json", "onnx/net.onnx", "vae/own.safetensors"]
    assert written == [str(out / name) for name in sorted([*shards.values(), *others])]
    assert json.loads((out / "model.safetensors.index.json").read_text()) == {"weight_map": shards}
    for name, file in (shards | {"v": "vae/own.safetensors"}).items():
        assert safetensors.numpy.load_file(out / file)[name].tolist() == W.tolist()
    assert safetensors.safe_open(out / "vae/own.safetensors", "np").metadata() == {"note": "inner"}
    assert onnx.load(out / "onnx/net.onnx") == onnx_model()
    assert_is_the_gguf(out / "gguf/net.gguf")


def test_single_files_export_as_they_came(golden, tmp_path):
    for name, file in {"gguf": "m.gguf", "onnx": "m.onnx", "mxnet": "m.params", "sparse": "s.params"}.items():
        golden.export_model(name, tmp_path / file)
    assert_is_the_gguf(tmp_path / "m.gguf")
    assert onnx.load(tmp_path / "m.onnx") == onnx_model()
    assert ((tmp_path / "m.params").read_bytes(), (tmp_path / "s.params").read_bytes()) == mxnet_lists()
    assert json.loads((tmp_path / "m-symbol.json").read_text()) == SYMBOL


def test_composites_load_as_what_they_stand_for(golden):
    assert repr(golden.load("torch")) == repr(torch_values())
    weight = mstore.load_file(HERE / "bigdl" / "float.bigdl")["net/fc/parameters/0"]
    restored = mstore.dequantize(golden.load("bigdl")["net/fc/weight"])
    np.testing.assert_allclose(restored, weight, rtol=0, atol=np.abs(weight).max() / 127)
