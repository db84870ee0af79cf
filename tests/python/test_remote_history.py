"""Tags, seals, pruning and watching, which a store and a remote do alike; and a remote's upkeep."""

import contextlib
import itertools
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from remote_samples import MIB, noise, numbers, save_steps, steps, tags

import mstore


@pytest.fixture
def remote(tmp_path):
    return mstore.Remote(tmp_path / "remote")


@pytest.fixture(params=["store", "remote"])
def place(request, store):
    """It holds five versions of "m"."""
    versions = save_steps(store, 5)
    if request.param == "store":
        return store
    remote = request.getfixturevalue("remote")
    store.push(remote, versions)
    return remote


def test_promote_remembers_and_rollback_undoes(place):
    for number in range(1, 6):
        assert "live" in place.promote(f"m:v{number}", "live").tags
    place.promote("m:v5", "live")
    assert tags(place) == {"live": 5, "live~1": 4, "live~2": 3, "live~3": 2}
    assert place.load("m:live~2")["step"] == 3
    assert [place.rollback("m", "live").number for _ in range(3)] == [4, 3, 2]
    with pytest.raises(mstore.NotFoundError, match="live"):
        place.rollback("m", "live")
    assert tags(place) == {"live": 2}
    for number in 3, 4:
        place.promote(f"m:v{number}", "live", keep=1)
    assert tags(place) == {"live": 4, "live~1": 3}


@pytest.mark.parametrize("verb", ["tag", "promote"])
def test_a_tag_moves_only_from_the_expected_holder(place, verb):
    move = getattr(place, verb)
    first = move("m:v1", "live", expect=False)
    second = move("m:v2", "live", expect=first)
    for tag, stale in ("live", False), ("live", first), ("other", second):
        with pytest.raises(mstore.ConflictError):
            move("m:v3", tag, expect=stale)
    assert place.resolve("m:live") == second
    place.untag("m", "live")
    assert "live" not in tags(place)


def test_prune_spares_the_young_and_the_tagged(place):
    place.tag("m:v2", "kept")
    for age in timedelta(hours=1), 3600, np.float32(3600), float("inf"):
        assert place.prune("m", keep=1, older_than=age) == []
    doomed = place.prune("m", keep=2, older_than=0, dry_run=True)
    assert (numbers(doomed), doomed[0].metadata, len(place.log("m"))) == ([3, 1], {"step": 3}, 5)
    assert place.prune("m", keep=2) == doomed
    assert steps(place) == {2: 2, 4: 4, 5: 5}
    for age in -1, timedelta(days=-1), float("nan"), "7d", True, datetime.now():
        with pytest.raises(mstore.ArgumentError, match="'older_than' must"):
            place.prune("m", keep=1, older_than=age)
    assert numbers(place.remove("m", all=True)) == [5, 4, 2] and place.names() == []


def test_a_seal_pins_one_model(place, store):
    seal = place.seal("m:v2")
    assert re.fullmatch("sha256:[0-9a-f]{64}", seal) and seal == store.seal("m:v2") != place.seal("m:v3")
    assert place.load(f"m@{seal}")["step"] == 2
    place.remove("m:v2")
    with pytest.raises(mstore.NotFoundError):
        place.load(f"m@{seal}")
    with pytest.raises(mstore.ArgumentError):
        place.resolve(f"m@{seal[:-1]}")


def test_diff_and_verify(place):
    report = place.diff("m:v1", "m:v2", sizes=True)
    assert (report.changed, report.values.changed, report.sizes[0].elements) == (["w"], ["step"], 999)
    assert place.verify().checked_bytes == 5 * place.verify("m").checked_bytes == 5 * 999


def test_verify_names_what_a_damaged_pack_held(store, remote):
    store.push(remote, store.save("m", {"w": noise(MIB, 1)}))
    pack = max(Path(remote.location).rglob("*"), key=lambda path: path.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[MIB // 2] ^= 1
    pack.chmod(0o600)
    pack.write_bytes(data)
    assert [(damage.tensor, damage.versions) for damage in remote.verify().damaged] == [("w", ["m:v1"])]
    with pytest.raises(mstore.CorruptError):
        remote.load("m")


def test_gc_frees_a_remote_after_the_grace(store, remote):
    for seed in range(2):
        store.push(remote, store.save("m", [noise(MIB, seed)]))
    usage = remote.usage()
    assert isinstance(usage, mstore.UsageReport) and [name.versions for name in usage.names] == [2]
    assert usage.logical_bytes == usage.raw_bytes == usage.coded_bytes == 2 * MIB < usage.disk_bytes
    (removed,) = remote.prune("m", keep=1)
    with pytest.raises(mstore.NotFoundError):
        _ = removed.metadata
    assert remote.gc(dry_run=True, grace=0).freed_bytes >= MIB
    remote.gc()
    assert remote.usage().disk_bytes > 2 * MIB
    assert remote.gc(grace=timedelta()).freed_bytes >= MIB
    assert remote.usage().disk_bytes < 1.1 * MIB and remote.verify()


@contextlib.contextmanager
def once_waiting(action):
    """Has another thread act once this one is inside a wait."""
    waiting = threading.Event()
    with ThreadPoolExecutor(1) as pool, mstore.progress(lambda _: waiting.set()):
        acted = pool.submit(lambda: waiting.wait(60) and action())
        yield
        assert acted.result()


def test_a_watch_gives_the_present_and_then_each_change(place):
    watch = place.watch("m:live", interval=timedelta(milliseconds=10))
    assert iter(watch) is watch and watch.poll() is None
    for number in 2, 1:
        with once_waiting(lambda number=number: place.tag(f"m:v{number}", "live")):
            assert next(watch).metadata == {"step": number}
        assert watch.poll() is None
    assert numbers(itertools.islice(place.watch("m"), 1)) == [5]


def test_a_watch_outlives_an_interruption_and_serves_one_thread(place):
    watch = place.watch("m", interval=0.01)
    next(watch)
    with mstore.progress(lambda _: watch.poll()), pytest.raises(mstore.ArgumentError, match="already waiting"):
        next(watch)
    place.remove("m:v5")
    assert next(watch).number == 4
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(watch)


def test_follow_pulls_each_version_before_it_gives_it(store, remote, tmp_path):
    follower, reports = mstore.Store(tmp_path / "follower"), []
    watch = follower.follow(remote.location, "m:live", name="mine", interval=0.01, on_pull=reports.append)
    assert watch.poll() is None
    for version in save_steps(store, 2):
        store.tag(version, "live")
        with once_waiting(lambda: store.push(remote, "m:live")):
            given = next(watch)
        assert given == follower.resolve("mine:live") and given.metadata == version.metadata
    assert [(numbers(report), report.raw_bytes) for report in reports] == [([1], 999), ([2], 999)]


def test_a_cache_has_fetched_what_its_watch_gives(store, remote, tmp_path):
    watch = mstore.Cache(remote, tmp_path / "cache").watch("m")
    store.push(remote, save_steps(store, 1))
    version = next(watch)
    assert mstore.Cache(remote, tmp_path / "cache", offline=True).load(version)["step"] == 1
