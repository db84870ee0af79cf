"""What the tests of mstore.distributed share. In those, a function that is no test runs on each rank."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import mstore
from mstore.distributed import StorageReader, StorageWriter

MIB = 1 << 20
quiet_when_alone = pytest.mark.filterwarnings("ignore:torch.distributed is .*single process")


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
