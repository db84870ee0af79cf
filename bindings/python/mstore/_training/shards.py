"""Between a job's sharded tensors, as FSDP2 makes them, and the whole ones of a checkpoint."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from mstore._errors import UnsupportedError
from mstore._training import ranks


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _is_wrapped(module: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(fsdp, "FSDPModule", ()))


def reshard(model: Any) -> None:
    """A forward pass with no backward, as in an evaluation, leaves temporary whole parameters in the model."""
    for module in filter(_is_wrapped, model.modules()):
        module.reshard()


def gathered(tensor: Any) -> Any:
    """Every rank calls it, and only the first keeps the values."""
    whole = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole.cpu() if ranks.rank() == 0 else torch.empty_like(whole, device="meta")


class Placeholders:
    """Plain tensors of one repeated element, with which a checkpoint is laid out while its shards stay in place."""

    def __init__(self) -> None:
        #: In the same order on every rank.
        self.shards: list[Any] = []
        self._elements: dict[int, tuple[int, Any]] = {}

    def add(self, tensor: Any) -> Any:
        element = torch.empty((), dtype=tensor.dtype, device="cpu")
        self._elements[element.data_ptr()] = len(self.shards), element
        self.shards.append(tensor.detach())
        return element.expand(tensor.shape)

    def number_of(self, value: Any) -> int | None:
        """The position in `shards` of what it stands for."""
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return None
        return self._elements.get(value.untyped_storage().data_ptr(), (None,))[0]


def plain_model(model: Any, plain: Callable[[Any], Any]) -> Any:
    """The model, or if it is sharded a twin to save, with what `plain` gives for each tensor. Every rank calls it."""
    reshard(model)
    if not any(map(is_sharded, model.parameters())):
        return model
    made: dict[int, Any] = {}

    def tensor_for(tensor: Any) -> Any:
        if is_sharded(tensor) and id(tensor) not in made:
            whole = plain(tensor)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            made[id(tensor)] = torch.nn.Parameter(whole, tensor.requires_grad) if is_parameter else whole
        return made.get(id(tensor), tensor)

    def module_for(module: Any) -> Any:
        if module is not None and id(module) not in made:
            # FSDP2 gives a module a new class, whose last base is its own.
            twin: Any = object.__new__(type(module).__bases__[-1] if _is_wrapped(module) else type(module))
            made[id(module)] = twin
            vars(twin).update(
                vars(module),
                _parameters={name: tensor_for(each) for name, each in module._parameters.items()},
                _buffers={name: tensor_for(each) for name, each in module._buffers.items()},
                _modules={name: module_for(each) for name, each in module._modules.items()},
            )
        return made.get(id(module))

    return module_for(model)


def _parameters(optimizer: Any) -> list[Any]:
    """In the order that its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def plain_optimizer(optimizer: Any, plain: Callable[[Any], Any]) -> dict[str, Any] | None:
    """Its state dict, on the first rank. Every rank calls it."""
    parameters = _parameters(optimizer)
    if not any(map(is_sharded, parameters)):
        return ranks.on_each(optimizer.state_dict if ranks.rank() == 0 else lambda: None)
    saved = optimizer.state_dict()
    for number, own in saved["state"].items():
        parameter = parameters[number]
        for key, value in own.items():
            if is_sharded(parameter) and isinstance(value, torch.Tensor) and not _can_shard_again(value, parameter):
                raise UnsupportedError(
                    f"the optimizer's {key!r} is not sharded as its parameter is, so mstore cannot give each rank "
                    "its part back; use an optimizer whose state has its parameter's shape, such as AdamW"
                )
    # A save of shards takes only text for the keys on the way to them.
    state = {
        str(number): {key: plain(value) if is_sharded(value) else value for key, value in own.items()}
        for number, own in sorted(saved["state"].items())
    }
    return {**saved, "state": state}


def _can_shard_again(value: Any, parameter: Any) -> bool:
    if not is_sharded(value):
        return bool(value.dim() == 0)
    return bool(value.shape == parameter.shape and value.placements == parameter.placements)


def shard_like(whole: Any, sharded: Any) -> Any:
    """Each rank reads its own part, and nothing is sent."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    mesh, placements, part = sharded.device_mesh, sharded.placements, whole.detach()
    if not all(type(each) in (Shard, Replicate) for each in placements):
        # This moves all of it to the device first.
        return distribute_tensor(part, mesh, placements, src_data_rank=None)
    for placement, count, position in zip(placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if type(placement) is Shard:
            length = part.shape[placement.dim]
            step = -(-length // count)
            start = min(position * step, length)
            part = part.narrow(placement.dim, start, min(step, length - start))
    own = part.to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    return DTensor.from_local(own, mesh, placements, shape=sharded.shape, stride=sharded.stride())


def load_optimizer(optimizer: Any, saved: dict[str, Any]) -> None:
    """It may be sharded otherwise than when it was saved, or not at all."""
    if not isinstance(saved.get("state"), dict):
        optimizer.load_state_dict(saved)
        return
    state = {int(key) if isinstance(key, str) and key.isdecimal() else key: own for key, own in saved["state"].items()}
    for number, parameter in enumerate(_parameters(optimizer)):
        if is_sharded(parameter) and number in state:
            state[number] = {
                key: shard_like(value, parameter) if getattr(value, "shape", None) == parameter.shape else value
                for key, value in state[number].items()
            }
    optimizer.load_state_dict(saved | {"state": state})
