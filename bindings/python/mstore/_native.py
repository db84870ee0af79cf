"""The module that SWIG generates, which has no types of its own, and the types that cross it."""

import importlib
import os
import warnings
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

with warnings.catch_warnings():
    # SWIG 4.3 warns about its own types, and crashes if warnings are errors.
    warnings.filterwarnings("ignore", "builtin type .* has no __module__", DeprecationWarning)
    native: Any = importlib.import_module("mstore._swig")

PathLike: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"
Framework: TypeAlias = Literal["numpy", "np", "torch", "pt"] | None
Mode: TypeAlias = Literal["private", "readonly", "copy"]
Strings: TypeAlias = str | Iterable[str]


def listed(strings: Strings | None) -> list[str] | None:
    if strings is None:
        return None
    return [strings] if isinstance(strings, str) else list(strings)


def decoded(paths: Iterable[bytes]) -> list[str]:
    return [os.fsdecode(path) for path in paths]
