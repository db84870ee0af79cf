"""Sparse and quantised tensors, and the meta device."""

import pytest
import torch

import mstore
import mstore.torch

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|prototype|deprecated|invariant checks)")
DENSE = torch.tensor([[0.0, 1, 0, 0], [2, 0, 0, 3], [0, 0, 0, 0], [0, 0, 4, 0]])


@pytest.fixture
def again(store):
    def round_trip(value, **options):
        return store.load(store.save("m", {"x": value}), **options)["x"]

    return round_trip


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize("dense", [DENSE, DENSE * 0, torch.stack([DENSE, -DENSE]).bfloat16()])
def test_sparse(store, again, layout, dense):
    sparse = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 2) if "b" in layout else None)
    loaded = again(sparse)
    assert (loaded.layout, loaded.dtype) == (sparse.layout, dense.dtype)
    assert torch.equal(loaded.to_dense(), dense)
    assert store.save("again", {"x": loaded}).id == store.resolve("m").id


def test_uncoalesced_and_parameter(again):
    sparse = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2, 4], (3,))
    loaded = again(torch.nn.Parameter(sparse))
    assert isinstance(loaded, torch.nn.Parameter) and loaded.requires_grad and not loaded.is_coalesced()
    assert loaded.to_dense().tolist() == [4, 3, 0]


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_tensors_follow_device_and_not_the_default(store, again, layout):
    assert again(DENSE.to_sparse(layout=layout), device="meta").is_meta
    with torch.device("meta"):
        loaded = store.load("m")["x"]
    assert torch.equal(loaded.to_dense(), DENSE)


def test_numpy_gets_the_composite(again):
    composite = again(DENSE.to_sparse_csr(), framework="numpy")
    assert (composite.kind, composite.parts["values"].tolist()) == ("torch.sparse_csr", [1, 2, 3, 4])


def test_indices_out_of_range_are_refused(again):
    parts = {"indices": torch.tensor([[9]]), "values": torch.ones(1)}
    with pytest.raises(mstore.FormatError, match="malformed"):
        again(mstore.Composite("torch.sparse_coo", parts, {"shape": [3]}))


@pytest.mark.parametrize(
    "quantise",
    [
        lambda: torch.quantize_per_tensor(DENSE, 0.1, 3, torch.qint8),
        lambda: torch.quantize_per_tensor(DENSE, 0.1, 3, torch.quint8).T,
        lambda: torch.quantize_per_tensor(DENSE, 1e-3, 0, torch.qint32),
        lambda: torch.quantize_per_channel(DENSE, torch.rand(4) + 0.1, torch.arange(4), 1, torch.qint8),
        lambda: torch.quantize_per_channel(DENSE, torch.rand(4) + 0.1, torch.rand(4), 0, torch.quint8),
    ],
)
def test_quantised(again, quantise):
    tensor = quantise()
    loaded = again(tensor)
    assert (loaded.dtype, loaded.qscheme()) == (tensor.dtype, tensor.qscheme())
    assert torch.equal(loaded.dequantize(), tensor.dequantize())


@pytest.mark.parametrize("load", [torch.nn.Module.load_state_dict, mstore.torch.attach])
def test_a_quantised_module(again, load):
    def make():
        layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 2))
        return torch.ao.quantization.quantize_dynamic(layers)

    saved, model = make(), make()
    load(model, again(saved.state_dict()))
    assert torch.equal(model(DENSE), saved(DENSE))


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: DENSE.to("meta"), "meta device"),
        (lambda: torch.nn.UninitializedParameter(), "lazy module"),
        (lambda: torch.quantize_per_tensor(DENSE, 0.1, 0, torch.quint4x2), "quint4x2"),
        (lambda: torch.nested.nested_tensor([DENSE, DENSE[:1]]), "nested"),
        (lambda: DENSE.as_subclass(type("Special", (torch.Tensor,), {})), "Special is a tensor subclass"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(again, make, cause):
    with pytest.raises(mstore.UnsupportedError, match=f"'x'.*{cause}"):
        again(make())


def test_device_moves_each_storage_once_and_keeps_ties(again):
    flat, weight = torch.arange(12.0), torch.nn.Parameter(torch.ones(2, 3, dtype=torch.bfloat16))
    tree = {"a": flat[:4], "b": flat[4:].view(2, 4).T, "w": weight, "tied": weight, "equal": weight.clone()}
    moved = again(tree, device="meta")
    assert all(moved[name].is_meta and moved[name].stride() == tree[name].stride() for name in tree)
    assert moved["w"] is moved["tied"] and isinstance(moved["w"], torch.nn.Parameter)
    storage = {name: tensor.untyped_storage()._cdata for name, tensor in moved.items()}
    assert storage["a"] == storage["b"] and storage["w"] != storage["equal"]
    assert (moved["b"].storage_offset(), moved["b"].untyped_storage().nbytes()) == (4, 48)


def test_a_device_is_never_ignored(again):
    assert again(DENSE.numpy(), device="meta").is_meta
    assert again(DENSE, device=torch.device("cpu")).is_cpu
    with pytest.raises(mstore.ArgumentError, match="NumPy has no device"):
        again(DENSE, framework="numpy", device="meta")


def test_safe_open_on_a_device(tmp_path):
    mstore.torch.save_file({"a": DENSE, "b": DENSE}, tmp_path / "m.mstore")
    with mstore.torch.safe_open(tmp_path / "m.mstore", "pt", device="meta") as file:
        tensors = file.get_tensors()
        assert tensors["a"] is tensors["b"]
        assert tensors["a"].is_meta and file.get_tensor("a").is_meta and file.get_slice("a")[1:].is_meta
