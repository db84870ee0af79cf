"""What torch.distributed.checkpoint writes. Run as a script with a folder, it fills that from four ranks."""

import itertools
import multiprocessing
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

RANKS = 4


class Cut(torch.Tensor):
    """A tensor that one process saves in pieces, as if ranks held them. A box is its offsets and its sizes."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __create_write_items__(self, name, _):
        return [
            WriteItem(
                MetadataIndex(name, offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)),
                    TensorProperties.create_from_tensor(self),
                    self.shape,
                ),
            )
            for offsets, sizes in self.boxes.items()
        ]

    def __get_tensor_shard__(self, index):
        place = zip(index.offset, self.boxes[tuple(index.offset)], strict=True)
        return self.whole[tuple(slice(start, start + length) for start, length in place)].clone()


def in_boxes(whole, boxes):
    tensor = whole.as_subclass(Cut)
    tensor.whole, tensor.boxes = whole, boxes
    return tensor


def cut(whole, *cuts):
    """`cuts` has, for each dimension, the indexes at which it is cut."""
    spans = [itertools.pairwise([0, *at, length]) for at, length in zip(cuts, whole.shape, strict=True)]
    boxes = {tuple(a for a, _ in box): tuple(b - a for a, b in box) for box in itertools.product(*spans)}
    return in_boxes(whole, boxes)


def save(tree, folder, writer=dcp.FileSystemWriter, planner=None, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(tree, storage_writer=writer(str(folder), **options), planner=planner)
    return folder


def wholes():
    """What the ranks save under "placed"."""
    sizes = {"rows": (8, 3), "columns": (3, 8), "grid": (5, 7), "uneven": (5,), "sparse": (2, 2), "copied": (2, 3)}
    sizes |= {"hybrid": (4, 2), "deep": (3, 4, 5)}
    return {name: torch.arange(1.0, torch.Size(size).numel() + 1).reshape(size) for name, size in sizes.items()}


def placed(line, square):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    on_square = {"grid": [Shard(0), Shard(1)], "hybrid": [Replicate(), Shard(0)], "deep": [Shard(2), Shard(1)]}
    on_line = {"columns": [Shard(1)], "copied": [Replicate()]}
    return {
        name: distribute_tensor(whole, square, on_square[name], src_data_rank=None)
        if name in on_square
        else distribute_tensor(whole, line, on_line.get(name, [Shard(0)]), src_data_rank=None)
        for name, whole in wholes().items()
    }


def trained(square):
    """A step of AdamW, under FSDP2 and tensor parallelism."""
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Linear(8, 5))
    parallelize_module(model, square["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=square["dp"])
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(2, 3)).sum().backward()
    optimizer.step()
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def run_rank(rank, folder):
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.device_mesh import init_device_mesh

    warnings.simplefilter("ignore")
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    tensors = placed(init_device_mesh("cpu", (RANKS,)), square)
    tree = {"placed": tensors, "step": 7}
    save(tree | trained(square), folder / "trained")
    save(tree, folder / "plain", thread_count=2)
    save(tree, folder / "inner_safetensors", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(tree | {"rank": rank}, checkpoint_id=folder / "no_collectives", use_collectives=False)
    dcp.save({str(rank): rank}, checkpoint_id=folder / "stages", use_collectives=False)

    shards = {"writer": dcp.HuggingFaceStorageWriter, "save_distributed": True}
    save(tensors, folder / "shards", **shards)
    save(tensors | {"step": 7}, folder / "shards_and_a_value", **shards)
    save({"model.embed_tokens.weight": tensors["rows"]}, folder / "by_rows", **shards)
    save({"rows": tensors["rows"]}, folder / "overwritten", dcp.HuggingFaceStorageWriter)
    halves = {name: 1 + i % 2 for i, name in enumerate(tensors)}
    save(tensors, folder / "shards_in_halves", fqn_to_index_mapping=halves, **shards)
    save({"rows": tensors["rows"]}, folder / "consolidated", enable_consolidation=True, **shards)
    torch.distributed.barrier()


if __name__ == "__main__":
    # Imported before the fork, and so only once.
    import torch._dynamo
    import torch.distributed.checkpoint.state_dict
    import torch.distributed.tensor.parallel

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, Path(sys.argv[1])), daemon=True) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(200)
        if process.exitcode != 0:
            sys.exit(1)
