"""From a device to main memory."""

import ctypes
import os
import weakref
from contextlib import suppress
from typing import Any

import torch

from mstore._errors import warn_of_loss
from mstore._torch.bus import Bus, Piece, bytes_of, has_storages

#: cudaHostRegisterPortable: the memory counts as pinned for every device.
_FOR_EVERY_DEVICE = 1


def _is_in_storage(tensor: Any) -> bool:
    return has_storages(tensor.device) and not tensor.is_conj() and not tensor.is_neg()


def check_storage(tensor: Any) -> None:
    """Sharded training resizes a storage under its tensors."""
    if tensor.numel() > 0 and has_storages(tensor.device):
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        last = tensor.storage_offset() + sum((length - 1) * stride for length, stride in steps)
        if tensor.untyped_storage().nbytes() < (last + 1) * tensor.element_size():
            raise TypeError("its storage has been freed or shrunk")


def _elements(tensor: Any, start: int, stop: int) -> Any:
    """A range of elements in C order, without making the whole tensor contiguous."""
    if tensor.dim() <= 1 or tensor.is_contiguous():
        return tensor.reshape(-1)[start:stop]
    row = tensor[0].numel()
    first, last = -(-start // row), stop // row
    if first > last:
        return _elements(tensor[last], start - last * row, stop - last * row)
    pieces = [tensor[first:last].reshape(-1)]
    if start < first * row:
        pieces.insert(0, _elements(tensor[first - 1], start - (first - 1) * row, row))
    if stop > last * row:
        pieces.append(_elements(tensor[last], 0, stop - last * row))
    return torch.cat(pieces)


class _Pin:
    """Memory that stays registered with CUDA while this lives."""

    def __init__(self, address: int, device: Any) -> None:
        weakref.finalize(self, _Pin._release, address, device, os.getpid()).atexit = False

    @staticmethod
    def _release(address: int, device: Any, process: int) -> None:
        if process == os.getpid():
            with torch.cuda.device(device):
                torch.cuda.cudart().cudaHostUnregister(address)


class _Download(Bus):
    """Implements `device::InboundBus`. An array is a tensor's elements in C order, or a storage's bytes."""

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self._arrays: list[Any] = []
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._has_waited = False

    def storage_of(self, tensor: Any) -> tuple[int, int]:
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._numbers:
            self._add(key, bytes_of(storage, self.device))
        return self._numbers[key], storage.nbytes()

    def elements_of(self, tensor: Any, original: Any) -> tuple[int, int]:
        # Devices that compute lazily give every tensor a null address. The native module keeps `original` alive.
        place = tensor.data_ptr() or f"object {id(original)}"
        key = place, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
        if key not in self._numbers:
            self._add(key, tensor)
        return self._numbers[key], tensor.numel() * tensor.element_size()

    def _add(self, key: tuple[Any, ...], array: Any) -> None:
        self._numbers[key] = len(self._arrays)
        self._arrays.append(array)

    def _await_producers(self) -> None:
        """On every stream, since nothing says which of them wrote a tensor."""
        if not self._has_waited and self.device.type in ("cuda", "xpu"):
            getattr(torch, self.device.type).synchronize(self.device)
        self._has_waited = True

    def _bytes(self, piece: Piece) -> Any:
        number, offset, length, _ = piece
        array = self._arrays[number]
        part = _elements(array, offset // array.element_size(), (offset + length) // array.element_size())
        if not has_storages(self.device):
            part = part.cpu()
        if part.stride() != (1,) or part.is_conj() or part.is_neg():
            part = torch.empty(part.shape, dtype=part.dtype, device=part.device).copy_(part)
        return part.view(torch.uint8)

    def _copy(self, memory: Any, small: list[Piece], large: list[Piece]) -> None:
        self._await_producers()
        if len(small) > 1:
            joined = torch.cat([self._bytes(piece) for piece in small])
            memory[: len(joined)].copy_(joined, non_blocking=self._is_async)
        for piece in large if len(small) > 1 else small + large:
            _, _, length, position = piece
            memory[position : position + length].copy_(self._bytes(piece), non_blocking=self._is_async)

    def pin(self, address: int, size: int) -> _Pin | None:
        """torch's own pinned memory comes in powers of two, and is never given back."""
        if not self._is_async:
            return None
        with torch.cuda.device(self.device):
            status = int(torch.cuda.cudart().cudaHostRegister(address, size, _FOR_EVERY_DEVICE))
            if status == 0:
                return _Pin(address, self.device)
            # CUDA remembers the failure, and torch would blame it on this thread's next kernel.
            with suppress(RuntimeError):
                torch.empty(1, device=self.device).fill_(1)
        warn_of_loss(f"CUDA could not pin {size:,} bytes (error {status}), so this snapshot is slower")
        return None

    def copy_into(self, address: int, size: int, pieces: list[Piece]) -> None:
        memory = torch.frombuffer((ctypes.c_ubyte * size).from_address(address), dtype=torch.uint8)
        with self._on_own_stream():
            try:
                self._copy(memory, [], pieces)
            finally:
                self.drain()


class Buses:
    """One for each device that a tree has tensors on."""

    def __init__(self) -> None:
        self._buses: dict[Any, _Download] = {}

    def place(self, tensor: Any, original: Any) -> tuple[Any, ...]:
        """Its bus, the arrays of its storage and of its elements, and its offset and strides in the first."""
        device = tensor.device
        bus = self._buses.get(device) or self._buses.setdefault(device, _Download(device))
        storage = bus.storage_of(tensor) if _is_in_storage(tensor) else None
        if storage is None:
            return bus, None, bus.elements_of(tensor, original)
        elements = None if tensor.is_contiguous() else bus.elements_of(tensor, original)
        return bus, storage, elements, tensor.storage_offset() * tensor.element_size(), tensor.stride()
