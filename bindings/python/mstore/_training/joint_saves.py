"""Checkpoints of which each rank writes its own shards."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from mstore._training import ranks
from mstore._training.destination import Destination
from mstore._training.run import Checkpoint, Run
from mstore._training.shards import Placeholders
from mstore._version import Version
from mstore.distributed import StorageWriter

Path = tuple[str, ...]


class JointSaves:
    """Every rank has one, and makes each call."""

    def __init__(self) -> None:
        self._pending: Future[Any] | None = None
        self._background_options: dict[str, Any] = {}

    def save(self, to: Destination, placeholders: Placeholders, first: tuple[Run, Checkpoint] | None) -> None:
        """`first` is the first rank's. The others give only their shards."""
        self.wait()
        leaves: dict[Path, Any] = {}
        options: dict[str, Any] = {}
        if first is not None:
            run, checkpoint = first
            leaves = dict(_leaves(checkpoint.tree, (), placeholders))
            options = {"metadata": checkpoint.metadata, "files": checkpoint.files, "tags": checkpoint.tags}
            options["expect"] = run.newest
        numbers = ranks.on_first(lambda: {path: placeholders.number_of(leaf) for path, leaf in leaves.items()})
        leaves |= {path: placeholders.shards[number] for path, number in numbers.items() if number is not None}

        # DCP's own flattening would turn the integer keys of a scheduler into text, and drop empty dicts.
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.mappings = {"/".join(path): path for path in leaves}
        state = {"/".join(path): leaf for path, leaf in leaves.items()}
        writer = StorageWriter(to.store, to.name, **options)
        pending = None
        if to.background:
            pending = dcp.async_save(state, storage_writer=writer, planner=planner, **self._for_background())
            self._pending = pending
        else:
            _unwrapping(lambda: dcp.save(state, storage_writer=writer, planner=planner))

        def outcome() -> Version:
            if pending is not None:
                _unwrapping(pending.result)
            return writer.version

        ranks.on_first(lambda: run.follow(outcome, checkpoint.committed))

    def _for_background(self) -> dict[str, Any]:
        """Training is using its own group. A stager that is kept uses its memory again."""
        if not self._background_options:
            self._background_options["process_group"] = dist.new_group(backend="gloo")
            if hasattr(dcp.staging, "DefaultStager"):
                plain = dcp.staging.StagingOptions(False, False, False, False)
                self._background_options["async_stager"] = dcp.staging.DefaultStager(plain)
        return self._background_options

    def wait(self) -> None:
        """A failure is the first rank's to raise."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.exception()


def _leaves(tree: dict[str, Any], path: Path, placeholders: Placeholders) -> Iterator[tuple[Path, Any]]:
    """A dict with no shard in it stays whole."""
    for key, value in tree.items():
        if isinstance(value, dict) and _has_shard(value, placeholders):
            yield from _leaves(value, (*path, key), placeholders)
        else:
            yield (*path, key), value


def _has_shard(value: Any, placeholders: Placeholders) -> bool:
    if isinstance(value, dict):
        return any(_has_shard(member, placeholders) for member in value.values())
    return placeholders.number_of(value) is not None


def _unwrapping(save: Callable[[], Any]) -> None:
    """DCP wraps the ranks' errors in one that `except Exception` does not catch."""
    try:
        save()
    except dcp.CheckpointException as error:
        raise error.failures[min(error.failures)][0] from error
