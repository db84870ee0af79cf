"""Background saves that go on to a folder or a bucket: outages, other hosts and rivals."""

import concurrent.futures
import contextlib
import os
import threading
import time

import numpy as np
import pytest
import servers
from remote_samples import MIB, noise

import mstore


@pytest.fixture(params=["folder", "s3"])
def link(request, tmp_path, monkeypatch):
    """A remote, and a `with` block in which it is out."""

    @contextlib.contextmanager
    def outage():
        if request.param == "s3":
            proxy.fault = lambda _: servers.s3_error(503, "SlowDown")
            yield
            proxy.fault = lambda _: None
            return
        (tmp_path / "disk").rename(tmp_path / "away")
        (tmp_path / "disk").symlink_to("disk")
        yield
        (tmp_path / "disk").unlink()
        (tmp_path / "away").rename(tmp_path / "disk")

    (tmp_path / "disk").mkdir()
    if request.param == "folder":
        return mstore.Remote(tmp_path / "disk/remote"), outage
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    proxy = request.getfixturevalue("proxy")
    return mstore.Remote(request.getfixturevalue("s3")), outage


@pytest.fixture
def remote(link):
    return link[0]


@pytest.fixture
def outage(link):
    return link[1]


@pytest.fixture
def other_host(tmp_path):
    return mstore.Store(tmp_path / "other")


def save(saver, *labels, tags=()):
    for label in labels:
        version = saver.save({"label": label}, metadata={"label": label}, tags=tags).result()
    return version


def labels(place):
    return {version.number: version.metadata["label"] for version in place.log("run")}


def test_every_version_and_tag_is_pushed_and_only_the_store_is_pruned(store, remote):
    frozen = noise(MIB, 0)
    with mstore.Checkpointer(store, "run", keep=1, remote=remote.location) as saver:
        tags = [["best", "first"], ["best"], [], []]
        futures = [saver.save([frozen, noise(999, i)], tags=tags[i]) for i in range(4)]
    assert remote.log("run") == [future.result() for future in reversed(futures)]
    assert [version.tags for version in remote.log("run")] == [(), (), ("best",), ("first",)]
    assert [version.number for version in store.log("run")] == [4, 2, 1] and remote.verify()
    assert all(version.bytes_added < 2000 for version in remote.log("run")[:-1])


def test_an_outage_delays_the_push_and_the_pruning_but_no_save(store, remote, outage):
    with mstore.Checkpointer(store, "run", keep=1, remote=remote) as saver:
        save(saver, "a", "b")
        assert saver.wait()
        with outage(), pytest.warns(mstore.LossWarning, match="will keep trying") as warned:
            save(saver, "c", "d", "e")
            assert not saver.wait()
            assert labels(store) == {2: "b", 3: "c", 4: "d", 5: "e"}
        assert len(warned) == 1
        # With no call to prompt it.
        deadline = time.monotonic() + 60
        while len(store.log("run")) > 1 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert labels(remote) == dict(enumerate("abcde", 1)) and labels(store) == {5: "e"}


def test_a_stalled_remote_holds_up_no_save(store, s3, proxy):
    flowing = threading.Event()
    with mstore.Checkpointer(store, "run", keep=1, remote=s3) as saver:
        proxy.fault = lambda _: flowing.wait(60) and None
        save(saver, *"abc")
        assert labels(store) == dict(enumerate("abc", 1)) and not flowing.is_set()
        flowing.set()
    assert labels(mstore.Remote(s3)) == dict(enumerate("abc", 1)) and labels(store) == {3: "c"}


@pytest.mark.filterwarnings("ignore:cannot push")
def test_close_outwaits_a_short_outage(store, remote, outage):
    saver = mstore.Checkpointer(store, "run", remote=remote)
    with concurrent.futures.ThreadPoolExecutor() as pool, outage():
        save(saver, "a")
        closing = pool.submit(saver.close)
        assert not concurrent.futures.wait([closing], timeout=0.3).done
    assert closing.result() is None and labels(remote) == {1: "a"}


def test_a_new_host_resumes_and_carries_the_numbers_on(store, other_host, remote):
    with mstore.Checkpointer(store, "run", remote=remote) as saver:
        assert saver.latest() is None
        save(saver, "a")
        last = save(saver, "b", tags="best")
    with mstore.Checkpointer(other_host, "run", remote=remote) as saver:
        resumed = saver.latest()
        assert (resumed, resumed.tags, resumed.metadata) == (last, ("best",), {"label": "b"})
        assert other_host.load(resumed) == {"label": "b"} and saver.latest() == last
        save(saver, "c")
    with mstore.Checkpointer(store, "run", remote=remote) as saver:
        assert saver.latest().number == 3
    assert labels(store) == labels(remote) == {1: "a", 2: "b", 3: "c"}


def test_ranks_on_one_host_pull_one_version(store, other_host, remote):
    store.push(remote, store.save("run", [noise(3 * MIB, 1)]))
    savers = [mstore.Checkpointer(other_host, "run", remote=remote) for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(mstore.Checkpointer.latest, savers)) == store.log("run") * 4
    with savers[3] as saver:
        assert saver.save({}).result().number == 2


def leave_unpushed(store, remote, outage):
    """The remote gets "a", and only the store "lost"."""
    saver = mstore.Checkpointer(store, "run", keep=1, remote=remote, patience=0)
    save(saver, "a")
    saver.wait()
    with outage(), pytest.raises(mstore.RemoteError, match="but not in"), saver:
        save(saver, "lost", tags="best")


