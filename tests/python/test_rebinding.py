"""A tensor that is given other data during a save, as by `module.half()` on another thread, is saved as it was."""

import itertools
import weakref
from collections import UserDict

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import mstore
from mstore import _leaves
from mstore._native import native
from mstore._torch import leaves as torch_leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype|deprecated|invariant checks)")
VALUES = torch.arange(1.0, 65).reshape(8, 8)
FREED = -7


def watched(make=lambda tensor: tensor):
    """A parameter, and the memory under it, which is overwritten once torch lets go of it."""
    memory = VALUES.numpy().copy()
    lent = memory[:]
    weakref.finalize(lent, memory.fill, FREED)
    return torch.nn.Parameter(make(torch.from_numpy(lent)).data, requires_grad=False), memory


class Meanwhile(UserDict):
    """An empty dict that runs a function when a save comes to it, as another thread might at that moment."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def keys(self):
        self.action()
        return super().keys()


def by_writer(store, tree):
    with store.writer("m") as writer:
        writer.add("all", tree)
    return store.load("m")["all"]


def by_file(store, tree):
    mstore.save_file(tree, store.path + ".mstore")
    return mstore.load_file(store.path + ".mstore")


def by_foreign_file(store, tree):
    path = store.path + ".safetensors"
    native.save_file({"w": tree["w"]}, path, tree["then"], {"format": "safetensors"})
    return mstore.load_file(path, framework="torch")


def by_shipment(store, tree):
    native.ShipmentHandle(None, tree, None).deliver(store.path, "m")
    return store.load("m")


ROUTES = {
    "save": lambda store, tree: store.load(store.save("m", tree)),
    "derive": lambda store, tree: store.load(store.derive(store.save("m", {"w": 0}), tensors=tree)),
    "writer": by_writer,
    "file": by_file,
    "foreign file": by_foreign_file,
    "shipment": by_shipment,
    "compact": lambda store, tree: mstore.compact(tree),
}
KINDS = {
    "dense": lambda tensor: tensor,
    "strided": lambda tensor: tensor[1:, ::2].T,
    "conjugate": lambda tensor: tensor.view(torch.complex64).conj(),
    "negative": lambda tensor: tensor.view(torch.complex64).conj().imag,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("route", ROUTES)
def test_the_storage_is_held_until_the_call_ends(store, route, kind):
    weight, memory = watched(KINDS[kind])
    loaded = ROUTES[route](store, {"w": weight, "then": Meanwhile(lambda: setattr(weight, "data", torch.zeros(1)))})
    assert torch.equal(loaded["w"], KINDS[kind](VALUES))
    assert (memory == FREED).all()


def test_the_parts_of_a_sparse_tensor_are_held(store):
    def sparse(rows):
        return torch.sparse_coo_tensor(torch.arange(len(rows))[None], rows)

    weight, memory = watched(sparse)
    version = store.save("m", [weight, Meanwhile(lambda: setattr(weight, "data", sparse(torch.zeros(2, 2))))])
    assert torch.equal(store.load(version)[0].to_dense(), VALUES)
    assert (memory == FREED).all()


def test_a_tensor_that_is_fetched_later_is_held(store, monkeypatch):
    """As one on a GPU is."""
    weight, memory = watched()
    lower = _leaves.lower
    monkeypatch.setattr(
        _leaves, "lower", lambda value: torch_leaves.lower(weight, _leaves.dtype_code) if value is ... else lower(value)
    )
    version = store.save("m", [..., Meanwhile(lambda: setattr(weight, "data", weight.half()))])
    assert torch.equal(store.load(version)[0], VALUES)
    assert (memory == FREED).all()


class RebindAfter(TorchFunctionMode):
    """Gives a tensor other data after so many calls into torch."""

    def __init__(self, calls, tensor, data):
        super().__init__()
        self.left, self.tensor, self.data = calls, tensor, data

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.left -= 1
        if self.left == 0:
            self.tensor.data = self.data
        return result


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda tensor: tensor, VALUES.half),
        (lambda tensor: tensor, lambda: torch.arange(9000.0)[5000::2]),
        (KINDS["negative"], VALUES[:2].double),
        (lambda tensor: tensor.to_sparse(), torch.eye(3).to_sparse),
        (
            lambda tensor: torch.quantize_per_tensor(tensor, 1.0, 0, torch.qint8),
            lambda: torch.quantize_per_tensor(VALUES[:2], 0.5, 9, torch.qint8),
        ),
    ],
)
def test_rebinding_between_any_two_reads_gives_the_old_or_the_new(store, before, after):
    def plain(tensor):
        return tensor.dtype, (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).tolist()

    for calls in itertools.count(1):
        weight, _ = watched(before)
        with RebindAfter(calls, weight, after()) as mode:
            version = store.save("m", [weight])
        assert plain(store.load(version)[0]) in (plain(before(VALUES)), plain(after())), calls
        if mode.left > 0:
            break
    assert calls > 5


def test_an_array_is_read_with_the_dtype_that_goes_with_its_shape(store, monkeypatch):
    array, dtype_code = np.arange(4.0), _leaves.dtype_code
    monkeypatch.setattr(_leaves, "dtype_code", lambda dtype: setattr(array, "dtype", np.uint8) or dtype_code(dtype))
    assert store.load(store.save("m", [array]))[0].tolist() == [0, 1, 2, 3]


def test_an_array_cannot_be_resized_under_a_save(store):
    tree = {"w": np.arange(4.0)}
    with pytest.raises(ValueError, match="cannot resize"):
        store.save("m", [tree, Meanwhile(lambda: tree["w"].resize(1 << 20))])
    tree["w"].resize(1 << 20)
