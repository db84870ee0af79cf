"""Open models, files and writers."""

import concurrent.futures
import fcntl
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import mstore


@pytest.fixture
def saved(store):
    tree = {"w": np.arange(6.0).reshape(2, 3), "nested": {"b": torch.ones(2)}, "step": 4}
    return store.save(
        "org/model", tree, metadata={"loss": 0.5}, files={"config.json": b"{}", "a/b": b""}, tags=["best"]
    )


def test_a_model_is_a_read_only_mapping(store, saved):
    with store.open("org/model:best") as model:
        assert (list(model), len(model), "w" in model, "step" in model, 3 in model) == (
            ["w", "nested/b"],
            2,
            True,
            False,
            False,
        )
        assert (model.id, model.version, model.metadata) == (saved.id, saved, {"loss": 0.5})
        assert model.files == {"a/b": b"", "config.json": b"{}"}
        assert model.get("absent") is None
        column = model["w"][:, 1:2]
        with pytest.raises(KeyError, match="did you mean 'nested/b'"):
            model["nested.b"]
    assert column.tolist() == [[1], [4]]
    with pytest.raises(mstore.ArgumentError, match="closed"):
        model["w"]


def test_look_ups_alias_within_one_open_only(store, saved):
    first, second = store.open(saved), store.open(saved)
    first["nested/b"].mul_(5)
    first.evict()
    first.prefetch()
    assert first.tree()["nested"]["b"].tolist() == [5, 5]
    assert second["nested/b"].tolist() == store.load(saved, verify=True)["nested"]["b"].tolist() == [1, 1]


def test_a_changed_view_is_saved_with_its_change(store, saved):
    tree = store.load(saved)
    tree["w"][0, 0] = 42
    assert store.load(store.save("again", tree))["w"][0, 0] == 42


def test_read_only_mode_is_for_numpy(store, saved):
    assert not store.load(saved, mode="readonly", framework="np")["w"].flags.writeable
    with pytest.raises(mstore.UnsupportedError, match="private"):
        store.load(saved, mode="readonly")


def test_copy_mode_maps_nothing_and_turns_a_fault_into_an_error(tmp_path):
    path = tmp_path / "m.mstore"
    mstore.save_file({"a": np.ones(10**6), "b": np.full(10**6, 2.0)}, path)
    model = mstore.open_file(path, mode="copy")
    first = model["a"]
    assert str(path) not in Path("/proc/self/maps").read_text()
    os.truncate(path, 100)
    assert first.sum() == 10**6
    for _ in range(2):
        with pytest.raises(mstore.CorruptError, match="cut short"):
            model["b"]


