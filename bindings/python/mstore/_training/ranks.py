"""Keeping the ranks of a job in step. With no process group there is one rank."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from mstore._errors import Error

T = TypeVar("T")


def count() -> int:
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return int(dist.get_rank()) if count() > 1 else 0


def gather(value: T) -> list[T]:
    """Every rank's, on every rank."""
    values = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_each(work: Callable[[], T]) -> T:
    """If it fails on any rank it fails on all, so that none is left waiting or goes on alone."""
    try:
        result = work()
    except Exception as error:
        gather(_sendable(error))
        raise
    failures: list[Exception | None] = gather(None)
    for failure in filter(None, failures):
        raise failure
    return result


def on_first(work: Callable[[], T]) -> T:
    """Every rank waits for the first to do it, and gets its result or its error."""
    results: list[Any] = [on_each(work if rank() == 0 else lambda: None)]
    if count() > 1:
        dist.broadcast_object_list(results, 0)
    result: T = results[0]
    return result


def _sendable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return Error(f"rank {rank()} failed: {error!r}")
    return error
