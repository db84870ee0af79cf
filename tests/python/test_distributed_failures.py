"""mstore.distributed when a rank fails or dies, or has a rival."""

import os
import signal
import time
from pathlib import Path

import pytest
import sharded_states
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import KILLED, on_ranks
from sharded_states import MIB, collect, failure_of, line, noise, quiet_when_alone, rows, save, spread
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor, Partial, Shard

import mstore
from mstore._distributed import link
from mstore.distributed import StorageWriter

pytestmark = quiet_when_alone
local_target = sharded_states.local_target
target = sharded_states.target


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
    """A rank with none below it in the tree sends the lengths of its offer, its readiness, and then its report."""
    announcements = []
    on_exchange(lambda sent: sent == [8] and (announcements.append(1) or len(announcements) == 3), action)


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
    error = failure_of(save, state, target, f"m{rank}")[2]
    assert isinstance(error, mstore.ArgumentError) and "give them one name" in str(error)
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


@pytest.mark.needs(torch="2.9")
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
