"""Background saves into a store: snapshots, failures, rivals, exits, forks and kills."""

import concurrent.futures
import contextlib
import errno
import fcntl
import os
import pickle
import resource
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from remote_samples import MIB, noise
from store_visitor import fingerprint
from test_checkpoint import Run

import mstore


@contextlib.contextmanager
def held(store):
    """No commit begins meanwhile, as during a gc."""
    if not store.names():
        store.save("other", {})
    with open(f"{store.path}/locks/store") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def numbers(store, name="run"):
    return [version.number for version in store.log(name)]


def script(code):
    preamble = "import os, signal, sys, numpy as np, mstore\nstore = mstore.Store()\n"
    return [sys.executable, "-c", preamble + textwrap.dedent(code)]


def run(code):
    return subprocess.run(script(code), capture_output=True, text=True, check=False, timeout=120)


def awkward_tree():
    flat, grid = noise(5 * MIB, 1), torch.arange(600_000.0).reshape(600, 1000)
    return {
        "flat": flat,
        "tied": flat,
        "view": flat[8:72].reshape(8, 8).T,
        # End to end in a buffer, these would be taken for one storage.
        "separate": [noise(MIB, seed) for seed in range(2, 5)],
        "neighbours": list(torch.arange(12).chunk(3)),
        "gathered": grid[:, ::3],
        "interleaved": [grid[:9, 1::3], grid[:9, 1:3]],
        "swapped": np.arange(9, dtype=">i4"),
        "sparse": torch.eye(3).to_sparse(),
        "parameter": torch.nn.Parameter(torch.ones(3)),
        "step": torch.tensor(7.0),
        "empty": np.ones(0),
        "plain": [1, 2.5, "x", b"y", None],
    }


def test_the_version_is_the_one_that_a_plain_save_gives(store):
    tree, attached = awkward_tree(), {"metadata": {"step": 1}, "files": {"a/b": b"c" * 70_000, "empty": b""}}
    attached["graph"] = mstore.Graph([mstore.GraphNode("null", "flat")], [(0, 0)])
    plain = store.save("plain", tree, **attached)
    with mstore.Checkpointer(store, "run") as saver:
        future = saver.save(tree, tags="first", **attached)
    assert isinstance(future, concurrent.futures.Future) and future.done()
    version = future.result()
    assert (version.ref, version.id, version.tags, version.bytes_added) == ("run:v1", plain.id, ("first",), 0)
    assert version.metadata == {"step": 1} and version == store.resolve("run")
    loaded = store.load(version)
    assert np.shares_memory(loaded["flat"], loaded["tied"]) and np.shares_memory(loaded["flat"], loaded["view"])


def test_a_torch_without_dlpacks_functions_gives_the_same_version(store, monkeypatch):
    grid = torch.arange(24.0).reshape(4, 6)
    tree = awkward_tree() | {
        "views": [
            grid,
            grid[1:, 2:],
            grid.T,
            grid[2, 3],
            grid[:1],
            grid[4:],
            grid[0].expand(3, 6),
            grid.view(torch.int8),
        ],
        "lazy": [torch.ones(3, dtype=torch.cfloat).conj(), torch.ones(3, dtype=torch.cfloat).conj().imag],
        "types": [torch.ones(2, 2).to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.float8_e4m3fn)],
        "packed": torch.ones(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    }
    quick = store.save("run", tree)
    assert hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    assert store.save("run", tree).id == quick.id


def test_all_may_change_as_soon_as_save_returns(store, tmp_path):
    tree, metadata, note = awkward_tree(), {"losses": [1.0]}, bytearray(b"before")
    expected = mstore.Store(tmp_path / "plain").save("run", tree, metadata=metadata, files={"note": note})
    with mstore.Checkpointer(store, "run") as saver, held(store):
        future = saver.save(tree, metadata=metadata, files={"note": note})
        for array in (tree["flat"], tree["gathered"], tree["swapped"], tree["step"], *tree["separate"]):
            array += 1
        tree["plain"].append(2)
        metadata["losses"].append(2.0)
        note[:] = b"after"
        tree.clear()
        assert not future.done() and not future.cancel()
    assert future.result().id == expected.id and store.verify()


