"""push and pull: numbers, tags, reports and mistakes."""

import os
import pickle
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from remote_samples import MIB, noise, numbers, save_steps, steps, tags
from store_visitor import contents

import mstore


@pytest.fixture
def remote(tmp_path):
    return mstore.Remote(tmp_path / "remote")


@pytest.fixture
def other(tmp_path):
    return mstore.Store(tmp_path / "other")


def test_a_model_arrives_whole_with_its_id_time_and_seal(store, remote, other):
    flat = noise(3 * MIB, 1)
    tree = {"flat": flat, "tied": flat, "view": flat[8:72].reshape(8, 8).T, "zeros": np.zeros(4 * MIB, np.uint8)}
    graph = mstore.Graph([mstore.GraphNode("null", "flat")], [(0, 0)])
    saved = store.save("org/é", tree | {"empty": np.ones(0)}, metadata={"a": 1}, files={"b/c": b"d"}, graph=graph)
    pushed, pulled = store.push(remote, "org/é"), other.pull(remote, "org/é")
    assert pushed.versions == pulled.versions == [saved]
    assert contents(store) == contents(remote) == contents(other)
    assert store.seal(saved) == remote.seal(saved) == other.seal(saved)
    for report in pushed, pulled:
        assert 3 * MIB <= report.moved_bytes < 3 * MIB + 999
        assert (report.raw_bytes, report.moved_bytes_each) == (3 * MIB + 1, [report.moved_bytes])
        assert report.logical_bytes == store.open(saved).sizes().logical_bytes
        assert report.requests > 0 and report[0].metadata == {"a": 1}
        again = pickle.loads(pickle.dumps(report))
        assert (again, vars(again)) == (report, vars(report))


def test_only_missing_chunks_move(store, remote, other):
    store.push(remote, store.save("m", {"body": noise(3 * MIB, 1), "head": noise(5000, 2)}))
    other.pull(remote, "m")
    store.derive("m", "tuned", tensors={"head": noise(5000, 3)})
    assert store.push(remote, "tuned").raw_bytes == other.pull(remote, "tuned").raw_bytes == 5000


def test_a_location_and_any_kind_of_refs_will_do(store, remote, other):
    first, second, third = save_steps(store, 3)
    assert store.push(remote.location, first) == [first]
    assert store.push(Path(remote.location), ["m:v2", third]) == [second, third]
    assert other.pull(os.fsencode(remote.location), iter(remote.log("m"))) == [third, second, first]
    assert steps(other) == {1: 1, 2: 2, 3: 3}
    assert mstore.Remote(Path("s3://bucket/models")).location == "s3://bucket/models"


def test_a_version_that_is_there_already_moves_nothing(store, remote, other):
    (version,) = save_steps(store, 1)
    store.push(remote, "m")
    other.pull(remote, "m")
    for report in store.push(remote, "m"), other.pull(remote, "m"), other.push(remote, "m"), store.pull(remote, "m"):
        assert (report.versions, report.moved_bytes, report.moved_tags) == ([version], 0, [])
        assert report.requests <= 3


def test_a_newer_push_keeps_its_number_unless_the_remote_has_used_it(store, remote, other):
    save_steps(store, 3)
    assert numbers(store.push(remote, "m")) == [3]
    other.save("m", {"step": "other's"})
    assert numbers(other.push(remote, "m")) == [4]
    remote.remove("m:v4")
    store.save("m", {"step": 4})
    assert numbers(store.push(remote, "m")) == numbers(store.push(remote, "m")) == [5]
    assert steps(remote) == {3: 3, 5: 4}


def test_an_older_push_fills_its_vacant_number(store, remote):
    save_steps(store, 3)
    store.push(remote, "m:v3")
    assert numbers(store.push(remote, "m:v1")) == [1]
    assert (steps(remote), remote.load("m")["step"]) == ({1: 1, 3: 3}, 3)


def test_any_other_older_push_leaves_the_newest_on_top(store, remote, other):
    other.push(remote, [other.save("m", {"step": name}) for name in "ab"])
    save_steps(store, 2)
    assert numbers(store.push(remote, "m:v2")) == [3]
    for _ in range(2):
        assert numbers(store.push(remote, "m:v1")) == [4]
        assert steps(remote) == {1: "a", 2: "b", 3: 2, 4: 1, 5: 2}


