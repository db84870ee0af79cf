"""torch values that are not dense tensors in main memory."""

import math
from collections.abc import Callable
from typing import Any

import torch

from mstore._composite import Composite
from mstore._errors import FormatError
from mstore._leaves import is_packed
from mstore._torch.download import check_storage

_SPARSE_PARTS = {
    "torch.sparse_coo": ("indices", "values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32)


def lower(value: Any, dtype_code: Callable[[Any], int | None]) -> tuple[Any, ...]:
    """See `mstore._leaves.lower`."""
    if not isinstance(value, torch.Tensor):
        return "composite", "torch.constant", {}, {"name": str(value).removeprefix("torch.")}
    if torch.nn.parameter.is_lazy(value):
        raise TypeError("it belongs to a lazy module, and has no values until the first forward")
    if type(value).__name__ in ("DTensor", "ShardedTensor"):
        raise TypeError(
            f"a {type(value).__name__} is a tensor subclass with only this rank's part; "
            "save it with mstore.distributed, under dicts and lists and in no tuple"
        )
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        raise TypeError(f"{type(value).__name__} is a tensor subclass; save a plain tensor of its values")
    # This keeps its storage, dtype and layout, whatever another thread assigns to `value.data`.
    tensor = value.data
    if tensor.is_meta:
        raise TypeError("it is on the meta device, and has no values")
    if str(tensor.layout) in _SPARSE_PARTS:
        return _lower_sparse(value, tensor)
    if tensor.dtype in _QUANTIZED:
        return _lower_quantized(tensor)
    if (code := dtype_code(tensor.dtype)) is None:
        raise TypeError(f"mstore does not hold {tensor.dtype}; convert the tensor to another dtype")
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"mstore does not hold a {kind} tensor; convert it to a dense one")
    return _lower_on_device(value, tensor, code)


def _lower_on_device(original: Any, tensor: Any, code: int) -> tuple[Any, ...]:
    check_storage(tensor)
    shape = tuple(tensor.shape)
    if is_packed(tensor.dtype):
        if not shape or not tensor.is_contiguous():
            raise TypeError("a packed tensor must be contiguous, with at least one dimension")
        shape = (*shape[:-1], shape[-1] * 2)
    parameter = isinstance(original, torch.nn.Parameter)
    return "device", code, shape, tensor, original, parameter, parameter and original.requires_grad


def _lower_sparse(original: Any, tensor: Any) -> tuple[Any, ...]:
    kind = str(tensor.layout)
    attrs: dict[str, Any] = {"shape": list(tensor.shape)}
    if isinstance(original, torch.nn.Parameter):
        attrs["requires_grad"] = original.requires_grad
    if tensor.layout == torch.sparse_coo:
        parts = {"indices": tensor._indices(), "values": tensor._values()}
        return "composite", kind, parts, attrs | {"coalesced": tensor.is_coalesced()}
    return "composite", kind, {name: getattr(tensor, name)() for name in _SPARSE_PARTS[kind]}, attrs


def _lower_quantized(tensor: Any) -> tuple[Any, ...]:
    parts = {"values": tensor.int_repr()}
    if tensor.qscheme() == torch.per_tensor_affine:
        return "composite", "torch.quantized", parts, {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    parts |= {"scales": tensor.q_per_channel_scales(), "zero_points": tensor.q_per_channel_zero_points()}
    return "composite", "torch.quantized", parts, {"axis": tensor.q_per_channel_axis()}


def restore(composite: Composite) -> Any:
    """The torch value that a composite stands for; one that `select` has cut stays a composite."""
    try:
        return _restore(composite)
    except KeyError:
        return composite
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        raise FormatError(f"a {composite.kind} composite is malformed: {error}") from error


def _constant(name: str, kinds: Any = (torch.dtype, torch.qscheme, torch.layout, torch.memory_format)) -> Any:
    if not isinstance(constant := vars(torch)[name], kinds):
        raise KeyError(name)
    return constant


def _restore_nested(values: Any, sizes: Any, strides: Any, offsets: Any) -> Any:
    # Broadcast parts could stand for any amount of memory.
    if not all(part.is_contiguous() for part in (values, sizes, strides, offsets)):
        raise ValueError("a part is not contiguous")
    if not len(sizes) == len(strides) == len(offsets) == offsets.numel():
        raise ValueError("its parts differ in length")
    # as_strided checks that each lies inside the storage.
    places = zip(sizes.tolist(), strides.tolist(), offsets.tolist(), strict=True)
    pieces = [values.as_strided(size, steps, values.storage_offset() + start) for size, steps, start in places]
    if sum(piece.numel() for piece in pieces) > values.numel():
        raise ValueError("its tensors overlap")
    return torch.nested.as_nested_tensor(pieces, dtype=values.dtype)


def _restore_packed(parts: dict[str, Any], attrs: dict[str, Any]) -> Any:
    dtype, per_byte = {"quint4x2": (torch.quint4x2, 2), "quint2x4": (torch.quint2x4, 4)}[attrs["dtype"]]
    values, shape = parts["values"].cpu(), attrs["shape"]
    if not values.is_contiguous() or math.prod(shape) > per_byte * values.numel():
        raise ValueError("it has too few bytes for its shape")
    if "axis" in attrs:
        scheme = {"scales": parts["scales"], "zero_points": parts["zero_points"], "axis": attrs["axis"]}
        made = torch._empty_per_channel_affine_quantized(shape, dtype=dtype, **scheme)
    else:
        made = torch._empty_affine_quantized(shape, dtype=dtype, scale=attrs["scale"], zero_point=attrs["zero_point"])
    memory = torch.empty(0, dtype=torch.uint8).set_(made.untyped_storage())
    memory.copy_(values[: len(memory)])
    return made


def _restore(composite: Composite) -> Any:
    kind, parts, attrs = composite.kind, composite.parts, composite.attrs
    if kind == "torch.constant":
        return _constant(attrs["name"])
    if kind == "torch.view":
        return parts["values"].view(_constant(attrs["dtype"], torch.dtype))
    if kind == "torch.nested":
        return _restore_nested(*(parts[name] for name in ("values", "sizes", "strides", "offsets")))
    if kind == "torch.quantized_packed":
        return _restore_packed(parts, attrs)
    if kind == "torch.quantized":
        if parts["values"].is_meta:
            return composite
        if "axis" in attrs:
            per_channel = (parts["scales"], parts["zero_points"], attrs["axis"])
            return torch._make_per_channel_quantized_tensor(parts["values"], *per_channel)
        return torch._make_per_tensor_quantized_tensor(parts["values"], attrs["scale"], attrs["zero_point"])
    arrays = [parts[name] for name in _SPARSE_PARTS[kind]]
    # Unchecked indices from a file would let torch write anywhere.
    device = parts["values"].device
    options: dict[str, Any] = {"size": attrs["shape"], "device": device, "check_invariants": device.type != "meta"}
    if kind == "torch.sparse_coo":
        sparse = torch.sparse_coo_tensor(*arrays, is_coalesced=attrs.get("coalesced"), **options)
    else:
        sparse = torch.sparse_compressed_tensor(*arrays, layout=getattr(torch, kind.removeprefix("torch.")), **options)
    return torch.nn.Parameter(sparse, attrs["requires_grad"]) if "requires_grad" in attrs else sparse
