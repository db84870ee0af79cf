"""The functions of safetensors.torch, over every format that mstore reads."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from mstore import _dropin, _files
from mstore._native import PathLike
from mstore._torch.attach import MismatchError


def save_file(tensors: Mapping[str, Any], filename: PathLike, metadata: Mapping[str, str] | None = None) -> None:
    """Writes safetensors, unless the name has the extension .mstore. Tensors may be tied or strided.

    Under a name that asks for neither, what safetensors cannot hold is written as .mstore, with a warning.
    """
    _dropin.write(tensors, filename, metadata, _dropin.format_for(tensors, filename, metadata, _fits))


def save(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> bytes:
    """The bytes of a safetensors file."""
    return _dropin.encode(tensors, metadata, _fits)


def load(data: bytes) -> dict[str, Any]:
    """Copies of the tensors in the bytes of a safetensors file."""
    return _dropin.decode(data, "torch")


def load_file(filename: PathLike, device: Any = "cpu", *, backend: str = "mmap") -> Any:
    """The torch tensors of a file in any format that mstore reads. The "pread" backend maps nothing."""
    return _files.load_file(filename, framework="torch", mode=_dropin.mode_of(backend), device=device)


def save_model(
    model: Any, filename: PathLike, metadata: Mapping[str, str] | None = None, force_contiguous: bool = True
) -> None:
    """Saves `model.state_dict()`. Any strides are accepted, whatever `force_contiguous` says.

    A safetensors file gets one name of each tie, and the others as metadata, as that library writes them.
    """
    tensors = model.state_dict()
    format = _dropin.format_for(tensors, filename, metadata, _fits)
    if format == "safetensors" and (aliases := _aliases(tensors, tensors)):
        tensors = {name: tensor for name, tensor in tensors.items() if name not in aliases}
        metadata = {**aliases, **(metadata or {})}
    _dropin.write(tensors, filename, metadata, format)


def load_model(
    model: Any, filename: PathLike, strict: bool = True, device: Any = "cpu", *, backend: str = "mmap"
) -> tuple[set[str], list[str]]:
    """Copies a file's values into the model, and returns the missing and the unexpected names. See also `attach`."""
    tensors = load_file(filename, device, backend=backend)
    own = model.state_dict()
    if any(isinstance(tensor, torch.Tensor) and tensor.is_meta for tensor in own.values()):
        raise MismatchError("a model on the meta device has no memory to copy into; use mstore.torch.attach")
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    aliases = _aliases(own, tensors)
    missing = set(missing).difference(aliases)
    # A tie has room for one value, so a file that gives it two has lost one.
    for alias, kept in sorted(aliases.items()):
        if alias in tensors and not all(_holds(own[name], tensors[name]) for name in (alias, kept)):
            unexpected.append(alias)
    if strict and (missing or unexpected):
        lines = [f"Error(s) in loading state_dict for {type(model).__name__}:"]
        for kind, names in ("Missing", missing), ("Unexpected", unexpected):
            if names:
                lines.append(f"    {kind} key(s) in state_dict: " + ", ".join(f'"{name}"' for name in sorted(names)))
        raise MismatchError("\n".join(lines))
    return missing, unexpected


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized


def _fits(value: Any) -> bool:
    return _is_dense(value) and value.dtype not in (torch.complex32, torch.complex128)


def _holds(target: Any, source: Any) -> bool:
    """By their bits, so that NaN equals itself."""
    bits = (tensor.to(target).contiguous().reshape(-1).view(torch.uint8) for tensor in (target, source))
    return bool(torch.equal(*bits))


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


class safe_open(_dropin.OpenFile):
    __doc__ = _dropin.OpenFile.__doc__