def test_a_pull_keeps_the_remotes_numbers_in_any_order(store, remote, other):
    store.push(remote, save_steps(store, 5))
    assert [other.pull(remote, f"m:v{number}")[0].number for number in (2, 5, 3)] == [2, 5, 3]
    assert (steps(other), other.load("m")["step"]) == ({2: 2, 3: 3, 5: 5}, 5)
    other.prune("m", keep=1)
    other.gc()
    other.pull(remote, "m:v2")
    assert other.save("m", {"step": "own"}).number == 6
    assert steps(other) == {2: 2, 5: 5, 6: "own"}


def test_a_pull_onto_another_models_number_is_refused(store, remote, other):
    store.push(remote, save_steps(store, 1))
    other.save("m", {"step": "own"})
    with pytest.raises(mstore.ConflictError, match="name="):
        other.pull(remote, "m")
    assert other.pull(remote, "m", name="theirs")[0].ref == "theirs:v1"
    assert (steps(other), steps(other, "theirs")) == ({1: "own"}, {1: 1})


def test_a_pull_heals_only_when_asked_to_verify(store, remote, other):
    store.push(remote, store.save("m", {"sound": noise(5000, 1), "hurt": noise(7000, 2)}))
    other.pull(remote, "m")
    path, offset, _ = other.open("m").locate("hurt")
    os.chmod(path, 0o600)
    with open(path, "r+b") as segment:
        segment.seek(offset)
        segment.write(b"damage")
    assert other.pull(remote, "m").moved_bytes == 0 and not other.verify("m")
    assert other.pull(remote, "m", verify=True).raw_bytes == 7000
    assert other.verify("m") and contents(other) == contents(store)


def test_only_the_tag_that_a_ref_names_moves(store, remote, other):
    first, second = save_steps(store, 2)
    for version, tag in (first, "live"), (first, "mine"), (second, "next"):
        store.tag(version, tag)
    assert store.push(remote, ["m", "m:v1"]).moved_tags == other.pull(remote, "m").moved_tags == []
    assert store.push(remote, "m:live").moved_tags == other.pull(remote, "m:live").moved_tags == ["m:live"]
    assert tags(remote) == tags(other) == {"live": 1}
    store.remove(second)
    assert store.push(remote, "m", all=True).moved_tags == ["m:mine"]
    assert numbers(other.pull(remote, "m", all=True)) == [1, 2]
    assert tags(other) == {"live": 1, "mine": 1}


def test_a_push_shifts_the_former_holders_of_a_promoted_tag(store, remote):
    store.push(remote, save_steps(store, 3))
    remote.promote("m:v1", "live")
    remote.promote("m:v2", "live")
    store.tag("m:v3", "live")
    store.push(remote, "m:live")
    assert tags(remote) == {"live": 3, "live~1": 2, "live~2": 1}
    assert remote.rollback("m", "live").number == 2


def test_a_push_can_expect_a_newest_version_or_a_tags_holder(store, remote):
    first, second, third = save_steps(store, 3)
    store.push(remote, first, expect=False)
    store.push(remote, second, expect=first)
    store.tag(second, "live")
    (live,) = store.push(remote, "m:live", expect=False)
    store.tag(third, "live")
    for ref, stale in ("m", False), ("m", first), ("m:live", False), ("m:live", first):
        with pytest.raises(mstore.ConflictError):
            store.push(remote, ref, expect=stale)
    assert (steps(remote), tags(remote)) == ({1: 1, 2: 2}, {"live": 2})
    assert store.push(remote, "m:live", expect=live).moved_tags == ["m:live"]