def test_shared_memory_and_loaded_tensors_are_copied_too(store):
    """A forked snapshot would see the later values of the first, and the second maps a version that is pruned."""
    tree = {"shared": torch.zeros(MIB).share_memory_(), **store.load(store.save("run", {"mapped": torch.zeros(MIB)}))}
    with mstore.Checkpointer(store, "run", keep=1) as saver:
        for step in range(3):
            with held(store):
                future = saver.save(tree)
                for tensor in tree.values():
                    tensor += 1
            saver.wait()
            assert [tensor.unique().tolist() for tensor in store.load(future.result()).values()] == [[step]] * 2


def test_a_second_save_waits_for_the_buffer(store):
    with mstore.Checkpointer(store, "run") as saver, concurrent.futures.ThreadPoolExecutor() as pool:
        with held(store):
            first = saver.save([noise(MIB, 1)])
            second = pool.submit(saver.save, [noise(MIB, 2)])
            assert not concurrent.futures.wait([first, second], timeout=0.2).done
        for seed, future in (1, first), (2, second.result()):
            assert fingerprint(store.load(future.result())) == fingerprint([noise(MIB, seed)])


def test_the_buffer_is_kept_even_across_a_fork(store):
    tree = [noise(64 * MIB, 1)]
    with mstore.Checkpointer(store, "run") as saver:
        saver.save(tree).result()
        if (child := os.fork()) == 0:
            time.sleep(120)
            os._exit(0)
        try:
            with held(store):
                before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                saver.save(tree)
                faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    assert faults < 64 * MIB // resource.getpagesize() // 8


def test_a_tree_may_grow_and_shrink(store):
    with mstore.Checkpointer(store, "run") as saver:
        saves = [(tree, saver.save(tree)) for tree in ({}, [noise(9, 1)], [noise(7 * MIB, 2)], [noise(MIB, 3)])]
    assert all(fingerprint(store.load(future.result())) == fingerprint(tree) for tree, future in saves)


def test_keep_prunes_and_frees_but_spares_tags_and_what_is_frozen(store):
    frozen = noise(9 * MIB, 0)
    with mstore.Checkpointer(store, "run", keep=2) as saver:
        for step in range(1, 8):
            version = saver.save([frozen, noise(MIB, step)], tags=["best"] if step <= 3 else []).result()
            assert version.bytes_added == (MIB if step > 1 else 10 * MIB)
        assert saver.wait() and numbers(store) == [7, 6, 3]
        assert store.gc(dry_run=True).freed_bytes == 0 and store.verify()


def test_a_busy_store_only_puts_gc_off(store):
    with mstore.Checkpointer(store, "run", keep=1) as saver:
        with store.writer("other"):
            for step in range(3):
                saver.save([noise(MIB, step)])
            saver.wait()
        assert numbers(store) == [3] and store.gc(dry_run=True).freed_bytes > 2 * MIB
    assert store.gc(dry_run=True).freed_bytes == 0


def test_a_resumed_run_equals_an_unbroken_one(store):
    straight = Run(1, "cosine")
    with mstore.Checkpointer(store, "run", keep=1) as saver:
        assert saver.latest() is None and not os.path.exists(store.path)
        for _ in range(3):
            straight.train(1)
            saver.save(straight.checkpoint())
        losses = straight.train(4)
    resumed = Run(2, "cosine")
    with mstore.Checkpointer(store, "run", keep=1) as saver:
        resumed.resume(store.load(saver.latest()), torch.nn.Module.load_state_dict)
        saver.save({})
        saver.wait()
        assert resumed.train(4) == losses and numbers(store) == [4]


def test_mistakes_are_refused_at_once_and_cost_nothing(store, tmp_path):
    for arguments, options, complaint in [
        ((store.path, "run"), {}, "must be a mstore.Store"),
        ((mstore.Remote(tmp_path), "run"), {}, "save into a store"),
        ((store, "a:b"), {}, "a:b"),
        ((store, "run"), {"keep": 0}, "give 1 or more"),
        ((store, "run"), {"keep": -1}, "negative"),
        ((store, "run"), {"keep": "3"}, "whole number"),
    ]:
        with pytest.raises(mstore.ArgumentError, match=complaint):
            mstore.Checkpointer(*arguments, **options)
    with mstore.Checkpointer(store, "run") as saver:
        with pytest.raises(mstore.UnsupportedError, match="bad"):
            saver.save({"bad": lambda: 0})
        with pytest.raises(mstore.ArgumentError, match="v1"):
            saver.save({}, tags="v1")
        with pytest.raises(mstore.ArgumentError, match="relative"):
            saver.save({}, files={"../a": b""})
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(saver)
        assert saver.save({}).result().number == 1
    saver.close()
    for call in saver.latest, lambda: saver.save({}):
        with pytest.raises(mstore.ArgumentError, match="is closed"):
            call()


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("call", [lambda s: s.save({}), lambda s: s.wait(), lambda s: s.latest(), lambda s: s.close()])
def test_a_failure_is_raised_once_by_the_next_call(store, call):
    with mstore.Checkpointer(store, "run", keep=1) as saver:
        saver.save([1]).result()
        with full_disk():
            assert saver.save([noise(3 * MIB, 1)]).exception().errno == errno.EFBIG
        with pytest.raises(OSError, match="too large"):
            call(saver)
        assert store.load("run") == [1] and saver.wait()


