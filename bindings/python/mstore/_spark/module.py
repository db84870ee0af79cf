"""A torch module as a pickled skeleton and a dict of its tensors.

The skeleton goes only from a driver to its own executors, as Spark's tasks do, and never into a store.
"""

import io
import pickle
from typing import Any

import torch
from pyspark.cloudpickle import CloudPickler

from mstore._transforms import zeros_like

Tensors = dict[str, Any]


def take_apart(module: Any) -> tuple[bytes, Tensors]:
    """Reads the module and changes nothing. Gradients are left out."""
    names = {id(tensor): name for name, tensor in (*module.named_buffers(), *module.named_parameters())}
    tensors: Tensors = {}
    references: dict[int, tuple[str, bool, dict[str, Any]]] = {}

    class Pickler(CloudPickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta:
                return None
            if id(value) not in references:
                name = names.get(id(value), f".unnamed.{len(tensors)}")
                tensors[name] = value
                # The pickler memoises the dict, which ends any cycle through a tensor's attributes.
                references[id(value)] = name, value.requires_grad and value.is_leaf, vars(value)
            return references[id(value)]

    skeleton = io.BytesIO()
    Pickler(skeleton).dump(module)
    return skeleton.getvalue(), tensors


def _separated(tensors: Tensors) -> Tensors:
    """Names here were distinct objects, and a load makes one object of those that view the same memory."""
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}

    def another(tensor: Any) -> Any:
        return torch.nn.Parameter(tensor, False) if isinstance(tensor, torch.nn.Parameter) else tensor.detach()

    return {name: tensor if first[id(tensor)] == name else another(tensor) for name, tensor in tensors.items()}


def assemble(skeleton: bytes, loaded: Tensors) -> tuple[Any, Tensors]:
    """A new module over the tensors, and the objects that it holds for them."""
    tensors = _separated(loaded)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            name, requires_grad, attributes = reference
            tensors[name].__dict__.update(attributes)
            return tensors[name].requires_grad_(requires_grad)

    return Unpickler(io.BytesIO(skeleton)).load(), tensors


def add_gradients(tree: Any, zeros: Any = None) -> None:
    """Gives each dense tensor that requires a gradient a zeroed one, in the layout of the whole tree."""
    if zeros is None:
        zeros = zeros_like(tree)
    if isinstance(tree, torch.Tensor):
        if tree.requires_grad and tree.layout == torch.strided:
            tree.grad = zeros
    elif isinstance(tree, dict | list | tuple):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            if zeros[key] is not None:
                add_gradients(tree[key], zeros[key])
