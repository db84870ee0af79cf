"""What MXNet 1.9.1 itself must agree with. test_mxnet_oracle.py runs this in MXNet's environment."""

import json
import os
import random
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import SymbolBlock, nn

import mstore
from mstore import Graph
from mstore.mxnet import export, load_parameters, save_parameters


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def public():
    return Path(os.environ["MXNET_FIXTURES"])


@pytest.fixture
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


def block(tied=True, ready=True, width=4):
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        first = nn.Dense(width, in_units=width if ready else 0)
        net.add(first, nn.BatchNorm(), nn.Dense(width, params=first.params if tied else None))
    if ready:
        net.initialize(mx.init.Uniform(1))
        net.hybridize()
        with mx.autograd.record():
            net(mx.nd.random.uniform(shape=(3, width)))
    return net


def output(net, shape=(2, 4)):
    return net(mx.nd.array(np.random.default_rng(0).random(shape))).asnumpy().tolist()


def rewritten(path, **options):
    store = mstore.Store("store")
    store.import_model(path, "m")
    return export(store.open("m"), "ours", **options)


def test_the_binding_runs_on_the_oldest_numpy():
    assert np.__version__.startswith("1.23." if sys.version_info < (3, 12) else "2.1.")
    weight = np.arange(12.0).reshape(3, 4)
    mstore.save_file({"a": weight, "b": weight, "t": weight.T, "s": np.float32(2)}, "m.mstore")
    tree = mstore.load_file("m.mstore")
    assert tree["a"] is tree["b"]
    assert np.shares_memory(tree["a"], tree["t"])
    assert (tree["t"].tolist(), tree["s"]) == (weight.T.tolist(), 2)


@pytest.mark.parametrize("deduplicate", [False, True])
def test_a_tied_block_computes_the_same_after_export(deduplicate):
    net = block()
    net.export("theirs")
    symbol, params = rewritten("theirs-0000.params", epoch=10000, deduplicate=deduplicate)
    assert output(SymbolBlock.imports(symbol, ["data"], params)) == output(net)
    assert Path(symbol).read_bytes() == Path("theirs-symbol.json").read_bytes()
    assert Path(params).read_bytes() == Path("theirs-0000.params").read_bytes()


@pytest.mark.parametrize("tied", [True, False])
def test_saved_parameters_load_into_a_tied_or_an_untied_block(tied):
    net, fresh = block(), block(tied, ready=False)
    save_parameters(net, "p")
    assert mstore.open_file("p").info("2.weight").tied_to == "0.weight"
    load_parameters(fresh, "p")
    assert output(fresh) == output(net)
    fresh[0].weight.data()[:] = 0
    assert (fresh[2].weight.data().asnumpy() == 0).all() == tied


@pytest.mark.parametrize("deduplicate", [False, True])
def test_both_forms_of_gluons_file_are_read_and_written(deduplicate):
    net, fresh = block(), block(ready=False)
    net.save_parameters("theirs", deduplicate=deduplicate)
    save_parameters(net, "p")
    ours = export(mstore.open_file("p"), "ours", deduplicate=deduplicate).params_path
    assert Path(ours).read_bytes() == Path("theirs").read_bytes()
    load_parameters(fresh, "theirs")
    assert output(fresh) == output(net)


@pytest.mark.parametrize("name", ["net-0000.params", "early"])
def test_flat_names_are_matched_too(name):
    net, fresh = block(), block(ready=False)
    net.export("net")
    net.collect_params().save("early", strip_prefix=net.prefix)
    load_parameters(fresh, name)
    assert output(fresh) == output(net)


def test_a_file_that_does_not_fit_changes_nothing():
    block().save_parameters("deduplicated", deduplicate=True)
    save_parameters(block(width=5), "wide")
    half = block()
    half[2].cast("float16")
    save_parameters(half, "half")
    net = block(tied=False)
    before = output(net)
    for name, error in (("deduplicated", r"'0\.weight'.*allow_missing"), ("wide", "shape"), ("half", "cast_dtype")):
        with pytest.raises(mstore.Error, match=error):
            load_parameters(net, name)
    with pytest.raises(mstore.NotFoundError, match="ignore_extra"):
        load_parameters(net[:1], "half")
    assert output(net) == before

    load_parameters(net, "deduplicated", allow_missing=True)
    load_parameters(net[:1], "half", ignore_extra=True, cast_dtype=True)
    assert net[0].weight.data().asnumpy().tolist() == half[0].weight.data().asnumpy().tolist()
    load_parameters(net, "half", cast_dtype=True, dtype_source="saved")
    assert net[0].weight.data().dtype == np.float16


def test_a_tied_block_warns_of_an_untied_file():
    save_parameters(block(tied=False), "p")
    with pytest.warns(mstore.LossWarning, match=r"the last wins over '0\.weight'"):
        load_parameters(block(), "p")


