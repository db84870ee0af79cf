"""From files and main memory to a device."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from mstore._errors import UnsupportedError
from mstore._leaves import dtype_code, is_packed, torch_dtype
from mstore._loader import Loader
from mstore._native import native
from mstore._torch.bus import Bus, Piece, Start, bytes_of, has_storages

#: How much is sent at once where each tensor will replace another, or be converted, and so is held twice.
BATCH_BYTES = 512 << 20
_Item = TypeVar("_Item")


class _Arrays(dict[int, Any]):
    """Each is allocated when it is first needed, so while earlier ones are on the bus."""

    def __init__(self, sizes: Sequence[int], device: Any) -> None:
        super().__init__()
        self.sizes, self.device = sizes, device

    def __missing__(self, number: int) -> Any:
        array = self[number] = torch.empty(self.sizes[number], dtype=torch.uint8, device=self.device)
        return array

    def view(self, number: int, offset: int, code: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
        tensor = torch.empty(0, dtype=torch_dtype(code) or torch.uint8, device=self.device)
        return tensor.set_(self[number].untyped_storage(), offset // tensor.element_size(), shape, strides)


class _Upload(Bus):
    def __init__(self, arrays: _Arrays) -> None:
        super().__init__(arrays.device)
        self._arrays = arrays
        #: How many arrays there were when the bus last waited for the caller's stream.
        self._ordered = 0

    def run(self, send: Callable[[Bus], None]) -> None:
        """Returns when every copy has ended, so that work on any stream comes after them."""
        try:
            send(self)
        except BaseException:
            # The arrays are about to be freed, for the caller's stream to use again.
            self.drain()
            raise

    def exchange(self, starts: list[Start], awaited: int | None) -> None:
        # Allocated on the caller's stream, to which the tensors then belong.
        for _, small, large in starts:
            for piece in (*small, *large):
                self._arrays[piece[0]]
        if self._stream is not None and self._ordered < len(self._arrays):
            # Work that is queued there may still use that memory for what it held before.
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            self._ordered = len(self._arrays)
        super().exchange(starts, awaited)

    def _copy(self, memory: Any, small: list[Piece], large: list[Piece]) -> None:
        if len(small) > 1:
            lengths = [length for _, _, length, _ in small]
            joined = torch.empty(sum(lengths), dtype=torch.uint8, device=self.device)
            joined.copy_(memory[: len(joined)], non_blocking=self._is_async)
            # One kernel for them all. A small piece is a whole array.
            torch.split_with_sizes_copy(joined, lengths, out=[self._arrays[piece[0]] for piece in small])
        for array, offset, length, position in large if len(small) > 1 else small + large:
            target = self._arrays[array][offset : offset + length]
            target.copy_(memory[position : position + length], non_blocking=self._is_async)


def is_reachable(device: Any) -> bool:
    """Whether `unpack_on_device` can put tensors there."""
    device = torch.device(device)
    return has_storages(device) and device.type != "cpu"


def unpack_on_device(tree: Any, loader: Loader) -> Any:
    """The value of a native tree, with its tensors on the loader's device."""
    # It gives "cuda" its index, and raises torch's own error if there is no such device.
    device = torch.empty(0, device=loader.device).device
    upload = native.UploadHandle(tree)
    arrays = _Arrays(upload.sizes(), device)
    if device.type != "meta":
        _Upload(arrays).run(upload.send)
    loader.on_device = arrays.view
    return upload.placed().unpack(loader)


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and dtype_code(tensor.dtype) is not None
        and (not is_packed(tensor.dtype) or (tensor.dim() > 0 and tensor.is_contiguous()))
    )


def to_device(tensors: Sequence[Any], device: Any) -> list[Any]:
    """As `.to(device)` for each, but ties and views among them survive."""
    reachable = is_reachable(device)
    sent = {i: tensor for i, tensor in enumerate(tensors) if reachable and _is_plain(tensor) and tensor.is_cpu}
    arrived = unpack_on_device(native.tree_of(sent), Loader("torch", device)) if sent else {}
    return [arrived[i] if i in arrived else tensor.to(device) for i, tensor in enumerate(tensors)]


def in_batches(items: Iterable[_Item], size_of: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    """Each has one item, or at most `BATCH_BYTES`."""
    batch: list[_Item] = []
    total = 0
    for item in items:
        if batch and total + size_of(item) > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size_of(item)
    if batch:
        yield batch


def copy_into(pairs: Iterable[tuple[Any, Any]]) -> None:
    """As `target.copy_(source)` for each pair, which have one shape. Of tied targets the last wins."""
    direct: dict[Any, dict[tuple[int, int], tuple[Any, Any]]] = defaultdict(dict)
    converted: dict[Any, list[tuple[Any, Any]]] = defaultdict(list)
    with torch.no_grad():
        for target, source in pairs:
            device = target.device
            if target.is_meta or not (
                is_reachable(device) and _is_plain(target) and _is_plain(source) and source.is_cpu
            ):
                target.copy_(source)
            elif (
                target.dtype == source.dtype and target.is_contiguous() and not target.is_conj() and not target.is_neg()
            ):
                direct[device][target.data_ptr(), target.nbytes] = target, source
            else:
                converted[device].append((target, source))
        for device, by_memory in direct.items():
            _fill(list(by_memory.values()), device)
        for device, others in converted.items():
            for batch in in_batches(others, lambda pair: int(pair[1].nbytes)):
                _convert(batch, device)


def _convert(pairs: list[tuple[Any, Any]], device: Any) -> None:
    for (target, _), moved in zip(pairs, to_device([source for _, source in pairs], device), strict=True):
        target.copy_(moved)


def _fill(pairs: list[tuple[Any, Any]], device: Any) -> None:
    arrays = _Arrays((), device)
    for number, (target, _) in enumerate(pairs):
        start = target.storage_offset() * target.element_size()
        arrays[number] = bytes_of(target.untyped_storage(), device)[start : start + target.nbytes]
        if len(arrays[number]) < target.nbytes:
            raise UnsupportedError(f"cannot load into a tensor of {list(target.shape)}: its storage has been freed")
    _Upload(arrays).run(lambda bus: native.send_elements([source for _, source in pairs], bus))
    for target, _ in pairs:
        if not target.is_inference():
            # So that autograd notices, as it would `copy_`.
            torch.autograd.graph.increment_version(target)
