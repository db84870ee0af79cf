import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import snapshot_download
from onnx import TensorProto, helper, numpy_helper

import mstore
import mstore.onnx

WIDTH = 1024
X = {"x": np.linspace(-1, 1, WIDTH, dtype=np.float32).reshape(1, WIDTH)}
PRIVATE_MEMORY = """
import sys, numpy, onnxruntime, mstore, mstore.onnx
def private():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))
route, source = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
before = private()
if route == "file":
    session = onnxruntime.InferenceSession(source, options)
else:
    session = mstore.onnx.session(mstore.Store(), source, prepack=route == "prepack", options=options)
session.run(None, {
    i.name: numpy.ones([n if isinstance(n, int) else 8 for n in i.shape], "f4" if "float" in i.type else "i8")
    for i in session.get_inputs()
})
print(private() - before)
"""


def private_memory(route, source):
    """How much a fresh process's own memory grows by starting a session and running it."""
    command = [sys.executable, "-c", PRIVATE_MEMORY, route, str(source)]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def noise(seed, rows=WIDTH):
    return np.random.default_rng(seed).standard_normal((rows, WIDTH), np.float32) / 32


def floats(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, WIDTH])


def model_of(nodes, weights):
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "g", [floats("x")], [floats("y")], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def chain(matrices):
    names = ["x", *(f"h{i}" for i in range(1, len(matrices))), "y"]
    nodes = [helper.make_node("MatMul", [names[i], f"/layer/{i}"], [names[i + 1]]) for i in range(len(matrices))]
    return model_of(nodes, {f"/layer/{i}": matrix for i, matrix in enumerate(matrices)})


def unpacked_session(source):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")
    return onnxruntime.InferenceSession(source, options)


def assert_same(session, model):
    np.testing.assert_array_equal(session.run(None, X), unpacked_session(model.SerializeToString()).run(None, X))


@pytest.fixture
def put(store, tmp_path):
    def import_it(model, name="m"):
        onnx.save(model, tmp_path / "m.onnx")
        return store.import_model(tmp_path / "m.onnx", name)

    return import_it


def test_weights_stay_mapped_unless_prepacked(store, put):
    model = chain([noise(seed) for seed in range(12)])
    put(model)
    assert_same(mstore.onnx.session(store, "m"), model)
    packed = mstore.onnx.session(store, "m", prepack=True).run(None, X)
    np.testing.assert_array_equal(packed, onnxruntime.InferenceSession(model.SerializeToString()).run(None, X))
    assert private_memory("mapped", "m") < 16 << 20 < 48 << 20 < private_memory("prepack", "m")