@pytest.mark.parametrize("option", [{"mode": "rw"}, {"framework": "tensorflow"}, {"select": []}])
def test_a_bad_option_is_named(store, saved, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        store.load(saved, **option)


def test_locate_gives_the_bytes(store, saved):
    path, offset, length = store.open(saved).locate("w")
    assert offset % 64 == 0
    assert Path(path).read_bytes()[offset : offset + length] == np.arange(6.0).tobytes()


def test_saving_over_a_loaded_file_keeps_old_views_and_the_mode(tmp_path):
    path = tmp_path / "m.mstore"
    mstore.save_file({"x": np.zeros(10**5)}, path)
    path.chmod(0o640)
    old = mstore.load_file(path)
    mstore.save_file({"x": old["x"] + 1, "old": old["x"]}, path)
    assert (old["x"].sum(), mstore.load_file(path)["x"].sum()) == (0, 10**5)
    assert (path.stat().st_mode & 0o777, os.listdir(tmp_path)) == (0o640, ["m.mstore"])


def test_a_file_and_a_store_give_one_id(store, saved, tmp_path):
    with store.open(saved) as model:
        assert mstore.save_file(model.tree(), tmp_path / "m.mstore", model.metadata, files=model.files) == saved.id
    assert store.import_model(tmp_path / "m.mstore", "again").id == saved.id
    store.export_model(saved, tmp_path / "exported.mstore")
    assert (tmp_path / "exported.mstore").read_bytes() == (tmp_path / "m.mstore").read_bytes()


def test_a_file_less_its_last_byte_is_refused_with_both_sizes(tmp_path):
    path = tmp_path / "m.mstore"
    mstore.save_file({"x": np.ones(100)}, path)
    size = path.stat().st_size
    os.truncate(path, size - 1)
    with pytest.raises(mstore.CorruptError, match=rf"m\.mstore.* {size - 1} .* {size}"):
        mstore.open_file(path)


def test_a_failed_system_call_is_an_os_error_with_its_path(tmp_path):
    for call in (mstore.load_file, lambda path: mstore.save_file({}, path)):
        with pytest.raises(FileNotFoundError) as caught:
            call(tmp_path / "absent" / "m.mstore")
        assert caught.value.filename == str(tmp_path / "absent" / "m.mstore")


def test_a_path_need_not_be_utf8(tmp_path):
    path = os.fsencode(tmp_path) + b"/sp ace\xff"
    mstore.Store(path).save("m", [np.ones(1)])
    assert os.fsencode(mstore.Store(path).open("m").locate("0")[0]).startswith(path)


def first_value(model):
    return model.id, model["w"][0, 1]


def test_a_spawned_worker_reopens_the_same_bytes(store, saved):
    model = store.open("org/model")
    store.save("org/model", {"w": np.zeros((2, 2))})
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(first_value, (model,)) == (saved.id, 1)
    assert len(pickle.dumps(model)) < 1000
    assert pickle.loads(pickle.dumps((store, saved))) == (store, saved)


def test_a_pickled_file_notices_that_it_was_replaced(tmp_path):
    mstore.save_file([np.ones(1)], tmp_path / "m.mstore")
    pickled = pickle.dumps(mstore.open_file(tmp_path / "m.mstore"))
    assert pickle.loads(pickled)["0"] == 1
    mstore.save_file([np.zeros(1)], tmp_path / "m.mstore")
    with pytest.raises(mstore.ConflictError, match="replaced"):
        pickle.loads(pickled)


def test_threads_share_a_store_and_a_model(store, saved):
    model = store.open(saved)

    def work(i):
        return store.save("threads", [np.full(1000, i)]).number, model["w"].ctypes.data

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        numbers, addresses = zip(*pool.map(work, range(24)), strict=True)
    assert (sorted(numbers), len(set(addresses))) == (list(range(1, 25)), 1)


def test_a_writer_consumes_each_tensor_and_never_ties(store):
    buffer = np.empty(10**6)
    with store.writer("m", metadata={"k": 1}, tags="new") as writer:
        for i in range(3):
            buffer[:] = i
            writer.add(f"t{i}", buffer)
        for name, value in (("t0", buffer), ("bad", object())):
            with pytest.raises(mstore.Error, match=name):
                writer.add(name, value)
        assert store.names() == []
    expected = {f"t{i}": np.full(10**6, float(i)) for i in range(3)}
    assert writer.version.id == store.save("same", expected, metadata={"k": 1}).id
    assert store.load("m:new")["t1"].sum() == 10**6


def test_a_writer_left_by_an_exception_leaves_nothing(store):
    with pytest.raises(ZeroDivisionError), store.writer("m") as writer:
        writer.add("x", np.arange(10**6))
        writer.add("y", 1 / 0)
    assert (store.names(), os.listdir(f"{store.path}/tmp"), os.listdir(f"{store.path}/arena")) == ([], [], [])


ENDLESS_SAVE = """
import signal, sys, numpy as np, mstore
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
endless = np.broadcast_to(np.arange(1 << 19, dtype=">u8"), (1 << 20, 1 << 19))
with mstore.progress(lambda progress: print(flush=True)):
    mstore.Store().save("m", endless) if len(sys.argv) == 1 else mstore.save_file(endless, sys.argv[1])
"""


def stop_a_save(how, *path):
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS_SAVE, *path], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.send_signal(how)
        return child.communicate(timeout=60)[1]


def test_ctrl_c_stops_a_long_save_cleanly(store, saved):
    assert b"KeyboardInterrupt" in stop_a_save(signal.SIGINT)
    assert (store.names(), os.listdir(f"{store.path}/tmp")) == (["org/model"], [])


def test_the_next_save_clears_away_a_killed_one(tmp_path):
    path = tmp_path / "m.mstore"
    mstore.save_file("first", path)
    stop_a_save(signal.SIGKILL, path)
    assert (mstore.load_file(path), len(os.listdir(tmp_path))) == ("first", 2)
    mstore.save_file("third", path)
    assert os.listdir(tmp_path) == ["m.mstore"]


def test_other_threads_run_during_a_long_call(store):
    """The save waits for a lock that only this thread can release."""
    store.save("m", 1)
    waiting = threading.Event()

    def save():
        with mstore.progress(lambda progress: waiting.set()):
            return store.save("m", 2)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with open(f"{store.path}/locks/store") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            saving = pool.submit(save)
            assert waiting.wait(60)
            assert not saving.done()
        assert saving.result().number == 2
