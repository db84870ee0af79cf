"""To and from a GPU, for 8 GiB in the page cache.

MSTORE_BENCH_ROWS picks groups of rows, by the names in `GROUPS`. MSTORE_BENCH_DEVICE names the device; "cpu" rehearses
every step on a machine with no GPU.
"""

import importlib.util
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from measuring import GIB, SCALE, fsync, interleave, prepare_to_write, row, timed

import mstore
import mstore.torch

DEVICE = torch.device(os.environ.get("MSTORE_BENCH_DEVICE", "cuda:0"))
IS_GPU = DEVICE.type == "cuda"
Tensors = dict[str, Any]
Rows = list[dict[str, Any]]
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)|Detected an existing checkpoint")


def random_tensors(count: int, each_bytes: int) -> Tensors:
    shape = max(each_bytes // 2048, 1), 1024
    return {f"layers_{i}": torch.randn(shape, dtype=torch.float16, device=DEVICE) for i in range(count)}


def large() -> Tensors:
    return random_tensors(300, int(8 * GIB * SCALE) // 300)


def synchronize() -> None:
    if IS_GPU:
        torch.cuda.synchronize(DEVICE)


def until_done(work: Callable[[], Any]) -> float:
    """Everyone allocates the device's memory afresh, as a process that has just started does."""
    synchronize()
    torch.cuda.empty_cache()
    return timed(lambda: (work(), synchronize()))[0]


def load_fastsafetensors(path: Path) -> Tensors:
    import fastsafetensors

    with fastsafetensors.fastsafe_open(str(path), device=str(DEVICE), nogds=True) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def loaders(scratch: Path, tensors: Tensors) -> dict[str, Callable[[], Tensors]]:
    """Each has been run once, which fills the page cache, and has given the right values."""
    store, file = mstore.Store(scratch / "store"), scratch / "model.safetensors"
    store.save("model", tensors)
    safetensors.torch.save_file(tensors, file)
    os.sync()
    found = {
        "mstore": lambda: store.load("model", device=DEVICE),
        "mstore file": lambda: mstore.torch.load_file(file, device=DEVICE),
        "safetensors": lambda: safetensors.torch.load_file(file, device=str(DEVICE)),
        "safetensors pread": lambda: safetensors.torch.load_file(file, device=str(DEVICE), backend="pread"),
        "a .to for each": lambda: {name: tensor.to(DEVICE) for name, tensor in store.load("model").items()},
    }
    if importlib.util.find_spec("fastsafetensors"):
        found["fastsafetensors"] = lambda: load_fastsafetensors(file)
    else:
        print("fastsafetensors is not installed, so its row is left out", file=sys.stderr)
    for name, load in found.items():
        loaded = load()
        assert all(torch.equal(loaded[key], tensor) for key, tensor in tensors.items()), name
    return found


def load_rows(scratch: Path) -> Rows:
    tensors = large()
    cases = {name: lambda load=load: until_done(load) for name, load in loaders(scratch, tensors).items()}
    size = sum(tensor.nbytes for tensor in tensors.values())
    pinned = torch.ones(size, dtype=torch.uint8, pin_memory=IS_GPU)
    target = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    cases["bare"] = lambda: until_done(lambda: target.copy_(pinned, non_blocking=True))
    module = torch.nn.ParameterDict(tensors)
    cases["attach"] = lambda: until_done(
        lambda: mstore.torch.attach(module, mstore.Store(scratch / "store").load("model"))
    )
    cases["load_state_dict"] = lambda: until_done(
        lambda: module.load_state_dict(safetensors.torch.load_file(scratch / "model.safetensors"))
    )
    took = interleave(cases)
    others = {name: took[name] for name in ("safetensors pread", "a .to for each")}
    name = f"Load onto {DEVICE}"
    rows = [
        row(name, took["mstore"], "a bare pinned copy", took["bare"], 0.8),
        row(name, took["mstore"], "safetensors", took["safetensors"], 2, others=others),
        row(f"{name}, a safetensors file", took["mstore file"], "safetensors", took["safetensors"], 2),
        row(f"Fill a module on {DEVICE}", took["attach"], "load_state_dict", took["load_state_dict"], None),
    ]
    if "fastsafetensors" in took:
        rows.insert(2, row(name, took["mstore"], "fastsafetensors", took["fastsafetensors"], 1))
    return rows


def small_rows(scratch: Path) -> Rows:
    found = loaders(scratch, random_tensors(max(int(50_000 * SCALE), 1), 4096))
    took = interleave({name: lambda load=load: until_done(load) for name, load in found.items()})
    others = {name: samples for name, samples in took.items() if name not in ("mstore", "mstore file", "safetensors")}
    name = f"Load small tensors onto {DEVICE}"
    return [row(name, took["mstore"], "safetensors", took["safetensors"], None, others=others)]


def save_rows(scratch: Path) -> Rows:
    tensors = large()

    def durable(path: Path, save: Callable[[Path], Any]) -> Callable[[], float]:
        def case() -> float:
            prepare_to_write(path, tensors)
            return timed(lambda: (save(path), path.is_file() and fsync(path)))[0]

        return case

    took = interleave(
        {
            "mstore": durable(scratch / "store", lambda path: mstore.Store(path).save("model", tensors)),
            "torch": durable(scratch / "model.pt", lambda path: torch.save(tensors, path)),
            "safetensors": durable(
                scratch / "model.safetensors", lambda path: safetensors.torch.save_file(tensors, path)
            ),
        }
    )
    others = {"safetensors with fsync": took["safetensors"]}
    return [
        row(f"Durable save from {DEVICE}", took["mstore"], "torch.save with fsync", took["torch"], None, others=others)
    ]


def snapshot_rows(scratch: Path) -> Rows:
    """How long training stops for, from the second checkpoint on, when both have their pinned memory."""
    tensors = large()

    def stall(start: Callable[[], Any]) -> float:
        synchronize()
        took, future = timed(start)
        future.result()
        return took

    kept = dcp.FileSystemWriter(scratch / "dcp", cache_staged_state_dict=IS_GPU)
    with mstore.Checkpointer(mstore.Store(scratch / "store"), "model", keep=1) as saver:
        cases = {
            "mstore": lambda: stall(lambda: saver.save(tensors)),
            "dcp": lambda: stall(lambda: dcp.async_save(tensors, storage_writer=kept, no_dist=True)),
        }
        first, took = interleave(cases, 1), interleave(cases)
    return [
        row(f"First snapshot from {DEVICE}", first["mstore"], "dcp.async_save", first["dcp"], None),
        row(f"Later snapshots from {DEVICE}", took["mstore"], "dcp.async_save", took["dcp"], None),
    ]


GROUPS = {"load": load_rows, "small": small_rows, "save": save_rows, "snapshot": snapshot_rows}


def main() -> None:
    wanted = os.environ.get("MSTORE_BENCH_ROWS", "").replace(",", " ").split() or list(GROUPS)
    if unknown := set(wanted) - set(GROUPS):
        sys.exit(f"there are no rows {unknown.pop()!r}; choose from {', '.join(GROUPS)}")
    if IS_GPU and not torch.cuda.is_available():
        sys.exit("torch finds no GPU; tools/gpu-kit packs this suite for a machine that has one")
    if IS_GPU:
        print(f"{torch.cuda.get_device_name(DEVICE)}, torch {torch.__version__}", file=sys.stderr)
    rows = []
    for group in wanted:
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
            rows += GROUPS[group](Path(scratch))
    print(json.dumps(rows))


if __name__ == "__main__":
    main()
