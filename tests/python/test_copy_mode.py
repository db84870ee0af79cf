"""`copy` mode maps no foreign file, reads little at open, and gives what the mapped modes give."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import mstore

MIB = 1 << 20
BIGDL = Path(__file__).parent / "bigdl"


def weights(seed=0):
    return np.random.default_rng(seed).random((1024, 1024), np.float32)


def converted(name):
    def write(folder):
        mstore.save_file({"a": weights(), "b": weights(1)}, folder.parent / "source.mstore")
        return Path(mstore.convert(folder.parent / "source.mstore", folder / name)[0])

    return write


def numpy_file(name, save, *arrays):
    def write(folder):
        save(folder / name, *(array() for array in arrays))
        return folder / name

    return write


def torch_file(**options):
    def write(folder):
        a, b, c = (torch.from_numpy(weights(seed)) for seed in range(3))
        tree = {
            "gaps": a[::3, 5::2],
            "column": weights_column(),
            "left": b[:, :100],
            "overlapping": b[3:, 50:200],
            "conjugate": torch.view_as_complex(c.view(1024, 512, 2)).T.conj(),
            "broadcast": torch.from_numpy(weights(3))[:, 7:8].expand(1024, 5),
        }
        torch.save(tree, folder / "m.pt", **options)
        return folder / "m.pt"

    return write


def weights_column():
    return torch.from_numpy(weights(4)).view(256, 4096)[:, 1]


def onnx_file(**options):
    def write(folder):
        tensors = [onnx.numpy_helper.from_array(weights(seed), f"w{seed}") for seed in range(2)]
        tensors.append(onnx.helper.make_tensor("listed", onnx.TensorProto.INT64, [3000], range(3000)))
        onnx.save(
            onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], tensors)), folder / "m.onnx", **options
        )
        return folder / "m.onnx"

    return write


def mxnet_sparse(folder):
    parts = {"data": weights(), "indices": np.arange(1024) * 2}
    mstore.save_file(
        {"s": mstore.Composite("mxnet.row_sparse", parts, {"shape": [2048, 1024]})}, folder.parent / "s.mstore"
    )
    return Path(mstore.convert(folder.parent / "s.mstore", folder / "m.params")[0])


def shard_index(folder):
    for seed, name in enumerate("ab"):
        torch.save({name: torch.from_numpy(weights(seed))}, folder / f"{name}.bin")
    (folder / "model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "a.bin", "b": "b.bin"}}))
    return folder / "model.bin.index.json"


def whole_folder(folder):
    shard_index(folder)
    (folder / "tokenizer.json").write_bytes(weights(5).tobytes())
    (folder / "config.json").write_text("{}")
    return folder


def bigdl_file(name):
    return lambda folder: shutil.copytree(BIGDL, folder, dirs_exist_ok=True) / name


WRITERS = {
    "safetensors": converted("m.safetensors"),
    "gguf": converted("m.gguf"),
    "mxnet": converted("m.params"),
    "mxnet-sparse": mxnet_sparse,
    "npy": numpy_file("m.npy", np.save, weights),
    "npy-big-endian-fortran": numpy_file("m.npy", np.save, lambda: weights().astype(">f8").T),
    "npz": numpy_file("m.npz", np.savez, weights, lambda: weights().astype(">f4")),
    "npz-deflated": numpy_file("m.npz", np.savez_compressed, weights, lambda: weights().astype(">f4")),
    "torch": torch_file(),
    "torch-legacy": torch_file(_use_new_zipfile_serialization=False),
    "onnx": onnx_file(),
    "onnx-external": onnx_file(save_as_external_data=True, location="m.onnx.data"),
    "shards": shard_index,
    "folder": whole_folder,
} | {f"bigdl-{name}": bigdl_file(f"{name}.bigdl") for name in ("float", "quantized", "shared")}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path):
    (tmp_path / "files").mkdir()
    return WRITERS[request.param](tmp_path / "files")


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def mapped_files(folder):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]


def test_it_maps_nothing_and_gives_the_same_model(path, tmp_path):
    before = bytes_read()
    model = mstore.open_file(path, mode="copy")
    assert bytes_read() - before < MIB / 4
    tree = model.tree()
    assert model.verify().ok
    model.prefetch()
    model.evict()
    found = model.id, [model.locate(name) for name in model], mstore.save_file(tree, tmp_path / "copied.mstore")
    assert mapped_files(tmp_path / "files") == []

    mapped = mstore.open_file(path)
    assert mapped_files(tmp_path / "files") != []
    assert found == (
        mapped.id,
        [mapped.locate(name) for name in mapped],
        mstore.save_file(mapped.tree(), tmp_path / "mapped.mstore"),
    )


CUT_SHORT = """
import os, pathlib, sys, mstore
model = mstore.open_file(sys.argv[1], mode="copy")
large = [name for name in model if name != "listed" and model.info(name).nbytes > 1000]
for file in pathlib.Path(sys.argv[2]).iterdir():
    os.truncate(file, 0)
for use in [model.tree, model.prefetch, lambda: model.id, *(lambda name=name: model[name] for name in large)]:
    try:
        use()
        sys.exit("nothing was raised")
    except mstore.CorruptError as error:
        assert "cut short while open" in str(error)
assert not model.verify().ok
"""


def test_a_file_cut_short_while_open_is_an_error(path, tmp_path):
    subprocess.run([sys.executable, "-c", CUT_SHORT, path, tmp_path / "files"], check=True)


def test_a_column_reads_little_more_than_itself(tmp_path):
    torch.save({"column": weights_column()}, tmp_path / "m.pt")
    model = mstore.open_file(tmp_path / "m.pt", mode="copy", framework="numpy")
    before = bytes_read()
    column = model["column"]
    assert bytes_read() - before < 4 * column.nbytes


def test_a_folder_may_have_more_large_files_than_descriptors(tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    converted("model.safetensors")(folder)
    for i in range(200):
        with (folder / f"{i:03}.txt").open("wb") as file:
            file.write(bytes([i]))
            file.truncate(MIB + 1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 100, limits[1]))
    try:
        model = mstore.open_file(folder, mode="copy")
        assert [model.files[f"{i:03}.txt"][0] for i in range(200)] == list(range(200))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    (folder / "000.txt").unlink()
    assert len(model.files["000.txt"]) == MIB + 1
    os.truncate(folder / "001.txt", 0)
    (folder / "198.txt").replace(folder / "199.txt")
    for name, cause in ("001.txt", "cut short while open"), ("199.txt", "changed while its model was open"):
        with pytest.raises(mstore.CorruptError, match=cause):
            model.files[name]