def test_saving_goes_on_after_a_failure(store):
    with mstore.Checkpointer(store, "run") as saver:
        with full_disk(), pytest.raises(OSError, match="too large"):
            saver.save([noise(3 * MIB, 1)])
            saver.wait()
        assert saver.save([noise(3 * MIB, 1)]).result().number == 1


def test_the_jobs_own_exception_is_not_hidden(store):
    saver = mstore.Checkpointer(store, "run")
    store.save("run", {})
    with pytest.warns(mstore.LossWarning, match="another job"), pytest.raises(ZeroDivisionError), saver:
        saver.save({})
        raise ZeroDivisionError


def test_a_rivals_version_is_a_conflict_until_latest_accepts_it(store):
    with mstore.Checkpointer(store, "run", keep=1) as first, mstore.Checkpointer(store, "run", keep=1) as second:
        first.save([1]).result()
        for _ in range(2):
            second.save([2])
            with pytest.raises(mstore.ConflictError, match="another job has saved v1"):
                second.wait()
        assert first.save([3]).result() == second.latest()
        assert second.save([4]).result().number == 3


def test_a_job_that_has_lost_its_name_prunes_nothing(store):
    with pytest.raises(mstore.ConflictError), mstore.Checkpointer(store, "run", keep=1) as saver:
        saver.save([1]).result()
        store.save("run", [2])
        store.save("run", [3])
        saver.save([4])
    assert numbers(store) == [3, 2, 1]


def test_a_killed_jobs_data_loaders_do_not_keep_its_name(store):
    code = """
        saver = mstore.Checkpointer(store, "run")
        saver.save([1]).result()
        if os.fork() == 0:
            print(flush=True)
            sys.stdin.read()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with subprocess.Popen(script(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() and job.wait() == -signal.SIGKILL
        with mstore.Checkpointer(store, "run") as saver:
            assert saver.save([2]).result().number == 2


def test_a_second_process_is_refused_even_if_it_resumes(store):
    rival = """
        with mstore.Checkpointer(store, "run") as saver:
            saver.latest()
            saver.save(["rival"])
    """
    with mstore.Checkpointer(store, "run") as saver:
        saver.save([1]).result()
        store.gc()
        done = run(rival)
        assert done.returncode == 1 and "ConflictError: another job is saving" in done.stderr
        assert saver.save([2]).result().number == 2
    assert run(rival).returncode == 0 and store.load("run") == ["rival"]


def test_the_job_may_remove_its_own_versions(store):
    with mstore.Checkpointer(store, "run") as saver:
        store.remove(saver.save([1]).result())
        saver.save([2])
        store.remove(saver.save([3]).result())
        saver.save([4])
    assert numbers(store) == [4, 2]


def test_callbacks_run_in_order_before_wait_returns_and_may_call_back(store):
    order = []

    def note(future):
        time.sleep(0.05 if future.result().number == 1 else 0)
        saver.wait()
        order.append(future.result().number)

    with mstore.Checkpointer(store, "run") as saver:
        with held(store):
            saver.save([0]).add_done_callback(note)
        saver.save([1]).result()
        assert order == [1]
        with held(store):
            saver.save([2]).add_done_callback(note)
        saver.wait()
        assert order == [1, 3]


def test_the_work_needs_no_gil(store):
    done = run("""
        saver = mstore.Checkpointer(store, "run", keep=1)
        saver.save([np.ones(9)], files={"a": b"b"}).result()
        saver.save([np.arange(1 << 20)], files={"a": b"c"})
        import ctypes
        # PyDLL keeps the GIL.
        status = ctypes.PyDLL(None).system(b"timeout 60 sh -c 'while mstore inspect run:v1; do sleep 0.05; done'")
        os._exit(bool(status))
    """)
    assert done.returncode == 0 and numbers(store) == [2]


def test_a_signal_handler_may_save_while_a_save_waits(store):
    class PreemptedError(Exception):
        pass

    def on_signal(*_):
        gate.close()
        saver.save(["last"])
        raise PreemptedError

    previous = signal.signal(signal.SIGUSR1, on_signal)
    try:
        with pytest.raises(PreemptedError), mstore.Checkpointer(store, "run") as saver, contextlib.ExitStack() as gate:
            gate.enter_context(held(store))
            saver.save(["first"])
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1]).start()
            saver.save(["interrupted"])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert [store.load(version) for version in store.log("run")] == [["last"], ["first"]]


def test_an_interrupted_close_gives_up(store):
    def interrupt(progress):
        raise KeyboardInterrupt

    saver = mstore.Checkpointer(store, "run")
    with held(store):
        future = saver.save([1])
        with pytest.raises(KeyboardInterrupt), mstore.progress(interrupt):
            saver.close()
    assert "was stopped" in str(future.exception()) and store.names() == ["other"]


ENDINGS = {
    "exit": "saver = work()",
    "drop": "work()",
    "exit handler": "import atexit; atexit.register(lambda: work().close() if WORKS else work())",
    "forked worker": """
