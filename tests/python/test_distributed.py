"""mstore.distributed on real ranks: however tensors are sharded, the version is that of a plain save."""

import numpy as np
import pytest
import sharded_states
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import on_ranks
from sharded_states import collect, gathered, line, load, mapped, noise, quiet_when_alone, rows, save, spread
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import mstore
from mstore.distributed import StorageWriter

pytestmark = quiet_when_alone
target = sharded_states.target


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


def save_from_some_ranks(store):
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        mesh = dist.device_mesh.DeviceMesh.from_group(group, "cpu")
        state = {"w": spread(noise(0, 1500, 1000), mesh, Shard(1))}
        dcp.save(state, storage_writer=StorageWriter(store, "some"), process_group=group)
    save(rows(), store, "all")


@pytest.mark.needs(torch="2.13")
def test_a_group_of_some_ranks_can_save(store):
    on_ranks(3, save_from_some_ranks, store)
    assert store.resolve("some").id == store.resolve("all").id == store.save("m", {"w": noise(0, 1500, 1000)}).id


def save_mostly_frozen(store):
    frozen = {"frozen": rows(9, 3)}
    return [save(frozen | {"head": spread(noise(i, 99, 9), line(), Shard(0))}, store).bytes_added for i in range(2)]


def test_a_frozen_part_is_stored_once(store):
    assert on_ranks(3, save_mostly_frozen, store)[0] == [4500 * 4000 + 99 * 36, 99 * 36]
