"""Values and calls that Python programs really make, and that could be misread in silence."""

import collections
import pathlib
import pickle
import types

import numpy as np
import pytest
import torch

import mstore


@pytest.fixture
def again(store):
    return lambda tree, **options: store.load(store.save("m", tree), **options)


class Lenient(dict):
    __getattr__ = dict.get


class Growing(collections.OrderedDict):
    def __getattr__(self, name):
        return self.setdefault(name, Growing())


class Attributes(dict):
    def __init__(self, members):
        super().__init__(members)
        self.__dict__ = self


@pytest.mark.parametrize(
    "kind",
    [Lenient, Growing, Attributes, types.MappingProxyType, lambda members: collections.defaultdict(list, members)],
)
def test_a_mapping_is_saved_as_its_members(store, kind):
    members = {"values": 1, "keys": 2}
    given = kind(members)
    plain = collections.OrderedDict(members) if kind is Growing else members
    assert store.save("m", given).id == store.save("plain", plain).id
    assert len(given) == 2


def test_a_named_tuple_and_a_shape_are_tuples(again):
    assert again([collections.namedtuple("Pair", "a b")(1, 2), torch.Size([3])]) == [(1, 2), (3,)]


def test_an_array_subclass_is_held_only_if_its_elements_are_all_of_it(again, tmp_path):
    class Quantity(np.ndarray):
        pass

    mapped = np.memmap(tmp_path / "raw", np.int64, "w+", shape=2)
    mapped[:] = 3, 4
    length = np.arange(2).view(Quantity)
    assert [array.tolist() for array in again([mapped, length])] == [[3, 4], [0, 1]]
    length.unit = "mm"
    with pytest.raises(mstore.UnsupportedError, match=r"'0'.*Quantity would lose its unit"):
        again([length])


def test_numpy_strings_keep_their_ends_and_a_packed_dtype_its_name(again):
    assert again([np.str_("a\0"), np.bytes_(b"a\0")]) == ["a\0", b"a\0"]
    assert again(torch.float4_e2m1fn_x2, framework="numpy").name == "float4_e2m1fn"


@pytest.mark.parametrize("left", [0, 39])
def test_a_tensor_that_reaches_past_its_resized_storage_is_refused(again, left):
    whole = torch.arange(10.0)
    tail = whole[5:]
    whole.untyped_storage().resize_(left)
    with pytest.raises(mstore.UnsupportedError, match="freed or shrunk"):
        again(tail)


def test_attach_takes_what_a_save_takes():
    layer = torch.nn.Linear(2, 1, bias=False)
    records = np.array([[(1, 5), (2, 6)]], "f4,u1")
    assert list(mstore.torch.attach(layer, {"weight": records["f0"]}).copied) == ["weight"]
    assert layer.weight.tolist() == [[1, 2]]
    for odd, cause in (np.ma.masked_all((1, 2), "f4"), "mask"), (records, "dtype"):
        with pytest.raises(mstore.torch.MismatchError, match=cause):
            mstore.torch.attach(layer, {"weight": odd})


def test_an_open_model_is_saved_whole(store):
    first = store.save("m", {"layers": [{"w": np.ones(2)}], "step": 3})
    assert store.save("copy", store.open(first)).id == first.id
    other = store.open(store.save("other", {"layers": [{"w": np.zeros(2)}], "step": 9}))
    assert repr(store.load(store.derive(first, tensors=other))) == repr({"layers": [{"w": np.zeros(2)}], "step": 3})


def test_a_sparse_tensor_survives_a_stay_in_numpy(again):
    composite = again(again(torch.eye(2).to_sparse(), framework="numpy"))
    assert isinstance(composite.parts["values"], np.ndarray)
    assert torch.equal(again(composite, framework="torch").to_dense(), torch.eye(2))


def test_a_device_without_addresses_ties_only_what_is_one_object(again):
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    ones, twos = (torch.full((2, 3), value).to("lazy") for value in (1.0, 2.0))
    first, second, tied = again([ones, twos, ones])
    assert (first.sum(), second.sum()) == (6, 12) and tied is first


@pytest.mark.parametrize("inner", ["add", "commit", "abort"])
def test_a_handler_that_uses_the_busy_writer_is_refused(store, inner):
    writer = store.writer("m")
    arguments = ("x", 1) if inner == "add" else ()
    with mstore.progress(lambda _: getattr(writer, inner)(*arguments)), pytest.raises(ValueError, match="middle"):
        writer.commit()
    assert store.names() == []


def test_a_pickled_model_keeps_its_version_and_options_or_else_its_bytes(store):
    first, second = (store.save("m", {"w": torch.ones(2)}) for _ in range(2))
    pickled = pickle.dumps(store.open(first, framework="numpy", mode="readonly"))
    model = pickle.loads(pickled)
    assert (model.version, model["w"].flags.writeable) == (first, False)
    store.remove(first)
    assert pickle.loads(pickled).version == second


def test_a_model_opened_by_a_relative_path_pickles_its_place(tmp_path, monkeypatch):
    model_id = mstore.save_file([1], tmp_path / "m.mstore")
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(mstore.open_file("m.mstore"))
    monkeypatch.chdir(tmp_path.parent)
    assert pickle.loads(pickled).id == model_id


def test_a_loss_is_blamed_on_the_callers_line(tmp_path):
    with pytest.warns(mstore.LossWarning) as caught:
        mstore.torch.save_file({"w": torch.ones(1)}, tmp_path / "m.safetensors", {"step": 1})
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "call, advice",
    [
        (lambda store: mstore.save_file("m.mstore", {}), "order of the arguments"),
        (lambda store: store.save({}, "m"), "order of the arguments"),
        (lambda store: store.load(pathlib.Path("m.mstore")), "load_file"),
        (lambda store: store.save("m", {}, tags={"lr": 0.1}), "a list of them"),
        (lambda store: store.save("m", {}, files=["config.json"]), "names to bytes"),
        (lambda store: mstore.onnx.session(store.path, "m"), "mstore.Store"),
        (lambda store: mstore.transformers.from_pretrained("m", store), "mstore.Store"),
    ],
)
def test_a_usual_mistake_gets_advice(store, call, advice):
    with pytest.raises(mstore.ArgumentError, match=advice):
        call(store)


def test_part_of_a_model_can_be_verified_and_a_new_order_is_no_difference(store):
    a, b = np.ones(100), np.zeros(50)
    model = store.open(store.save("m", {"a": a, "b": b}))
    assert (model.verify("b").checked_bytes, model.verify().checked_bytes) == (b.nbytes, a.nbytes + b.nbytes)
    reordered, changed = (store.diff("m", store.save("n", tree)) for tree in ({"b": b, "a": a}, {"a": a}))
    assert (reordered.same, reordered.identical, changed.same) == (True, False, False)


def test_a_summary_tells_inputs_from_parameters():
    nodes = [mstore.GraphNode("null", name) for name in ("x", "w")]
    graph = mstore.Graph([*nodes, mstore.GraphNode("dot", "y", inputs=[(0, 0), (1, 0)])], [(2, 0)])
    assert (graph.summary().inputs, graph.summary(["w"]).inputs) == (["x", "w"], ["x"])
