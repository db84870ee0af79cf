"""What a tree may hold, and that it comes back the same."""

import collections
import math

import ml_dtypes
import numpy as np
import pytest
import torch

import mstore

NUMPY_DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
NUMPY_DTYPES += ["float16", "float32", "float64", "complex64", "complex128"]
SMALL_FLOATS = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
NUMPY_ONLY = ["float8_e4m3", "float8_e3m4", "float8_e4m3b11fnuz"]


def with_needs(names):
    late, mark = ("float8_e8m0fnu", "float8_e4m3", "float8_e3m4", "unpacked"), pytest.mark.needs(ml_dtypes="0.5")
    return [pytest.param(name, marks=mark if name in late else ()) for name in names]


@pytest.fixture(params=["store", "file"])
def round_trip(request, store, tmp_path):
    def through(tree, **options):
        if request.param == "store":
            return store.load(store.save("m", tree), **options)
        mstore.save_file(tree, tmp_path / "m.mstore")
        return mstore.load_file(tmp_path / "m.mstore", **options)

    return through


def test_plain_values_keep_their_types(round_trip):
    tree = {
        "none": None,
        "flags": [True, False],
        "ints": (0, -1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 7**400),
        "floats": [0.1, -0.0, math.inf],
        "text": "żółć \0 🙂",
        "bytes": b"\0\xff",
        "empty": [{}, [], (), "", b""],
        7: {-3: "int keys", "-3": "str keys"},
        "scalars": [np.float32(1.5), np.float64(2), np.int8(-3), np.bool_(True), np.complex128(1j)],
        "dtypes": [np.dtype("float16"), torch.bfloat16],
    }
    assert repr(round_trip(tree)) == repr(tree)


@pytest.mark.parametrize("root", [None, 5, "text", [1, [2]], ()])
def test_the_root_can_be_any_value(round_trip, root):
    assert round_trip(root) == root


def test_a_subclass_of_str_is_saved_as_its_text(round_trip):
    assert round_trip([torch.__version__]) == [str(torch.__version__)]


def test_the_root_can_be_a_tensor(round_trip):
    assert round_trip(np.arange(3)).tolist() == [0, 1, 2]


def test_keys_keep_their_order(store):
    keys = ["weight", "bias", "10", "2"]
    store.save("m", {key: np.zeros(1) for key in keys})
    assert list(store.load("m")) == list(store.open("m")) == keys


def test_a_reordered_ordered_dict_keeps_its_order(round_trip):
    tree = collections.OrderedDict(a=1, b=2)
    tree.move_to_end("a")
    assert round_trip(tree) == tree


def test_a_state_dict_keeps_its_metadata(round_trip):
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict()
    loaded = round_trip(state)
    assert type(loaded) is collections.OrderedDict
    assert loaded._metadata == state._metadata


def test_adams_state_comes_back_with_its_types_and_its_steps_apart(round_trip):
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    loaded = round_trip(optimizer.state_dict())
    assert repr(loaded) == repr(optimizer.state_dict())
    loaded["state"][0]["step"] += 1
    assert [state["step"].item() for state in loaded["state"].values()] == [2, 1]


@pytest.mark.parametrize("name", with_needs(NUMPY_DTYPES + SMALL_FLOATS + NUMPY_ONLY))
def test_every_dtype_keeps_its_bits(store, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    raw = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, 6 * dtype.itemsize, np.uint8)
    store.save("m", {"x": raw.view(dtype).reshape(2, 3)})
    array, tensor = store.load("m")["x"], store.load("m", framework="pt")["x"]
    assert (array.dtype, array.shape, array.tobytes()) == (dtype, (2, 3), raw.tobytes())
    assert tensor.dtype == (torch.uint8 if name in NUMPY_ONLY else getattr(torch, name))
    assert tensor.view(torch.uint8).numpy().tobytes() == raw.tobytes()
    assert store.open("m").info("x").dtype == name
    if name not in NUMPY_ONLY:
        assert store.load(store.save("t", tensor), framework="np").dtype == dtype


