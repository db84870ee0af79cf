"""Models read straight from a remote or through a cache: in parts, in other processes, and by frameworks."""

import copy
import gc
import multiprocessing
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from remote_samples import MIB, bytes_read_by, noise, save_steps

import mstore

TREE = {"table": noise(12 * MIB, 1).reshape(-1, 4096), "head": noise(5000, 2), "step": 7}


@pytest.fixture
def remote(tmp_path):
    return mstore.Remote(tmp_path / "remote")


@pytest.fixture(params=["remote", "cache"])
def source(request, remote, tmp_path):
    return remote if request.param == "remote" else mstore.Cache(remote, tmp_path / "cache", max_bytes=1e9)


def test_a_remote_reads_only_what_is_used(store, remote):
    store.push(remote, store.save("m", TREE, metadata={"a": 1}, files={"note": b"text"}))

    def inspect():
        with remote.open("m") as model:
            assert (list(model), "head" in model, len(model)) == (["table", "head"], True, 2)
            assert (model.metadata, dict(model.files), model.info("table").nbytes) == (
                {"a": 1},
                {"note": b"text"},
                12 * MIB,
            )
            assert repr(model) == "<mstore.Model 'm:v1', 2 tensors>" and model.locate("head") is None
            np.testing.assert_array_equal(model["head"], TREE["head"])
        assert remote.load("m", select=["head", "step"]).keys() == {"head", "step"}
        assert remote.diff("m", "m").identical

    assert bytes_read_by(inspect) < MIB
    model = remote.open("m")
    assert (
        bytes_read_by(lambda: np.testing.assert_array_equal(model.rows("table", 600, 603), TREE["table"][600:603]))
        < 3 * MIB
    )
    assert bytes_read_by(model.prefetch) > 9 * MIB
    assert bytes_read_by(lambda: np.testing.assert_array_equal(model["table"], TREE["table"])) < MIB


@pytest.mark.parametrize("kind", ["file", "store", "remote"])
def test_rows_are_what_numpy_would_slice(store, remote, tmp_path, kind):
    grid = np.arange(60, dtype=np.int16).reshape(5, 3, 4)
    tree = {"grid": grid, "turned": grid.T, "backwards": grid[::-1], "line": np.arange(5), "scalar": np.zeros(())}
    tree |= {"repeated": np.broadcast_to(grid[0], (5, 3, 4)), "hollow": np.ones((5, 0))}
    mstore.save_file(tree, tmp_path / "m.mstore")
    store.push(remote, store.save("m", tree))
    model = {"file": mstore.open_file(tmp_path / "m.mstore"), "store": store.open("m"), "remote": remote.open("m")}[
        kind
    ]
    for name in tree.keys() - {"scalar"}:
        for begin, end in (0, 4), (1, np.int64(3)), (2, 2), (3, 4):
            np.testing.assert_array_equal(model.rows(name, begin, end), tree[name][begin:end], strict=True)
    for name, begin, end in ("grid", -1, 2), ("grid", 3, 2), ("grid", 0, 6), ("scalar", 0, 1), ("grid", 0, 1 << 70):
        with pytest.raises(mstore.ArgumentError):
            model.rows(name, begin, end)
    with pytest.raises(mstore.NotFoundError):
        model.rows("absent", 0, 1)
    part = weakref.ref(model.rows("grid", 1, 2))
    gc.collect()
    assert part() is None


def test_writes_reach_no_other_load_and_ties_hold(store, remote, source):
    weight = np.arange(9999.0)
    store.push(remote, store.save("m", {"a": weight, "b": weight, "part": weight[5:9]}))
    tree = source.load("m")
    tree["a"][5] = -1
    assert (tree["b"] is tree["a"], tree["part"][0], source.load("m")["a"][5]) == (True, -1, 5)
    assert not source.load("m", mode="readonly", verify=True)["a"].flags.writeable