def test_a_bfloat16_block():
    dtype = np.dtype([("bfloat16", np.uint16)])
    net, fresh = nn.Block(), nn.Block()
    net.w, fresh.w = (mx.gluon.Parameter("w", shape=(2,), dtype=dtype, grad_req="null") for _ in range(2))
    net.w._load_init(mx.nd.amp_cast(mx.nd.array([1.5, -2]), dtype=dtype), None)
    save_parameters(net, "p")
    net.save_parameters("theirs")
    assert mstore.load_file("p")["w"].tolist() == mstore.load_file("theirs")["w"].tolist() == [1.5, -2]
    load_parameters(fresh, "p")
    assert mx.nd.amp_cast(fresh.w.data(), dtype="float32").asnumpy().tolist() == [1.5, -2]


def test_a_sparse_parameter():
    net, fresh = (mx.gluon.contrib.nn.SparseEmbedding(4, 2) for _ in range(2))
    net.initialize()
    # A sparse parameter is read through its trainer, which it holds only weakly.
    trainers = [mx.gluon.Trainer(net.collect_params(), "sgd")]
    save_parameters(net, "p")
    assert mstore.load_file("p")["weight"].kind == "mxnet.row_sparse"
    load_parameters(fresh, "p")
    trainers.append(mx.gluon.Trainer(fresh.collect_params(), "sgd"))
    rows = mx.nd.array([0, 3])
    assert fresh(rows).asnumpy().tolist() == net(rows).asnumpy().tolist()


def round_trip(arrays, save=mx.nd.save):
    save("theirs", arrays)
    assert Path(rewritten("theirs").params_path).read_bytes() == Path("theirs").read_bytes()
    return mstore.load_file("theirs")


def test_every_dtype_even_when_unaligned():
    names = ["uint8", "float64", "int8", "float16", "bool", "int32", "int64", "float32"]
    tree = round_trip({name: mx.nd.array([1, 0, 1], dtype=name) for name in names})
    assert {name: (a.dtype.name, a.tolist()) for name, a in tree.items()} == {n: (n, [1, 0, 1]) for n in names}


def test_sparse_arrays_in_an_unnamed_list():
    values = mx.nd.array([[0, 0, 0], [1, 0, 2]])
    zeros = [mx.nd.sparse.zeros(kind, (2, 3)) for kind in ("csr", "row_sparse")]
    arrays = [values.tostype("csr"), values.tostype("row_sparse"), *zeros]
    mx.nd.waitall()
    csr, rows, *_ = round_trip(arrays)
    assert (csr.kind, csr.attrs, rows.kind) == ("mxnet.csr", {"shape": [2, 3]}, "mxnet.row_sparse")
    assert {k: v.tolist() for k, v in csr.parts.items()} == {"data": [1, 2], "indices": [0, 2], "indptr": [0, 0, 2]}
    assert {k: v.tolist() for k, v in rows.parts.items()} == {"data": [[1, 0, 2]], "indices": [1]}


@pytest.mark.parametrize("kind", ["csr", "row_sparse"])
def test_a_sparse_array_saved_while_it_was_being_computed(kind):
    array = mx.nd.array([[0, 0, 0], [1, 0, 2]]).tostype(kind)
    mx.nd.waitall()
    mx.nd.save("settled", [array])
    # In that race, MXNet records the first length of the values as 0.
    data = Path("settled").read_bytes()
    Path("stale").write_bytes(data[:36] + bytes(8) + data[44:])
    assert mx.nd.load("stale")[0].asnumpy().tolist() == array.asnumpy().tolist()
    assert Path(rewritten("stale").params_path).read_bytes() == data


def test_placeholders_and_empty_arrays():
    mstore.save_file({"none": None, "empty": np.zeros((0, 3), np.float32), "one": np.ones(1)}, "p")
    # MXNet 1.9.1 can neither save a placeholder nor hand one to Python.
    with pytest.warns(mstore.LossWarning, match="left out: 'none'"):
        loaded = mx.nd.load(rewritten("p").params_path)
    assert (list(loaded), loaded["empty"].shape, loaded["one"].asscalar()) == (["empty", "one"], (0, 3), 1)


def test_numpy_shapes(numpy_mode):
    tree = round_trip({"scalar": mx.np.array(2.5), "empty": mx.np.zeros((0, 3))}, mx.npx.save)
    assert (tree["scalar"].shape, tree["scalar"], tree["empty"].shape) == ((), 2.5, (0, 3))
    assert round_trip([mx.np.ones(2)], mx.npx.save)[0].tolist() == [1, 1]
    text = mx.sym.relu(mx.sym.var("x", shape=(-1, 2))).tojson()
    assert "is_np_shape" in text
    assert json.loads(Graph.from_json(text).to_json()) == json.loads(text)