@pytest.mark.parametrize("name", with_needs(["float16", *SMALL_FLOATS, *NUMPY_ONLY]))
def test_stats_decode_every_bit_pattern_as_ml_dtypes_does(store, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        exact = values.astype(np.float64)
    positive = exact > 0
    model = store.open(store.save("m", {"all": values, "positive": values[positive]}))
    stats, finite = model.stats("all"), exact[np.isfinite(exact)]
    assert (stats.nans, stats.infinities) == (np.isnan(exact).sum(), np.isinf(exact).sum())
    assert (stats.min, stats.max, sum(stats.histogram)) == (finite.min(), finite.max(), finite.size)
    assert model.stats("positive").min == finite[finite > 0].min()
    assert model.stats("positive").mean == pytest.approx(finite[finite > 0].mean())


@pytest.mark.needs(torch="2.8")
def test_four_bit_floats_are_packed(store):
    packed = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    model = store.open(store.save("m", {"x": packed}))
    assert (model.info("x").dtype, model.info("x").shape, model.info("x").nbytes) == ("float4_e2m1fn", (2, 6), 6)
    assert (model["x"].dtype, model["x"].shape) == (packed.dtype, packed.shape)
    assert store.load("m", framework="numpy")["x"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_leaves_remember_their_framework(round_trip):
    frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    tree = {
        "array": np.ones(2),
        "tensor": torch.ones(2),
        "trained": torch.nn.Parameter(torch.ones(2)),
        "frozen": frozen,
    }
    loaded = round_trip(tree)
    assert [type(leaf) for leaf in loaded.values()] == [type(leaf) for leaf in tree.values()]
    assert (loaded["trained"].requires_grad, loaded["frozen"].requires_grad) == (True, False)
    assert {type(leaf) for leaf in round_trip(tree, framework="numpy").values()} == {np.ndarray}


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 20])
def test_scalars_and_empty_tensors(round_trip, make, shape):
    assert tuple(round_trip({"x": make(shape)})["x"].shape) == shape


def test_a_composite_keeps_its_kind_parts_and_attributes(round_trip):
    loaded = round_trip({"w": mstore.Composite("mine", {"values": np.arange(3)}, {"block": [32, 1]})})["w"]
    assert (loaded.kind, loaded.parts["values"].tolist(), loaded.attrs) == ("mine", [0, 1, 2], {"block": [32, 1]})


def test_select_prunes_the_tree(store):
    store.save("m", {"model": {"a": np.ones(1), "b": np.ones(1)}, "layers": [np.ones(1), np.ones(1)], "step": 3})
    assert repr(store.load("m", select="model/a")) == repr({"model": {"a": np.ones(1)}})
    assert repr(store.load("m", select=["*/1", "step"])) == repr({"layers": [None, np.ones(1)], "step": 3})
    assert list(store.load("m", select="model")["model"]) == ["a", "b"]
    with pytest.raises(mstore.NotFoundError, match="modle"):
        store.load("m", select="modle/*")


def test_only_the_look_up_of_an_ambiguous_name_fails(store):
    model = store.open(store.save("m", {"a/b": np.zeros(1), "a": {"b": np.ones(1)}, "c": np.ones(1)}))
    with pytest.raises(mstore.ConflictError, match="ambiguous"):
        model["a/b"]
    assert (model["c"], model.tree()["a"]["b"], model.tree()["a/b"]) == (1, 1, 0)


def nested(depth):
    tree = 0
    for _ in range(depth):
        tree = [tree]
    return tree


def cyclic():
    tree = []
    tree.append(tree)
    return tree


REFUSED = {
    "function": lambda: print,
    "module": lambda: torch.nn.ReLU(),
    "object": object,
    "strings": lambda: np.array(["a"]),
    "objects": lambda: np.array([None]),
    "records": lambda: np.zeros(1, "i4,f4"),
    "masked": lambda: np.ma.masked_array([1], [True]),
    "unpacked": lambda: np.zeros(2, ml_dtypes.float4_e2m1fn),
    "meta": lambda: torch.empty(2, device="meta"),
    "function key": lambda: {print: 0},
    "surrogate": lambda: "\ud800",
    "long name": lambda: {"k" * 70000: 0},
    "deep": lambda: nested(200),
    "cycle": cyclic,
}


@pytest.mark.parametrize("kind", with_needs(REFUSED))
def test_a_refused_value_is_named_and_nothing_changes(store, tmp_path, kind):
    tree = {"fine": np.ones(3), "outer": [0, {"inner": REFUSED[kind]()}]}
    for save in (lambda: store.save("m", tree), lambda: mstore.save_file(tree, tmp_path / "m.mstore")):
        with pytest.raises(mstore.UnsupportedError, match="outer/1/inner"):
            save()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.needs(numpy="2")
def test_what_is_at_the_limits_is_read_back(round_trip):
    assert round_trip(nested(200)) == nested(200)
    assert list(round_trip({"k" * 65535: np.ones((1,) * 64)})) == ["k" * 65535]


@pytest.mark.parametrize("metadata", [{"x": np.ones(2)}, {1: "x"}])
def test_metadata_holds_plain_values_by_name(store, metadata):
    with pytest.raises(mstore.UnsupportedError, match="metadata"):
        store.save("m", {}, metadata=metadata)


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", "", "a//b", "a/", "ok/inner"])
def test_an_attached_file_must_stay_in_its_folder(store, name):
    with pytest.raises(mstore.ArgumentError, match="cannot attach"):
        store.save("m", {}, files={"ok": b"", name: b"x"})


def test_two_million_tensors(tmp_path):
    empty = np.zeros(0, np.uint8)
    mstore.save_file([empty] * 2_000_000 + [np.arange(3)], tmp_path / "m.mstore", durable=False)
    model = mstore.open_file(tmp_path / "m.mstore")
    assert (len(model), model["2000000"].tolist()) == (2_000_001, [0, 1, 2])
