"""The rarer leaves, and dtypes, between Python and the native module, which imports this on first need.

A function here refuses a value by raising TypeError with the cause; the native module adds the path.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from mstore._composite import Composite
from mstore._model import Model
from mstore._native import native
from mstore._record import DistinctKey, Record
from mstore._torch import records as torch_records

_TABLE: list[tuple[str, int]] = native.dtype_table()
_CODES = {name: code for code, (name, _) in enumerate(_TABLE)}
_TORCH_SPELLINGS = {"float4_e2m1fn": "float4_e2m1fn_x2"}
_TORCH_CODES = {"torch." + _TORCH_SPELLINGS.get(name, name): code for name, code in _CODES.items()}


def dtype_code(dtype: Any) -> int | None:
    """None for a torch dtype that no dense tensor has."""
    if not isinstance(dtype, np.dtype):
        return _TORCH_CODES.get(str(dtype))
    code = _CODES.get(dtype.name)
    if code is None or dtype.fields is not None:
        raise TypeError(f"its dtype, {dtype}, is not a number type that mstore holds")
    if _TABLE[code][1] < 8:
        raise TypeError(f"NumPy gives each {dtype} a byte, and mstore holds it only packed; save .view('uint8')")
    return code


def _is_numpys_own(name: str) -> bool:
    return not name.startswith(("bfloat", "float8", "float6_", "float4"))


def _numpy_dtype(code: int, *, unpacked: bool = False) -> np.dtype[Any]:
    name, bits = _TABLE[code]
    if _is_numpys_own(name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name) if (unpacked or bits >= 8) and hasattr(ml_dtypes, name) else np.uint8)


def is_packed(dtype: Any) -> bool:
    """torch counts pairs of 4-bit floats."""
    return str(dtype).endswith("_x2")


def torch_dtype(code: int) -> Any:
    """None if torch has no such dtype."""
    import torch

    name = _TABLE[code][0]
    return getattr(torch, _TORCH_SPELLINGS.get(name, name), None)


@cache
def carrier(code: int, for_torch: bool) -> tuple[np.dtype[Any], Callable[[Any], Any] | None]:
    """The NumPy dtype for a tensor's memory, and what makes a torch tensor of such an array."""
    if not for_torch:
        return _numpy_dtype(code), None
    import torch

    name, bits = _TABLE[code]
    if _is_numpys_own(name):
        return np.dtype(name), torch.from_numpy
    raw, dtype = np.dtype(np.int16 if bits == 16 else np.uint8), torch_dtype(code)
    return raw, torch.from_numpy if dtype is None else lambda array: torch.from_numpy(array).view(dtype)


@cache
def dlpack_route(code: int) -> tuple[Callable[[Any], Any], Any] | None:
    """For a dtype that torch has and NumPy lacks: what makes a tensor of a capsule, and a capsule of that dtype.

    `carrier` needs `Tensor.view` for these, which lets go of the GIL; a busy thread then keeps it for 5 ms.
    """
    import torch
    from torch.utils.dlpack import from_dlpack, to_dlpack

    if _is_numpys_own(_TABLE[code][0]) or (dtype := torch_dtype(code)) is None:
        return None
    sample = torch.from_numpy(np.zeros(1, np.int16)).view(dtype)
    try:
        return (from_dlpack, to_dlpack(sample)) if from_dlpack(to_dlpack(sample)).dtype == dtype else None
    except (BufferError, RuntimeError):
        return None


