"""Progress reports from long calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a long call has come. `activity` is a word such as "saving", "pushing" or "pulling".

    - `total`: in bytes; 0 when unknown.
    """

    activity: str
    done: int
    total: int


_callback: ContextVar[Callable[[Progress], object] | None] = ContextVar("mstore_progress", default=None)


@contextmanager
def progress(callback: Callable[[Progress], object]) -> Iterator[None]:
    """Calls `callback` about twenty times a second during this thread's long calls.

    If it raises, the call stops and cleans up. It must not use the store, writer or model that the call is using.
    """
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def report(activity: str, done: int, total: int) -> None:
    if (callback := _callback.get()) is not None:
        callback(Progress(activity=activity, done=done, total=total))
