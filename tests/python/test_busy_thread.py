"""Saves and loads seldom let go of the GIL, since a busy thread then keeps it for a whole switch interval."""

import pytest
import torch
from busy import busy_thread

import mstore

TENSORS = 10
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)


class Releases(torch.overrides.TorchFunctionMode):
    """Lists the calls in which torch lets go of the GIL. Whether another thread then gets it is a race."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("is_neg", "is_conj", "view", "empty", "set_", "to", "detach"):
            self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


def releases_during(work):
    with Releases() as releases:
        result = work()
    return releases.calls, result


def model(dtype):
    return {f"w{i}": torch.full((4, 8), i).to(dtype) for i in range(TENSORS)}


def assert_equal(loaded, tree):
    assert list(loaded) == list(tree)
    for name, tensor in tree.items():
        assert loaded[name].dtype == tensor.dtype
        assert torch.equal(loaded[name].view(torch.uint8), tensor.view(torch.uint8))


def test_a_conjugate_is_asked_for_its_flags(store):
    tensor = torch.ones(2, dtype=torch.complex64).conj()
    assert releases_during(lambda: store.save("m", [tensor]))[0] == ["is_conj", "is_neg"]


@DTYPES
def test_a_save_and_a_load_do_not_give_way_for_each_tensor(store, dtype):
    tree = model(dtype)
    store.load(store.save("imports", {"w": tree["w1"]}))
    assert releases_during(lambda: store.save("m", tree))[0] == []
    for load in (lambda: store.load("m"), lambda: dict(store.open("m"))):
        calls, loaded = releases_during(load)
        assert calls == []
        assert_equal(loaded, tree)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nor_does_a_load_of_tied_parameters(store, dtype):
    tree = {name: torch.nn.Parameter(tensor) for name, tensor in model(dtype).items()}
    store.load(store.save("m", tree | {f"{name}.tied": tensor for name, tensor in tree.items()}))
    calls, loaded = releases_during(lambda: store.load("m"))
    assert calls == []
    assert_equal({name: loaded[name] for name in tree}, tree)
    assert type(loaded["w1"]) is torch.nn.Parameter and loaded["w1"] is loaded["w1.tied"]
    (loaded["w1"] * 2).sum().backward()
    assert torch.equal(loaded["w1"].grad, torch.full((4, 8), 2, dtype=dtype))


def test_errors_and_warnings_reach_the_caller(store, tmp_path):
    """Beside a busy thread, a load is first tried on another."""
    tree, path = {"w": torch.arange(2 << 20, dtype=torch.int32)}, tmp_path / "m.safetensors"
    store.export_model(store.save("m", tree), path)
    path.write_bytes(path.read_bytes() + b"more")
    with busy_thread():
        for _ in range(5):
            store.verify()
        with pytest.raises(mstore.NotFoundError, match="absent"):
            store.load("absent")
        assert_equal(store.load("m", mode="copy", verify=True), tree)
        with pytest.warns(mstore.LossWarning, match="m.safetensors") as caught:
            assert_equal(mstore.load_file(path, framework="torch"), tree)
        assert len(caught) == 1
