"""Usage: seeds.py FOLDER. Makes FOLDER/TARGET/seeds for each fuzz target, and its companions in FOLDER/TARGET/files."""

import argparse
import collections
import io
import json
import os
import shutil
import sys
import warnings
import zipfile
from pathlib import Path

import gguf
import numpy as np
import onnx
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp
import torch.utils.serialization
from onnx import helper, numpy_helper

import mstore

sys.path.append(str(Path(__file__).resolve().parents[1] / "python"))
import dcp_samples

ARRAYS = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.arange(2), "c": np.zeros(0, np.float16)}
LARGEST_SEED = 16384


def checkpoint():
    eye = torch.eye(2)
    return {
        "model": torch.nn.Linear(2, 1).state_dict(),
        "views": [eye.T, eye[1], torch.nn.Parameter(eye), eye.cfloat().conj(), eye.to(torch.float8_e5m2)],
        "composites": [eye.to_sparse(), eye.to_sparse_csr(), torch.quantize_per_tensor(eye, 0.1, 0, torch.qint8)],
        1: (None, True, 2**70, 0.5, b"\xff", np.float32(1), np.ones((2, 2), order="F"), torch.half),
    }


def objects():
    # The legacy format holds a module's source, and this one's is short.
    module, eye = torch.nn.Identity(), torch.eye(2)
    module.inner = torch.nn.Identity()
    module.inner.weight = torch.nn.Parameter(eye)
    module.register_buffer("cache", eye, persistent=False)
    args = argparse.Namespace(keys={0.5: eye, (1, None): print, eye: 2}, steps=collections.deque([1], 2))
    args.itself = args
    tagged = torch.ones(1)
    tagged.note = args.steps
    tensors = [tagged, eye.to("meta"), torch.ones(2).view(torch.complex32), torch.nested.nested_tensor([eye])]
    tensors += [
        torch.quantize_per_tensor(eye, 1, 0, torch.quint4x2),
        np.ones((2, 2, 2)).swapaxes(0, 1),
        np.array(["a"]),
    ]
    return [module, args, tensors]


class Call:
    """Is pickled as a call, with any state."""

    def __init__(self, function, *arguments, state=None):
        self.reduced = function, arguments, state

    def __reduce__(self):
        return self.reduced


def rare_values():
    """What old releases and other devices write. No mutation would come upon their names."""
    eye, utils = torch.eye(2), torch._utils
    layout = eye.storage(), 0, (2, 2), (2, 1)
    by_channel = torch.quantize_per_channel(eye, torch.ones(2), torch.zeros(2, dtype=torch.long), 0, torch.qint8)
    listed = (*by_channel.__reduce_ex__(2)[1][:4], (torch.per_channel_affine, [1.0, 2.0], [0, 1], 0), False, {})
    wrapper = torch.Tensor, torch.float32, (2,), (1,), 0, torch.strided, "cpu", False
    return [
        by_channel,
        Call(utils._rebuild_qtensor, *listed),
        Call(utils._rebuild_device_tensor_from_numpy, eye.numpy(), torch.bfloat16, "xla", False),
        Call(utils._rebuild_device_tensor_from_cpu_tensor, eye.T, torch.bfloat16, "xla", False),
        Call(torch.FloatTensor, state=layout),
        Call(torch.nn.Parameter, state=(eye, None, None, True, False)),
        Call(utils._rebuild_parameter_with_state, eye.to_sparse(), True, {}, {"a": 1}),
        Call(torch._tensor._rebuild_from_type_v2, utils._rebuild_wrapper_subclass, torch.Tensor, wrapper, {"a": eye}),
        Call(collections.OrderedDict, [("a", eye)], state={"_metadata": {}, "b": 1}),
        [eye.to_sparse_csc(), eye.to_sparse_bsr((1, 1)), eye._neg_view()],
        [eye.to(torch.uint8).view(torch.bits8), eye.untyped_storage()],
        [torch.__version__, frozenset([1]), "\ud800"],
    ]