def test_a_block_in_numpy_mode(numpy_mode):
    net, fresh = nn.Dense(2, in_units=3), nn.Dense(2)
    net.initialize()
    net.save_parameters("theirs")
    load_parameters(fresh, "theirs")
    assert fresh(mx.np.ones((1, 3))).tolist() == net(mx.np.ones((1, 3))).tolist()


@pytest.mark.parametrize("seed", range(30))
def test_cast_removal_equals_mxnets(seed):
    choose = random.Random(seed).choice
    pool = [mx.sym.var(name) for name in "abc"]
    for _ in range(15):
        x, y = choose(pool), choose(pool[-4:])
        both = mx.sym.amp_multicast(x, y, num_outputs=2)
        pool += choose(
            [[mx.sym.amp_cast(y, dtype="float16")], [both[0], both[1]], [x - y], [mx.sym.Cast(y, dtype="int8")]]
        )
    symbol = mx.sym.Group([pool[-1], choose(pool)])
    graph = Graph.from_json(symbol.tojson(remove_amp_cast=False))
    for remove in (True, False):
        assert graph.to_json(remove) == symbol.tojson(remove_amp_cast=remove)


def test_subgraphs_and_control_deps():
    def step(item, state):
        total = mx.sym.amp_cast(item, dtype="float32") + state
        return total, total

    symbol, _ = mx.sym.contrib.foreach(step, mx.sym.amp_cast(mx.sym.var("x"), dtype="float32"), mx.sym.var("s"))
    document = json.loads(symbol.tojson(remove_amp_cast=False))
    document["nodes"][-1]["control_deps"] = [1]
    text = json.dumps(document)
    for remove in (True, False):
        assert Graph.from_json(text).to_json(remove) == mx.sym.load_json(text).tojson(remove_amp_cast=remove)


def old_symbol(*operators):
    nodes = [{"op": "null", "name": "x", "inputs": []}]
    for op, param in operators:
        nodes.append({"op": op, "name": f"n{len(nodes)}", "param": param, "inputs": [[len(nodes) - 1, 0]]})
    return json.dumps({"nodes": nodes, "arg_nodes": [0], "heads": [[len(nodes) - 1, 0]]})


def test_every_upgrade_pass_equals_mxnets():
    text = old_symbol(
        ("FullyConnected", {"num_hidden": "2", "lr_mult": "3"}),
        ("Convolution", {"num_filter": "2", "kernel": "(1,1)", "no_bias": "True"}),
        ("Deconvolution", {"num_filter": "2", "kernel": "(1,1)"}),
        ("LeakyReLU", {"act_type": "prelu"}),
        ("BatchNorm", {}),
        ("BatchNorm_v1", {}),
        ("IdentityAttachKLSparseReg", {}),
        ("Dropout", {}),
        ("Embedding", {"input_dim": "2", "output_dim": "2"}),
        ("argmax", {"axis": "-1"}),
        ("argmin", {"axis": "1"}),
        ("SoftmaxOutput", {}),
    )
    assert Graph.from_json(text).to_json() == mx.sym.load_json(text).tojson()


def test_custom_operators_equal_mxnets():
    @mx.operator.register("counted")
    class Counted(mx.operator.CustomOpProp):
        def __init__(self, tag):
            super().__init__()
            self.tag = tag

        def list_arguments(self):
            return ["data", "gain"]

        def list_outputs(self):
            return ["output", "mask"]

        def list_auxiliary_states(self):
            return ["count" + self.tag]

    mstore.ops.register("counted", lambda attrs: Counted(**attrs))
    text = old_symbol(*(("Custom", {"op_type": "counted", "tag": tag}) for tag in "abc"))
    theirs, graph = mx.sym.load_json(text), Graph.from_json(text)
    assert graph.to_json() == theirs.tojson()
    expected = [f"arg:{name}" for name in theirs.list_arguments()]
    expected += [f"aux:{name}" for name in theirs.list_auxiliary_states()]
    mstore.save_file({name[4:]: np.ones(1) for name in expected}, "p", graph=graph)
    assert list(mx.nd.load(rewritten("p").params_path)) == expected


def test_public_resnet_computes_the_same(public):
    theirs = public / "cifar_resnet20_v1-symbol.json", public / "cifar_resnet20_v1-0000.params"
    nets = [
        SymbolBlock.imports(str(symbol), ["data"], str(params)) for symbol, params in (theirs, rewritten(theirs[1]))
    ]
    assert output(nets[0], (2, 3, 32, 32)) == output(nets[1], (2, 3, 32, 32))


@pytest.mark.parametrize("name", ["save_000800.json", "squeezenet_903-symbol.json"])
def test_public_upgrades_equal_mxnets(public, name):
    ours, theirs = (
        json.loads(text) for text in (Graph.load(public / name).to_json(), mx.sym.load(str(public / name)).tojson())
    )
    # Pooling has one or two outputs, according to how MXNet was built.
    if name != "save_000800.json":
        del ours["node_row_ptr"], theirs["node_row_ptr"]
    assert ours == theirs
