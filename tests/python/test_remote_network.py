"""Python's calls over S3 and HTTP: errors, secrets, batches, outages, Ctrl-C and resuming."""

import contextlib
import itertools
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import servers
from remote_samples import MIB, noise, numbers, save_steps, steps, tags
from store_visitor import contents

import mstore


@pytest.fixture(params=["s3", "http"])
def ends(request):
    """Where to push, and where to read that."""
    if request.param == "s3":
        return [mstore.Remote(request.getfixturevalue("s3"))] * 2
    server = request.getfixturevalue("served_folder")
    return mstore.Remote(server.path), mstore.Remote(server.url)


def test_from_a_trainer_to_a_fleet(store, ends, tmp_path):
    (target, source), host = ends, mstore.Store(tmp_path / "host")
    versions = save_steps(store, 3)
    assert numbers(store.push(target, ["m:v3", "m:v1", "m:v2"])) == [3, 1, 2]
    for version in versions:
        target.promote(version, "live")
    target.rollback("m", "live")
    assert (steps(source), tags(source)) == ({1: 1, 2: 2, 3: 3}, {"live": 2, "live~1": 1})
    assert host.pull(source.location, "m:live").versions == [versions[1]]
    assert host.pull(source, "m:live").moved_bytes == 0
    assert host.pull(source, f"m@{store.seal('m:v1')}").raw_bytes == 999
    assert mstore.Cache(source, tmp_path / "cache").load("m:live")["step"] == 2
    source.export_model("m", tmp_path / "m.mstore")
    assert mstore.open_file(tmp_path / "m.mstore").id == versions[2].id and source.verify()


def test_a_forked_child_and_its_parent_both_go_on(store, ends):
    target, source = ends
    tree = {f"t{i}": noise(50_000, i) for i in range(3)}
    store.push(target, store.save("m", tree))
    model = source.open("m")

    def check(name):
        for _ in range(5):
            np.testing.assert_array_equal(source.load("m", select=name)[name], tree[name])
        np.testing.assert_array_equal(model[name], tree[name])

    check("t0")
    child = multiprocessing.get_context("fork").Process(target=check, args=["t1"])
    child.start()
    check("t2")
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_http_is_only_read(store, served_folder):
    store.push(served_folder.path, save_steps(store, 2)[0])
    remote = mstore.Remote(served_folder.url)
    for call in lambda: store.push(remote, "m"), lambda: remote.tag("m", "live"), remote.gc:
        with pytest.raises(mstore.Error, match="read"):
            call()
    assert {request.method for request in served_folder.requests} <= {"GET", "HEAD"}


def test_an_error_has_the_status_and_code_and_no_pickle_has_a_secret(store, s3, minio, tmp_path, monkeypatch):
    report = store.push(s3, save_steps(store, 1))
    cache = mstore.Cache(s3, tmp_path / "cache")
    pickled = pickle.dumps([report, cache, cache.open("m"), cache.remote.open("m")])
    assert minio.secret.encode() not in pickled and minio.key.encode() not in pickled

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped-secret")
    with pytest.raises(mstore.RemoteError) as caught:
        store.pull(s3, "m")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.status, error.code) == (mstore.RemoteError, 403, "SignatureDoesNotMatch")
    assert str(error) == str(caught.value) and "403" in str(error) and "mistyped-secret" not in str(error)


def test_a_urls_secrets_are_used_and_never_shown(store, served_folder, tmp_path):
    store.push(served_folder.path, save_steps(store, 1))
    remote = mstore.Remote(mstore.Remote(served_folder.url.replace("//", "//me:hidden@") + "?token=hidden"))
    cache = mstore.Cache(remote, tmp_path / "cache")
    assert remote.resolve("m").metadata == cache.open("m").metadata
    assert all(
        request.query == {"token": "hidden"} and request.headers["authorization"] for request in served_folder.requests
    )
    assert b"hidden" not in pickle.dumps([remote.open("m"), cache, repr(remote), repr(cache)])


def test_whole_models_come_in_one_batch(store, served_folder, tmp_path):
    import onnx
    from test_onnx_session import model_of
    from test_transformers import MODELS

    tensors = {f"t{i}": np.random.default_rng(i).random(1024, np.float32) for i in range(60)}
    store.save("m", tensors)
    mstore.transformers.save_pretrained(MODELS["bert"](), store, "bert")
    onnx.save(model_of([onnx.helper.make_node("Sum", ["x", *tensors], ["y"])], tensors), tmp_path / "m.onnx")
    store.import_model(tmp_path / "m.onnx", "onnx")
    store.push(served_folder.path, store.names(), compress=False)
    remote = mstore.Remote(served_folder.url)
    uses = {
        "load": lambda: remote.load("m"),
        "tree": lambda: remote.open("m", mode="readonly").tree(),
        "save": lambda: store.save("copy", remote.open("m")),
        "derive": lambda: store.derive("m", tensors=remote.open("m")),
        "safe_open": lambda: mstore.torch.safe_open(remote.open("m"), "pt").get_tensors(),
        "mxnet": lambda: mstore.mxnet.export(remote.open("m"), tmp_path / "net"),
        "transformers": lambda: mstore.transformers.from_pretrained(served_folder.url, "bert"),
        "onnx": lambda: mstore.onnx.session(remote, "onnx"),
    }
    for name, use in uses.items():
        served_folder.requests.clear()
        use()
        assert len(served_folder.requests) <= 12, name