def test_weights_in_pieces_or_with_zero_chunks_stay_mapped(store, put):
    matrices = [noise(seed) for seed in range(12)]
    put(chain(matrices))
    for matrix in matrices[:10]:
        matrix[-1] += 1
    matrices[10][: WIDTH // 2] = 0
    put(chain(matrices))
    stored = store.open("m")
    assert [stored.locate(name) is None for name in stored] == [True] * 11 + [False]
    assert_same(mstore.onnx.session(store, "m"), chain(matrices))
    assert private_memory("mapped", "m") < 16 << 20


@pytest.mark.parametrize("zero_rows", [0, WIDTH // 2])
def test_subgraphs_constants_and_other_dtypes(store, put, zero_rows):
    def holed(array):
        array[: zero_rows * 4 // array.itemsize] = 0
        return array

    def branch(seed):
        weight = numpy_helper.from_array(holed(noise(seed)), "w")
        return helper.make_graph([helper.make_node("MatMul", ["h", "w"], ["z"])], "b", [], [floats("z")], [weight])

    half = holed(noise(4, 2 * WIDTH).astype(ml_dtypes.bfloat16))
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(holed(noise(1)))),
        helper.make_node("MatMul", ["x", "c"], ["g"]),
        helper.make_node("Cast", ["half"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("Concat", ["g", "x"], ["both"], axis=1),
        helper.make_node("MatMul", ["both", "wide"], ["f"]),
        helper.make_node("Reshape", ["f", "shape"], ["h"]),
        helper.make_node("ReduceSum", ["x"], ["sum"], keepdims=0),
        helper.make_node("Cast", ["sum"], ["flag"], to=TensorProto.BOOL),
        helper.make_node("If", ["flag"], ["y"], then_branch=branch(2), else_branch=branch(3)),
    ]
    model = model_of(nodes, {"half": half.view(np.uint16), "shape": np.array([1, -1])})
    # Old releases of onnx make no such tensor of an array.
    model.graph.initializer[0].data_type = TensorProto.BFLOAT16
    assert_same(mstore.onnx.session(store, put(model)), model)


def test_a_derived_version_runs_its_new_weights(store, put):
    put(chain([noise(0), noise(1)]))
    store.derive("m", tensors={list(store.open("m"))[1]: noise(2).T})
    assert_same(mstore.onnx.session(store, "m"), chain([noise(0), noise(2).T]))


@pytest.mark.parametrize("weight", [noise(0).view(np.int32), noise(0).reshape(2, -1)])
def test_a_weight_that_no_longer_fits_the_graph_is_refused(store, put, weight):
    put(chain([noise(0)]))
    with pytest.raises(mstore.FormatError, match=r"graph needs float32 \[1024, 1024\]"):
        mstore.onnx.session(store, store.derive("m", tensors={"/layer/0": weight}))


@pytest.mark.parametrize("zeros", [0, 2 << 20])
def test_four_bit_weights(store, put, zeros):
    packed = bytes(zeros) + np.random.default_rng(0).bytes((3 << 20) - zeros)
    nodes = [
        helper.make_node("DequantizeLinear", ["q", "scale"], ["w"]),
        helper.make_node("ReduceMean", ["w", "axes"], ["mean"]),
        helper.make_node("Add", ["x", "mean"], ["y"]),
    ]
    model = model_of(nodes, {"scale": np.array(0.5, np.float32), "axes": np.array([0])})
    model.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, [6 << 10, WIDTH], packed, raw=True))
    assert_same(mstore.onnx.session(store, put(model)), model)


def test_a_session_outlives_its_version(store, put):
    model = chain([noise(0)])
    session = mstore.onnx.session(store, put(model))
    store.remove("m", all=True)
    assert store.gc().freed_bytes > 0
    assert_same(session, model)


def test_gc_while_the_session_starts(store, put, monkeypatch):
    holed = noise(1)
    holed[: WIDTH // 2] = 0
    model, start = chain([noise(0), holed]), onnxruntime.InferenceSession
    put(model)

    def collect_first(*arguments, **options):
        monkeypatch.setattr(onnxruntime, "InferenceSession", start)
        store.remove("m", all=True)
        store.gc()
        return start(*arguments, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", collect_first)
    assert_same(mstore.onnx.session(store, "m"), model)


def test_a_graph_can_name_only_its_own_tensors(store, put):
    put(chain([noise(0)]))
    graph = onnx.load_model_from_string(store.open("m").files["model.onnx"])
    (location,) = (entry for entry in graph.graph.initializer[0].external_data if entry.key == "location")
    location.value = os.listdir(os.path.join(store.path, "arena"))[0]
    with pytest.raises(mstore.NotFoundError, match=location.value):
        mstore.onnx.session(store, store.derive("m", files={"model.onnx": graph.SerializeToString()}))


def test_a_model_without_a_sound_graph(store):
    with pytest.raises(mstore.NotFoundError, match="no ONNX graph"):
        mstore.onnx.session(store, store.save("m", {"w": np.ones(1)}))
    with pytest.raises(mstore.FormatError, match="not an ONNX model"):
        mstore.onnx.session(store, store.derive("m", files={"model.onnx": b"\xff" * 9}))


@pytest.mark.parametrize("file", [pytest.param("onnx/model.onnx", marks=pytest.mark.long), "onnx/model_quantized.onnx"])
def test_minilm_gives_the_same_embeddings_in_less_private_memory(store, file):
    folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", file])
    store.import_model(folder, "minilm", select=["*.json", file])
    path = os.path.join(folder, file)
    tokens = np.array([[101, 3638, 1011, 17715, 15871, 7170, 2012, 2320, 102]])
    batch = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    for prepack, theirs in (False, unpacked_session(path)), (True, onnxruntime.InferenceSession(path)):
        ours = mstore.onnx.session(store, "minilm", prepack)
        np.testing.assert_array_equal(ours.run(None, batch), theirs.run(None, batch))

    used = {
        route: private_memory(route, path if route == "file" else "minilm") for route in ("file", "prepack", "mapped")
    }
    print(file, {route: f"{size / 2**20:.0f} MiB" for route, size in used.items()})
    assert used["mapped"] < used["file"] - 0.7 * os.path.getsize(path)