def clear_crcs(path):
    """Stores every member as it is, so that mutations reach the source too."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if not name.endswith("debug_pkl")}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
            archive.getinfo(name).CRC = 0


def mstore_file(seeds, files):
    mstore.save_file(checkpoint(), seeds / "tree", {"k": [1, "v"]}, files={"f": b"x"})
    mstore.save_file(ARRAYS, seeds / "flat")
    mstore.save_file([{0.5: ARRAYS["a"]}, {1}, mstore.Record("m.C", (ARRAYS["b"],), {"k": 1j})], seeds / "records")


def safetensors_file(seeds, files):
    safetensors.numpy.save_file(ARRAYS, seeds / "flat", {"k": "v"})


def shard_index(seeds, files):
    for name, array in ARRAYS.items():
        safetensors.numpy.save_file({name: array}, files / name)
    (seeds / "index").write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": {n: n for n in ARRAYS}}))


def torch_zip(seeds, files):
    # With a CRC, no mutation of the pickle would be parsed.
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(checkpoint(), seeds / "tree")
        torch.save(torch.ones(2), seeds / "tensor")
        torch.save(objects(), seeds / "objects")
        for number, value in enumerate(rare_values()):
            torch.save(value, seeds / f"rare_value{number}")
    torch.jit.script(torch.nn.Sequential(torch.nn.BatchNorm1d(1))).save(seeds / "script")
    clear_crcs(seeds / "script")


def torch_legacy(seeds, files):
    rare = [{1}, 1j, collections.Counter("a"), torch.device("cpu"), torch.Size([1]), bytearray(b"a"), torch.qint8]
    for protocol in (1, 2, 5):
        for name, tree in [("tree", checkpoint()), ("rare", rare), ("objects", objects())]:
            options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": False}
            torch.save(tree, seeds / f"{name}{protocol}", **options)
    for number, value in enumerate(rare_values()):
        torch.save(value, seeds / f"rare_value{number}", _use_new_zipfile_serialization=False)


def npy(seeds, files):
    np.save(seeds / "c", ARRAYS["a"])
    np.save(seeds / "fortran", ARRAYS["a"].astype(">f8", order="F"))
    np.save(seeds / "strings", np.array([["a", "é"], ["", "😀"]]))
    np.save(seeds / "record", np.zeros(2, [("it's", "i4", (2,)), ("é", [("t", "M8[s]"), ("s", "S2")])]))


def npz(seeds, files):
    np.savez_compressed(seeds / "deflated", fortran=ARRAYS["a"].T, **ARRAYS)
    sparse = {f"w/{part}": np.arange(2) for part in ("data", "indices", "indptr", "shape")}
    np.savez(seeds / "sparse", **sparse, **{"w/format": np.array(b"csr")})
    np.savez(seeds / "odd", a=np.array([b"a"]), b=np.zeros(1, "i1,U1"), c=np.array([None]))
    mstore.convert(seeds / "deflated.npz", seeds / "zip64.npz")


def gguf_file(seeds, files):
    for name, most_tensors, order in [("whole.gguf", 0, 0), ("input.gguf", 1, 0), ("big.gguf", 0, 1)]:
        writer = gguf.GGUFWriter(
            seeds / name, "llama", endianess=gguf.GGUFEndian(order), split_max_tensors=most_tensors
        )
        writer.add_array("nested", [[1, 2], ["a"], [0.5]])
        writer.add_uint64("big", 2**63)
        writer.add_bool("flag", True)
        writer.add_tensor("a", ARRAYS["a"])
        writer.add_tensor("q", np.zeros((1, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    shutil.copy(seeds / "input-00002-of-00002.gguf", files)


def onnx_file(seeds, files):
    tensors = [numpy_helper.from_array(array, name) for name, array in ARRAYS.items()]
    tensors += [helper.make_tensor(f"t{kind}", kind, [3], [1, 0, 1]) for kind in (1, 3, 7, 9, 10, 11, 13, 22)]
    branch = helper.make_graph([helper.make_node("Constant", [], ["a"], value=tensors[0])], "branch", [], [])
    node = helper.make_node("If", ["c"], ["y"], then_branch=branch)
    model = helper.make_model(helper.make_graph([node], "main", [], [], tensors))
    helper.set_model_props(model, {"k": "v"})
    onnx.save(model, seeds / "inline.onnx")
    onnx.save(model, files / "external.onnx", save_as_external_data=True, location="data", size_threshold=0)
    shutil.move(files / "external.onnx", seeds / "external.onnx")


def packed(folder, opened="", select="", exclude="", subtree=""):
    """As fuzz_folder.cpp unpacks it."""
    data = "\n".join([opened, select, exclude, subtree]).encode()
    for path in sorted(folder.rglob("*")):
        if path.is_symlink():
            data += f"\n@@@@{path.relative_to(folder)} -> {path.readlink().relative_to(folder)}\n".encode()
        elif path.is_file():
            data += f"\n@@@@{path.relative_to(folder)}\n".encode() + path.read_bytes()
    return data


def filled(folder, files):
    """A Path stands for a link to it."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            (folder / name).symlink_to(folder / content)
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def folders(seeds, files):
    a, b = (safetensors.numpy.save({name: ARRAYS[name]}, {"format": "pt"}) for name in "ab")
    torch.save({"a": torch.ones(1)}, pickled := io.BytesIO(), _use_new_zipfile_serialization=False)
    pickled, shards = pickled.getvalue(), [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    index = {"metadata": {"total_size": 40}, "weight_map": dict(zip("ab", shards, strict=True))}
    config = {"config.json": {"model_type": "m", "transformers_weights": "model.safetensors.index.json"}}
    layouts = {
        "sharded": config | {"model.safetensors.index.json": index, shards[0]: a, shards[1]: b},
        "stale": {"config.json": {}, "model.safetensors.index.fp16.json": index, "model.fp16.safetensors": a},
        "copies": {"pytorch_model.bin": pickled, "model.safetensors": a, "value_head.safetensors": b, "x.h5": b""},
        "pipeline": {"model_index.json": {}, "unet/config.json": {"_class_name": "U"}, "all.safetensors": b}
        | {"unet/diffusion_pytorch_model.safetensors": a, "onnx/model.onnx": b"", "loras/x.safetensors": a},
        "adapter": {"adapter_config.json": {}, "adapter_model.bin": pickled, "checkpoint-1/optimizer.pt": pickled},
        "tie": {"g.safetensors": a, "d.safetensors": b, "best.pt": pickled, "latest": Path("gone")},
    }
    for name, layout in layouts.items():
        (seeds / name).write_bytes(packed(filled(files / name, layout)))
    (seeds / "selected").write_bytes(packed(files / "tie", select="g.safetensors", exclude="*.pt"))
    (seeds / "component").write_bytes(packed(files / "pipeline", subtree="unet"))


def onnx_folders(seeds, files):
    onnx_file(files, files)
    inline, external, data = ((files / name).read_bytes() for name in ("inline.onnx", "external.onnx", "data"))
    several = {"onnx/model.onnx": external, "onnx/data": data, "onnx/model_int8.onnx": inline, "config.json": {}}
    (seeds / "several").write_bytes(packed(filled(files / "several", several)))
    cache = {"models--a--b/blobs/1": external, "models--a--b/blobs/2": Path("blobs/00/2"), "blobs/00/2": data}
    cache |= {
        f"models--a--b/snapshots/c/{name}": Path(f"models--a--b/blobs/{n}") for n, name in [(1, "m.onnx"), (2, "data")]
    }
    (seeds / "cache").write_bytes(packed(filled(files / "cache", cache), "models--a--b/snapshots/c"))


def save_in_pieces(folder, **options):
    tree = {"model": {"w": dcp_samples.cut(torch.eye(3), [1], [2])}, "steps": [torch.ones(0), {"n": 1}]}
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        return dcp_samples.save(tree, folder, **options)


def dcp_metadata(seeds, files):
    shutil.move(save_in_pieces(files) / ".metadata", seeds / "metadata")


def dcp_folders(seeds, files):
    (seeds / "pieces").write_bytes(packed(save_in_pieces(files / "pieces"), subtree="model"))
    inner = {"serialization_format": dcp.filesystem.SerializationFormat.SAFETENSORS}
    (seeds / "inner").write_bytes(packed(dcp_samples.save({"w": torch.eye(2), "n": 1}, files / "inner", **inner)))
    for rank in range(2):
        tree = {"w": dcp_samples.in_boxes(torch.eye(2), {(0, rank): (2, 1)}), "n": 1}
        own = dcp_samples.save(tree, files / "rank", dcp.HuggingFaceStorageWriter, save_distributed=True)
        shard = f"shard-0000{rank + 1}-model-00001-of-00001.safetensors"
        filled(files / "shards", {shard: next(own.iterdir()).read_bytes()})
    (seeds / "shards").write_bytes(packed(files / "shards"))
    metadata, pieces = ((files / "inner" / name).read_bytes() for name in (".metadata", "__0_0.distcp"))
    for rank in range(2):
        own = metadata.replace(b"__0_0", b"__%d_0" % rank)
        filled(files / "by_rank", {f"__{rank}.metadata": own, f"__{rank}_0.distcp": pieces})
    (seeds / "by_rank").write_bytes(packed(files / "by_rank"))


def mxnet_params(seeds, files):
    mstore.save_file(ARRAYS, files / "arrays.mstore")
    mstore.convert(files / "arrays.mstore", seeds / "arrays.params")


def mxnet_symbol(seeds, files):
    nodes = [{"op": "null", "name": name, "inputs": []} for name in ("data", "fc_weight")]
    attrs = {"num_hidden": "2", "no_bias": "True"}
    nodes.append({"op": "FullyConnected", "name": "fc", "attrs": attrs, "inputs": [[0, 0, 0], [1, 0, 0]]})
    (seeds / "symbol").write_text(json.dumps({"nodes": nodes, "arg_nodes": [0, 1], "heads": [[2, 0, 0]]}))


def network_text(seeds, files):
    texts = [
        '<?xml version="1.0"?><ListBucketResult xmlns="a"><!-- b --><Contents><Key>packs/&lt;&#xe9;</Key><Size>1</Size>'
        "</Contents><IsTruncated>true</IsTruncated><NextContinuationToken><![CDATA[c]]></NextContinuationToken>"
        "</ListBucketResult>",
        "<ErrorResponse><Error><Code>A</Code><Message>a secret</Message><Region/></Error></ErrorResponse>",
        "[profile 'a b']\n# c\nregion: d\ns3 =\n  addressing_style = path\n[services e]\nf = g\n  h\n",
        json.dumps({"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "Expiration": "2030-01-02T03:04:05Z"}),
        "https://user:pass%20word@[::1]:8443/a/../b c?d=e#f",
        "Sun, 06 Nov 1994 08:49:37 GMT",
        "2030-01-02T03:04:05.678+01:30",
        "bytes 1-2/3",
    ]
    for number, text in enumerate(texts):
        (seeds / str(number)).write_text(text)


def remote_tables(seeds, files):
    """Each record of a small remote, as its kind and its FlatBuffer."""
    store, weights = mstore.Store(files / "store"), np.linspace(0, 1, 600, dtype=np.float32)
    for step in range(3):
        weights[step] += 1
        store.push(files / "remote", store.save("m", {"w": weights, "step": step}, metadata={"a": 1}))
        mstore.Remote(files / "remote").promote("m", "live")
    for path in (files / "remote").rglob("*"):
        if path.is_file() and (record := path.read_bytes()).startswith(b"MSREMOTE"):
            (seeds / path.name).write_bytes(record[44:45] + record[48:])


#: What writes each target's seeds, and which public files join them.
TARGETS = {
    "mstore": (mstore_file, None),
    "safetensors": (safetensors_file, "safetensors/*.safetensors"),
    "shard_index": (shard_index, None),
    "torch_zip": (torch_zip, "pytorch/zip_*"),
    "torch_legacy": (torch_legacy, "pytorch/legacy_*"),
    "npy": (npy, "numpy/*.npy"),
    "npz": (npz, "numpy/*.npz"),
    "gguf": (gguf_file, "gguf/*.gguf"),
    "onnx": (onnx_file, "onnx/*.onnx"),
    "onnx_folder": (onnx_folders, None),
    "folder": (folders, None),
    "dcp": (dcp_metadata, None),
    "dcp_folder": (dcp_folders, None),
    "mxnet_params": (mxnet_params, "mxnet/*[s0]"),
    "mxnet_symbol": (mxnet_symbol, "mxnet/*-symbol.json"),
    "network_text": (network_text, None),
    "remote": (remote_tables, None),
    "bigdl": (None, "bigdl/*[ed]l"),
}


def main():
    warnings.simplefilter("ignore")
    fixtures = Path(os.environ.get("MSTORE_FIXTURES", Path(__file__).resolve().parents[3] / "shared" / "fixtures"))
    for target, (write, pattern) in TARGETS.items():
        seeds, files = (Path(sys.argv[1], target, name) for name in ("seeds", "files"))
        seeds.mkdir(parents=True)
        files.mkdir()
        if write:
            write(seeds, files)
        for path in fixtures.glob(pattern) if pattern else ():
            if path.stat().st_size <= LARGEST_SEED:
                shutil.copy(path, seeds)


if __name__ == "__main__":
    main()
