"""mstore.distributed in a job: FSDP2, tensor parallelism, background saves and cached plans."""

import multiprocessing
import os
import socket

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import on_ranks
from sharded_states import gathered, line, load, noise, quiet_when_alone, rows, save
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from mstore.distributed import StorageWriter

pytestmark = quiet_when_alone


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
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    stager, group = DefaultStager(StagingOptions(False, False, False, False)), dist.new_group(backend="gloo")
    state, writer, ids = rows(), StorageWriter(store, "m", expect=False), []
    for _ in range(2):
        saving = dcp.async_save(state, storage_writer=writer, process_group=group, async_stager=stager)
        state["w"].neg_()
        ids.append(saving.result().storage_data.id)
    return ids


@pytest.mark.needs(torch="2.9")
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
@pytest.mark.needs(torch="2.13")
def test_a_background_save_may_run_in_another_process(store):
    expected = store.save("plain", {"w": noise(0, 1500, 1000)}).id
    assert [result.storage_data.id for result in on_ranks(2, save_in_another_process, store)] == [expected] * 2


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
