"""Ten times the bytes, the tensors and everything else that can be many; and a million tensors."""

import json
import resource
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import growth
import numpy as np
import safetensors.numpy
import safetensors.torch
from measuring import RUNS, SCALE, fsync, interleave, large, peak_growth, prepare_to_write, row, small, timed, touch

import mstore

Rows = Iterator[dict[str, Any]]
SAVE, LOAD = "durable save", "all as torch and touched"


def tenfold(scratch: Path, label: str, tensors: dict[str, Any], tenth: dict[str, Any]) -> Rows:
    samples: dict[str, list[float]] = defaultdict(list)
    store, file = mstore.Store(scratch / "store"), scratch / "model.safetensors"

    def time_load(key: str, load: Callable[[], dict[str, Any]], tree: dict[str, Any]) -> None:
        # Some hosts drop the page cache of a nearly full machine, and this row is meant to be warm.
        for _ in range(5):
            blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
            time, (total, kept) = timed(lambda: (touch((loaded := load()).values()), loaded))
            del kept
            if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == blocks:
                break
        assert total == touch(tree.values())
        samples[key].append(time)

    def run_ours(size: str, tree: dict[str, Any]) -> None:
        prepare_to_write(Path(store.path), tree)
        memory, (time, _) = peak_growth(lambda: timed(lambda: store.save("model", tree)))
        samples[f"{size} {SAVE}"].append(time)
        samples[f"{size} memory"].append(memory)
        time_load(f"{size} {LOAD}", lambda: store.load("model", framework="torch"), tree)
        shutil.rmtree(store.path)

    for _ in range(min(RUNS, 3)):
        run_ours("one", tenth)
        run_ours("ten", tensors)
        prepare_to_write(file, tensors)
        samples[f"peer {SAVE}"].append(timed(lambda: (safetensors.numpy.save_file(tensors, file), fsync(file)))[0])
        time_load(f"peer {LOAD}", lambda: safetensors.torch.load_file(file), tensors)
        file.unlink()
    for operation in (SAVE, LOAD):
        ours, others = samples[f"ten {operation}"], {"safetensors": samples[f"peer {operation}"]}
        yield row(f"10 x {label}, {operation}", ours, label, samples[f"one {operation}"], 1 / 12, others=others)
    name = f"10 x {label}, extra memory of a save"
    yield row(name, samples["ten memory"], label, samples["one memory"], None, unit="MiB")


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
    print(json.dumps([*rows, *growth.rows(scratch)]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
