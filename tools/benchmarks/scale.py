"""Ten times the bytes, ten times the tensors, and a million tensors."""

import json
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from measuring import RUNS, SCALE, interleave, large, row, small, timed, touch

import mstore

Rows = Iterator[dict[str, Any]]


def resident_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def tenfold(scratch: Path, label: str, tensors: dict[str, Any], tenth: dict[str, Any]) -> Rows:
    samples: dict[tuple[str, int], list[float]] = defaultdict(list)
    store = mstore.Store(scratch / "store")
    for _ in range(min(RUNS, 3)):
        for times, tree in ((1, tenth), (10, tensors)):
            # This resets the peak that VmHWM shows.
            Path("/proc/self/clear_refs").write_text("5")
            before = resident_mib("VmRSS")
            samples["save", times].append(timed(lambda tree=tree: store.save("model", tree))[0])
            samples["memory", times].append(resident_mib("VmHWM") - before)
            time, total = timed(lambda: touch(store.load("model").values()))
            assert total == touch(tree.values())
            samples["load and touch", times].append(time)
            shutil.rmtree(store.path)
            os.sync()
    for operation in ("save", "load and touch"):
        yield row(f"10 x {label}, {operation}", samples[operation, 10], label, samples[operation, 1], 1 / 12)
    yield row(
        f"10 x {label}, extra memory of a save", samples["memory", 10], label, samples["memory", 1], None, unit="MiB"
    )


def million(scratch: Path) -> Rows:
    tensors = {f"model.layers.{i}.weight": np.full(4, i, np.float32) for i in range(int(1_000_000 * SCALE))}
    name = f"model.layers.{len(tensors) // 2}.weight"
    store, path, expected = mstore.Store(scratch / "million"), scratch / "million.safetensors", tensors[name]
    store.save("model", tensors)
    safetensors.numpy.save_file(tensors, path)
    del tensors

    def get(opener: Any) -> float:
        time, (value, _) = timed(opener)
        assert np.array_equal(value, expected)
        return time

    cases = {
        "ours": lambda: get(lambda: ((model := store.open("model"))[name], model)),
        "peer": lambda: get(lambda: ((file := safetensors.safe_open(path, "np")).get_tensor(name), file)),
    }
    times = interleave(cases)
    yield row("a million tensors, open and get one", times["ours"], "safetensors", times["peer"], 100)


def main(scratch: Path) -> None:
    rows = [*tenfold(scratch, "L", large(10), large()), *tenfold(scratch, "S", small(10), small()), *million(scratch)]
    print(json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
