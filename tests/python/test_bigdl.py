import hashlib
import json
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import mstore

REAL = Path(__file__).parent / "bigdl"
FLOAT = 2


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    """Pairs of a field's number and its int, float, text or bytes."""
    out = b""
    for number, value in fields:
        if isinstance(value, int):
            out += varint(number << 3) + varint(value)
        elif isinstance(value, float):
            out += varint(number << 3 | 5) + struct.pack("<f", value)
        else:
            data = value.encode() if isinstance(value, str) else value
            out += varint(number << 3 | 2) + varint(len(data)) + data
    return out


def tensor(shape, *data, strides=(1,), offset=1, kind=FLOAT, storage=7, more=()):
    geometry = [*((2, length) for length in shape), *((3, stride) for stride in strides), (4, offset)]
    return message((1, kind), *geometry, (8, message((1, kind), *data, (9, storage))), *more)


def layer(name, *fields, kind="Linear"):
    return message((1, name), (7, "com.intel.analytics.bigdl.nn." + kind), *fields)


def attribute(key, *value):
    return 8, message((1, key), (2, message(*value)))


def names(key, *items):
    return attribute(key, (15, message(*((7, item) for item in items))))


def floats(count):
    return 2, np.arange(count, dtype="<f4").tobytes()


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "m.bigdl").write_bytes(data)
        return tmp_path / "m.bigdl"

    return save


def wiring(graph):
    return {n.name: [graph.nodes[entry[0]].name for entry in n.inputs] for n in graph.nodes if n.op != "null"}


@pytest.mark.parametrize("name", ["bigdl_lenet.model", "small_model.model", "dqn.bigdl"])
def test_public_models_match_their_expected_contents(fixtures, store, name):
    expected = json.loads((fixtures / "bigdl" / f"{name}.expected.json").read_text())
    with store.open(store.import_model(fixtures / "bigdl" / name, "m")) as model:
        found = {k: (str(t.dtype), list(t.shape), hashlib.sha256(t.tobytes()).hexdigest()) for k, t in model.items()}
        assert {node.name for node in model.graph.nodes if node.op == "null"} == {"input", *model}
        layers = {node.name: node.attrs["__class__"] for node in model.graph.nodes if node.op != "null"}
    assert found == {f"{t['module']}/{t['slot']}": (t["dtype"], t["shape"], t["sha256"]) for t in expected["tensors"]}
    parents = {module["path"].rpartition("/")[0] for module in expected["modules"]}
    assert layers == {module["path"]: module["type"] for module in expected["modules"] if module["path"] not in parents}


def test_a_graph_saved_in_reverse_comes_in_order(fixtures):
    nodes = [n for n in mstore.open_file(fixtures / "bigdl" / "bigdl_lenet.model").graph.nodes if n.op != "null"]
    assert [node.name.split("/")[1] for node in nodes][:4] == ["reshape1", "conv1_5x5", "tanh1", "pool1"]
    assert (nodes[1].op, nodes[1].attrs["kernelW"]) == ("bigdl.SpatialConvolution", "5")


@pytest.mark.parametrize("name", ["shared.bigdl", "split.bigdl", "split.bin"])
def test_views_of_one_storage_keep_their_offsets_strides_and_ties(name):
    flat = np.arange(36, dtype=np.float32)
    with mstore.open_file(REAL / name) as model:
        assert model.format == "bigdl"
        assert model["net/b/parameters/0"] is model["net/a/parameters/0"]
        np.testing.assert_array_equal(model["net/a/parameters/0"], flat[:9].reshape(3, 3))
        np.testing.assert_array_equal(model["net/b/parameters/1"], flat[21:24])
        np.testing.assert_array_equal(model["net/c/parameters/0"], flat[24:33].reshape(3, 3).T)
        assert all(model.info(each).compacted for each in model)


