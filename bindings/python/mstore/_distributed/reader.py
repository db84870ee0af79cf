"""Loading through DCP."""

import dataclasses
import io
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType

from mstore._cache import Cache
from mstore._errors import ConflictError, UnsupportedError, warn_of_loss
from mstore._leaves import dtype_from, is_packed
from mstore._loader import Loader, Types
from mstore._native import PathLike, native
from mstore._remote import Remote
from mstore._store import Store
from mstore._torch.attach import some
from mstore._torch.upload import copy_into
from mstore._version import Ref, Version

#: What a remote's tensors are fetched into, on their way to another device, dtype or layout.
_STAGING_BYTES = 64 << 20


class _Item(NamedTuple):
    position: int
    path: tuple[str | int, ...]
    is_value: bool
    is_container: bool
    #: Set if it is one tensor.
    tensor: Any


class _Read(NamedTuple):
    """A block of a stored tensor, and where it is to go."""

    item: _Item
    offsets: tuple[int, ...]
    target: Any


class _Contents(dict[str, Any]):
    """Lists the leaves, and also has the containers, for a state dict that is flattened less far."""

    def __init__(self, items: Mapping[str, _Item]) -> None:
        leaves = {key: item for key, item in items.items() if not item.is_container}
        super().__init__(
            {key: BytesStorageMetadata() if item.is_value else item.tensor for key, item in leaves.items()}
        )
        self._containers = items.keys() - leaves.keys()

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._containers

    def __missing__(self, key: str) -> Any:
        if key not in self._containers:
            raise KeyError(key)
        return BytesStorageMetadata()


