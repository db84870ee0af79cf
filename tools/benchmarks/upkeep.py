"""Long histories, derive, verify, gc, stitched storages and copy mode."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from measuring import RUNS, SCALE, evict, fsync, interleave, large, row, timed, touch

import mstore

Rows = Iterator[dict[str, Any]]
UNIQUE = count()


def tiny() -> dict[str, Any]:
    return {"weight": np.full(1024, next(UNIQUE)), "fixed": np.arange(1024)}


def history(scratch: Path) -> Rows:
    short, long = mstore.Store(scratch / "short"), mstore.Store(scratch / "long")
    for store, versions in ((short, 10), (long, int(10_000 * SCALE))):
        for _ in range(versions):
            store.save("model", tiny())
    for label, work in (
        ("open", lambda s: s.open("model")["weight"]),
        ("small save", lambda s: s.save("model", tiny())),
    ):
        times = interleave({s.path: lambda s=s, work=work: timed(lambda: work(s))[0] for s in (short, long)}, 10 * RUNS)
        yield row(f"{label} with 10,000 versions", times[long.path], "with 10", times[short.path], 0.5)


def against_bare_io(scratch: Path, store: mstore.Store, checksum: int) -> Rows:
    program = scratch / "bare"
    subprocess.run(
        ["c++", "-std=c++20", "-O3", "-march=native", "-o", program, Path(__file__).with_name("bare.cpp")], check=True
    )
    segment = Path(store.open("model").locate("model.layers.0.weight")[0])

    def bare(action: str) -> float:
        return float(subprocess.run([program, action, segment], capture_output=True, check=True).stdout)

    def checked(work: Any) -> float:
        time, tensors = timed(work)
        assert touch(tensors.values()) == checksum
        return time

    def prefetched() -> Any:
        (model := store.open("model")).prefetch()
        return model

    assert store.verify().ok
    times = interleave({"ours": lambda: timed(store.verify)[0], "bare": lambda: bare("hash")})
    yield row("verify L", times["ours"], "bare XXH3", times["bare"], 0.7)
    for state, prepare in (("warm", lambda: None), ("cold", lambda: evict(segment))):
        cases = {
            "copy": lambda prepare=prepare: prepare() or checked(lambda: store.load("model", mode="copy")),
            "prefetch": lambda prepare=prepare: prepare() or checked(prefetched),
            "bare": lambda prepare=prepare: prepare() or bare("read"),
        }
        times = interleave(cases)
        yield row(f"L in copy mode, {state}", times["copy"], "parallel pread", times["bare"], 0.8)
        yield row(f"prefetch L, {state}", times["prefetch"], "parallel pread", times["bare"], 0.8)


def derive(scratch: Path, store: mstore.Store, tensors: dict[str, Any]) -> Rows:
    def whole_file() -> float:
        path = scratch / "model.safetensors"
        time = timed(lambda: (safetensors.numpy.save_file(tensors, path), fsync(path)))[0]
        path.unlink()
        os.sync()
        return time

    times = interleave(
        {"ours": lambda: timed(lambda: store.derive("model", "tuned", tensors=tiny()))[0], "peer": whole_file}
    )
    yield row("derive one small tensor from L", times["ours"], "safetensors save + fsync", times["peer"], 30)


def stitched(scratch: Path, tensors: dict[str, Any]) -> Rows:
    store, flat = (
        mstore.Store(scratch / "stitched"),
        np.concatenate([t.view(np.uint8).ravel() for t in tensors.values()]),
    )
    store.save("whole", [flat])
    flat[:: 10 * (2 << 20)] += 1
    store.save("stitched", [flat])
    assert np.array_equal(store.load("stitched")[0], flat)
    times = interleave(
        {name: lambda name=name: timed(lambda: touch(store.load(name)))[0] for name in store.names()}, 3 * RUNS
    )
    yield row("L touched, one chunk in ten from another version", times["stitched"], "unstitched", times["whole"], 0.5)


def collect(scratch: Path, tensors: dict[str, Any]) -> Rows:
    def repack(number: int) -> float:
        store, part = mstore.Store(scratch / "gc"), dict(list(tensors.items())[:number])
        store.save("old", part)
        store.save("new", dict(list(part.items())[::3]))
        store.remove("old", all=True)
        time, report = timed(store.gc)
        assert (report.repacked_segments, report.dead_bytes) == (1, 0)
        store.remove("new", all=True)
        store.gc()
        return time

    times = interleave({"all": lambda: repack(300), "tenth": lambda: repack(30)})
    yield row("gc repacking a third of L", times["all"], "a tenth as much", times["tenth"], 1 / 12)


def main(scratch: Path) -> None:
    tensors, store = large(), mstore.Store(scratch / "large")
    store.save("model", tensors)
    rows = [*against_bare_io(scratch, store, touch(tensors.values())), *derive(scratch, store, tensors)]
    print(json.dumps([*rows, *stitched(scratch, tensors), *collect(scratch, tensors), *history(scratch)]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
