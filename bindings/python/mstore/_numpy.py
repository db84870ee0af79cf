"""The functions of safetensors.numpy, over every format that mstore reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mstore import _dropin, _files
from mstore._native import PathLike, native


def save_file(tensor_dict: Mapping[str, Any], filename: PathLike, metadata: Mapping[str, str] | None = None) -> None:
    """Writes safetensors, unless the name has the extension .mstore. Arrays may be tied or strided.

    Under a name that asks for neither, what safetensors cannot hold is written as .mstore, with a warning.
    """
    arrays = _as_arrays(tensor_dict)
    _dropin.write(arrays, filename, metadata, _dropin.format_for(arrays, filename, metadata, _fits))


def load_file(filename: PathLike, *, backend: str = "mmap") -> Any:
    """The arrays of a file in any format that mstore reads. The "pread" backend maps nothing."""
    return _files.load_file(filename, framework="numpy", mode=_dropin.mode_of(backend))


def save(tensor_dict: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> bytes:
    """The bytes of a safetensors file."""
    return _dropin.encode(_as_arrays(tensor_dict), metadata, _fits)


def load(data: bytes) -> dict[str, Any]:
    """Copies of the arrays in the bytes of a safetensors file."""
    return _dropin.decode(data, "numpy")


class safe_open(_dropin.OpenFile):
    __doc__ = _dropin.OpenFile.__doc__


def _as_arrays(tensors: Any) -> Any:
    """safetensors takes a NumPy scalar for an array of no dimensions."""
    if not isinstance(tensors, Mapping):
        return tensors
    return {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in tensors.items()}


def _fits(value: Any) -> bool:
    return isinstance(value, np.ndarray) and bool(native.safetensors_dtype(value.dtype.name))