def test_an_old_host_resumes_from_what_it_never_pushed_and_pushes_it(store, remote, outage):
    leave_unpushed(store, remote, outage)
    with mstore.Checkpointer(store, "run", keep=1, remote=remote) as saver:
        assert saver.latest().metadata == {"label": "lost"}
    assert labels(remote) == {1: "a", 2: "lost"} and remote.resolve("run:best").number == 2


def test_an_old_host_resumes_from_another_hosts_version_of_the_same_number(store, other_host, remote, outage):
    leave_unpushed(store, remote, outage)
    with mstore.Checkpointer(other_host, "run", remote=remote) as saver:
        saver.latest()
        save(saver, "b", tags="best")
    with pytest.raises(mstore.ConflictError):
        store.pull(remote, "run")
    with mstore.Checkpointer(store, "run", keep=1, remote=remote) as saver:
        resumed = saver.latest()
        assert (resumed.number, store.load(resumed), saver.latest()) == (3, {"label": "b"}, resumed)
        save(saver, "c")
        saver.wait()
        assert remote.load("run") == {"label": "c"} and "lost" in labels(remote).values()
        last = save(saver, "d")
    assert remote.resolve("run") == last and remote.load("run:best") == store.load("run:best") == {"label": "b"}
    assert sorted(labels(store).values()) == ["b", "d"]


def test_of_two_runs_that_have_parted_the_later_goes_on(store, other_host, remote):
    store.push(remote, store.save("run", {}, metadata={"label": "a"}))
    other_host.pull(remote, "run")
    other_host.push(remote, other_host.save("run", [1], metadata={"label": "earlier"}))
    later = store.save("run", [2], metadata={"label": "later"})
    with mstore.Checkpointer(store, "run", remote=remote) as saver:
        assert saver.latest() == later
        save(saver, "b")
    assert labels(remote) == {1: "a", 2: "earlier", 3: "later", 4: "b"}


def test_in_an_outage_latest_gives_what_the_host_has_but_never_none(store, other_host, remote, outage):
    store.push(remote, last := store.save("run", {}))
    old, new = (mstore.Checkpointer(host, "run", remote=remote) for host in (store, other_host))
    with outage():
        with pytest.warns(mstore.LossWarning, match="cannot be asked for a newer"):
            assert old.latest() == last
        with pytest.raises((mstore.RemoteError, OSError)):
            new.latest()


def test_an_outage_at_the_start_warns_once_and_stops_nothing(store, remote, outage):
    with outage():
        with pytest.warns(mstore.LossWarning, match="will keep trying"):
            saver = mstore.Checkpointer(store, "run", remote=remote)
        save(saver, "a")
        assert not saver.wait()
    saver.close()
    assert labels(remote) == {1: "a"}


def test_a_job_on_another_host_is_a_conflict_and_loses_nothing(store, other_host, remote):
    with (
        mstore.Checkpointer(store, "run", keep=1, remote=remote) as first,
        mstore.Checkpointer(other_host, "run", keep=1, remote=remote) as second,
    ):
        save(first, "a")
        first.wait()
        second.latest()
        save(first, "b")
        first.wait()
        for label in "xy":
            save(second, label)
            with pytest.raises(mstore.ConflictError, match="another job has pushed v2"):
                second.wait()
        assert not second.wait()
        save(first, "c")
    assert labels(remote) == {1: "a", 2: "b", 3: "c"} and labels(other_host) == {1: "a", 2: "x", 3: "y"}


def test_the_remote_may_be_pruned_beside_the_job(store, remote):
    with mstore.Checkpointer(store, "run", keep=3, remote=remote) as saver:
        save(saver, "a", "b", "c")
        saver.wait()
        remote.prune("run", keep=2)
        remote.remove("run:v3")
        remote.gc(grace=0)
        save(saver, "d")
    assert labels(remote) == {2: "b", 4: "d"} and remote.verify()


def test_a_disk_that_is_no_longer_mounted_gets_no_new_remote(store, tmp_path):
    with mstore.Checkpointer(store, "run", keep=1, remote=tmp_path / "remote") as saver:
        save(saver, "a")
        saver.wait()
        os.rename(tmp_path / "remote", tmp_path / "away")
        with pytest.warns(mstore.LossWarning, match="has gone"):
            save(saver, "b")
            assert not saver.wait() and not (tmp_path / "remote").exists()
        os.rename(tmp_path / "away", tmp_path / "remote")
    assert labels(mstore.Remote(tmp_path / "remote")) == {1: "a", 2: "b"}


def test_a_remote_that_cannot_work_is_an_error_at_the_start(store, other_host, s3, served_folder, setenv):
    def refusal(remote):
        with pytest.raises(mstore.Error) as raised:
            mstore.Checkpointer(store, "run", remote=remote)
        return raised.value

    other_host.save("m", {})
    assert "read" in str(refusal(served_folder.url)) and "is a store" in str(refusal(other_host.path))
    assert refusal("s3://mistyped/runs").code == "NoSuchBucket"
    setenv(AWS_SECRET_ACCESS_KEY="mistyped")
    assert refusal(s3).status == 403
    setenv(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)
    assert refusal(s3).status == 403 and not os.path.exists(store.path)


def test_keys_that_stop_working_before_the_first_push_are_an_error_and_no_outage(store, s3, proxy):
    with pytest.raises(mstore.RemoteError) as raised, mstore.Checkpointer(store, "run", remote=s3) as saver:
        proxy.fault = lambda _: servers.s3_error(403, "AccessDenied")
        saver.save([np.ones(3)])
    assert raised.value.status == 403 and "but not in" not in str(raised.value) and store.resolve("run").number == 1
