"""Fails each request of a call to a real server in turn, or kills the caller there. Afterwards every version that was
acknowledged is whole, and repeating the call finishes it."""

import contextlib
import itertools
import json
import random
import re
import subprocess
import sys
import threading
from datetime import timedelta

import numpy as np
import pytest
import servers
from snippets import ROOT

import mstore

NO_GRACE = timedelta(0)


def model(number):
    """Versions share a little, so that gc has a pack to rewrite."""
    shared, own = (
        np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)
        for seed, size in [(0, 9000), (number, 40_000)]
    )
    return {"shared": shared, "own": own}


def assert_holds(place, numbers):
    assert [version.number for version in (place.log("m") if numbers else [])] == sorted(numbers, reverse=True)
    for number in numbers:
        np.testing.assert_equal(dict(place.load(f"m:v{number}")), model(number))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    store = mstore.Store(tmp_path_factory.mktemp("source"))
    for number in (1, 2):
        store.save("m", model(number))
    return store


class FirstPush:
    """A call, on a remote that `__init__` fills. `check` is told whether the call has been acknowledged."""

    def __init__(self, source, location, folder):
        self.source, self.location, self.store = source, location, source
        self.prepare(folder)

    def prepare(self, folder):
        pass

    def run(self):
        self.source.push(self.location, "m:v1")

    def command(self):
        return ["push", self.location, "m:v1"]

    def check(self, remote, done):
        with contextlib.suppress(mstore.NotFoundError):
            done = done or remote.names() == ["m"]
        assert_holds(remote, [1] * done)


class Push(FirstPush):
    def prepare(self, folder):
        self.source.push(self.location, "m:v1")

    def run(self):
        self.source.push(self.location, "m:v2")

    def command(self):
        return ["push", self.location, "m:v2"]

    def check(self, remote, done):
        assert_holds(remote, [1, 2] if done or len(remote.log("m")) > 1 else [1])


class Pull(FirstPush):
    def prepare(self, folder):
        self.source.push(self.location, "m", all=True)
        self.store = mstore.Store(folder)

    def run(self):
        self.store.pull(self.location, "m")

    def command(self):
        return ["pull", self.location, "m"]

    def check(self, remote, done):
        with contextlib.suppress(mstore.NotFoundError):
            done = done or self.store.names() == ["m"]
        assert_holds(self.store, [2] * done)


class Tag(Push):
    def run(self):
        mstore.Remote(self.location).tag("m:v1", "live")

    def command(self):
        return ["--remote", self.location, "tag", "m:v1", "live"]

    def check(self, remote, done):
        assert_holds(remote, [1])
        assert list(remote.resolve("m").tags) in ([["live"]] if done else [["live"], []])


class Gc(FirstPush):
    def prepare(self, folder):
        for ref in ("m:v1", "m:v2"):
            self.source.push(self.location, ref, base=False)
        mstore.Remote(self.location).remove("m:v1")

    def run(self):
        mstore.Remote(self.location).gc(grace=NO_GRACE)

    def command(self):
        return ["--remote", self.location, "gc", "--grace", "0s"]

    def check(self, remote, done):
        assert_holds(remote, [2])


@pytest.fixture
def trials(request, call, source, s3, minio, proxy, setenv, tmp_path):
    """Runs `disturb(trial, n, way)` on a new remote for each request n and each way, or for a sample of them."""
    folders = (tmp_path / str(i) for i in itertools.count())

    def direct():
        setenv(AWS_ENDPOINT_URL=minio.url, AWS_MAX_ATTEMPTS=None, MSTORE_TIMEOUT=None)

    def start():
        direct()
        trial = call(source, minio.fresh_location(), next(folders))
        setenv(AWS_ENDPOINT_URL=proxy.url)
        proxy.requests.clear()
        return trial

    def run(disturb, ways, sample):
        start().run()
        cases = list(itertools.product(range(len(proxy.requests)), ways))
        assert cases
        if not request.config.getoption("--long"):
            cases = random.Random(request.node.name).sample(cases, sample)
        for n, way in cases:
            print("request", n, way)
            trial = start()
            acknowledged = disturb(trial, n, way)
            assert len(proxy.requests) > n or acknowledged
            proxy.hang_up()
            direct()
            trial.check(mstore.Remote(trial.location), acknowledged)
            trial.run()
            remote = mstore.Remote(trial.location)
            trial.check(remote, True)
            assert remote.verify().ok
            if call is Gc:
                packs = [size for key, size in minio.objects(trial.location).items() if key.startswith("packs/")]
                assert sum(packs) < 60_000

    return run


