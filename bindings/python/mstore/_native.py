"""The module that SWIG generates, which has no types of its own, and the types that cross it."""

import importlib
import os
import warnings
from collections.abc import Iterable
from datetime import timedelta
from numbers import Real
from typing import Any, Literal, TypeAlias

from mstore._errors import ArgumentError

with warnings.catch_warnings():
    # SWIG 4.3 warns about its own types, and crashes if warnings are errors.
    warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
    native: Any = importlib.import_module("mstore._swig")

PathLike: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"
Framework: TypeAlias = Literal["numpy", "np", "torch", "pt", "jax"] | None
Mode: TypeAlias = Literal["private", "readonly", "copy"]
Strings: TypeAlias = str | Iterable[str]
#: A number is seconds.
Duration: TypeAlias = timedelta | float


def listed(strings: Strings | None) -> list[str] | None:
    if strings is None:
        return None
    if isinstance(strings, bytes | dict):
        raise ArgumentError(f"tags, globs and names are a str or a list of them, not {type(strings).__name__}")
    return [strings] if isinstance(strings, str) else list(strings)


def seconds(duration: object, name: str) -> float | None:
    if duration is None:
        return None
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, Real):
        raise ArgumentError(f"{name!r} must be seconds or a timedelta, not {type(duration).__name__}")
    return float(duration)


def dtype_name(dtype: Any) -> str | None:
    """For a name, or a dtype of NumPy, torch or JAX."""
    if dtype is None or isinstance(dtype, str) or str(dtype).startswith("torch."):
        return None if dtype is None else str(dtype).removeprefix("torch.")
    import numpy as np

    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        raise ArgumentError(f"'dtype' must be a dtype or its name, such as 'bfloat16', not {dtype!r}") from None


def decoded(paths: Iterable[bytes]) -> list[str]:
    return [os.fsdecode(path) for path in paths]
