import copy
import gc
import os
import runpy
import shutil
import sys
import zlib
from pathlib import Path

import numpy as np
import psutil
import pyspark
import pytest
import torch
from pyspark import SparkConf, SparkContext, cloudpickle

import mstore
from mstore._spark import broadcast
from mstore.spark import ModelBroadcast

pytestmark = pytest.mark.xdist_group("spark")
MIB = 1 << 20


@pytest.fixture(scope="module")
def sc(tmp_path_factory):
    # Executors work under SPARK_HOME, which should not be the installed package.
    home = tmp_path_factory.mktemp("spark")
    for part in ("bin", "jars", "python"):
        (home / part).symlink_to(Path(pyspark.__file__).parent / part)
    (home / "RELEASE").touch()
    quick_start = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.local.dir": str(home / "local"),
        "spark.cores.max": "2",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.scheduler.maxRegisteredResourcesWaitingTime": "300s",
        "spark.driver.extraJavaOptions": quick_start,
        "spark.executor.extraJavaOptions": quick_start,
    }
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", str(home))
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        with SparkContext("local-cluster[2,1,1024]", "tests", conf=SparkConf().setAll(settings.items())) as context:
            yield context


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def weights(mebibytes, seed=0):
    return np.random.default_rng(seed).random(mebibytes * MIB // 4, np.float32)


def checksums(tree):
    return {name: zlib.crc32(np.ascontiguousarray(tensor)) for name, tensor in tree.items()}


def in_tasks(sc, work, tasks=2):
    return sc.parallelize(range(tasks), tasks).map(lambda _: work()).collect()


def assert_arrives(sc, shared, tree):
    assert in_tasks(sc, lambda: checksums(shared.value())) == [checksums(tree)] * 2


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.second = (torch.nn.Linear(4, 4) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.second.weight = self.first.weight
        self.register_buffer("shift", torch.rand(4), persistent=False)
        self.plain = [torch.rand(4)]

    def forward(self, x):
        return self.second(self.first(self.frozen(x)).tanh()) + self.shift * self.plain[0]


@pytest.mark.parametrize("split", [True, False])
def test_a_tree_keeps_its_ties_compaction_and_quantised_tensors(sc, cache, store, split):
    w = weights(1).reshape(512, -1)
    tree = mstore.compact({"w": w, "b": w[0] + 1, "tied": w})
    tree |= {
        "q": mstore.quantize(w),
        "zeros": np.zeros(5 * MIB, np.uint8),
        "empty": np.ones(0),
        "rest": [1, ("a", None)],
    }
    shared = ModelBroadcast(cache, split)
    assert shared.broadcast(sc, tree) is shared

    def work():
        value, gradients = shared.value(), shared.gradients()
        assert value["tied"] is value["w"]
        assert gradients["tied"] is gradients["w"]
        assert gradients["b"].ctypes.data == gradients["w"].ctypes.data + value["w"].nbytes
        assert not gradients["w"].any()
        return store.save("returned", value).id

    assert in_tasks(sc, work) == [store.save("original", tree).id] * 2 == [shared.id] * 2
    assert shared.bytes_sent < 4 * MIB


def test_racing_workers_fill_one_private_store_once(sc, cache):
    tree = {"long": weights(53)[3:], "short": weights(1, 1), "equal": weights(1, 1)}
    shared = ModelBroadcast(cache).broadcast(sc, tree)
    assert_arrives(sc, shared, tree)
    cached = mstore.Store(cache)
    assert [version.number for name in cached.names() for version in cached.log(name)] == [1]
    assert cached.verify().ok
    assert cached.usage().stored_bytes < 55 * MIB
    assert cache.stat().st_mode & 0o777 == 0o700


def test_writes_reach_no_other_caller(sc, cache):
    shared = ModelBroadcast(cache).broadcast(sc, {"w": np.ones(MIB, np.float32)})

    def work():
        mine, other = shared.value(), shared.value()
        mine["w"] += 1
        return float(mine["w"].max()), float(other["w"].max())

    assert in_tasks(sc, work, 6) == [(2, 1)] * 6


def test_workers_keep_no_copy_of_their_own(sc, cache):
    def anonymous():
        gc.collect()
        return sum(m.anonymous for m in psutil.Process().memory_maps())

    def work():
        before = anonymous()
        tree = shared.value()
        return float(tree["w"].max()), anonymous() - before

    w = weights(160)
    shared = ModelBroadcast(cache).broadcast(sc, {"w": w})
    for largest, private_bytes in in_tasks(sc, work):
        assert largest == w.max()
        assert private_bytes < 16 * MIB


@pytest.mark.parametrize("split", [True, False])
def test_a_module_trains_on_private_gradients_and_the_drivers_is_untouched(sc, cache, split):
    net, x = Net(), torch.rand(3, 4)
    net.load_state_dict(mstore.compact(net.state_dict(keep_vars=True)), assign=True)
    net(x).sum().backward()
    before = [(p, p.data_ptr(), p.grad, copy.deepcopy(p.grad)) for p in net.parameters()]
    net.first.bias.note = "kept"
    shared = ModelBroadcast(cache, split).broadcast(sc, net)

    def work():
        assert all(p.grad is None for p in shared.value().parameters())
        replica, other = shared.value(init_gradient=True), shared.value(init_gradient=True)
        assert replica.second.weight is replica.first.weight
        assert (replica.frozen.weight.grad, replica.first.bias.note) == (None, "kept")
        output = replica(x)
        output.sum().backward()
        trained = [p for p in replica.parameters() if p.requires_grad]
        assert len({p.grad.data_ptr() - p.data_ptr() for p in trained}) == 1
        assert not other.first.weight.grad.any()
        return output.detach(), [p.grad for p in replica.parameters()]

    for output, gradients in in_tasks(sc, work):
        torch.testing.assert_close((output, gradients), (net(x), [kept for *_, kept in before]))
    for p, (same, address, gradient, kept) in zip(net.parameters(), before, strict=True):
        assert p is same and p.data_ptr() == address and p.grad is gradient
        torch.testing.assert_close(gradient, kept)


def test_parameters_that_share_memory_stay_two_objects(sc, cache):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    net[1].weight.data = net[0].weight.data
    replica = ModelBroadcast(cache).broadcast(sc, net).value()
    assert len(list(replica.parameters())) == 4
    assert replica[0].weight.data_ptr() == replica[1].weight.data_ptr()


def test_models_without_parameters(sc, cache):
    relu, plain = (ModelBroadcast(cache).broadcast(sc, model) for model in (torch.nn.ReLU(), {"lr": 0.5}))
    found = in_tasks(sc, lambda: (relu.value(True)(torch.tensor([-1, 2])).tolist(), plain.value(True)))
    assert found == [([0, 2], {"lr": 0.5})] * 2


@pytest.mark.parametrize("name", ["m.mstore", "m.safetensors"])
def test_an_open_model_arrives_as_one(sc, cache, tmp_path, name):
    mstore.save_file({"w": weights(3)}, tmp_path / "first.mstore", {"by": "me"})
    mstore.convert(tmp_path / "first.mstore", tmp_path / name)
    with mstore.open_file(tmp_path / name) as model:
        shared = ModelBroadcast(cache).broadcast(sc, model)
        expected = model.id, "me", checksums(model)
    (tmp_path / name).unlink()
    found = in_tasks(sc, lambda: ((m := shared.value()).id, m.metadata["by"], checksums(m)))
    assert found == [expected] * 2


def test_a_second_broadcast_sends_only_what_changed(sc, cache):
    tree = {"w": weights(50)}
    shared = ModelBroadcast(cache).broadcast(sc, tree)
    earlier, expected = sc.parallelize(range(2), 2).map(lambda _: checksums(shared.value())), checksums(tree)
    assert earlier.collect() == [expected] * 2
    tree["w"][1000 : 1000 + len(tree["w"]) // 100] += 1
    assert 2 * MIB < shared.broadcast(sc, tree).bytes_sent < 2.1 * MIB
    assert_arrives(sc, shared, tree)
    assert mstore.Store(cache).usage().stored_bytes == 52 * MIB
    # A new host puts the model together from the parcels of both broadcasts.
    shutil.rmtree(cache)
    assert_arrives(sc, shared, tree)
    tree["w"] += 1
    shared.broadcast(sc, tree)
    assert earlier.collect() == [expected] * 2


def test_a_shared_store_needs_only_the_id(sc, cache, store):
    tree = {"w": weights(5)}
    store.save("mine", tree)
    for model in (store.open("mine"), tree):
        shared = ModelBroadcast(cache, shared_store=store.path).broadcast(sc, model)
        assert_arrives(sc, shared, tree)
        assert shared.bytes_sent == 0
        shared.destroy()
    assert store.names() == ["mine"]
    assert store.usage().stored_bytes == 5 * MIB
    assert not cache.exists()


def test_executors_fetch_from_a_remote_and_the_driver_sends_no_weights(sc, cache, store, tmp_path):
    remote, tree = mstore.Remote(tmp_path / "remote"), {"w": weights(5)}
    store.save("m", tree, tags=["live"])
    store.push(remote, "m:live")
    shared = ModelBroadcast(cache).broadcast(sc, remote.location, "m:live")
    own = ModelBroadcast().broadcast(sc, mstore.Cache(remote, tmp_path / "own"), "m", framework="numpy")
    opened = ModelBroadcast(cache).broadcast(sc, remote.open("m"))
    assert not cache.exists()
    # The tag moves on, and the job keeps the version that the driver saw.
    store.save("m", {"w": weights(1)}, tags=["live"])
    store.push(remote, "m:live")
    for each in shared, own, opened:
        assert each.bytes_sent == 0
        assert len(cloudpickle.dumps(each)) < 2000
        assert_arrives(sc, each, tree)
    [folder] = (cache / ".remotes").iterdir()
    assert [mstore.Store(path).usage().stored_bytes for path in (folder, tmp_path / "own")] == [5 * MIB] * 2
    assert cache.stat().st_mode & 0o777 == 0o700
    shutil.rmtree(remote.location)
    assert_arrives(sc, shared, tree)
    # The same folder still takes what a driver sends.
    assert_arrives(sc, shared.broadcast(sc, tree), tree)
    with pytest.raises(mstore.ArgumentError, match="need a ref"):
        shared.broadcast(sc, remote)


def test_executors_with_separate_caches(sc):
    tree = {"w": weights(5)}
    shared = ModelBroadcast("relative").broadcast(sc, tree)
    found = in_tasks(sc, lambda: (os.getcwd(), checksums(shared.value())), 8)
    assert [sums for _, sums in found] == [checksums(tree)] * 8
    assert [len(mstore.Store(Path(place, "relative")).names()) for place in {place for place, _ in found}] == [1, 1]


def flip_a_byte(path, offset):
    Path(path).chmod(0o600)
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


@pytest.mark.parametrize("harm", ["chunk", "manifest", "short segment", "lost segment", "wipe"])
def test_a_harmed_cache_is_filled_again(sc, cache, harm):
    tree = {"w": weights(5)}
    shared = ModelBroadcast(cache).broadcast(sc, tree)
    assert_arrives(sc, shared, tree)
    [segment] = (cache / "arena").iterdir()
    {
        "chunk": lambda: flip_a_byte(segment, 3 * MIB),
        "manifest": lambda: flip_a_byte(cache / "manifests" / shared.id, 100),
        "short segment": lambda: os.truncate(segment, MIB),
        "lost segment": segment.unlink,
        "wipe": lambda: shutil.rmtree(cache),
    }[harm]()
    assert_arrives(sc, shared, tree)


def test_a_parcel_damaged_on_the_way_is_refused(sc, cache, monkeypatch):
    shared = ModelBroadcast(cache).broadcast(sc, {"w": weights(1)})
    sound = broadcast.read
    with monkeypatch.context() as patch:
        patch.setattr(
            mstore._spark.broadcast, "read", lambda b: got[::-1] if isinstance(got := sound(b), bytes) else got
        )
        with pytest.raises(mstore.CorruptError, match="on arrival"):
            shared.value()
    assert mstore.Store(cache).names() == []
    np.testing.assert_array_equal(shared.value()["w"], weights(1))


def test_the_least_recently_used_is_evicted_under_a_running_task(sc, cache):
    a, b, c = (ModelBroadcast(cache, cache_bytes=9 * MIB).broadcast(sc, {"w": weights(4, i)}) for i in range(3))
    a.value()
    in_use = b.value()
    a.value()
    c.value()
    assert mstore.Store(cache).names() == sorted(f"broadcast/{kept.id}" for kept in (a, c))
    assert mstore.Store(cache).usage().disk_bytes < 9 * MIB
    np.testing.assert_array_equal(in_use["w"], weights(4, 1))
    assert_arrives(sc, b, in_use)


def test_a_cache_that_others_can_enter_is_refused(sc, cache):
    (cache / "something").mkdir(parents=True)
    cache.chmod(0o755)
    with pytest.raises(mstore.ArgumentError, match="open to other users"):
        ModelBroadcast(cache).broadcast(sc, {}).value()


def test_unpersist_and_destroy(sc, cache):
    tree = {"w": weights(1)}
    shared = ModelBroadcast(cache).broadcast(sc, tree)
    assert_arrives(sc, shared, tree)
    with pytest.raises(mstore.UnsupportedError, match="never pickles"):
        shared.broadcast(sc, {"bad": object()})
    shared.unpersist(blocking=True)
    shutil.rmtree(cache)
    assert_arrives(sc, shared, tree)
    shared.destroy(blocking=True)
    with pytest.raises(mstore.ArgumentError, match="destroyed"):
        shared.value()
    assert_arrives(sc, shared.broadcast(sc, tree), tree)


@pytest.mark.long
def test_a_real_model_infers_and_trains_as_in_one_process(sc, cache, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "spark_inference_and_training.py"))["run"](sc, cache)
    printed = capsys.readouterr().out
    assert "8 embeddings match" in printed
    assert "step 3 sent 6." in printed
    assert "trained weights match" in printed


def test_an_executor_killed_while_it_fills_the_cache(sc, cache, tmp_path):
    tree = {"w": weights(60)}
    shared = ModelBroadcast(cache).broadcast(sc, tree)
    killed = tmp_path / "killed"

    def work():
        sound, calls = broadcast.read, []

        def read_or_die(broadcast):
            calls.append(broadcast)
            if len(calls) == 3 and not killed.exists():
                killed.touch()
                next(parent for parent in psutil.Process().parents() if parent.name() == "java").kill()
                os._exit(1)
            return sound(broadcast)

        broadcast.read = read_or_die
        try:
            return checksums(shared.value())
        finally:
            broadcast.read = sound

    assert in_tasks(sc, work) == [checksums(tree)] * 2
    assert killed.exists()
    assert not any((cache / "tmp").iterdir())


@pytest.mark.long
def test_a_tensor_over_two_gibibytes(sc, cache):
    tree = {"w": np.arange((2200 * MIB) // 8)}
    shared = ModelBroadcast(cache).broadcast(sc, tree)
    assert shared.bytes_sent > 2200 * MIB
    assert_arrives(sc, shared, tree)
    shared.destroy(blocking=True)
    shutil.rmtree(cache)
