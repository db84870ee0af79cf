"""Saves of several shapes: first and repeated, direct, into memory that nobody has warmed, and beside a busy thread."""

import json
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import safetensors.torch
import torch
from measuring import RUNS, evict, fsync, interleave, large, mixed, prepare_to_write, row, run_bare, timed, tiny_tensors

import mstore

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/python"))
from busy import busy_thread

Rows = Iterator[dict[str, Any]]
Tensors = dict[str, Any]
SHAPES = {"L": large, "M": mixed, "T": tiny_tensors}
GROUPS = [*SHAPES, "busy"]
SAFETENSORS, BARE = "safetensors + fsync", "bare write + sync"


def as_torch(arrays: dict[str, Any]) -> Tensors:
    return {name: torch.from_numpy(array).view(torch.bfloat16).clone() for name, array in arrays.items()}


def save_safetensors(tensors: Tensors, path: Path) -> float:
    return timed(lambda: (safetensors.torch.save_file(tensors, path), fsync(path)))[0]


def check(store: mstore.Store, tensors: Tensors) -> None:
    loaded = store.load("model")
    assert all(torch.equal(loaded[name], tensor) for name, tensor in tensors.items())


def first_saves(label: str, tensors: Tensors, scratch: Path, warming: bool) -> Rows:
    """With no warming, every file stays until the end, so that no save gets the memory of the one before."""
    folder, numbers, cpu = scratch / "first", count(), defaultdict(list)
    folder.mkdir()

    def place() -> Path:
        if warming:
            prepare_to_write(folder / "output", tensors)
            return folder / "output"
        os.sync()
        return folder / str(next(numbers))

    def ours(direct: bool) -> float:
        store = mstore.Store(place())
        before = time.process_time()
        elapsed = timed(lambda: store.save("model", tensors, direct=direct))[0]
        cpu[direct].append((time.process_time() - before) * 1000)
        return elapsed

    times = interleave(
        {
            "ordinary": partial(ours, False),
            "direct": partial(ours, True),
            SAFETENSORS: lambda: save_safetensors(tensors, place()),
            BARE: lambda: run_bare(scratch, "write", scratch / "source", place())[0],
        }
    )
    shutil.rmtree(folder)
    label += "" if warming else " with no warming"
    goals: dict[str, float] = {SAFETENSORS: 8 if label.startswith("T") else 1.4}
    if not label.startswith("T") and median(times[SAFETENSORS]) / 1.4 < median(times[BARE]) / 0.95:
        # The disk allows no more.
        goals = {BARE: 0.95}
    for peer in (SAFETENSORS, BARE):
        yield row(f"{label}, durable save", times["ordinary"], peer, times[peer], goals.get(peer))
    yield row(f"{label}, direct save", times["direct"], "ordinary", times["ordinary"], None)
    yield row(f"{label}, direct save's CPU time", cpu[True], "ordinary", cpu[False], None)


def repeated_saves(label: str, tensors: Tensors, scratch: Path) -> Rows:
    store = mstore.Store(scratch / "again")
    prepare_to_write(Path(store.path), tensors)
    store.save("model", tensors)

    def again(direct: bool) -> float:
        elapsed, version = timed(lambda: store.save("model", tensors, direct=direct))
        assert version.bytes_added == 0
        return elapsed

    times = interleave({"again": partial(again, False), "verify": lambda: timed(store.verify)[0]}, 5 * RUNS)
    # With small tensors the time goes into asking torch about each, which `verify` need not do.
    yield row(f"{label}, saved again", times["again"], "verify", times["verify"], None if label == "T" else 1 / 1.8)
    evict(Path(store.path))
    uncached = [again(True) for _ in range(RUNS)]
    yield row(f"{label}, saved again directly, from the disk", uncached, "ordinary, cached", times["again"], None)
    check(store, tensors)
    shutil.rmtree(store.path)


def shape_rows(label: str, scratch: Path) -> Rows:
    tensors = as_torch(SHAPES[label]())
    with (scratch / "source").open("wb") as source:
        source.writelines(tensor.view(torch.uint8).numpy() for tensor in tensors.values())
    os.sync()
    # A virtual machine takes about two seconds to hand idle pages back.
    time.sleep(3)
    yield from first_saves(label, tensors, scratch, warming=False)
    yield from first_saves(label, tensors, scratch, warming=True)
    yield from repeated_saves(label, tensors, scratch)
    (scratch / "source").unlink()


def alone_and_beside(name: str, work: Callable[[], Any], runs: int, prepare: Callable[[], Any]) -> dict[str, Any]:
    def sample(company: Callable[[], Any]) -> float:
        prepare()
        with company():
            elapsed, result = timed(work)
        # torch lets go of the GIL for each tensor that it frees, so that waits until the thread has gone.
        del result
        return elapsed

    # All of one kind first: a program that has met a busy thread expects one for a while.
    alone = [sample(nullcontext) for _ in range(runs)]
    return row(f"{name} beside a busy thread", [sample(busy_thread) for _ in range(runs)], "alone", alone, 1 / 5)


def busy_rows(scratch: Path) -> Rows:
    store = mstore.Store(scratch / "busy")
    for label in ("M", "T"):
        tensors = as_torch(SHAPES[label]())
        save, empty = partial(store.save, "model", tensors), partial(prepare_to_write, Path(store.path), tensors)
        yield alone_and_beside(f"{label}, save", save, RUNS, empty)
        yield alone_and_beside(f"{label}, saved again", save, RUNS, lambda: None)
        yield alone_and_beside(f"{label}, load", partial(store.load, "model"), 3 * RUNS, lambda: None)
        check(store, tensors)
    shutil.rmtree(store.path)


def main(scratch: Path) -> None:
    groups = os.environ.get("MSTORE_BENCH_ROWS", ",".join(GROUPS)).split(",")
    if unknown := set(groups) - set(GROUPS):
        sys.exit(f"the saves suite has no group {unknown.pop()!r}; choose from {', '.join(GROUPS)}")
    rows = [row for group in groups for row in (busy_rows(scratch) if group == "busy" else shape_rows(group, scratch))]
    print(json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
