"""Long histories, derive, verify, gc, stitched storages and copy mode."""

import json
import random
import shutil
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from measuring import (
    GIB,
    RUNS,
    SCALE,
    evict,
    fsync,
    interleave,
    large,
    peak_growth,
    prepare_to_write,
    prime,
    row,
    run_bare,
    timed,
    touch,
)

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


def against_bare_write(scratch: Path, segment: Path, tensors: dict[str, Any]) -> Rows:
    ours, whole, flush = [], [], []
    store, copy = mstore.Store(scratch / "written"), scratch / "copy"
    for _ in range(RUNS):
        prepare_to_write(Path(store.path), tensors)
        ours.append(timed(lambda: store.save("model", tensors))[0])
        prepare_to_write(copy, tensors)
        for samples, time in zip((whole, flush), run_bare(scratch, "write", segment, copy), strict=True):
            samples.append(time)
    yield row("L, durable save", ours, "bare write + sync", whole, 0.9)
    yield row("L, durable save", ours, "of which the disk's own flush", flush, None)


def against_bare_reads(scratch: Path, store: mstore.Store, segment: Path, checksum: int) -> Rows:
    def bare(action: str) -> float:
        return run_bare(scratch, action, segment)[0]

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
    for state, prepare in (("warm", lambda: prime(GIB)), ("cold", lambda: evict(segment) or prime(2 * GIB))):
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
        prepare_to_write(path, tensors)
        return timed(lambda: (safetensors.numpy.save_file(tensors, path), fsync(path)))[0]

    times = interleave(
        {"ours": lambda: timed(lambda: store.derive("model", "tuned", tensors=tiny()))[0], "peer": whole_file}
    )
    yield row("derive one small tensor from L", times["ours"], "safetensors save + fsync", times["peer"], 30)


def stitched(scratch: Path, label: str, arrays: list[Any]) -> Rows:
    store = mstore.Store(scratch / "stitched")
    prime(GIB)
    store.save("whole", arrays)
    chunks = [(array, start) for array in arrays for start in range(0, array.size, 2 << 20)]
    for array, start in random.Random(0).sample(chunks, len(chunks) // 10):
        array[start] += 1
    store.save("stitched", arrays)
    assert all(map(np.array_equal, store.load("stitched"), arrays))

    def load_and_touch(name: str) -> float:
        return timed(lambda: (touch(kept := store.load(name)), kept))[0]

    times = interleave({name: lambda name=name: load_and_touch(name) for name in store.names()}, 3 * RUNS)
    shutil.rmtree(store.path)
    name = f"{label} touched, one chunk in ten from another version"
    yield row(name, times["stitched"], "unstitched", times["whole"], 0.5)


def collect(scratch: Path, tensors: dict[str, Any]) -> Rows:
    def repack(number: int) -> tuple[float, float]:
        store, part = mstore.Store(scratch / "gc"), dict(list(tensors.items())[:number])
        store.save("old", part)
        store.save("new", dict(list(part.items())[::3]))
        store.remove("old", all=True)
        prime(GIB // 3)
        memory, (time, report) = peak_growth(lambda: timed(store.gc))
        assert (report.repacked_segments, report.dead_bytes) == (1, 0)
        shutil.rmtree(store.path)
        return time, memory

    samples = interleave({"all": lambda: repack(300), "tenth": lambda: repack(30)})
    (time, memory), (tenth_time, tenth_memory) = (zip(*samples[size], strict=True) for size in ("all", "tenth"))
    yield row("gc repacking a third of L", time, "a tenth as much", tenth_time, 1 / 12)
    yield row("extra memory of that gc", memory, "a tenth as much", tenth_memory, None, unit="MiB")


def main(scratch: Path) -> None:
    tensors, store = large(), mstore.Store(scratch / "large")
    prepare_to_write(Path(store.path), tensors)
    store.save("model", tensors)
    segment = Path(store.open("model").locate("model.layers.0.weight")[0])
    as_bytes = [tensor.view(np.uint8).ravel() for tensor in tensors.values()]
    rows = [
        *against_bare_reads(scratch, store, segment, touch(tensors.values())),
        *against_bare_write(scratch, segment, tensors),
        *derive(scratch, store, tensors),
        *stitched(scratch, "L", as_bytes),
        *stitched(scratch, "L as one buffer", [np.concatenate(as_bytes)]),
        *collect(scratch, tensors),
        *history(scratch),
    ]
    print(json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