def _described(code: int | None, shape: list[int]) -> Any:
    if code is None or not isinstance(dtype := dtype_from(code, True), torch.dtype):
        return None
    size = torch.Size([*shape[:-1], shape[-1] // 2] if is_packed(dtype) else shape)
    return TensorStorageMetadata(
        TensorProperties(dtype), size, [ChunkStorageMetadata(torch.Size([0] * len(size)), size)]
    )


def _in_slices(read: _Read) -> Iterator[_Read]:
    """Each fits the staging memory."""
    size = read.target.numel() * read.item.tensor.properties.dtype.itemsize
    if size <= _STAGING_BYTES:
        yield read
        return
    axis = next(axis for axis, length in enumerate(read.target.shape) if length > 1)
    step = max(1, read.target.shape[axis] * _STAGING_BYTES // size)
    for number, part in enumerate(read.target.split(step, axis)):
        offsets = tuple(offset + number * step * (i == axis) for i, offset in enumerate(read.offsets))
        yield from _in_slices(_Read(read.item, offsets, part))


def _put_under_own_key(tree: Any, path: tuple[str | int, ...], value: Any) -> bool:
    """For a path through a key that is not text, beside which DCP would add one that is. False for any other."""
    container, key, is_odd = None, None, False
    for key in path:
        container = tree
        if isinstance(container, Mapping) and key not in container:
            key, is_odd = next(own for own in container if str(own) == key), True
        tree = container[key]
    if is_odd:
        container[key] = value  # type: ignore[index]
    return is_odd


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """For `dcp.load`: fills a state dict from any version whose tree is a dict, on any number of ranks.

    `source` is a Store, a Cache, or a Remote or its location. Each rank reads only its own part. `ref` is resolved
    now, and a load fails if the ranks have found different versions. `types` is as for `Store.load`. A `checkpoint_id`
    replaces `ref`.

    DCP fills only the keys that the state dict has, in the dtypes that it has. A `LossWarning` names what no rank
    has read, as with an optimizer that has yet to take a step, and what was rounded.
    """

    def __init__(self, source: "Store | Remote | Cache | PathLike", ref: Ref, *, types: Types = ()) -> None:
        self._source = source if isinstance(source, Store | Cache) else Remote(source)
        self._types = Loader(None, None, types).types
        self._open(ref)

    def _open(self, ref: Ref) -> None:
        # Not in `read_metadata`, whose errors DCP hides.
        model = self._source.open(ref)
        assert model.version is not None
        self._version = model.version
        self._outline = native.OutlineHandle(model._handle)
        self._items: dict[str, _Item] = {}
        for position, (path, is_value, is_container, code, shape) in enumerate(self._outline.items()):
            key, tensor = ".".join(map(str, path)), _described(code, shape)
            item = _Item(position, path, is_value or tensor is None, is_container, tensor)
            if (other := self._items.setdefault(key, item)).is_container and not is_container:
                self._items[key] = item
            elif other is not item and not is_container:
                raise UnsupportedError(
                    f"{self._version.ref!r} has two values that DCP calls {key!r}; read it with load"
                )

    @property
    def version(self) -> Version:
        return self._version

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        """An id alone names no store."""
        return False

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            self._open(checkpoint_id if isinstance(checkpoint_id, Version) else os.fspath(checkpoint_id))

    def read_metadata(self) -> Any:
        """Each tensor is one block."""
        contents = _Contents(self._items)
        return Metadata(contents, {key: self._items[key].path for key in contents}, self._version)

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=(self._version.id, self._version.ref))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        for rank, plan in enumerate(plans):
            if plan.storage_data[0] != plans[0].storage_data[0]:
                raise ConflictError(
                    f"rank 0 has found {plans[0].storage_data[1]!r}, and rank {rank} {plan.storage_data[1]!r}, which "
                    "is another model; nothing was loaded, so resolve the ref on one rank and send it to the others"
                )
        keys = {item.storage_index.fqn for plan in plans for item in plan.items}
        read = {self._items[key].path for key in keys}
        unread = [
            key
            for key, item in self._items.items()
            if not item.is_container
            and (item.is_value or math.prod(item.tensor.size) > 0)
            and not any(item.path[:end] in read for end in range(len(item.path), 0, -1))
        ]
        return [dataclasses.replace(plan, storage_data=some(unread, 3)) for plan in plans]

    def read_data(self, plan: Any, planner: Any) -> Any:
        tensors, values = [], []
        for request in plan.items:
            stored = self._items[request.storage_index.fqn].tensor
            target = getattr(planner, "state_dict", {}).get(key := request.dest_index.fqn)
            if request.type != LoadItemType.BYTE_IO:
                tensors.append(request)
            elif stored is not None and isinstance(target, torch.Tensor):
                # It was saved as a NumPy array.
                parts = create_default_local_load_plan({key: target}, Metadata({key: stored})).items
                tensors += [dataclasses.replace(part, storage_index=request.storage_index) for part in parts]
            else:
                values.append(request)
        with torch.no_grad():
            rounded = self._load_tensors(tensors, planner)
        self._load_values(values, planner)
        if plan.storage_data:
            warn_of_loss(
                f"{plan.storage_data} of {self._version.ref!r} were not loaded, since the state dict lacks them"
            )
        if rounded:
            warn_of_loss(f"{some(rounded, 3)} of {self._version.ref!r} were rounded to the state dict's dtypes")
        done: Any = torch.futures.Future()
        done.set_result(None)
        return done

    def _load_tensors(self, requests: list[Any], planner: Any) -> list[str]:
        """Returns the keys whose targets cannot hold every value."""
        direct: list[_Read] = []
        indirect: list[_Read] = []
        rounded: dict[str, None] = {}
        targets = []
        for request in requests:
            item = self._items[request.storage_index.fqn]
            targets.append(target := planner.resolve_tensor(request).detach())
            if target.shape != request.lengths:
                raise UnsupportedError(
                    f"the planner gave a tensor of {list(target.shape)} for {list(request.lengths)} "
                    f"of {request.storage_index.fqn!r}"
                )
            dtype = item.tensor.properties.dtype
            if target.dtype != dtype and not _holds(target.dtype, dtype):
                rounded[request.storage_index.fqn] = None
            is_plain = type(target) is torch.Tensor and not target.is_conj() and not target.is_neg()
            fits = is_plain and target.is_cpu and target.dtype == dtype and target.is_contiguous()
            (direct if fits else indirect).append(_Read(item, tuple(request.storage_offsets), target))
        self._fill(direct)
        if isinstance(self._source, Remote):
            self._stage(indirect)
        else:
            copy_into([(read.target, self._mapped(read)) for read in indirect])
        for request, target in zip(requests, targets, strict=True):
            planner.commit_tensor(request, target)
        return list(rounded)

    def _fill(self, reads: list[_Read]) -> None:
        """For contiguous targets in main memory, of the stored dtype."""
        # Of tied targets the last wins, as with DCP's own reader. Filled at once, they would be a mixture.
        blocks = {}
        for item, offsets, target in reads:
            start, lengths = list(offsets), list(target.shape)
            if is_packed(target.dtype):
                start[-1], lengths[-1] = 2 * start[-1], 2 * lengths[-1]
            if target.untyped_storage().nbytes() < target.nbytes:
                raise UnsupportedError(f"cannot load {'.'.join(map(str, item.path))!r}: its storage has been freed")
            memory = target.data_ptr(), target.nbytes
            blocks[memory] = item.position, start, lengths, *memory
        self._outline.read_into(list(blocks.values()))

    def _mapped(self, read: _Read) -> Any:
        whole = self._outline.mapped(read.item.position).unpack(Loader("torch"))
        spans = zip(read.offsets, read.target.shape, strict=True)
        return whole.detach()[tuple(slice(offset, offset + length) for offset, length in spans)]

    def _stage(self, reads: list[_Read]) -> None:
        slices = [part for read in reads for part in _in_slices(read)][::-1]
        while slices:
            batch: list[tuple[Any, _Read]] = []
            size = 0
            while slices and size < _STAGING_BYTES:
                item, offsets, target = slices.pop()
                staged = torch.empty(target.shape, dtype=item.tensor.properties.dtype, device="cpu")
                batch.append((target, _Read(item, offsets, staged)))
                size += staged.nbytes
            self._fill([read for _, read in batch])
            copy_into([(target, read.target) for target, read in batch])

    def _load_values(self, requests: list[Any], planner: Any) -> None:
        positions = [self._items[request.storage_index.fqn].position for request in requests]
        values = self._outline.values(positions).unpack(Loader(None, None, self._types))
        paths = getattr(planner, "mappings", {})
        for request, value in zip(requests, values, strict=True):
            if _put_under_own_key(
                getattr(planner, "original_state_dict", {}), paths.get(request.dest_index.fqn, ()), value
            ):
                continue
            # The planner unpickles whatever it is given, so it gets only what has been made here.
            pickled = io.BytesIO()
            torch.save(value, pickled)
            pickled.seek(0)
            planner.load_bytes(request, pickled)


def _holds(wide: Any, narrow: Any) -> bool:
    """Whether one dtype has every value of another."""
    if narrow == torch.bool or wide == torch.bool or (narrow.is_complex and not wide.is_complex):
        return bool(narrow == torch.bool)
    if narrow.is_floating_point or narrow.is_complex:
        if not (wide.is_floating_point or wide.is_complex):
            return False
        return bool(
            torch.finfo(wide).eps <= torch.finfo(narrow).eps and torch.finfo(wide).max >= torch.finfo(narrow).max
        )
    if wide.is_floating_point or wide.is_complex:
        return bool(torch.iinfo(narrow).max <= 2 / torch.finfo(wide).eps)
    return bool(torch.iinfo(wide).min <= torch.iinfo(narrow).min and torch.iinfo(wide).max >= torch.iinfo(narrow).max)
