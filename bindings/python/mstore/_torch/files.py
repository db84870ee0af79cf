"""The functions of safetensors.torch, over every format that mstore reads."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

import torch

from mstore import _files
from mstore._errors import ArgumentError
from mstore._loader import Loader
from mstore._model import Model, model_from
from mstore._native import Framework, Mode, PathLike, native
from mstore._remote import Remote
from mstore._reports import TensorInfo
from mstore._torch.attach import MismatchError, some

_MODES: dict[str, Mode] = {"mmap": "private", "pread": "copy"}


def _mode(backend: str) -> Mode:
    if backend not in _MODES:
        raise ArgumentError(f"there is no backend {backend!r}; choose 'mmap' or 'pread'")
    return _MODES[backend]


def _is_safetensors(filename: PathLike) -> bool:
    return os.fsdecode(filename).endswith(".safetensors")


def save_file(tensors: Mapping[str, Any], filename: PathLike, metadata: Mapping[str, str] | None = None) -> None:
    """Writes safetensors if the name ends in .safetensors, else a .mstore file. Tensors may be tied or strided."""
    if not _is_safetensors(filename):
        _files.save_file(tensors, filename, metadata)
        return
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"safetensors holds a dict of tensors, not a {type(tensors).__name__}")
    if unfit := [name for name, value in tensors.items() if not (isinstance(name, str) and _is_dense(value))]:
        raise ArgumentError(
            f"cannot write {os.fsdecode(filename)!r}: safetensors holds only dense tensors under str names, "
            f"unlike {some(unfit)}; end the name in .mstore instead"
        )
    native.save_file(dict(tensors), filename, metadata, {"format": "safetensors"})


def load_file(filename: PathLike, device: Any = "cpu", *, backend: str = "mmap") -> Any:
    """The torch tensors of a file in any format that mstore reads. The "pread" backend maps nothing."""
    return _files.load_file(filename, framework="torch", mode=_mode(backend), device=device)


def save_model(
    model: Any, filename: PathLike, metadata: Mapping[str, str] | None = None, force_contiguous: bool = True
) -> None:
    """Saves `model.state_dict()`. Any strides are accepted, whatever `force_contiguous` says.

    A safetensors file gets one name of each tie, and the others as metadata, as that library writes them.
    """
    tensors = model.state_dict()
    if _is_safetensors(filename) and (aliases := _aliases(tensors, tensors)):
        tensors = {name: tensor for name, tensor in tensors.items() if name not in aliases}
        metadata = {**aliases, **(metadata or {})}
    save_file(tensors, filename, metadata)


def load_model(
    model: Any, filename: PathLike, strict: bool = True, device: Any = "cpu", *, backend: str = "mmap"
) -> tuple[set[str], list[str]]:
    """Copies a file's values into the model, and returns the missing and the unexpected names. See also `attach`."""
    tensors = load_file(filename, device, backend=backend)
    own = model.state_dict()
    if any(isinstance(tensor, torch.Tensor) and tensor.is_meta for tensor in own.values()):
        raise MismatchError("a model on the meta device has no memory to copy into; use mstore.torch.attach")
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    missing = set(missing).difference(_aliases(own, tensors))
    if strict and (missing or unexpected):
        lines = [f"Error(s) in loading state_dict for {type(model).__name__}:"]
        for kind, names in ("Missing", missing), ("Unexpected", unexpected):
            if names:
                lines.append(f"    {kind} key(s) in state_dict: " + ", ".join(f'"{name}"' for name in sorted(names)))
        raise MismatchError("\n".join(lines))
    return missing, unexpected


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized


def _fills_storage(tensor: Any) -> bool:
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.permute(by_stride).is_contiguous())


def _aliases(tensors: Mapping[str, Any], candidates: Collection[str]) -> dict[str, str]:
    """The names whose values all lie within another tensor, each with that tensor's name among `candidates`."""
    sharing = defaultdict(list)
    for name, tensor in tensors.items():
        if _is_dense(tensor) and not tensor.is_meta and tensor.numel() > 0:
            storage = tensor.untyped_storage()
            sharing[tensor.device, storage.data_ptr(), storage.nbytes()].append(name)
    aliases: dict[str, str] = {}
    for names in sharing.values():
        if whole := [name for name in names if name in candidates and _fills_storage(tensors[name])]:
            kept = min(whole)
            aliases.update((name, kept) for name in names if name != kept)
    return aliases


class safe_open:
    """An open file of any format that mstore reads, with the methods of `safetensors.safe_open`.

    `filename` may also be an open model, which stays open. Of a remote's, a slice fetches only its rows.
    """

    def __init__(
        self, filename: "PathLike | Model", framework: Framework, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        spelt: Framework = "torch" if str(framework) == "pytorch" else framework
        self._loader = Loader(spelt, device)
        mode = _mode(backend)
        if isinstance(filename, Model):
            self._model = model_from(filename._handle, spelt, filename._home)
        else:
            self._model = _files.open_file(filename, framework=spelt, mode=mode)

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, *exception: object) -> None:
        self._model.close()

    def keys(self) -> list[str]:
        return sorted(self._model)

    def offset_keys(self) -> list[str]:
        """The names in the order in which their bytes lie."""
        return sorted(self._model, key=lambda name: self._model.locate(name) or ("", 0, 0))

    def metadata(self) -> dict[str, Any] | None:
        return self._model.metadata or None

    def get_tensor(self, name: str) -> Any:
        return self._moved(self._model[name])

    def get_tensors(self) -> dict[str, Any]:
        self._model._handle.will_read_all()
        # A loader of its own moves shared storages once, and then lets go of them.
        loader = Loader("torch" if self._loader.torch else "numpy", self._loader.device)
        return {name: self._model._handle.get(name).unpack(loader) for name in self._model}

    def get_slice(self, name: str) -> "_Slice":
        tensor = _Rows(self._model, name) if isinstance(self._model._home, Remote) else self._model[name]
        return _Slice(self, tensor, self._model.info(name))

    def _moved(self, tensor: Any) -> Any:
        return tensor if self._loader.device is None else tensor.to(self._loader.device)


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

    def __init__(self, file: safe_open, tensor: Any, info: TensorInfo) -> None:
        self._file, self._tensor, self._info = file, tensor, info

    def get_shape(self) -> list[int]:
        return list(self._info.shape)

    def get_dtype(self) -> str:
        """safetensors' spelling, such as "BF16"; NumPy's for a type that it lacks."""
        return str(native.safetensors_dtype(self._info.dtype)) or self._info.dtype

    def __getitem__(self, index: Any) -> Any:
        return self._file._moved(self._tensor[index])
