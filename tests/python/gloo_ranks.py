"""Real ranks over gloo on the loopback, forked from one process that has imported torch."""

import functools
import importlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import mstore

#: In place of the result of a rank that was killed.
KILLED = "killed"


def _import_slow_modules():
    for name in "distributed.fsdp", "distributed.tensor.parallel", "distributed.checkpoint.state_dict", "_dynamo":
        importlib.import_module(f"torch.{name}")
    importlib.import_module("mstore.distributed")


def _be_rank(folder, rank, count, environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("error", mstore.LossWarning)
    try:
        dist.init_process_group(
            "gloo", f"file://{folder}/meeting", rank=rank, world_size=count, timeout=timedelta(seconds=120)
        )
        outcome = True, function(*arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, f"{rank}.part").write_bytes(pickle.dumps(outcome))
    Path(folder, f"{rank}.part").rename(Path(folder, str(rank)))
    # gloo drops what it has yet to deliver when a process ends.
    time.sleep(600)


def _run(count, environment, function, arguments):
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("fork").Process
        ranks = [
            start(target=_be_rank, args=(folder, i, count, environment, function, arguments)) for i in range(count)
        ]
        outcomes, deadline = {}, time.monotonic() + 240
        try:
            for rank in ranks:
                rank.start()
            while len(outcomes) < count:
                assert time.monotonic() < deadline, f"only the ranks {list(outcomes)} have ended"
                time.sleep(0.01)
                for number, rank in enumerate(ranks):
                    if Path(folder, str(number)).exists():
                        succeeded, outcomes[number] = pickle.loads(Path(folder, str(number)).read_bytes())
                        assert succeeded, f"rank {number} failed:\n{outcomes[number]}"
                    elif not rank.is_alive():
                        outcomes[number] = KILLED
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        return [outcomes[number] for number in range(count)]


@functools.cache
def _parent():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_slow_modules)


def on_ranks(count, function, *arguments):
    """What a module's function returns on each of so many ranks."""
    return _parent().submit(_run, count, dict(os.environ), function, arguments).result()
