"""What copies to and from a device share: pinned buffers, a stream and events. The native module schedules them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import torch

#: An array's number, an offset in it, a length, and a position in main memory; all in bytes.
Piece: TypeAlias = tuple[int, int, int, int]
#: A buffer's number, the pieces that lie end to end from its start, and those that have a copy each.
Start: TypeAlias = tuple[int, list[Piece], list[Piece]]


def has_storages(device: Any) -> bool:
    """Whether its tensors are views of bytes, as those of a device that computes lazily are not."""
    return device.type in ("cuda", "xpu", "mps", "meta", "cpu")


def bytes_of(storage: Any, device: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


@cache
def _kept_stream(device: Any, direction: str) -> Any:
    """torch caches freed memory for each stream apart, so a new one for each job would waste that."""
    return torch.cuda.Stream(device)


class Bus:
    """Implements `device::Bus`. Only CUDA's and ROCm's copies are asynchronous; others end before they return."""

    #: The fields of a `device::RingShape`, or None for its defaults.
    ring: tuple[int, int, int, int] | None = None

    def __init__(self, device: Any) -> None:
        self.device = device
        self._stream = _kept_stream(device, type(self).__name__) if device.type == "cuda" else None
        self._is_async = self._stream is not None
        self._buffers: list[Any] = []
        self._events: dict[int, Any] = {}

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        # In this mode any tensor may be written to, whichever mode it was made in. Lazy devices cannot use it.
        with torch.inference_mode(has_storages(self.device)):
            if self._stream is None:
                yield
                return
            # The device first, or leaving the stream would make a context on this thread's former one.
            with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                yield

    def buffers(self, count: int, size: int) -> tuple[int, ...]:
        """torch keeps pinned memory for the next job, and hands none out again while a copy still uses it."""
        with self._on_own_stream():
            self._buffers = [
                torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_async) for _ in range(count)
            ]
        return tuple(buffer.data_ptr() for buffer in self._buffers)

    def exchange(self, starts: list[Start], awaited: int | None) -> None:
        with self._on_own_stream():
            for buffer, small, large in starts:
                self._copy(self._buffers[buffer], small, large)
                if self._stream is not None:
                    # One that is not `blocking` would spin on a core that could be filling a buffer.
                    self._events[buffer] = self._stream.record_event(torch.cuda.Event(blocking=True))
            if awaited in self._events:
                self._events.pop(awaited).synchronize()

    def drain(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _copy(self, memory: Any, small: list[Piece], large: list[Piece]) -> None:
        raise NotImplementedError