def test_quantize_gives_the_bits_that_bigdl_wrote():
    plain, quantized = (mstore.load_file(REAL / name) for name in ("float.bigdl", "quantized.bigdl"))
    originals = {f"net/conv/weights/{group}": w for group, w in enumerate(plain["net/conv/parameters/0"])}
    for name, original in (originals | {"net/fc/weight": plain["net/fc/parameters/0"]}).items():
        ours, theirs = mstore.quantize(original), quantized[name]
        assert theirs.kind == ours.kind
        assert {k: (v.shape, v.tobytes()) for k, v in theirs.parts.items()} == {
            k: (v.shape, v.tobytes()) for k, v in ours.parts.items()
        }
    assert quantized["net/fc/weight"].attrs == {"descriptor_kind": 3, "descriptor": [12, 100]}
    np.testing.assert_array_equal(quantized["net/fc/bias"], plain["net/fc/parameters/1"])


def test_a_graph_with_two_inputs_and_two_outputs():
    with mstore.open_file(REAL / "graph.bigdl") as model:
        edges = wiring(model.graph)
        assert edges["net/sum"] == ["net/right", "net/left"]
        assert edges["net/right"] == ["input2", "net/right/parameters/0", "net/right/parameters/1"]
        assert model.graph.summary().outputs == ["net/norm", "net/sum"]
        assert model["net/norm/runningVar"].tolist() == [1, 1]


def test_containers_and_indexed_edges(saved):
    weight = 3, tensor([2], floats(2))
    inner = [
        layer("fork", (2, layer("x", weight)), (2, layer("x", weight)), kind="ConcatTable"),
        layer("loop", (5, "fork"), (2, layer("cell", weight)), weight, kind="Recurrent"),
    ]
    edge = attribute("loop_edges", (14, message((2, message((1, "fork"), (2, message((3, 2))))))))
    ends = names("inputNames", "fork"), names("outputNames", "loop")
    with mstore.open_file(saved(layer("g", *((2, each) for each in inner), edge, *ends, kind="StaticGraph"))) as model:
        assert list(model) == ["g/fork/x/weight", "g/fork/x#2/weight", "g/loop/cell/weight"]
        edges = wiring(model.graph)
        assert edges["g/fork"] == ["g/fork/x", "g/fork/x#2"]
        assert edges["g/loop"] == ["g/fork:2", "g/loop/cell/weight"]
        assert wiring(model.graph.nodes[-1].subgraphs[0]) == {"g/loop/cell": ["input", "g/loop/cell/weight"]}


def test_a_long_name_repeated_for_many_edges_costs_only_the_graph(saved):
    many = names("inputNames", *["a"] * 5000), names("outputNames", "a")
    inner = layer("g" * 60_000, (2, layer("a")), *many, kind="StaticGraph")
    with pytest.warns(mstore.LossWarning, match="names pass the limit"):
        assert mstore.open_file(saved(layer("s", (2, layer("first")), (2, inner), kind="Sequential"))).graph is None


def test_a_loop_costs_only_the_graph(saved):
    looped = layer("a", (5, "a"), (3, tensor([2], floats(2))))
    with pytest.warns(mstore.LossWarning, match="loop"):
        model = mstore.open_file(saved(layer("g", (2, looped), names("outputNames", "a"), kind="DynamicGraph")))
    assert (model.graph, list(model)) == (None, ["g/a/weight"])


