"""Each library's quickest way to save and load a dict of tensors. An operation that it lacks is None."""

import importlib.util
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
import safetensors.torch
import torch

import mstore

Tensors = dict[str, Any]
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


@dataclass
class Peer:
    #: Peers with one file name read the same file.
    file: str
    save: Callable[[Tensors, Path], Any] | None
    as_torch: Callable[[Path], Tensors]
    as_numpy: Callable[[Path], Tensors] | None = None
    one: Callable[[Path, str], Any] | None = None


def save_gguf(tensors: Tensors, path: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "bench")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_gguf(path: Path) -> Tensors:
    import gguf

    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def save_ztensor(tensors: Tensors, path: Path) -> None:
    import ztensor.numpy

    # Its default layout gives every tensor 64 KiB, and takes minutes to write for 50,000 of them.
    ztensor.numpy.save_file({name: tensor.numpy() for name, tensor in tensors.items()}, str(path), align=4096)


def open_ztensor(path: Path) -> Any:
    import ztensor

    return ztensor.open(str(path))


def load_ztensor(path: Path) -> Tensors:
    import ztensor.numpy

    return ztensor.numpy.load_file(str(path))


def load_fastsafetensors(path: Path) -> Tensors:
    import fastsafetensors

    # Its tensors die with the loader, so the loader is left open.
    loader = fastsafetensors.fastsafe_open(str(path), nogds=True).__enter__()
    OPEN_LOADERS[:] = [loader]
    return {name: loader.get_tensor(name) for name in loader.keys()}  # noqa: SIM118


def load_runai(path: Path) -> Tensors:
    import runai_model_streamer

    with runai_model_streamer.SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        # It reuses its buffer, so a tensor that is kept must be cloned.
        return {name: tensor.clone() for name, tensor in streamer.get_tensors()}


def safetensors_with(backend: str) -> Peer:
    return Peer(
        "model.safetensors",
        safetensors.torch.save_file if backend == "mmap" else None,
        lambda path: safetensors.torch.load_file(path, backend=backend),
        lambda path: safetensors.numpy.load_file(path, backend=backend),
        lambda path, name: safetensors.safe_open(path, "pt", backend=backend).get_tensor(name),
    )


OPEN_LOADERS: list[Any] = []
PEERS = {
    "mstore": Peer(
        "store",
        lambda tensors, path: mstore.Store(path).save("model", tensors),
        lambda path: mstore.Store(path).load("model"),
        lambda path: mstore.Store(path).load("model", framework="numpy"),
        lambda path, name: mstore.Store(path).open("model")[name],
    ),
    "safetensors": safetensors_with("mmap"),
    "safetensors pread": safetensors_with("pread"),
    "torch": Peer("model.pt", torch.save, lambda path: torch.load(path, mmap=True)),
    "gguf": Peer(
        "model.gguf",
        save_gguf,
        lambda path: {name: torch.from_numpy(data) for name, data in load_gguf(path).items()},
        load_gguf,
    ),
    "ztensor": Peer(
        "model.zt",
        save_ztensor,
        lambda path: {tensor.name: torch.from_dlpack(tensor) for tensor in open_ztensor(path).values()},
        load_ztensor,
        lambda path, name: torch.from_dlpack(open_ztensor(path)[name]),
    ),
    "fastsafetensors": Peer("model.safetensors", None, load_fastsafetensors),
    "runai_model_streamer": Peer("model.safetensors", None, load_runai),
}
PEERS = {name: peer for name, peer in PEERS.items() if importlib.util.find_spec(name.split()[0])}
