"""What mstore.distributed makes of replicas, ties, keys and values, where DCP would lose them in silence."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import on_ranks
from sharded_states import (
    MIB,
    line,
    load,
    noise,
    quiet_when_alone,
    save,
    spread,
)
from torch.distributed.tensor import Shard

import mstore
from mstore.distributed import StorageReader

pytestmark = quiet_when_alone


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


def save_replicas_that_have_drifted(store):
    state = {name: torch.zeros(size) for name, size in {"same": MIB, "small": 9000, "end": MIB, "rows": MIB}.items()}
    if dist.get_rank() == 1:
        state["small"][5000] = state["end"][-1] = state["rows"][500_000:510_000] = 1
    with pytest.warns(mstore.LossWarning, match="differ in 'small', 'end', 'rows', and"):
        save(state, store)


def test_replicas_that_differ_only_far_from_their_start_are_named(store):
    on_ranks(2, save_replicas_that_have_drifted, store)


def save_under_a_common_key_and_an_own(store):
    own = torch.full((3,), dist.get_rank())
    with pytest.warns(mstore.LossWarning, match="differ in 'common', and"):
        save({"common": own, f"rank{dist.get_rank()}": own}, store)


def test_a_tie_never_gives_a_ranks_own_key_the_values_of_another(store):
    on_ranks(2, save_under_a_common_key_and_an_own, store)
    assert [store.load("m")[f"rank{rank}"].tolist() for rank in (0, 1)] == [[0, 0, 0], [1, 1, 1]]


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


@dataclasses.dataclass
class Progress:
    epoch: int


@pytest.mark.needs(torch="2.8")
def test_values_are_stored_with_no_pickle(store):
    trap = pickle.dumps(SystemExit("unpickled"))
    state = {"bytes": trap, "progress": Progress(3), "array": np.arange(3), "sparse": torch.eye(2).to_sparse()}
    state |= {"w": torch.nn.Parameter(torch.ones(1)), "packed": torch.arange(4).byte().view(torch.float4_e2m1fn_x2)}
    assert save(state, store).id == store.save("plain", state).id
    blank = dict.fromkeys(state) | {"w": torch.zeros(1), "packed": torch.zeros(4).byte().view(torch.float4_e2m1fn_x2)}
    assert store.save("again", load(blank, store, types=[Progress]) | {"w": state["w"]}).id == store.resolve("m").id
    assert blank["progress"] == Progress(3) and blank["bytes"] == trap
