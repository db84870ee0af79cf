"""Pointing a torch module at loaded tensors."""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from mstore._errors import ArgumentError, Error
from mstore._leaves import carrier, dtype_code, plain_array
from mstore._model import Model
from mstore._releases import require_release
from mstore._torch.upload import copy_into, in_batches, is_reachable, to_device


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


def is_wrapper(tensor: Any) -> bool:
    """Whether its values are in other tensors, as those of a DTensor or of torchao's are."""
    kind = type(tensor)
    return kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.nn.Parameter.__torch_dispatch__


def view_of(tensor: Any) -> tuple[Any, ...]:
    """Equal for two tensors exactly when they are tied."""
    if is_wrapper(tensor) or tensor.layout != torch.strided or tensor.is_meta or tensor.numel() == 0:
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

    A tensor is copied only to reach the module's dtype or device, or into this rank's shard of a DTensor. Each old
    tensor is freed before the next is copied; on a GPU, each 512 MiB of them. `MismatchError` is raised, with the
    module unchanged, for a wrong shape, for plain values where the module has quantised ones, for anything that would
    stay on the meta device, for tied names with different values, and if `strict` for a missing or unexpected name.
    One name of a tie is enough. Hooks that rename keys during `load_state_dict` do not apply to parameters and buffers.

    An optimizer made beforehand goes on working, except for lazy layers, recurrent layers on the meta device, and
    parameters that the tree ties but the module did not: those get new Parameter objects.
    """
    if isinstance(tree, Model):
        tree = tree.tree()
    if not isinstance(tree, Mapping):
        raise ArgumentError(f"attach needs a mapping of names to tensors, not a {type(tree).__name__}")
    plan = _Plan(module, tree)
    plan.check(strict)
    plan.apply()
    return plan.report


@dataclass(frozen=True)
class _Source:
    #: On the meta device, if the values have yet to be copied out of an array.
    tensor: Any
    device: Any
    values: Callable[[], Any]
    #: Why the values are a copy, if they are.
    reason: str | None = None


class _Plan:
    def __init__(self, module: Any, tree: Mapping[str, Any]) -> None:
        self.module, self.tree = module, tree
        self.report = AttachReport(mapped=[], copied={}, missing=[], unexpected=[])
        self.problems: list[str] = []
        self.on_meta = list(_plain_attributes_on_meta(module))
        # First, since FSDP2 then puts its sharded parameters back in place of any gathered ones.
        own = module.state_dict(keep_vars=True)
        #: Where the module holds each of its tensors, by id.
        self.holders: dict[int, list[tuple[Any, str]]] = defaultdict(list)
        for owner in module.modules():
            for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
                if tensor is not None:
                    self.holders[id(tensor)].append((owner, name))
        #: Each of the module's tensors, with the values to give it and their device.
        self.moves: deque[tuple[Any, _Source, Any]] = deque()
        #: State that is no parameter or buffer, such as packed weights, which only its module can take in.
        self.other_state: list[str] = []

        transient = transient_buffers(module)
        self.optional = set(transient)
        own = {**own, **transient}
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
        source, *others = (_source(name, self.tree[name]) for name in given)
        tensor = source.tensor
        if source.device.type == "meta" or (target.is_meta and _is_sharded(target)):
            self.on_meta.extend(names)
        elif not torch.nn.parameter.is_lazy(target) and tensor.shape != target.shape:
            self.problems.append(f"{given[0]!r} is {list(tensor.shape)} in the tree, not {list(target.shape)}")
        elif problem := _unlike(given[0], tensor, target):
            self.problems.append(problem)
        elif not all(_same_values(other, source) for other in others):
            self.problems.append(f"the module ties {some(given)}, which differ in the tree")
        else:
            device = source.device if target.is_meta else target.device
            reason = source.reason
            if _is_sharded(target):
                reason = "the module holds a shard of it"
            elif (tensor.dtype, source.device) != (target.dtype, device):
                reason = f"it is {tensor.dtype} on {source.device}, and the module has {target.dtype} on {device}"
            if reason is not None:
                self.report.copied.update(dict.fromkeys(names, reason))
            else:
                self.report.mapped.extend(names)
            self.moves.append((target, source, device))

    def check(self, strict: bool) -> None:
        problems = self.problems[:8]
        if strict and self.report.missing:
            problems.append(f"the tree lacks {some(self.report.missing)}")
        if strict and self.report.unexpected:
            problems.append(f"the module has no {some(self.report.unexpected)} (strict=False ignores them)")
        if self.on_meta:
            problems.append(
                f"{some(self.on_meta)} would stay on the meta device (save mstore.torch.state(module), "
                "which has every buffer, or build the module on the CPU; a sharded one needs to_empty first)"
            )
        if problems:
            raise MismatchError(f"cannot attach to {type(self.module).__name__}: " + "; ".join(problems))

    def apply(self) -> None:
        # Keys hold addresses, so each source is kept with its result.
        converted: dict[tuple[Any, ...], tuple[_Source, Any]] = {}
        made: dict[tuple[Any, ...], Any] = {}
        shards: list[tuple[Any, Any]] = []
        while self.moves:
            target, source, device = self.moves.popleft()
            if _is_sharded(target):
                pair = target.to_local(), _shard_of(source.values(), target)
                # What is no view of the tree would pile up.
                if source.reason is None and pair[1].is_cpu and not pair[0].is_cpu:
                    shards.append(pair)
                else:
                    copy_into([pair])
                continue
            conversion = (view_of(source.tensor), target.dtype, device)
            if conversion not in converted and _is_upload(source, device):
                self._upload(conversion, source, converted)
            elif conversion not in converted:
                values = source.values().detach()
                fits = (values.dtype, values.device) == (target.dtype, device)
                converted[conversion] = source, values if fits else values.to(device, target.dtype)
            values = converted[conversion][1]
            is_parameter = isinstance(target, torch.nn.Parameter)
            key = (conversion, is_parameter)
            if key not in made:
                made[key] = _repointed(target, values) if is_parameter else values
            for owner, name in self.holders[id(target)]:
                setattr(owner, name, made[key])
        copy_into(shards)
        if self.other_state:
            # Copying a tensor onto itself does nothing, and some modules' loaders need every name.
            whole: Any = OrderedDict(self.module.state_dict(keep_vars=True))
            whole.update((name, self.tree[name]) for name in self.other_state)
            whole._metadata = getattr(self.tree, "_metadata", None) or self.module.state_dict()._metadata
            self.module.load_state_dict(whole, strict=False)

    def _upload(self, first: tuple[Any, ...], source: _Source, converted: dict[tuple[Any, ...], Any]) -> None:
        """Also makes the next conversions that are bound for that device, so that they travel together."""
        device = first[2]
        later = (
            ((view_of(other.tensor), target.dtype, device), other)
            for target, other, to in self.moves
            if to == device and _is_upload(other, device) and not _is_sharded(target)
        )
        wanted = chain([(first, source)], (pair for pair in later if pair[0] not in converted))
        batch = dict(next(in_batches(wanted, lambda pair: pair[1].tensor.numel() * pair[1].tensor.element_size())))
        arrived = deque(to_device([each.values().detach() for each in batch.values()], device))
        for conversion, each in batch.items():
            converted[conversion] = each, arrived.popleft().to(conversion[1])


def _is_upload(source: _Source, device: Any) -> bool:
    return source.device != device and source.device.type == "cpu" and is_reachable(device)


def _is_sharded(tensor: Any) -> bool:
    """Before torch 2.5 the class is in the private module, though the public one exists."""
    modules = map(sys.modules.get, ("torch.distributed.tensor", "torch.distributed._tensor"))
    return any(isinstance(tensor, getattr(module, "DTensor", ())) for module in modules)


def _unlike(name: str, source: Any, target: Any) -> str | None:
    """Why no values of the source's type can stand in the target."""
    if _is_sharded(source) and _is_sharded(target):
        if (source.device_mesh, source.placements) != (target.device_mesh, target.placements):
            return f"{name!r} is sharded in another way in the tree (give the whole tensor)"
    elif _is_sharded(source):
        return f"{name!r} is a shard in the tree (give its full_tensor())"
    elif is_wrapper(held := target.to_local() if _is_sharded(target) else target) and type(source) is not type(target):
        return f"{name!r} is a {type(held).__name__} in the module (attach first, and quantise afterwards)"
    return None