CALLS = pytest.mark.parametrize("call", [FirstPush, Push, Pull, Tag, Gc])


@CALLS
def test_each_request_fails(trials, proxy, setenv):
    def disturb(trial, n, way):
        fault, lasting = way
        proxy.fault = lambda request: fault if request.number == n or (lasting and request.number > n) else None
        setenv(MSTORE_TIMEOUT=0.1 if fault == "stall" else None, AWS_MAX_ATTEMPTS=1 if lasting else None)
        try:
            trial.run()
        except (mstore.RemoteError, mstore.CorruptError):
            assert lasting or fault in ("wrong", "stall"), "a retry should have hidden it"
            return False
        except mstore.LossWarning:
            assert fault == "wrong" and lasting, "gc took a failed request for a damaged pack"
            return False
        return True

    trials(disturb, list(itertools.product(proxy.FAULTS, [False, True])), sample=3)


@CALLS
def test_the_command_is_killed_at_each_request(trials, proxy):
    def disturb(trial, n, way):
        started = threading.Event()

        def kill(request):
            if request.number < n:
                return None
            started.wait()
            if way == "after":
                proxy.forward(request)
            process.kill()
            return servers.Reply(0)

        proxy.fault = kill
        process = subprocess.Popen(["mstore", "--store", trial.store.path, *trial.command()], stdout=subprocess.DEVNULL)
        started.set()
        assert process.wait() in (0, -9)
        return process.returncode == 0

    trials(disturb, ["before", "after"], sample=2)


def test_the_manuals_policies_suffice(source, store, s3, minio, setenv):
    """Granted to unsigned requests, which takes no user to be set up."""
    policy = re.search(r"<<'END'\n(.*?)END", (ROOT / "docs/buckets.md").read_text(), re.DOTALL)[1]
    pusher = json.loads(policy.replace("PREFIX", "models"))["Statement"]
    everything = pusher[0]["Resource"]
    reader = [{"Effect": "Allow", "Action": "s3:GetObject", "Resource": everything}, pusher[-1]]
    collector = [*pusher, {"Effect": "Allow", "Action": "s3:DeleteObject", "Resource": everything}]
    read, pushed, collected = map(minio.public_location, [reader, pusher, collector])
    source.push(read, "m")
    setenv(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None)

    store.pull(read, "m")
    with pytest.raises(mstore.RemoteError, match=r"cannot write.*AccessDenied"):
        source.push(read, "m:v1")
    for location in (pushed, collected):
        source.push(location, "m", all=True)
        mstore.Remote(location).tag("m", "live")
        mstore.Remote(location).remove("m:v1")
    mstore.Remote(collected).gc(grace=NO_GRACE)
    with pytest.raises(mstore.RemoteError, match=r"cannot delete.*AccessDenied"):
        mstore.Remote(pushed).gc(grace=NO_GRACE)
    assert_holds(mstore.Remote(pushed), [2])


def test_local_work_loads_no_network_library(tmp_path, served_folder):
    script = f"""
import mstore, numpy
def loaded(): return "libcurl" in open("/proc/self/maps").read()
store = mstore.Store()
store.save("m", {{"a": numpy.ones(9)}})
store.push({str(served_folder.path)!r}, "m")
mstore.Remote({str(served_folder.path)!r}).load("m")
remotes = mstore.Remote("s3://bucket"), mstore.Remote({served_folder.url!r})
assert not loaded()
remotes[1].load("m")
assert loaded()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.long
def test_seaweedfs_serves_as_a_remote(source, store, setenv):
    with servers.SeaweedFS() as server:
        setenv(**server.environment())
        trial = Gc(source, server.fresh_location(), None)
        trial.run()
        store.pull(trial.location, "m")
        assert_holds(store, [2])
        assert mstore.Remote(trial.location).verify().ok


@pytest.mark.long
def test_garage_is_refused(source, setenv):
    with servers.Garage() as server:
        setenv(**server.environment())
        location = server.fresh_location()
        with pytest.raises(mstore.UnsupportedError, match="conditional"):
            source.push(location, "m")
        assert not [key for key in server.objects(location) if not key.startswith("probes/")]
