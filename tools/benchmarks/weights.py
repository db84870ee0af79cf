"""Loading and saving beside every peer, on workloads L and S and on GPT-2."""

import json
import multiprocessing
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from measuring import RUNS, evict, files_under, fsync, large, prepare_to_write, row, small, timed, touch
from peers import PEERS

import mstore

TORCH, NUMPY, ONE, WARM, COLD = (
    "all as torch",
    "all as NumPy",
    "open and get one",
    "all as torch and touched",
    "the same, cold",
)
DURABLE, PLAIN, AGAIN = "durable save", "save with no sync", "saved again unchanged"
SIZE = "size on disk"
GOALS = {
    "L": {TORCH: 4, WARM: 2.5, COLD: 1.3, NUMPY: 200, DURABLE: 1.4, PLAIN: 1.0, AGAIN: 4},
    "S": {TORCH: 6, ONE: 40, DURABLE: 8},
}
Samples = dict[str, dict[str, list[float]]]


def measure_loads(name: str, folder: Path, wanted: str, checksum: int, full: bool) -> dict[str, float]:
    """Runs in a new process, which first loads a tiny file so that imports are not timed."""
    peer, times = PEERS[name], {}
    path, tiny = folder / peer.file, folder / "tiny" / peer.file
    loaders = {ONE: peer.one and (lambda at: peer.one(at, wanted)), TORCH: peer.as_torch, NUMPY: peer.as_numpy}
    for operation, load in loaders.items():
        if load is not None:
            load(tiny)
            times[operation], loaded = timed(lambda load=load: load(path))
            assert operation == ONE or touch(loaded.values()) == checksum, f"{name} loaded wrong values"
            del loaded
    for operation in (WARM, COLD) if full else ():
        if operation == COLD:
            evict(path)
        times[operation], (total, _) = timed(lambda: (touch((kept := peer.as_torch(path)).values()), kept))
        assert total == checksum, f"{name} loaded wrong values"
        del _
    return times


def measure_saves(name: str, tensors: dict[str, Any], folder: Path) -> dict[str, float]:
    """Leaves the peer's file, new and synced."""
    peer, path = PEERS[name], folder / PEERS[name].file
    times = {}
    if name == "mstore":
        file = folder / "model.mstore"
        prepare_to_write(file, tensors)
        times[PLAIN] = timed(lambda: mstore.save_file(tensors, file, durable=False))[0]
        file.unlink()
    prepare_to_write(path, tensors)
    first = timed(lambda: peer.save(tensors, path))[0]
    if name != "mstore":
        times[PLAIN] = first
        first += timed(lambda: fsync(path))[0]
    times |= {DURABLE: first, SIZE: sum(file.stat().st_size for file in files_under(path)) / 2**20}
    # Only a store can tell that nothing has changed.
    times[AGAIN] = timed(lambda: peer.save(tensors, path))[0] if name == "mstore" else first
    return times


def measure(tensors: dict[str, Any], folder: Path, names: list[str], full: bool) -> Samples:
    samples: Samples = defaultdict(lambda: defaultdict(list))
    wanted, checksum = list(tensors)[len(tensors) // 2], touch(tensors.values())
    (folder / "tiny").mkdir(parents=True)
    # Each reader is forked from a server that has imported the libraries and opened no model.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peers", "huggingface_hub"])
    for _ in range(RUNS):
        for name in list(names):
            times = {}
            if (save := PEERS[name].save) is not None:
                save({wanted: torch.ones(2, 32, dtype=torch.float16)}, folder / "tiny" / PEERS[name].file)
                times = measure_saves(name, tensors, folder)
            try:
                with context.Pool(1) as reader:
                    times |= reader.apply(measure_loads, (name, folder, wanted, checksum, full))
            except Exception as error:
                if name in ("mstore", "safetensors"):
                    raise
                print(f"{name} is left out: {error!r}", file=sys.stderr)
                names.remove(name)
            for operation, value in times.items():
                samples[operation][name].append(value)
    shutil.rmtree(folder)
    return samples


def main(scratch: Path) -> None:
    workloads = {
        "L": lambda: {name: torch.from_numpy(array) for name, array in large().items()},
        "S": lambda: {name: torch.from_numpy(array) for name, array in small().items()},
        "GPT-2": lambda: safetensors.torch.load_file(
            huggingface_hub.hf_hub_download("openai-community/gpt2", "model.safetensors")
        ),
    }
    chosen = os.environ.get("MSTORE_BENCH_PEERS", ",".join(PEERS)).split(",")
    rows = []
    for label, make in workloads.items():
        tensors = {name: tensor.clone() for name, tensor in make().items()}
        samples = measure(tensors, scratch / label, list(chosen), full=label != "S")
        for operation in (TORCH, WARM, COLD, NUMPY, ONE, DURABLE, PLAIN, AGAIN, SIZE):
            if by_peer := samples.get(operation):
                ours, theirs = by_peer.pop("mstore"), by_peer.pop("safetensors")
                goal, unit = GOALS.get(label, {}).get(operation), "MiB" if operation == SIZE else "ms"
                rows.append(row(f"{label}, {operation}", ours, "safetensors", theirs, goal, others=by_peer, unit=unit))
    print(json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