def _shard_of(values: Any, target: Any) -> Any:
    """Every rank has the whole tensor, so none waits for another."""
    if _is_sharded(values):
        return values.to_local()
    require_release(torch, "2.7", "attaching whole tensors to a sharded module")
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh, shard = target.device_mesh, values.detach()
    place = mesh.get_coordinate()
    if place is None or is_wrapper(values) or any(type(each) not in (Replicate, Shard) for each in target.placements):
        # This moves the whole tensor to the device first.
        return distribute_tensor(shard, mesh, target.placements, src_data_rank=None).to_local()
    for axis, placement in enumerate(target.placements):
        if type(placement) is Shard:
            length = shard.shape[placement.dim]
            step = -(-length // mesh.size(axis))
            start = min(place[axis] * step, length)
            shard = shard.narrow(placement.dim, start, min(step, length - start))
    return shard


def _same_values(one: _Source, other: _Source) -> bool:
    if view_of(one.tensor) == view_of(other.tensor):
        return True
    return all(map(torch.equal, _plain_parts(one.values()), _plain_parts(other.values())))


def _plain_parts(tensor: Any) -> list[Any]:
    if not (is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__")):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for value in inner if isinstance(value, torch.Tensor) for part in _plain_parts(value)]


def _source(name: str, value: Any) -> _Source:
    if isinstance(value, torch.Tensor):
        return _Source(value, value.device, lambda: value)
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
    assert code is not None
    raw, to_torch = carrier(code, True)
    assert to_torch is not None
    if reason is None:
        return _source(name, to_torch(value.view(raw)))

    def copied(array: Any = value) -> Any:
        return to_torch(array.astype(value.dtype.newbyteorder("="), order="C").view(raw))

    dtype = copied(np.empty(0, value.dtype)).dtype
    return _Source(torch.empty(value.shape, dtype=dtype, device="meta"), torch.device("cpu"), copied, reason)


def _repointed(parameter: Any, values: Any) -> Any:
    """The same Parameter object where torch allows, so that an optimizer that holds it goes on working."""
    fresh = torch.nn.Parameter(values, parameter.requires_grad)
    # Assigning `data` would leave a wrapper's inner tensors as they are.
    if torch.nn.parameter.is_lazy(parameter) or is_wrapper(parameter) or is_wrapper(values):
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