import multiprocessing
kept = []
worker = multiprocessing.get_context("fork").Process(target=lambda: kept.append(work()))
worker.start(); worker.join(); sys.exit(worker.exitcode)
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("works", [True, False])
def test_an_exit_waits_and_tells_of_a_failure(store, tmp_path, ending, works):
    done = run(f"""
WORKS = {works}
def work():
    saver = mstore.Checkpointer(store, "run", remote={str(tmp_path / "remote")!r})
    WORKS or store.save("run", [])
    saver.save([np.arange(1 << 19)])
    return saver
{ENDINGS[ending]}
""")
    if works:
        assert (done.returncode, done.stderr) == (0, "")
        assert mstore.Remote(tmp_path / "remote").load("run")[0][-1] == (1 << 19) - 1
    else:
        assert done.returncode == 1 and "ConflictError: another job has saved v1" in done.stderr


def test_a_failure_that_was_seen_does_not_fail_the_process(store):
    done = run("""
        saver = mstore.Checkpointer(store, "run")
        store.save("run", [])
        assert isinstance(saver.save([]).exception(), mstore.ConflictError)
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_forked_child_leaves_its_parents_save_alone(store):
    done = run("""
        import warnings; warnings.simplefilter("ignore", DeprecationWarning)
        with mstore.Checkpointer(store, "run", keep=1) as saver:
            for step in range(6):
                saver.save([np.full(1 << 20, step)])
                if os.fork() == 0:
                    try:
                        saver.save([])
                    except mstore.ConflictError as error:
                        print("forked" in str(error))
                    mstore.Checkpointer(store, f"child{step}").save([step])
                    sys.exit()
                assert os.wait()[1] == 0
    """)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "True\n" * 6)
    assert numbers(store) == [6] and len(store.names()) == 7 and store.verify()


def test_a_job_that_is_killed_in_a_save_resumes_from_a_whole_checkpoint(store, tmp_path):
    remote, staging = mstore.Remote(tmp_path / "remote"), Path(store.path, "tmp")
    code = f"""
        saver = mstore.Checkpointer(store, "run", keep=1, remote={remote.location!r})
        last = saver.latest()
        tree = store.load(last) if last else [np.arange(1 << 18) + (i << 20) for i in range(4)]
        for step in range(last.metadata["step"] + 1 if last else 1, 1000):
            for array in tree:
                array += 1
            saver.save(tree, metadata={{"step": step}}).add_done_callback(lambda _: print(flush=True))
    """
    for _ in range(3):
        with subprocess.Popen(script(code), stdout=subprocess.PIPE) as job:
            try:
                assert job.stdout.readline()
                while job.poll() is None and not any(staging.iterdir()):
                    pass
            finally:
                job.kill()
        assert job.returncode == -signal.SIGKILL
    with mstore.Checkpointer(store, "run", keep=1, remote=remote) as saver:
        last = saver.latest()
        step = last.metadata["step"]
        assert step >= 3 and [array[0] for array in store.load(last)] == [(i << 20) + step for i in range(4)]
        saver.save({}, metadata={"step": step + 1})
    assert [version.metadata["step"] for version in remote.log("run")] == list(range(step + 1, 0, -1))
    assert numbers(store) == [step + 1] and not any(staging.iterdir()) and store.verify() and remote.verify()
