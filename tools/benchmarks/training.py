"""`Checkpointer` beside `dcp.async_save` in one process, and then the rows of training_ranks.py."""

import gc
import json
import os
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import training_ranks
from measuring import RUNS, interleave, large, prime, row, small, timed
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import mstore

Tensors = dict[str, torch.Tensor]
Rows = list[dict[str, Any]]
MIB = 1 << 20


class NoPlanner(dcp.DefaultSavePlanner):
    """Ends a save once it has left the training thread. Writing 50,000 tensors would take DCP half a minute."""

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        raise InterruptedError


def tensors_of(arrays: dict[str, Any]) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def size_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def update(tensors: list[torch.Tensor]) -> None:
    """Changes every chunk."""
    for tensor in tensors:
        tensor.view(torch.int16)[:, 0] += 1


def stall(begin: Callable[[], Any]) -> tuple[float, Any]:
    # torch's threads spin for a while after their work.
    time.sleep(0.05)
    return timed(begin)


def stalls(tensors: Tensors, scratch: Path, ways: list[str], runs: int) -> dict[str, list[float]]:
    """From the second save on, and with the one before it finished."""
    store = mstore.Store(scratch / "stalls")
    stager = DefaultStager(StagingOptions(False, False, False, False))
    copies = [torch.empty_like(tensor) for tensor in tensors.values()] if "copy" in ways else []

    def ours() -> float:
        prime(0)
        spent, _ = stall(lambda: saver.save(tensors))
        saver.wait()
        return spent

    def theirs(kept: DefaultStager | None) -> float:
        prime(size_of(tensors) if kept is None else 0)
        options = {"checkpoint_id": scratch / "unwritten", "planner": NoPlanner(), "async_stager": kept}
        spent, future = stall(lambda: dcp.async_save(tensors, no_dist=True, **options))
        assert isinstance(future.exception().failures[0][0], InterruptedError)
        # The exception holds the staged copy, in a cycle.
        del future
        gc.collect()
        return spent

    def bare() -> float:
        return stall(lambda: [copy.copy_(tensor) for copy, tensor in zip(copies, tensors.values(), strict=True)])[0]

    cases = {"mstore": ours, "dcp": lambda: theirs(None), "stager": lambda: theirs(stager), "copy": bare}
    with mstore.Checkpointer(store, "run", keep=1) as saver:
        for way in ways:
            if way != "dcp":
                cases[way]()
        samples = interleave({way: cases[way] for way in ways}, runs)
    assert store.resolve("run").id == store.save("plain", tensors).id
    stager.close()
    shutil.rmtree(store.path)
    return samples


def stall_rows(tensors: Tensors, scratch: Path) -> Rows:
    samples = stalls(tensors, scratch, ["mstore", "dcp", "stager", "copy"], 2 * RUNS)
    title, ours = f"Stall of a background save of {size_of(tensors) / MIB:,.0f} MiB", samples["mstore"]
    return [
        row(title, ours, "dcp.async_save", samples["dcp"], 6),
        row(title, ours, "its kept stager", samples["stager"], 1.2),
        row(title, ours, "a bare copy", samples["copy"], 1 / 1.25),
    ]


def small_stall_rows(tensors: Tensors, scratch: Path) -> Rows:
    samples = stalls(tensors, scratch, ["mstore", "dcp"], RUNS)
    return [row(f"Stall for {len(tensors):,} small tensors", samples["mstore"], "dcp.async_save", samples["dcp"], 20)]


def frozen_rows(tensors: Tensors, scratch: Path) -> Rows:
    store = mstore.Store(scratch / "frozen")
    with mstore.Checkpointer(store, "run") as saver:
        saver.save(tensors)
        update(list(tensors.values())[-len(tensors) // 10 :])
        added = saver.save(tensors).result().bytes_added
    shutil.rmtree(store.path)
    title = "What a checkpoint adds, nine tenths frozen"
    return [row(title, [added / MIB], "the model", [size_of(tensors) / MIB], 8, unit="MiB")]


def training_step() -> Callable[[], None]:
    """Many short operations, so that it feels the GIL and the caches as well as the cores."""
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(4, 64, 128)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def slowdown_rows(tensors: Tensors, scratch: Path) -> Rows:
    """Every byte is new. Our save includes pruning and gc; DCP's old folder is removed while no clock runs."""
    store, folder, step = mstore.Store(scratch / "behind"), scratch / "dcp", training_step()

    def ours() -> Future[Any]:
        saver.save(tensors)
        return waiter.submit(saver.wait)

    def theirs() -> Future[Any]:
        return dcp.async_save(tensors, checkpoint_id=folder, no_dist=True)

    def train_beside(begin: Callable[[], Future[Any]]) -> dict[str, float]:
        update(list(tensors.values()))
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()
        prime(2 * size_of(tensors))
        step()
        before = [timed(step)[0] for _ in range(20)]
        stalled, saving = timed(begin)
        steps = [timed(step)[0]]
        while not saving.done():
            steps.append(timed(step)[0])
        saving.result()
        alone = mean(before + [timed(step)[0] for _ in range(20)])
        # Steps that seem to have gained are noise.
        return {"alone": alone, "step": mean(steps), "lost": stalled + len(steps) * max(mean(steps) - alone, 0)}

    rows, most_threads = [], torch.get_num_threads()
    with mstore.Checkpointer(store, "run", keep=1) as saver, ThreadPoolExecutor(1) as waiter:
        ours().result()
        # One thread is how a GPU is driven.
        for threads, where in (1, "on one thread"), (most_threads, "on all cores"):
            torch.set_num_threads(threads)
            trials = interleave({"mstore": lambda: train_beside(ours), "dcp": lambda: train_beside(theirs)})
            us, them = (
                {key: [trial[key] for trial in trials[way]] for key in trials[way][0]} for way in ("mstore", "dcp")
            )
            step_title = f"A training step {where}, with a save behind it"
            lost_title = f"Training time that a checkpoint costs {where}, with its stall"
            rows += [
                row(step_title, us["step"], "no save", us["alone"], None, others={"dcp.async_save": them["step"]}),
                row(lost_title, us["lost"], "dcp.async_save", them["lost"], None),
            ]
    shutil.rmtree(store.path)
    shutil.rmtree(folder, ignore_errors=True)
    return rows


def main() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    scratch = Path(sys.argv[1])
    tensors = tensors_of(large())
    rows = stall_rows(tensors, scratch) + frozen_rows(tensors, scratch) + slowdown_rows(tensors, scratch)
    del tensors
    rows += small_stall_rows(tensors_of(small()), scratch)
    print(json.dumps(rows + training_ranks.rows(scratch)))


if __name__ == "__main__":
    main()