@pytest.mark.parametrize(
    ("kind", "data", "expected"),
    [
        (0, [(6, -1), (6, 2)], np.array([-1, 2], np.int32)),
        (1, [(7, varint(-1) + varint(1 << 40))], np.array([-1, 1 << 40])),
        (2, [floats(1), (2, 2.5)], np.array([0, 2.5], np.float32)),
        (3, [(3, struct.pack("<2d", 1, 2))], np.array([1.0, 2.0])),
        (4, [(5, "a"), (5, "b")], ["a", "b"]),
        (5, [(4, b"\1\0")], np.array([True, False])),
        (6, [(6, 65), (6, 65535)], np.array([65, 65535], np.uint16)),
        (7, [(6, -3), (6, 3)], np.array([-3, 3], np.int16)),
        (8, [(8, b"\xff"), (8, b"x")], [b"\xff", b"x"]),
    ],
)
def test_every_element_type(saved, kind, data, expected):
    found = mstore.load_file(saved(layer("m", attribute("t", (10, tensor([2], *data, kind=kind))))))["m/t"]
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_scalar_empty_and_null_tensors(saved):
    scalar = attribute("scalar", (10, tensor([], floats(3), strides=(), offset=3, more=[(7, 1)])))
    empty = attribute("empty", (10, tensor([], strides=(), storage=-1)))
    tree = mstore.load_file(saved(layer("m", scalar, empty, attribute("null", (1, 10)), (4, message((1, FLOAT))))))
    assert {name: value.tolist() for name, value in tree.items()} == {"m/scalar": 2, "m/empty": []}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ([(3, tensor([2], floats(2), offset=0))], "leaves its storage"),
        ([(3, tensor([2], floats(2), offset=2))], "leaves its storage"),
        ([(3, tensor([2], floats(2), strides=(-1,)))], "leaves its storage"),
        ([(3, tensor([-2], floats(2)))], "impossible shape"),
        ([(3, tensor([2], floats(2))), (4, tensor([2], floats(3)))], "two different storages"),
        ([(3, tensor([2], floats(2))), (4, tensor([2], storage=8))], "storage 8"),
        ([(3, tensor([2], floats(2))), (4, tensor([1], kind=3))], "another type"),
        ([(3, tensor([2], floats(3), (8, b"abc"), more=[(10, 1)]))], "quantised data"),
        ([(3, 5)], "wrong type"),
    ],
)
def test_malformed_tensors_are_refused(saved, fields, cause):
    with pytest.raises(mstore.FormatError, match=rf"m\.bigdl.*{cause}"):
        mstore.open_file(saved(layer("m", *fields)))


def test_deep_nesting_is_refused(saved):
    nested = layer("leaf")
    for _ in range(70):
        nested = layer("s", (2, nested), kind="Sequential")
    with pytest.raises(mstore.UnsupportedError, match="limit of 64"):
        mstore.open_file(saved(nested))


def test_java_serialisation_is_refused(saved):
    with pytest.raises(mstore.FormatError, match="saveModule"):
        mstore.open_file(saved(b"\xac\xed\0\5sr"))


def test_the_weight_file_is_found_checked_and_never_guessed(saved, tmp_path):
    path = saved((REAL / "split.bigdl").read_bytes())
    with pytest.raises(mstore.FormatError, match="no BigDL weight file"):
        mstore.open_file(path)
    shutil.copy(REAL / "split.bin", tmp_path / "weights")
    assert mstore.open_file(path).id == mstore.open_file(REAL / "shared.bigdl").id
    shutil.copy(REAL / "split.bin", tmp_path / "other")
    with pytest.raises(mstore.FormatError, match="any of"):
        mstore.open_file(path)
    damaged = bytearray((REAL / "split.bin").read_bytes())
    damaged[30] ^= 1
    (tmp_path / "m.bin").write_bytes(damaged)
    with pytest.raises(mstore.FormatError, match=r"m\.bin.*MD5"):
        mstore.open_file(path)


@pytest.mark.parametrize(
    ("code", "kind", "dtype"), [(1, 3, "f8"), (2, 6, "u2"), (3, 5, "?"), (5, 0, "i4"), (6, 7, "i2"), (7, 1, "i8")]
)
def test_weight_files_are_big_endian(saved, tmp_path, code, kind, dtype):
    values = np.array([0, 258]).astype(dtype)
    body = struct.pack(">5i", 3721, 1, 7, code, 2) + values.astype(">" + dtype).tobytes()
    (tmp_path / "m.bin").write_bytes(body + struct.pack(">i", 16) + hashlib.md5(body).digest())
    found = mstore.load_file(saved(layer("m", (3, tensor([2], kind=kind)))))["m/weight"]
    np.testing.assert_array_equal(found, values, strict=True)


@pytest.mark.filterwarnings("ignore::mstore.LossWarning")
@pytest.mark.parametrize("name", ["graph.bigdl", "quantized.bigdl"])
def test_damage_is_an_error_and_never_a_crash(saved, name):
    whole, choose = (REAL / name).read_bytes(), random.Random(0)
    for length in range(1, len(whole) - 40, 37):
        with pytest.raises(mstore.FormatError):
            mstore.load_file(saved(whole[:length]))
    refused = 0
    for _ in range(500):
        data = bytearray(whole)
        data[choose.randrange(len(data))] = choose.randrange(256)
        try:
            mstore.load_file(saved(data))
        except (mstore.FormatError, mstore.UnsupportedError):
            refused += 1
    assert 0 < refused < 500
