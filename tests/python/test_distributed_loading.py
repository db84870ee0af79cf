"""What each rank reads through mstore.distributed, and what it is told."""

import pickle
from pathlib import Path

import pytest
import sharded_states
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import on_ranks
from sharded_states import failure_of, line, load, noise, quiet_when_alone, rows, save, spread
from torch.distributed.tensor import Shard

import mstore
from mstore._distributed import reader
from mstore.distributed import StorageReader, StorageWriter

pytestmark = quiet_when_alone
local_target = sharded_states.local_target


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


def test_a_load_that_rounds_says_so(local_target, monkeypatch):
    monkeypatch.setattr(reader, "_STAGING_BYTES", 100)
    values = noise(0, 1, 30, 7)
    save({"w": values}, local_target)
    for blank in torch.zeros(1, 30, 7, dtype=torch.float64), torch.zeros(7, 30, 1).permute(2, 1, 0):
        assert torch.equal(load({"w": blank}, local_target)["w"].float(), values)
    with pytest.warns(mstore.LossWarning, match="'w' of 'm:v1' were rounded"):
        assert torch.equal(load({"w": values.bfloat16().zero_()}, local_target)["w"], values.bfloat16())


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


@pytest.mark.needs(torch="2.13")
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
