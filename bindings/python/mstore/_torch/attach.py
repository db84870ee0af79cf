"""Pointing a torch module at loaded tensors."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mstore._errors import ArgumentError, Error
from mstore._leaves import carrier, dtype_code, plain_array
from mstore._model import Model


class MismatchError(Error, RuntimeError):
    """The saved tensors do not fit the module."""


@dataclass(frozen=True, kw_only=True)
class AttachReport:
    #: Names that now use the tree's own memory.
    mapped: list[str]
    #: Names that hold a copy, each with the reason.
    copied: dict[str, str]
    missing: list[str]
    unexpected: list[str]


def some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    return ", ".join(map(repr, listed[:most])) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def view_of(tensor: Any) -> tuple[Any, ...]:
    """Equal for two tensors exactly when they are tied."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.numel() == 0:
        return (id(tensor),)
    flags = (tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def transient_buffers(module: Any) -> dict[str, Any]:
    """The buffers that `state_dict` leaves out."""
    return {
        f"{prefix}.{name}" if prefix else name: buffer
        for prefix, owner in module.named_modules(remove_duplicate=False)
        for name, buffer in owner._buffers.items()
        if buffer is not None and name in owner._non_persistent_buffers_set
    }


def state(module: Any) -> dict[str, Any]:
    """`module.state_dict()` with the non-persistent buffers too: all that `attach` needs on the meta device."""
    tree: dict[str, Any] = module.state_dict()
    tree.update((name, buffer.detach()) for name, buffer in transient_buffers(module).items())
    return tree


def attach(module: Any, tree: Mapping[str, Any], strict: bool = True) -> AttachReport:
    """Makes the module's parameters and buffers use the tree's memory, keeping the ties of both.

    A tensor is copied only to reach the module's dtype or device. `MismatchError` is raised, with the module
    unchanged, for a wrong shape, for anything that would stay on the meta device, and if `strict` for a missing
    or unexpected name.
    """
    if isinstance(tree, Model):
        tree = tree.tree()
    if not isinstance(tree, Mapping):
        raise ArgumentError(f"attach needs a mapping of names to tensors, not a {type(tree).__name__}")
    plan = _Plan(module, tree)
    plan.check(strict)
    plan.apply()
    return plan.report


class _Plan:
    def __init__(self, module: Any, tree: Mapping[str, Any]) -> None:
        self.module, self.tree = module, tree
        self.report = AttachReport(mapped=[], copied={}, missing=[], unexpected=[])
        self.problems: list[str] = []
        self.on_meta = list(_plain_attributes_on_meta(module))
        #: Where the module holds each of its tensors, by id.
        self.holders: dict[int, list[tuple[Any, str]]] = defaultdict(list)
        for owner in module.modules():
            for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
                if tensor is not None:
                    self.holders[id(tensor)].append((owner, name))
        #: Each of the module's tensors, with the values to give it.
        self.moves: list[tuple[Any, Any]] = []
        #: State that is no parameter or buffer, such as packed weights, which only its module can take in.
        self.other_state: list[str] = []
        self._conversions: dict[tuple[Any, ...], Any] = {}

        self.optional = transient_buffers(module)
        own = {**module.state_dict(keep_vars=True), **self.optional}
        tied_names: dict[int, list[str]] = defaultdict(list)
        for name, value in own.items():
            if id(value) in self.holders:
                tied_names[id(value)].append(name)
            else:
                (self.other_state if name in tree else self.report.missing).append(name)
        for names in tied_names.values():
            self._match(own[names[0]], names)
        self.report.copied.update(dict.fromkeys(self.other_state, "its module loads it by its own code"))
        self.report.unexpected.extend(name for name in tree if name not in own)

    def _match(self, target: Any, names: list[str]) -> None:
        given = [name for name in names if name in self.tree]
        if not given:
            self.report.missing.extend(name for name in names if name not in self.optional)
            self.on_meta.extend(names if target.is_meta else ())
            return
        (source, reason), *others = (_as_torch(name, self.tree[name]) for name in given)
        if source.is_meta:
            self.on_meta.extend(names)
        elif not torch.nn.parameter.is_lazy(target) and source.shape != target.shape:
            self.problems.append(f"{given[0]!r} is {list(source.shape)} in the tree, not {list(target.shape)}")
        elif not all(view_of(other) == view_of(source) or torch.equal(other, source) for other, _ in others):
            self.problems.append(f"the module ties {some(given)}, which differ in the tree")
        else:
            device = source.device if target.is_meta else target.device
            if (source.dtype, source.device) != (target.dtype, device):
                reason = f"it is {source.dtype} on {source.device}, and the module has {target.dtype} on {device}"
            if reason is not None:
                self.report.copied.update(dict.fromkeys(names, reason))
                # The source is kept, so that no later tensor takes its address.
                key = (view_of(source), target.dtype, device)
                if key not in self._conversions:
                    self._conversions[key] = source, source.detach().to(device, target.dtype)
                source = self._conversions[key][1]
            else:
                self.report.mapped.extend(names)
            self.moves.append((target, source))

    def check(self, strict: bool) -> None:
        problems = self.problems[:8]
        if strict and self.report.missing:
            problems.append(f"the tree lacks {some(self.report.missing)}")
        if strict and self.report.unexpected:
            problems.append(f"the module has no {some(self.report.unexpected)} (strict=False ignores them)")
        if self.on_meta:
            problems.append(
                f"{some(self.on_meta)} would stay on the meta device (save mstore.torch.state(module), "
                "which has every buffer, or build the module on the CPU)"
            )
        if problems:
            raise MismatchError(f"cannot attach to {type(self.module).__name__}: " + "; ".join(problems))

    def apply(self) -> None:
        made: dict[tuple[Any, ...], Any] = {}
        for target, source in self.moves:
            holders = self.holders[id(target)]
            is_parameter = isinstance(target, torch.nn.Parameter)
            key = (view_of(source), is_parameter)
            if key not in made:
                made[key] = _repointed(target, source.detach()) if is_parameter else source.detach()
            for owner, name in holders:
                setattr(owner, name, made[key])
        if self.other_state:
            # Copying a tensor onto itself does nothing, and some modules' loaders need every name.
            whole: Any = OrderedDict(self.module.state_dict(keep_vars=True))
            whole.update((name, self.tree[name]) for name in self.other_state)
            whole._metadata = getattr(self.tree, "_metadata", None) or self.module.state_dict()._metadata
            self.module.load_state_dict(whole, strict=False)


def _as_torch(name: str, value: Any) -> tuple[Any, str | None]:
    """The value as a torch tensor, and why it is a copy, if it is."""
    if isinstance(value, torch.Tensor):
        return value, None
    if not isinstance(value, np.ndarray):
        raise MismatchError(f"cannot attach {name!r}: it is a {type(value).__name__}, not a tensor")
    try:
        value, code = plain_array(value), dtype_code(value.dtype)
    except TypeError as error:
        raise MismatchError(f"cannot attach {name!r}: {error}") from None
    reason = None
    if not value.flags.writeable:
        reason = "it is read-only, and torch needs mode='private'"
    elif not value.dtype.isnative or any(stride < 0 or stride % value.itemsize for stride in value.strides):
        reason = "torch cannot view its byte order or strides"
    if reason is not None:
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    assert code is not None
    raw, to_torch = carrier(code, True)
    assert to_torch is not None
    return to_torch(value.view(raw)), reason


def _repointed(parameter: Any, values: Any) -> Any:
    """The same Parameter object where torch allows, so that an optimizer that holds it goes on working."""
    fresh = torch.nn.Parameter(values, parameter.requires_grad)
    if torch.nn.parameter.is_lazy(parameter):
        return fresh
    if not parameter.is_meta and parameter.layout == values.layout == torch.strided:
        parameter.data = values
        return parameter
    vars(fresh).update(vars(parameter))
    try:
        torch.utils.swap_tensors(parameter, fresh)
    except RuntimeError:
        # Something else refers to it, as a recurrent layer does to its weights.
        return fresh
    return parameter


def _plain_attributes_on_meta(module: Any) -> Iterator[str]:
    for prefix, owner in module.named_modules():
        for name, value in vars(owner).items():
            # weight_norm, spectral_norm and prune compute theirs again before each forward.
            derived = f"{name}_v" in owner._parameters or f"{name}_orig" in owner._parameters
            if isinstance(value, torch.Tensor) and value.is_meta and not derived:
                yield f"{prefix}.{name}" if prefix else name