def plain_array(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Refuses a subclass whose elements are not all that it holds, as with a mask or a unit."""
    if hasattr(array, "mask"):
        raise TypeError("a masked array would lose its mask; save .data and .mask")
    if not isinstance(array, np.memmap | np.matrix) and (attributes := getattr(array, "__dict__", None)):
        raise TypeError(f"a {type(array).__name__} would lose its {', '.join(attributes)}; save np.asarray() of it")
    return np.asarray(array)


def _lower_record(record: Record) -> tuple[Any, ...]:
    if isinstance(record, DistinctKey):
        return "value", record.args[0]
    if not isinstance(record.type, str) or not isinstance(record.form, str):
        raise TypeError("a record's type and form must each be a str")
    if not isinstance(record.args, tuple | list) or not isinstance(record.contents, list | dict | None):
        raise TypeError("a record's args must be a tuple, and its contents a list, a dict or None")
    return "record", record.type, record.form, record.args, record.state, record.contents


def _is_held(value: Any) -> bool:
    """Whether a save takes the value itself, whatever that may hold."""
    if value is None or isinstance(value, int | float | bytes | dict | list | tuple) or is_dataclass(type(value)):
        return True
    try:
        lower(value)
    except TypeError:
        return False
    return True


def lower(value: Any) -> tuple[Any, ...]:
    """Describes a value as one of the tuples that `Encoder::lowered` reads."""
    if isinstance(value, Record):
        return _lower_record(value)
    if isinstance(value, Composite):
        if not isinstance(value.kind, str):
            raise TypeError("a composite's kind must be a str")
        return "composite", value.kind, dict(value.parts), dict(value.attrs)
    if isinstance(value, np.ndarray):
        return "value", plain_array(value)
    if isinstance(value, np.bytes_):
        return "value", bytes.__getitem__(value, slice(None))
    if isinstance(value, str) and not isinstance(value, Enum):
        return "value", str.__str__(value)
    if isinstance(value, np.generic):
        return "scalar", dtype_code(value.dtype), np.asarray(value).tobytes()
    if isinstance(value, np.dtype):
        if not value.isnative:
            raise TypeError(f"the dtype {value} has a foreign byte order")
        return "dtype", dtype_code(value), False
    if isinstance(value, Model):
        # As a mapping, it lacks its nesting and its plain values.
        return "value", value.tree()
    if isinstance(value, Mapping):
        return "value", dict(value)
    if (torch := sys.modules.get("torch")) is not None:
        if isinstance(value, torch.dtype) and dtype_code(value) is not None:
            return "dtype", dtype_code(value), True
        if isinstance(value, torch.Tensor | torch.dtype | torch.qscheme | torch.layout | torch.memory_format):
            from mstore._torch import leaves as torch_leaves

            return torch_leaves.lower(value, dtype_code)
        if (record := torch_records.record_of(value)) is not None:
            return _lower_record(record)
    if (jax := sys.modules.get("jax")) is not None and isinstance(value, jax.Array):
        from mstore._jax.arrays import from_jax

        return "value", from_jax(value)
    from mstore._objects import plainer

    if (simpler := plainer(value, _is_held)) is not None:
        return "value", simpler
    kind = type(value)
    advice = "save its .state_dict()" if hasattr(value, "state_dict") else "convert it to plain values or a dataclass"
    raise TypeError(f"mstore never pickles, and does not hold a {kind.__module__}.{kind.__qualname__}; {advice}")


def integer_bytes(value: int) -> bytes:
    return value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)


def integer_from(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def scalar_from(code: int, data: bytes) -> Any:
    return np.frombuffer(data, _numpy_dtype(code))[0]


def dtype_from(code: int, for_torch: bool) -> Any:
    if for_torch and (dtype := torch_dtype(code)) is not None:
        return dtype
    return _numpy_dtype(code, unpacked=True)


def parameter_from(tensor: Any, requires_grad: bool) -> Any:
    import torch

    return torch.nn.Parameter(tensor, requires_grad)


def become_parameter(tensor: Any, requires_grad: bool) -> Any:
    """For a tensor that nobody else has. `parameter_from` would free it, for which torch lets go of the GIL."""
    import torch

    if type(tensor) is not torch.Tensor or tensor._base is not None:
        return parameter_from(tensor, requires_grad)
    tensor.requires_grad = requires_grad
    tensor.__class__ = torch.nn.Parameter
    return tensor


def composite_from(kind: str, parts: dict[str, Any], attrs: dict[str, Any], for_torch: bool) -> Any:
    composite = Composite(kind, parts, attrs)
    if not (for_torch and kind.startswith("torch.")) or any(isinstance(part, np.ndarray) for part in parts.values()):
        return composite
    from mstore._torch import leaves as torch_leaves

    return torch_leaves.restore(composite)
