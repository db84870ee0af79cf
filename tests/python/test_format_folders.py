import argparse
import bz2
import io
import lzma
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import mstore

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def add_strays(folder):
    (folder / "data").mkdir()
    np.save(folder / "mean.npy", np.ones(2))
    np.savez(folder / "data" / "a.npz", x=np.ones(2))
    np.savez(folder / "data" / "b.npz", x=np.ones(2))
    torch.save(argparse.Namespace(), folder / "args.bin")
    torch.save(torch.ones(2), folder / "latents.pt")
    (folder / "vocab.bin").write_bytes(b"\1\2\3")
    (folder / "model.bin").write_bytes(b"\1\2\3")
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "best.pt", "weights.npz"])
def test_strays_are_attached_and_make_no_tie(tmp_path, name):
    strays = add_strays(tmp_path)
    if name.endswith(".safetensors"):
        safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / name)
    elif name.endswith(".npz"):
        np.savez(tmp_path / name, w=np.ones(2))
    else:
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    model = mstore.open_file(tmp_path)
    assert (list(model), dict(model.files)) == (["w"], strays)


def test_copies_in_other_formats_are_skipped_and_a_second_head_is_kept(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "net.safetensors")
    for name in ("pytorch_model.bin", "net.pt", "head.pt"):
        torch.save({"other": torch.ones(2)}, tmp_path / name)
    with pytest.warns(Warning, match="skipped.*'pytorch_model.bin', 'net.pt'"):
        model = mstore.open_file(tmp_path)
    assert (list(model), list(model.files)) == (["w"], ["head.pt"])


def test_a_true_tie_lists_the_candidates(tmp_path):
    for name in ("best.pt", "last.pt"):
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    with pytest.raises(mstore.FormatError, match=r"several sets.*'best\.pt', 'last\.pt'"):
        mstore.open_file(tmp_path)


def test_shards_without_their_index_are_named(tmp_path):
    safetensors.numpy.save_file({"a": np.ones(2)}, tmp_path / "model-00001-of-00002.safetensors")
    with pytest.warns(mstore.LossWarning, match="one shard of several"):
        mstore.open_file(tmp_path)
    safetensors.numpy.save_file({"b": np.ones(2)}, tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(mstore.FormatError, match=r"include their \.index\.json"):
        mstore.open_file(tmp_path)


def test_only_the_top_folder_gives_the_graph(tmp_path):
    model = Path(__file__).parent / "bigdl" / "float.bigdl"
    shutil.copy(model, tmp_path)
    assert mstore.open_file(tmp_path).graph == mstore.open_file(model).graph is not None
    (tmp_path / "inner").mkdir()
    shutil.move(tmp_path / model.name, tmp_path / "inner")
    with pytest.warns(mstore.LossWarning, match="one graph"):
        assert mstore.open_file(tmp_path).graph is None


@pytest.mark.parametrize("name", ["pytorch_model.bin", "best.pt"])
def test_weights_that_never_arrived_are_named(tmp_path, name):
    (tmp_path / name).write_bytes(POINTER)
    with pytest.raises(mstore.FormatError, match="Git LFS pointer"):
        mstore.open_file(tmp_path)


def zip_of(name):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr(name, "data")
    return out.getvalue()


IMPOSTORS = {
    "bzip2": bz2.compress(b"data"),
    "xz": lzma.compress(b"data"),
    "tar archive": tarfile.TarInfo("model").tobuf(),
    "zip archive of 'model.safetensors'": zip_of("model.safetensors"),
    "comment": b'// edited\n{"weight_map": {}}',
    "Markdown fence": b'```json\n{"weight_map": {}}\n```',
    "Keras": zip_of("model.weights.h5"),
    "TensorFlow Lite": b"\x1c\0\0\0TFL3",
    "before GGUF": b"tjgg\3\0\0\0",
}


@pytest.mark.parametrize("cause", IMPOSTORS)
def test_other_kinds_of_file_are_named(tmp_path, cause):
    (tmp_path / "model.bin").write_bytes(IMPOSTORS[cause])
    with pytest.raises(mstore.FormatError, match=cause):
        mstore.open_file(tmp_path / "model.bin")
