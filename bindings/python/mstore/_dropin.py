"""What the functions of safetensors.torch and safetensors.numpy have in common."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, TypeVar

from mstore import _files
from mstore._errors import ArgumentError, Error, LossWarning
from mstore._loader import WINDOW_BYTES, Loader
from mstore._model import Model, model_from
from mstore._native import Framework, Mode, PathLike, native
from mstore._remote import Remote
from mstore._reports import TensorInfo

_MODES: dict[str, Mode] = {"mmap": "private", "pread": "copy"}
_Self = TypeVar("_Self", bound="OpenFile")
#: Whether a value is a tensor that safetensors can hold.
Fits = Callable[[Any], bool]


def mode_of(backend: str) -> Mode:
    if backend not in _MODES:
        raise ArgumentError(f"there is no backend {backend!r}; choose 'mmap' or 'pread'")
    return _MODES[backend]


def _unfit(tensors: Any, fits: Fits) -> str | None:
    if not isinstance(tensors, Mapping):
        return f"safetensors holds a dict of tensors, not a {type(tensors).__name__}"
    if names := [name for name, value in tensors.items() if not (isinstance(name, str) and fits(value))]:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return f"safetensors holds only dense tensors of its own dtypes under str names, unlike {names[0]!r}{more}"
    return None


def _named_format(filename: PathLike) -> str | None:
    """By the last extension that names one, so that "model.safetensors.tmp" counts."""
    extensions = os.path.basename(os.fsdecode(filename)).split(".")[1:]
    formats = {"mstore": "mstore", "safetensors": "safetensors", "sft": "safetensors"}
    return next((formats[extension] for extension in reversed(extensions) if extension in formats), None)


def format_for(tensors: Any, filename: PathLike, metadata: Any, fits: Fits) -> str:
    """safetensors, unless the name asks for .mstore, or asks for neither and only .mstore can hold the values."""
    named = _named_format(filename)
    cause = None if named == "mstore" else _unfit(tensors, fits)
    if named == "safetensors" and cause:
        raise ArgumentError(f"cannot write {os.fsdecode(filename)!r}: {cause}; end the name in .mstore instead")
    if named:
        return named
    if isinstance(metadata, Mapping) and not all(isinstance(value, str) for value in metadata.values()):
        cause = cause or "safetensors holds only strings as metadata"
    if not cause:
        return "safetensors"
    message = f"{os.fsdecode(filename)!r} is written in mstore's own format, since {cause}; end the name in .mstore"
    warnings.warn(message, LossWarning, stacklevel=3)
    return "mstore"


def write(tensors: Any, filename: PathLike, metadata: Any, format: str) -> None:
    if format == "mstore":
        _files.save_file(tensors, filename, metadata)
    else:
        native.save_file(dict(tensors), filename, metadata, {"format": format})


def encode(tensors: Any, metadata: Any, fits: Fits) -> bytes:
    if cause := _unfit(tensors, fits):
        raise ArgumentError(f"{cause}; save_file can write that to a .mstore file")
    return bytes(native.encode_safetensors(dict(tensors), metadata))


def decode(data: bytes, framework: Framework) -> dict[str, Any]:
    whole = bytes(data) if isinstance(data, bytes | bytearray | memoryview) else data
    tensors: dict[str, Any] = native.decode_safetensors(whole).unpack(Loader(framework))
    return tensors


class OpenFile:
    """An open file of any format that mstore reads, with the methods of `safetensors.safe_open`.

    `filename` may also be an open model, which stays open. Of a remote's, a slice fetches only its rows.
    """

    def __init__(
        self, filename: "PathLike | Model", framework: Framework, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        spelt: Framework = "torch" if str(framework) == "pytorch" else "jax" if str(framework) == "flax" else framework
        self._loader = Loader(spelt, device)
        mode = mode_of(backend)
        # safetensors shares memory between look-ups only for mapped torch tensors.
        self._copies = self._loader.torch is False or mode == "copy"
        if isinstance(filename, Model):
            self._model = model_from(filename._handle, spelt, filename._home)
        else:
            self._model = _files.open_file(filename, framework=spelt, mode=mode)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._model.close()

    def keys(self) -> list[str]:
        return sorted(self._model)

    def offset_keys(self) -> list[str]:
        """The names in the order in which their bytes lie."""
        return sorted(self._model, key=lambda name: self._model.locate(name) or ("", 0, 0))

    def metadata(self) -> dict[str, Any] | None:
        if metadata := self._model.metadata:
            return metadata
        # A model does not tell empty metadata from none, but its file does.
        with suppress(Error, OSError):
            if self._model.format == "safetensors" and native.safetensors_has_metadata(self._model._path):
                return {}
        return None

    def get_tensor(self, name: str) -> Any:
        if self._copies and isinstance(name, str):
            return self._moved(self._model._handle.get_copy(name).unpack(Loader(self._model._framework)))
        return self._moved(self._model[name])

    def get_tensors(self) -> dict[str, Any]:
        if self._loader.uploads:
            unread = native.tensors_unread(self._model._handle, WINDOW_BYTES)
            return dict(Loader("torch", self._loader.device).upload(unread))
        self._model._handle.will_read_all()
        # Other formats have ties, which copies would undo.
        if self._copies and self._model.format == "safetensors":
            return {name: self.get_tensor(name) for name in self._model}
        # A loader of its own moves shared storages once, and then lets go of them.
        loader = Loader("torch" if self._loader.torch else "numpy", self._loader.device)
        loader.to_jax = self._loader.to_jax
        return {name: self._model._handle.get(name).unpack(loader) for name in self._model}

    def get_slice(self, name: str) -> "_Slice":
        tensor = _Rows(self._model, name) if isinstance(self._model._home, Remote) else self._model[name]
        return _Slice(self, tensor, self._model.info(name))

    def _moved(self, tensor: Any) -> Any:
        if self._loader.to_jax is not None:
            return self._loader.to_jax(tensor)
        if self._loader.device is None:
            return tensor
        from mstore._torch.upload import to_device

        return to_device([tensor], self._loader.device)[0]


class _Rows:
    """Stands for a remote's tensor, and fetches the rows that an index takes."""

    def __init__(self, model: Model, name: str) -> None:
        # A slice outlives the `with` block, as it does for a file.
        self._model, self._info = model_from(model._handle, model._framework, model._home), model.info(name)

    def __getitem__(self, index: Any) -> Any:
        name, shape = self._info.name, self._info.shape
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        # A vector of packed floats is indexed by its bytes.
        if len(shape) > 1 or (shape and self._info.nbytes >= shape[0]):
            if isinstance(first, slice) and (taken := range(shape[0])[first]).step > 0:
                rows = self._model.rows(name, taken.start, taken[-1] + 1 if taken else taken.start)
                return rows[(slice(None, None, taken.step), *rest)]
            if isinstance(first, Integral) and not isinstance(first, bool):
                row = range(shape[0])[int(first)]
                return self._model.rows(name, row, row + 1)[(0, *rest)]
        return self._model[name][index]


class _Slice:
    """Indexing reads, and moves to the device, only the part asked for."""

    def __init__(self, file: OpenFile, tensor: Any, info: TensorInfo) -> None:
        self._file, self._tensor, self._info = file, tensor, info

    def get_shape(self) -> list[int]:
        return list(self._info.shape)

    def get_dtype(self) -> str:
        """safetensors' spelling, such as "BF16"; NumPy's for a type that it lacks."""
        return str(native.safetensors_dtype(self._info.dtype)) or self._info.dtype

    def __getitem__(self, index: Any) -> Any:
        part = self._tensor[index]
        if self._file._copies:
            part = part.clone() if hasattr(part, "clone") else part.copy()
        return self._file._moved(part)