def test_base_and_compress_choose_the_coding(store, remote, other, tmp_path):
    weights = np.random.default_rng(1).standard_normal(MIB // 4, np.float32)
    base = store.save("base", [weights])
    store.push(remote, base)
    weights[::100] += 1
    store.save("tuned", [weights])

    def pushed(**options):
        copy = shutil.copytree(remote.location, tempfile.mkdtemp(dir=tmp_path), dirs_exist_ok=True)
        report = store.push(copy, "tuned", **options)
        np.testing.assert_array_equal(mstore.Remote(copy).load("tuned")[0], weights)
        assert report.raw_bytes == MIB
        return report

    for report in pushed(), pushed(base="base"), pushed(base=base):
        assert report.bases == ["base:v1"] and report.moved_bytes < MIB / 20
    alone = pushed(base=False)
    assert alone.bases == [""] and MIB / 2 < alone.moved_bytes < MIB * 0.9
    assert pushed(compress=False).moved_bytes == MIB
    with pytest.raises(mstore.NotFoundError, match="absent"):
        pushed(base="absent")


def test_a_base_that_neither_side_has_is_refused_though_there_is_nothing_to_code(store, remote, other):
    store.save("m", [np.ones(3)])
    for _ in "no remote yet", "pushed already":
        before = remote.names()
        for base in "absent", "m:v9":
            with pytest.raises(mstore.NotFoundError, match=f"the base '{base}' is in neither the store nor the remote"):
                store.push(remote, "m", base=base)
        assert remote.names() == before
        store.push(remote, "m")
    other.push(remote, other.save("theirs", [np.zeros(3)]))
    assert store.push(remote, "m", base="theirs").moved_bytes == 0


def test_threads_share_one_remote(store, remote, other):
    def there_and_back(name):
        for step in range(3):
            store.push(remote, store.save(name, {"step": step, "shared": noise(9999, step)}))
            other.pull(remote, name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(there_and_back, "abcd"))
    assert contents(store) == contents(remote) == contents(other)


def test_reading_creates_neither_a_remote_nor_a_store(remote, other, tmp_path):
    assert remote.names() == []
    for call in lambda: other.pull(remote, "m"), lambda: remote.load("m"), lambda: other.push(remote, "m"):
        with pytest.raises(mstore.NotFoundError):
            call()
    assert os.listdir(tmp_path) == []


MISTAKES = {
    "not a Store": lambda store, remote: store.push(store, "m"),
    "not a NoneType": lambda store, remote: store.pull(None, "m"),
    "not a Cache": lambda store, remote: store.pull(mstore.Cache(remote, store.path + "-cache"), "m"),
    "'refs' must be a ref or a list of them, not Remote": lambda store, remote: store.push("m", remote),
    "'refs' must be a ref or a list of them, not NoneType": lambda store, remote: store.pull(remote, None),
    "give the remote first": lambda store, remote: store.push("m", "s3://bucket/models"),
    "where a ref belongs": lambda store, remote: store.pull("m:v1", "s3://bucket/models"),
    "a bucket is a remote": lambda store, remote: mstore.Store("s3://bucket/models"),
    "but there is no remote at 'store'": lambda store, remote: mstore.onnx.session("store", "m"),
    "'max_bytes' must be a number": lambda store, remote: mstore.Cache(remote, max_bytes="50GB"),
    "'base' must be a ref": lambda store, remote: store.push(remote, "m", base=True),
    "'expect' must be a Version": lambda store, remote: store.push(remote, "m", expect="m:v1"),
    "one ref": lambda store, remote: store.push(remote, ["m:v1", "m:v2"], expect=False),
    "use push": lambda store, remote: store.copy("m", remote),
    "is a URL": lambda store, remote: mstore.Cache(remote, "s3://bucket/cache"),
    "s3://": lambda store, remote: mstore.Remote("ftp://127.0.0.1/models"),
    "'' is not a remote": lambda store, remote: mstore.Remote(""),
    "'max_bytes' must not be negative": lambda store, remote: mstore.Cache(remote, max_bytes=-1),
    "'grace' must not be negative": lambda store, remote: remote.gc(grace=-1),
    "'interval' must be seconds or a timedelta": lambda store, remote: remote.watch("m", interval="2s"),
    "'on_pull' must be a function": lambda store, remote: store.follow(remote, "m", on_pull=True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(store, remote, tmp_path, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    save_steps(store, 2)
    with pytest.raises(mstore.ArgumentError, match=message):
        MISTAKES[message](store, remote)
    assert os.listdir() == ["store"]


def test_a_version_that_was_never_pushed_is_not_said_to_be_gone(store, remote):
    save_steps(store, 2)
    store.push(remote, "m")
    with pytest.raises(mstore.NotFoundError, match="no version v1, which was removed or never sent there"):
        remote.promote("m:v1", "live")


def test_a_store_is_not_taken_for_a_remote_nor_a_remote_for_a_store(store, remote, other):
    store.push(remote, save_steps(store, 1))
    other.save("own", 1)
    before = sorted(os.listdir(other.path)), sorted(os.listdir(remote.location))
    for call in lambda: store.push(other.path, "m"), lambda: store.copy("m", remote.location):
        with pytest.raises(mstore.Error):
            call()
    assert (sorted(os.listdir(other.path)), sorted(os.listdir(remote.location))) == before
