"""mstore.distributed on real ranks. A function that is no test runs on each of them."""

import collections
import dataclasses
import multiprocessing
import os
import pickle
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import KILLED, on_ranks
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mstore
from mstore._distributed import link, reader
from mstore.distributed import StorageReader, StorageWriter

MIB = 1 << 20
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")


@pytest.fixture(params=["store", pytest.param("folder", marks=pytest.mark.long), "bucket"])
def target(request, store, tmp_path):
    if request.param == "store":
        return store
    return mstore.Remote(tmp_path / "remote" if request.param == "folder" else request.getfixturevalue("s3"))


@pytest.fixture(params=["store", "folder"])
def local_target(request, store, tmp_path):
    return store if request.param == "store" else mstore.Remote(tmp_path / "remote")


def noise(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def rows(seed=0, scale=1):
    """Its shards do not end where chunks do."""
    return {"w": spread(noise(seed, 1500 * scale, 1000), line(), Shard(0))}


def mapped(function, tree):
    if isinstance(tree, dict):
        return {str(key): mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [mapped(function, value) for value in tree]
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def gathered(tree):
    return mapped(lambda tensor: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone(), tree)


def save(state, target, name="m", *, planner=None, **options):
    writer = StorageWriter(target, name, **options)
    result = dcp.save(state, storage_writer=writer, planner=planner)
    assert result.storage_data == writer.version
    return writer.version


def load(state, source, ref="m", **options):
    dcp.load(state, storage_reader=StorageReader(source, ref, **options))
    return state


def failure_of(function, *arguments, **options):
    with pytest.raises(CheckpointException) as caught:
        function(*arguments, **options)
    return {rank: error for rank, (error, _) in caught.value.failures.items()}


def collect(target):
    return target.gc() if isinstance(target, mstore.Store) else target.gc(grace=0)


def on_exchange(wanted, action):
    """Acts once, before the first exchange that is `wanted` by the lengths that this rank is to send."""
    exchange = link.Link.__call__

    def meddling(self, messages):
        if wanted([length for _, _, length in messages[0]]):
            link.Link.__call__ = exchange
            action()
        exchange(self, messages)

    link.Link.__call__ = meddling


def after_storing(action):
    """On a rank but 0, the second message of 8 bytes announces its report."""
    announcements = []
    on_exchange(lambda sent: sent == [8] and (announcements.append(1) or len(announcements) == 2), action)


# Layouts


def whole_tree():
    tree = {name: noise(seed, 1100, 701) for seed, name in enumerate(("rows", "columns", "grid", "replicated"))}
    tree["cube"] = noise(5, 5, 7, 3).to(torch.bfloat16)
    tree["short"] = torch.arange(2)
    tree["row"] = noise(6, 1, 9)
    tree["zeros"] = torch.zeros(5, 1 << 18)
    tree["empty"] = torch.ones(0, 4)
    tree["plain"] = {"scalar": torch.tensor(2.5), "flags": [torch.tensor([True]), 7], "lr": 0.1, "betas": (0.9, 0.99)}
    tree["rng"] = np.random.RandomState(0).get_state()
    return tree


def laid_out(tree, turn=0):
    """Each turn shards every tensor in another way."""
    count = dist.get_world_size()
    mesh, grid = line(), init_device_mesh("cpu", (2, count // 2) if count % 2 == 0 else (1, count))
    ways = [(mesh, Shard(0)), (mesh, Shard(-1)), (grid, Shard(0), Shard(-1)), (grid, Replicate(), Shard(0))]
    names = "rows", "columns", "grid", "replicated", "short", "cube", "zeros", "empty", "row"
    return tree | {name: spread(tree[name], *ways[(i + turn) % 4]) for i, name in enumerate(names)}


def save_and_load_every_layout(target, name):
    version = save(laid_out(whole_tree()), target, name, metadata={"step": 1}, files={"a.txt": b"b"}, tags="best")
    blank = mapped(lambda tensor: torch.full_like(tensor, 1), whole_tree()) | {"rng": None}
    blank["plain"] |= {"lr": None, "betas": None}
    loaded = gathered(load(laid_out(blank, 1), target, name))
    np.testing.assert_equal(loaded.pop("rng"), (expected := whole_tree()).pop("rng"))
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    return version


def test_every_layout_gives_the_version_of_a_plain_save(target, tmp_path):
    plain = mstore.Store(tmp_path / "plain")
    expected = plain.save("m", whole_tree(), metadata={"step": 1}, files={"a.txt": b"b"})
    first, *others = on_ranks(4, save_and_load_every_layout, target, "m")
    assert (first.id, first.tags, first.metadata) == (expected.id, ("best",), {"step": 1})
    assert others == [first] * 3 and target.log("m") == [first]
    assert target.seal("m") == plain.seal("m") and target.verify().ok
    if isinstance(target, mstore.Store):
        assert first.bytes_added == expected.bytes_added
    else:
        assert 0 < first.bytes_added < expected.bytes_added
        assert mstore.Store(tmp_path / "host").pull(target, "m").versions[0].id == expected.id

    again = on_ranks(3, save_and_load_every_layout, target, "m")[0]
    assert (again.id, again.number, again.bytes_added) == (expected.id, 2, 0)
    assert save(whole_tree(), target, metadata={"step": 1}, files={"a.txt": b"b"}).id == expected.id
    collect(target)
    assert target.verify().ok


def save_in_shards(store, matrices):
    """By rows and by columns in turn."""
    shards = [spread(torch.from_numpy(matrix), line(), Shard(i % 2)) for i, matrix in enumerate(matrices.values())]
    save(dict(zip(matrices, shards, strict=True)), store, "sharded")


def save_stages(store):
    """As pipeline stages, the ranks have different keys."""
    rank = dist.get_rank()
    return save({"layers": {str(rank): noise(rank, 4)}}, store).id


def test_ranks_may_hold_different_keys(store):
    whole = {"layers": {str(rank): noise(rank, 4) for rank in range(3)}}
    assert on_ranks(3, save_stages, store) == [store.save("whole", whole).id] * 3


def save_sharded_tensors(store):
    """As the first FSDP makes them. Each rank has two blocks of columns."""
    rank, whole = dist.get_rank(), noise(0, 700, 800)

    def sharded(tensor):
        starts = 200 * rank, 200 * (rank + 2)
        places = [ShardMetadata([0, start], [700, 200], f"rank:{rank}/cpu") for start in starts]
        blocks = [tensor[:, start : start + 200].contiguous() for start in starts]
        return init_from_local_shards([LocalShard(*pair) for pair in zip(blocks, places, strict=True)], 700, 800)

    version = save({"w": sharded(whole)}, store)
    loaded = load({"w": sharded(torch.zeros_like(whole))}, store)["w"]
    for ours, theirs in zip(loaded.local_shards(), sharded(whole).local_shards(), strict=True):
        assert torch.equal(ours.tensor, theirs.tensor)
    return version.id


def test_a_rank_may_hold_several_shards_of_a_tensor(store):
    assert on_ranks(2, save_sharded_tensors, store) == [store.save("plain", {"w": noise(0, 700, 800)}).id] * 2


# Training


def trainee(tensor_parallel):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(600, 1000), torch.nn.ReLU(), torch.nn.Linear(1000, 8))
    mesh = line()
    if tensor_parallel:
        grid = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
        parallelize_module(model, grid["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = grid["data"]
    fully_shard(model, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), foreach=False)


def step(model, optimizer):
    model(noise(1, 4, 600)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def train_and_save(store, folder):
    parts = trainee(True)
    step(*parts)
    state = state_of(*parts)
    expected = gathered(state)
    dcp.save(state, checkpoint_id=folder)
    writer = StorageWriter(store, "m")
    saving = dcp.async_save(state, storage_writer=writer, process_group=dist.new_group(backend="gloo"))
    step(*parts)
    assert saving.result().storage_data == writer.version
    assert writer.version.id == store.save("gathered", expected).id

    resumed = trainee(True)
    state = load(state_of(*resumed), store)
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step(*resumed)
    assert store.save("resumed", gathered(state_of(*resumed))).id == save(state_of(*parts), store, "unbroken").id


def reshard(store):
    return save(load(state_of(*trainee(False)), store), store, "resharded")


def test_a_run_with_fsdp_and_tensor_parallelism_resumes_on_any_ranks(store, tmp_path):
    on_ranks(4, train_and_save, store, tmp_path / "dcp")
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "merged.pt")
    torch.testing.assert_close(store.load("m")["model"], torch.load(tmp_path / "merged.pt")["model"], rtol=0, atol=0)
    version = on_ranks(3, reshard, store)[0]
    assert (version.id, version.bytes_added) == (store.resolve("m").id, 0)


def save_in_the_background(store):
    """Two saves overlap on groups of their own, while the default group is in use."""
    states = [rows(0), rows(1)]
    writers = [StorageWriter(store, "m", metadata=(metadata := {"step": 1})) for _ in states]
    groups = [dist.new_group(backend="gloo") for _ in states]
    savings = [
        dcp.async_save(state, storage_writer=writer, process_group=group)
        for state, writer, group in zip(states, writers, groups, strict=True)
    ]
    metadata["step"] = 2
    for state in states:
        state["w"].zero_()
    dist.all_reduce(torch.ones(1))
    return [saving.result().storage_data.id for saving in savings]


def test_a_background_save_is_of_the_moment_of_its_call(store):
    expected = [store.save("plain", {"w": noise(seed, 1500, 1000)}, metadata={"step": 1}).id for seed in (0, 1)]
    assert on_ranks(2, save_in_the_background, store) == [expected] * 2


def save_through_a_kept_stager(store):
    stager, group = DefaultStager(StagingOptions(False, False, False, False)), dist.new_group(backend="gloo")
    state, writer, ids = rows(), StorageWriter(store, "m", expect=False), []
    for _ in range(2):
        saving = dcp.async_save(state, storage_writer=writer, process_group=group, async_stager=stager)
        state["w"].neg_()
        ids.append(saving.result().storage_data.id)
    return ids


def test_a_writer_and_a_stager_serve_many_background_saves(store):
    expected = [store.save("plain", {"w": sign * noise(0, 1500, 1000)}).id for sign in (1, -1)]
    assert on_ranks(2, save_through_a_kept_stager, store) == [expected] * 2


def save_in_another_process(store):
    # Left to itself, DCP would have its processes meet on every interface.
    ports = [None]
    if dist.get_rank() == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        ports = [listener.getsockname()[1]]
        _meeting = dist.TCPStore("127.0.0.1", ports[0], is_master=True, master_listen_fd=listener.detach())
    dist.broadcast_object_list(ports)
    os.environ.update(DCP_USE_PREFIX_STORE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ports[0]))
    kind = AsyncCheckpointerType.PROCESS
    result = dcp.async_save(rows(), storage_writer=StorageWriter(store, "m"), async_checkpointer_type=kind).result()
    for child in multiprocessing.active_children():
        child.kill()
    return result


@pytest.mark.long
def test_a_background_save_may_run_in_another_process(store):
    expected = store.save("plain", {"w": noise(0, 1500, 1000)}).id
    assert [result.storage_data.id for result in on_ranks(2, save_in_another_process, store)] == [expected] * 2


def save_from_some_ranks(store):
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        mesh = dist.device_mesh.DeviceMesh.from_group(group, "cpu")
        state = {"w": spread(noise(0, 1500, 1000), mesh, Shard(1))}
        dcp.save(state, storage_writer=StorageWriter(store, "some"), process_group=group)
    save(rows(), store, "all")


def test_a_group_of_some_ranks_can_save(store):
    on_ranks(3, save_from_some_ranks, store)
    assert store.resolve("some").id == store.resolve("all").id == store.save("m", {"w": noise(0, 1500, 1000)}).id


def save_with_cached_plans(store):
    writer = StorageWriter(store, "m", expect=False)
    for seed in range(4):
        # From the third on, one rank's plan differs and the other's does not.
        own = {"own": torch.ones(2)} if seed >= 2 and dist.get_rank() == 1 else {}
        dcp.save(rows(seed) | own, storage_writer=writer, planner=dcp.DefaultSavePlanner(enable_plan_caching=True))
        whole = {"w": noise(seed, 1500, 1000)} | ({"own": torch.ones(2)} if seed >= 2 else {})
        assert (writer.version.number, writer.version.id) == (seed + 1, store.save("plain", whole).id)


def test_cached_plans_carry_nothing_over_from_an_earlier_save(store):
    on_ranks(2, save_with_cached_plans, store)


def save_mostly_frozen(store):
    frozen = {"frozen": rows(9, 3)}
    return [save(frozen | {"head": spread(noise(i, 99, 9), line(), Shard(0))}, store).bytes_added for i in range(2)]


def test_a_frozen_part_is_stored_once(store):
    assert on_ranks(3, save_mostly_frozen, store)[0] == [4500 * 4000 + 99 * 36, 99 * 36]


def read_own_rows(source):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    state = {"w": rows(0, 6)["w"].zero_()}
    before = bytes_read()
    load(state, source)
    return bytes_read() - before


def test_each_rank_reads_only_its_part(local_target):
    save({"w": noise(0, 9000, 1000)}, local_target)
    assert all(9e6 < count < 17e6 for count in on_ranks(3, read_own_rows, local_target))


# Failures and rivals


def save_until_killed(target, victim):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim:
        # The coordinator dies in the middle of the exchange, and another rank once it has stored its share.
        after_storing(die) if victim > 0 else on_exchange(lambda sent: sum(sent) > 100_000, die)
    state = {"w": spread(noise(1, 4500, 1000), line(), Shard(1))}
    with pytest.raises((RuntimeError, CheckpointException)):
        save(state, target)
    # The survivors hold no lock.
    if isinstance(target, mstore.Store):
        target.gc(wait=60)


def files_of(target):
    root = Path(target.path if isinstance(target, mstore.Store) else target.location)
    return sorted(path for folder in ("arena", "tmp", "packs", "manifests") for path in (root / folder).glob("*"))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_leaves_no_version_and_gc_frees_the_rest(local_target, victim):
    before = save({"w": noise(0, 9)}, local_target)
    files = files_of(local_target)
    assert on_ranks(3, save_until_killed, local_target, victim) == [KILLED if i == victim else None for i in range(3)]
    assert local_target.log("m") == [before]
    if victim > 0 and isinstance(local_target, mstore.Remote):
        assert len(files_of(local_target)) > len(files)
    collect(local_target)
    assert files_of(local_target) == files and local_target.verify().ok


def fail_in_turn(target, elsewhere):
    rank, state = dist.get_rank(), rows()
    errors = failure_of(save, state | {f"own{rank}": object() if rank == 1 else 1}, target)
    assert isinstance(errors[1], mstore.UnsupportedError) and "'own1'" in str(errors[1])
    assert all("rank 1 failed" in str(errors[other]) and "never pickles" in str(errors[other]) for other in (0, 2))

    errors = failure_of(save, state, elsewhere if rank == 2 else target)
    assert len(errors) == 3 and all("that rank 0 saves to" in str(error) for error in errors.values())
    assert "give them one name" in str(failure_of(save, state, target, f"m{rank}")[2])
    assert "tag" in str(failure_of(save, state, target, tags="v1")[1])
    assert "tuple" in str(failure_of(save, {"pair": (state["w"], 1)}, target)[0])
    partial = DTensor.from_local(torch.ones(2), line(), [Partial()])
    assert "partial" in str(failure_of(save, {"sum": partial}, target)[0])
    with pytest.raises(mstore.UnsupportedError, match="use_collectives"):
        dcp.save(state, storage_writer=StorageWriter(target, "m"), use_collectives=False)
    assert target.names() == []

    # The ranks are still in step.
    version = save(state, target, expect=False)
    errors = failure_of(save, state, target, expect=False)
    assert [type(error) for error in errors.values()] == [mstore.ConflictError] * 3
    return version


def test_what_fails_on_one_rank_fails_on_all_and_leaves_nothing(local_target, tmp_path):
    version = on_ranks(3, fail_in_turn, local_target, type(local_target)(tmp_path / "elsewhere"))[0]
    assert local_target.log("m") == [version] and not (tmp_path / "elsewhere").exists()
    collect(local_target)
    assert local_target.verify().ok


def save_after_an_interruption(store):
    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if dist.get_rank() == 1:
        on_exchange(lambda sent: sum(sent) > 100_000, interrupt)
    state = {"w": spread(noise(1, 4500, 1000), line(), Shard(1))}
    errors = failure_of(save, state, store)
    assert "rank 1 failed" in str(errors[0]) and isinstance(errors[1], KeyboardInterrupt)
    return save(state, store).number


def test_a_signal_during_an_exchange_leaves_the_ranks_in_step(store):
    assert on_ranks(2, save_after_an_interruption, store) == [1, 1]


def save_beside_a_rival(target, folder):
    def interfere():
        # The old version's chunks are this save's too.
        target.remove("old", all=True)
        if isinstance(target, mstore.Store):
            with pytest.raises(mstore.ConflictError, match="another writer"):
                target.gc(wait=0.05)
            target.save("m", {"rival": 1})
        else:
            time.sleep(1.1)
            assert target.gc(grace=0).freed_bytes > MIB
            mstore.Store(folder).push(target, mstore.Store(folder).save("m", {"rival": 1}))

    if dist.get_rank() == 1:
        after_storing(interfere)
    return save({"old": rows(0), "new": rows(1)}, target)


def test_gc_and_another_commit_in_the_middle_do_no_harm(target, tmp_path):
    save({"w": noise(0, 1500, 1000)}, target, "old")
    version = on_ranks(2, save_beside_a_rival, target, tmp_path / "rival")[0]
    collect(target)
    assert version.number == 2 and target.load("m:v1") == {"rival": 1} and target.verify().ok
    expected = {"old": {"w": noise(0, 1500, 1000)}, "new": {"w": noise(1, 1500, 1000)}}
    torch.testing.assert_close(target.load(version), expected, rtol=0, atol=0)


# What DCP does silently


def load_across_a_commit(store):
    early = StorageReader(store, "m") if dist.get_rank() == 0 else None
    dist.barrier()
    if dist.get_rank() == 1:
        store.save("m", {"w": torch.full((4,), 2.0)})
    state = {"w": spread(torch.zeros(4), line(), Shard(0))}
    error = failure_of(dcp.load, state, storage_reader=early or StorageReader(store, "m"))[0]
    assert isinstance(error, mstore.ConflictError) and "'m:v1', and rank 1 'm:v2'" in str(error)
    assert not state["w"].to_local().any()


def test_ranks_that_found_different_versions_load_nothing(store):
    store.save("m", {"w": torch.ones(4)})
    on_ranks(2, load_across_a_commit, store)


def save_own_values(store):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    own = {"position": rank, "rng": torch.get_rng_state()}
    with pytest.warns(mstore.LossWarning, match="differ in 'position', 'rng', and.*put the rank in the key"):
        save(own | {"step": 5, "same": torch.ones(3)}, store)
    save({f"rank{rank}": own}, store)
    loaded = load({f"rank{rank}": {"position": None, "rng": torch.zeros_like(own["rng"])}}, store)
    torch.testing.assert_close(loaded[f"rank{rank}"], own)


def test_values_that_differ_under_one_key_are_named(store):
    on_ranks(2, save_own_values, store)


def tied_tree(shard):
    table, small = shard(noise(0, 1500, 1000)), noise(1, 9)
    return {"embedding": table, "equal": table.clone(), "head": table.detach(), "a": small, "b": small}


def save_ties(store):
    return save(tied_tree(lambda tensor: spread(tensor, line(), Shard(0))), store).id


def test_ties_are_kept(store):
    assert on_ranks(3, save_ties, store)[0] == store.save("plain", tied_tree(lambda tensor: tensor)).id
    tree = store.load("m")
    assert tree["head"] is tree["embedding"] and tree["a"] is tree["b"]
    assert tree["equal"].data_ptr() != tree["head"].data_ptr()


def test_of_targets_that_are_tied_the_last_is_loaded(store):
    save({"a": noise(0, 3000, 1000), "b": noise(1, 3000, 1000)}, store)
    table = torch.zeros(3000, 1000)
    load({"a": table, "b": table}, store)
    assert torch.equal(table, noise(1, 3000, 1000))


def test_stored_keys_that_nobody_reads_are_named(store):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    save({"optimizer": optimizer}, store)
    with pytest.warns(mstore.LossWarning, match=r"'optimizer.state.0.step', .* and 3 more of 'm:v1' were not loaded"):
        load({"optimizer": torch.optim.AdamW(model.parameters())}, store)
    assert "Missing key" in str(failure_of(load, {"other": 1}, store)[0])


def test_flattening_changes_keys_and_a_load_finds_them_again(store):
    save({"by number": {0: torch.ones(1), 1: "one"}, "counts": collections.Counter({30: 1}), "empty": {}}, store)
    assert store.load("m") == {"by number": {"0": torch.ones(1), "1": "one"}, "counts": {"30": 1}}
    state = {"by number": {0: torch.zeros(1), 1: None}, "counts": collections.Counter({30: 0}), "empty": {}}
    assert load(state, store) == {"by number": {0: torch.ones(1), 1: "one"}, "counts": {30: 1}, "empty": {}}


def test_an_unflattened_state_dict_is_kept_as_it_is(store):
    tree = {"state": {0: {"step": torch.ones(2)}, "empty": {}}}
    as_it_is = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
    assert save(tree, store, planner=dcp.DefaultSavePlanner(**as_it_is)).id == store.save("plain", tree).id
    state = {"state": None}
    dcp.load(state, storage_reader=StorageReader(store, "m"), planner=dcp.DefaultLoadPlanner(**as_it_is))
    assert store.save("again", state).id == store.resolve("m").id


def test_a_load_that_rounds_says_so(local_target, monkeypatch):
    monkeypatch.setattr(reader, "_STAGING_BYTES", 100)
    values = noise(0, 1, 30, 7)
    save({"w": values}, local_target)
    for blank in torch.zeros(1, 30, 7, dtype=torch.float64), torch.zeros(7, 30, 1).permute(2, 1, 0):
        assert torch.equal(load({"w": blank}, local_target)["w"].float(), values)
    with pytest.warns(mstore.LossWarning, match="'w' of 'm:v1' were rounded"):
        assert torch.equal(load({"w": values.bfloat16().zero_()}, local_target)["w"], values.bfloat16())


@dataclasses.dataclass
class Progress:
    epoch: int


def test_values_are_stored_with_no_pickle(store):
    trap = pickle.dumps(SystemExit("unpickled"))
    state = {"bytes": trap, "progress": Progress(3), "array": np.arange(3), "sparse": torch.eye(2).to_sparse()}
    state |= {"w": torch.nn.Parameter(torch.ones(1)), "packed": torch.arange(4).byte().view(torch.float4_e2m1fn_x2)}
    assert save(state, store).id == store.save("plain", state).id
    blank = dict.fromkeys(state) | {"w": torch.zeros(1), "packed": torch.zeros(4).byte().view(torch.float4_e2m1fn_x2)}
    assert store.save("again", load(blank, store, types=[Progress]) | {"w": state["w"]}).id == store.resolve("m").id
    assert blank["progress"] == Progress(3) and blank["bytes"] == trap


def load_foreign(source):
    table = noise(0, 900, 700)
    for ref, expected in ("arrays", table), ("mixed", table), ("views", table.T):
        for way in Shard(0), Shard(1):
            state = {"model": {"w": spread(torch.zeros(expected.shape), line(), way)}, "first": torch.zeros(700)}
            assert torch.equal(load(state, source, ref)["model"]["w"].full_tensor(), expected)
            assert torch.equal(state["first"], table[1])


def test_any_version_of_a_dict_can_be_loaded_in_shards(store, tmp_path):
    table = noise(0, 900, 700)
    store.save("arrays", {"model.w": table.numpy(), "first": table[1].clone().numpy()})
    store.save("mixed", {"model": {"w": table.numpy()}, "first": table[1].clone()})
    store.save("views", {"model": {"w": table.T}, "first": table[1]})
    store.push(tmp_path / "remote", store.names())
    for source in store, tmp_path / "remote", mstore.Cache(tmp_path / "remote", tmp_path / "cache"):
        on_ranks(2, load_foreign, source)


def test_dcp_can_make_the_state_dict_from_the_metadata(store):
    tree = {"model": {"w": noise(0, 3, 2)}, "groups": [{"lr": 0.1, "params": ["w"]}]}
    save(tree, store)
    loaded = dcp.state_dict_loader._load_state_dict_from_keys(storage_reader=StorageReader(store, "m"))
    assert store.save("again", loaded).id == store.resolve("m").id
    assert store.load(save({}, store, "empty")) == {}


def test_mistakes_are_refused_before_dcp_can_hide_them(store):
    store.save("list", [1])
    store.save("twice", {"a.b": 1, "a": {"b": 2}})
    with pytest.raises(mstore.NotFoundError, match="absent"):
        StorageReader(store, "absent")
    with pytest.raises(mstore.ArgumentError, match="not a dict"):
        StorageReader(store, "list")
    with pytest.raises(mstore.UnsupportedError, match=r"two values that DCP calls 'a\.b'"):
        StorageReader(store, "twice")
    with pytest.raises(mstore.ArgumentError, match="has not committed"):
        _ = StorageWriter(store, "m").version


def test_a_checkpoint_id_is_a_name_or_a_ref(store):
    writer = pickle.loads(pickle.dumps(StorageWriter(store, "unused")))
    dcp.save({"step": 4}, storage_writer=writer, checkpoint_id="m")
    store.save("other", {"step": 5})
    state = {"step": None}
    dcp.load(state, storage_reader=StorageReader(store, "other"), checkpoint_id="m:v1")
    assert state == {"step": 4} and store.names() == ["m", "other"]
