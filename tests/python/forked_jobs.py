"""Jobs of one or more ranks, forked so that none imports a framework again, and killed for real."""

import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch

KILLED = "killed"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at(owner, name, call=1, *, after=False):
    """In a job: kills it at that call of a function."""
    original, calls = getattr(owner, name), []

    def fatal(*arguments, **options):
        calls.append(None)
        if len(calls) == call and not after:
            die()
        result = original(*arguments, **options)
        if len(calls) == call:
            die()
        return result

    setattr(owner, name, fatal)


def _rank(work, rank, count, meeting, pipe):
    # A collection would copy every page of the parent's modules.
    gc.freeze()
    torch.set_num_threads(1)
    if count > 1:
        sizes = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        os.environ.update({name: str(value) for name, value in (sizes | place).items()})
        # Through a file, since torch's own server would listen on every address.
        torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=count)
    try:
        outcome = True, work()
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(outcome))
    # The others may still be reading from this one.
    time.sleep(600)


def run(work, ranks=1):
    """What each rank's `work()` returns, or KILLED if one is killed; the others then are too, as by a launcher."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(ranks)]
    with tempfile.TemporaryDirectory() as scratch:
        processes = [
            context.Process(target=_rank, args=(work, rank, ranks, f"{scratch}/group", sender))
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for process in processes:
                process.start()
            results = {}
            while len(results) < ranks:
                ready = wait([reader for reader, _ in pipes] + [process.sentinel for process in processes], 300)
                assert ready, "the job hangs"
                if dead := [process for process in processes if process.sentinel in ready]:
                    dead[0].join()
                    assert dead[0].exitcode == -signal.SIGKILL
                    return KILLED
                for reader in ready:
                    passed, results[reader] = pickle.loads(reader.recv_bytes())
                    if not passed and wait([process.sentinel for process in processes], 1):
                        # It has only noticed that another was killed.
                        del results[reader]
                    else:
                        assert passed, results[reader]
            return [results[reader] for reader, _ in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()


def same(one, other):
    """Bit for bit."""
    if isinstance(one, torch.Tensor):
        return one.dtype == other.dtype and torch.equal(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    return one == other