def test_a_watch_warns_of_each_outage_while_it_waits(store, served_folder, monkeypatch):
    monkeypatch.setenv("MSTORE_TIMEOUT", "1")
    first, *later = save_steps(store, 3)
    store.push(served_folder.path, first)
    watch = mstore.Remote(served_folder.url).watch("m", interval=0.01)
    next(watch)
    deadline = time.monotonic() + 120

    def mend(message, category, filename, *_):
        assert (category, filename, "503" in str(message)) == (mstore.LossWarning, __file__, True)
        store.push(served_folder.path, later.pop(0))
        served_folder.answer = served_folder.read

    def give_up(_):
        assert time.monotonic() < deadline, "no warning came"

    with warnings.catch_warnings(), mstore.progress(give_up):
        warnings.simplefilter("default")
        warnings.showwarning = mend
        for number in 2, 3:
            served_folder.answer = lambda request: servers.Reply(503)
            assert next(watch).number == number


def test_a_cache_gives_the_last_known_version_with_a_warning(store, served_folder, tmp_path, monkeypatch):
    store.push(served_folder.path, save_steps(store, 2))
    cache = mstore.Cache(served_folder.url, tmp_path / "cache")
    cache.load("m")
    monkeypatch.setenv("MSTORE_TIMEOUT", "0.3")
    served_folder.answer = lambda request: servers.Reply(0)
    with pytest.warns(mstore.LossWarning, match="m:v2"):
        assert cache.load("m")["step"] == 2
    with pytest.raises(mstore.RemoteError) as caught:
        cache.load("m:v1")
    assert (caught.value.status, caught.value.code) == (0, "")


INTERRUPTED = """
import signal, sys, mstore
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
verb, path, location = sys.argv[1:]
with mstore.progress(lambda now: print(now.activity, now.done, now.total, flush=True)):
    list(getattr(mstore.Store(path), verb)(location, "m"))
"""


@contextlib.contextmanager
def interrupted(verb, store, location):
    """Runs a call in a child, yields its lines of progress, and then ends it by Ctrl-C."""
    command = [sys.executable, "-c", INTERRUPTED, verb, store.path, location]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            yield (line.split() for line in child.stdout)
            child.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()


def pack_bytes(request):
    """How many a request sends or asks for."""
    first, _, last = request.headers.get("range", "bytes=1-0").removeprefix("bytes=").partition("-")
    return (len(request.body) or int(last) - int(first) + 1) if "/packs/" in request.path else 0


@pytest.mark.parametrize("size", [2 * MIB, pytest.param(768 * MIB, marks=pytest.mark.long)])
@pytest.mark.parametrize("verb", ["push", "pull"])
def test_ctrl_c_stops_a_stalled_transfer_and_the_next_goes_on(store, s3, proxy, tmp_path, monkeypatch, verb, size):
    monkeypatch.setenv("MSTORE_TIMEOUT", "600")
    store.save("m", [noise(size, 1)])
    mover, destination = store, mstore.Remote(s3)
    if verb == "pull":
        store.push(s3, "m")
        mover = destination = mstore.Store(tmp_path / "host")
    sizes, allowed, stalled = [], size * 0.8, threading.Event()

    def stall_near_the_end(request):
        sizes.append(pack_bytes(request))
        if pack_bytes(request) and sum(sizes) > allowed:
            stalled.set()
            return "stall"
        return None

    proxy.fault = stall_near_the_end
    with interrupted(verb, mover, s3) as lines:
        # It goes on reporting, and what was let through has time to land.
        beats = (line for line in lines if stalled.is_set() and line[0] == f"{verb}ing")
        *_, (_, done, total) = itertools.islice(beats, 40 if size > 2 * MIB else 2)
        assert int(done) <= int(total) and size <= int(total) < 1.01 * size
    assert destination.names() == []

    sizes, allowed = [], float("inf")
    report = getattr(mover, verb)(s3, "m")
    assert report.moved_bytes <= sum(sizes) < 0.5 * size + 2 * MIB
    assert contents(destination) == contents(store)


def test_ctrl_c_stops_a_follower(store, tmp_path):
    with interrupted("follow", store, tmp_path / "remote") as lines:
        next(lines)