def test_a_version_that_has_gone_is_not_taken_for_a_missing_name(store, remote):
    store.push(remote, store.save("m", {"used": noise(9999, 1), "unused": noise(9999, 2)}, files={"f": b"text"}))
    model = remote.open("m")
    used = model.get("used")
    remote.remove("m", all=True)
    remote.gc(grace=0)
    assert (model.get("absent", 5), model.files.get("absent")) == (5, None)
    np.testing.assert_array_equal(model["used"], used)
    for look_up in lambda: model.get("unused"), lambda: model.files.get("f"):
        with pytest.raises(mstore.NotFoundError, match="removed"):
            look_up()


def test_a_remote_exports_and_feeds_a_save(store, remote, tmp_path):
    tensors = {"a": noise(5000, 1), "b": np.ones((2, 3), np.float32)}
    version = store.save("m", tensors)
    store.push(remote, version)
    (out := tmp_path / "out").mkdir()
    assert remote.export_model("m", out / "m.safetensors") == [str(path) for path in out.iterdir()]
    np.testing.assert_equal(safetensors.numpy.load_file(out / "m.safetensors"), tensors)
    assert store.save("again", remote.open("m")).id == store.derive("m", tensors=remote.open("m")).id == version.id


def test_remotes_and_caches_are_values(store, remote, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MSTORE_CACHE", str(tmp_path / "caches"))
    assert remote == mstore.Remote("remote") == mstore.Remote(remote) != mstore.Store(remote.location)
    caches = [
        mstore.Cache("remote", "cache", max_bytes=5, offline=True),
        mstore.Cache(remote, "cache"),
        mstore.Cache(remote),
    ]
    assert (caches[0].remote, caches[0].path, caches[0].max_bytes) == (remote, str(tmp_path / "cache"), 5)
    assert Path(caches[2].path).parent == tmp_path / "caches"
    assert len({remote, store, *caches}) == 5
    for place in remote, *caches:
        assert {place} == {pickle.loads(pickle.dumps(place)), copy.deepcopy(place), eval(repr(place))}
    assert list(tmp_path.iterdir()) == []


def test_a_pickled_model_reopens_the_same_bytes(store, remote, source):
    first, second = save_steps(store, 2)
    store.push(remote, first)
    pickled = pickle.dumps([source.open("m", mode="readonly"), source.resolve("m")])
    assert b"mstore._" not in pickled and len(pickled) < 999
    store.push(remote, second)
    script = """
import pickle, sys
model, version = pickle.load(sys.stdin.buffer)
print(model.tree()["step"], version.metadata, model["w"].flags.writeable)
"""
    assert subprocess.check_output([sys.executable, "-c", script], input=pickled) == b"1 {'step': 1} False\n"

    store.push(remote, store.save("m", store.load(first), metadata=first.metadata))
    remote.remove(first)
    model = pickle.loads(pickle.dumps(pickle.loads(pickled)[0]))
    assert model.id == first.id and model.version.metadata == {"step": 1}


def test_threads_and_forked_children_share_a_model(store, remote, source):
    tree = {f"t{i}": noise(50_000, i) for i in range(8)}
    store.push(remote, store.save("m", tree))
    model = source.open("m")

    def check(name):
        np.testing.assert_array_equal(model[name], tree[name])
        np.testing.assert_array_equal(source.load("m", select=name)[name], tree[name])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, ["t0", "t1", "t2", "t3"] * 2))
    children = [multiprocessing.get_context("fork").Process(target=check, args=[name]) for name in ("t0", "t5", "t6")]
    for child in children:
        child.start()
    check("t5")
    for child in children:
        child.join(120)
        child.kill()
    assert [child.exitcode for child in children] == [0, 0, 0]


def test_a_cache_maps_and_needs_no_remote_for_what_is_pinned(store, remote, tmp_path):
    store.push(remote, save_steps(store, 2))
    cache = mstore.Cache(remote, tmp_path / "cache")
    model = cache.open("m:v1")
    assert Path(model.locate("w")[0]).is_relative_to(cache.path)
    assert cache.resolve("m").metadata == {"step": 2}
    Path(remote.location).rename(tmp_path / "elsewhere")
    for ref in "m:v1", model.version, f"m@{model.id}", f"m@{store.seal('m:v1')}":
        assert cache.load(ref)["step"] == cache.resolve(ref).metadata["step"] == 1
    with pytest.raises(mstore.Error, match="offline"):
        mstore.Cache(remote, cache.path, offline=True).load("m:v2")
