"""Saving through DCP."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.planner import WriteItemType

from mstore._distributed.link import Seat, assign_seats, connected, own_membership
from mstore._errors import ArgumentError, Error, UnsupportedError
from mstore._files import attached
from mstore._leaves import is_packed
from mstore._native import PathLike, Strings, listed, native
from mstore._place import Expect, expecting
from mstore._remote import Remote
from mstore._store import Store
from mstore._version import Version, version_from


def _shard_of(item: Any, planner: Any) -> Any:
    whole = getattr(planner, "state_dict", {}).get(item.index.fqn)
    if any(placement.is_partial() for placement in getattr(whole, "placements", ())):
        raise UnsupportedError(
            f"cannot save {item.index.fqn!r}: each rank holds only a partial value; redistribute it first"
        )
    shard = planner.resolve_data(item)
    if isinstance(whole, torch.nn.Parameter) and not isinstance(shard, torch.nn.Parameter):
        return torch.nn.Parameter(shard.detach(), whole.requires_grad)
    return shard


def _holdings(own_items: list[Any], given_items: list[Any], planner: Any) -> tuple[list[Any], dict[str, Any]]:
    """For the native module. Of a rank's own items, those that it is not to give are replicas."""
    given = {item.index: item for item in given_items}
    paths = getattr(planner, "mappings", {})
    holdings: list[Any] = []
    values: dict[str, Any] = {}
    for index, item in ({item.index: item for item in own_items} | given).items():
        position: tuple[Any, Any] = None, None
        if item.type == WriteItemType.BYTE_IO:
            if not hasattr(planner, "lookup_object"):
                raise UnsupportedError(
                    f"cannot save {index.fqn!r}: mstore never pickles, so the planner must have lookup_object, "
                    "as DefaultSavePlanner does"
                )
            value = planner.lookup_object(index)
        else:
            value = _shard_of(item, planner)
            if value.layout == torch.strided and not value.is_quantized:
                position = (
                    _in_elements(item.tensor_data.size, value),
                    _in_elements(item.tensor_data.chunk.offsets, value),
                )
        holdings.append((paths.get(index.fqn, (index.fqn,)), index not in given, *position))
        # The key only serves messages, and a ShardedTensor may have several shards here.
        values[index.fqn if index.fqn not in values else f"{index.fqn} ({len(values)})"] = value
    return holdings, values


def _in_elements(counts: Any, tensor: Any) -> list[int]:
    """torch counts pairs of 4-bit floats."""
    return [*counts[:-1], counts[-1] * 2] if counts and is_packed(tensor.dtype) else list(counts)


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """For `dcp.save` and `dcp.async_save`: commits one ordinary version of whole tensors, with no pickle.

    `target` is a Store that all ranks share, or a Remote or its location, which needs no common disk. `metadata`,
    `files`, `tags` and `expect` are as for `Store.save`, and rank 0's count. Used again, a writer that was given
    `expect` expects its own last version. A `checkpoint_id` replaces `name`.

    The tree is the state dict as DCP flattens it: dicts are plain, their keys are text, and empty ones are left out.
    Ties are kept. Whatever is not sharded counts as the same on every rank, as in DCP, and a `LossWarning` says where
    it is not. That compares a sample of each tensor: 1 MiB from all over it, or on a GPU its first 16 KiB.

    Ranks pass each other the parts of chunks that span them, over gloo, so GLOO_SOCKET_IFNAME applies. If one fails,
    all do, and gc frees what they wrote.
    """

    def __init__(
        self,
        target: "Store | Remote | PathLike",
        name: str,
        *,
        metadata: Mapping[str, Any] | None = None,
        tags: Strings = (),
        files: Mapping[str, bytes] | None = None,
        expect: Expect = None,
    ) -> None:
        self._target = target if isinstance(target, Store) else Remote(target)
        self._name = name
        # A background save reads them later.
        self._metadata = None if metadata is None else copy.deepcopy(dict(metadata))
        self._options = {"tags": listed(tags), "files": attached(files)}
        self._expect = expect
        self._own_items: list[Any] | None = None
        self._version: Version | None = None

    @property
    def version(self) -> Version:
        """On every rank, once the save is over. It is also the `storage_data` of what the save returns."""
        if self._version is None:
            raise ArgumentError(
                "the writer has not committed; if another process saved for it, see the result's storage_data"
            )
        return self._version

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        """An id alone names no store."""
        return False

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            self._name = os.fspath(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._version = None
        if not kwargs.get("use_collectives", True):
            raise UnsupportedError("the ranks make one version together, so use_collectives must stay True")

    def prepare_local_plan(self, plan: Any) -> Any:
        self._own_items = plan.items if getattr(plan, "usable", True) else None
        return dataclasses.replace(plan, storage_data=own_membership())

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        seats = assign_seats([plan.storage_data if getattr(plan, "usable", True) else None for plan in plans])
        return [dataclasses.replace(plan, storage_data=seat) for plan, seat in zip(plans, seats, strict=True)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Does the whole save, commit and all: DCP has no call by which to release a lock after a failure."""
        seat = plan.storage_data
        if not isinstance(seat, Seat):
            raise UnsupportedError("the planner has cached another writer's plan; turn enable_plan_caching off")
        place = seat.rank, seat.ranks
        with connected(seat, str(self._name)) as link, torch.no_grad():
            try:
                if self._own_items is None:
                    self._own_items = create_default_local_save_plan(planner.state_dict, seat.rank == 0).items
                holdings, values = _holdings(self._own_items, plan.items, planner)
                options = self._options | expecting(self._expect)
                fields = native.save_sharded(
                    self._target._handle, self._name, holdings, values, self._metadata, options, place, link
                )
            except BaseException as error:
                if seat.ranks > 1 and not link.is_used:
                    with suppress(Error):
                        native.withdraw_from_save(str(error) or type(error).__name__, place, link)
                raise
            finally:
                self._own_items = None
        self._version = version_from(fields, self._target._home, with_metadata=seat.rank == 0)
        if self._expect is not None:
            self._expect = self._version
        done: Any = torch.futures.Future()
        done.set_result([])
        return done

    def finish(self, metadata: Any, results: list[Any]) -> None:
        metadata.storage_data = self._version
