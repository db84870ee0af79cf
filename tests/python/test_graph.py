import json
import pickle
import subprocess
import xml.etree.ElementTree as ET

import numpy as np
import pytest

import mstore
from mstore import Graph, GraphNode

VERSION = {"mxnet_version": 10901}
SYMBOLS = ["cifar_resnet20_v1", "dnnl_model1", "mask_rcnn", "mlp_gluon", "mlp_v2", "squeezenet_903", "tiny_v1"]


def variable(name):
    return GraphNode("null", name)


def cast(name, source):
    return GraphNode("amp_cast", name, {"dtype": "float16"}, [source])


def mixed():
    nodes = [
        variable("x"),
        cast("c1", (0, 0)),
        cast("c2", (1, 0)),
        variable("y"),
        GraphNode("amp_multicast", "both", {"num_outputs": "2"}, [(2, 0), (3, 0)]),
        GraphNode("elemwise_sub", "sub", inputs=[(4, 1), (4, 0)]),
        cast("last", (5, 0)),
    ]
    return Graph(nodes, [(6, 0)], VERSION)


def symbol(nodes, heads, **more):
    nodes = [{"inputs": []} | node for node in nodes]
    return json.dumps({"nodes": nodes, "arg_nodes": [], "heads": heads} | more)


def essence(text):
    document = json.loads(text)
    nodes = [(n["op"], n["name"], n["inputs"], n.get("attrs", n.get("attr", {}))) for n in document["nodes"]]
    return nodes, document["arg_nodes"], document["node_row_ptr"], document["heads"]


@pytest.mark.parametrize("name", SYMBOLS)
def test_fixture_graphs_survive_import_and_export(fixtures, store, tmp_path, name):
    source = fixtures / "mxnet" / f"{name}-symbol.json"
    store.import_model(source, "m")
    written = mstore.mxnet.export(store.open("m"), tmp_path / "out", remove_amp_cast=False)
    assert essence((tmp_path / "out-symbol.json").read_text()) == essence(source.read_text())
    assert mstore.open_file(written.params_path).id == store.resolve("m").id


@pytest.mark.parametrize("name", ["cifar_resnet20_v1", "mlp_v2"])
def test_the_layout_is_mxnets_own(fixtures, name):
    text = (fixtures / "mxnet" / f"{name}-symbol.json").read_text()
    assert Graph.from_json(text).to_json() == text.rstrip("\n")


def test_an_0_8_graph_is_upgraded(fixtures):
    graph = Graph.load(fixtures / "mxnet" / "save_000800.json")
    document = json.loads(graph.to_json())
    assert document["arg_nodes"] == [0, 1, 2, 5, 6, 9, 10, 12, 13, 14, 15, 17]
    assert document["node_row_ptr"] == [*range(17), 19, 20, 21]
    assert graph.nodes[1].attrs["__lr_mult__"] == "1.2"
    assert graph.nodes[15].name == "batchnorm0_moving_var"
    assert graph.nodes[15].attrs["__init__"] == '["one", {}]'
    assert Graph.from_json(graph.to_json()) == graph


@pytest.mark.parametrize(("version", "attrs"), [(904, {}), (905, {"axis": "-1"})])
def test_only_an_old_argmax_loses_its_axis(version, attrs):
    nodes = [{"op": "null", "name": "x"}, {"op": "argmax", "name": "m", "attr": {"axis": "-1"}, "inputs": [[0, 0]]}]
    graph = Graph.from_json(symbol(nodes, [[1, 0]], attrs={"mxnet_version": ["int", version]}))
    assert graph.nodes[1].attrs == attrs


def test_casts_are_bypassed_by_default_and_the_graph_is_unchanged(tmp_path):
    graph = mixed()
    document = json.loads(graph.to_json())
    assert [node["name"] for node in document["nodes"]] == ["y", "x", "sub", "last"]
    assert (document["arg_nodes"], document["heads"]) == ([0, 1], [[3, 0, 0]])
    assert graph == mixed() == Graph.from_json(graph.to_json(remove_amp_cast=False))
    assert graph.without_amp_cast() == Graph.from_json(graph.to_json())


@pytest.mark.parametrize("options", [{}, {"remove_amp_cast": True}, {"remove_amp_cast": False}])
def test_the_string_the_file_and_the_export_agree(store, tmp_path, options):
    store.save("m", {}, graph=mixed())
    mixed().save(tmp_path / "saved.json", **options)
    mstore.mxnet.export(store.open("m"), tmp_path / "m", **options)
    assert mixed().to_json(**options) == (tmp_path / "saved.json").read_text()
    assert mixed().to_json(**options) == (tmp_path / "m-symbol.json").read_text()


def test_casts_in_control_deps_and_subgraphs_stay():
    loop = GraphNode("_foreach", "loop", inputs=[(1, 0)], control_deps=[2], subgraphs=[mixed()])
    graph = Graph([variable("x"), cast("gone", (0, 0)), cast("kept", (1, 0)), loop], [(3, 0)], VERSION)
    bare = Graph.from_json(graph.to_json())
    assert [(node.name, node.inputs) for node in bare.nodes] == [
        ("x", []),
        ("kept", [(0, 0, 0)]),
        ("loop", [(0, 0, 0)]),
    ]
    assert bare.nodes[2].subgraphs == [mixed()]


def test_everything_in_a_graph_is_kept_and_is_in_the_id(store, tmp_path):
    def make(name='é\n"', version=2, texts=("a", ""), deps=(0,), inner=None):
        node = GraphNode("op", name, {"k": ""}, [(0, 0, version)], deps, [inner or mixed()], outputs=5)
        attrs = VERSION | {"s": "1", "numbers": [-1, 2**40], "texts": texts}
        return Graph([variable("x"), node], [(1, 4)], attrs)

    graph = make()
    version = store.save("m", {"x": np.ones(2)}, graph=graph)
    assert store.open("m").graph == graph == Graph.from_json(graph.to_json()) == pickle.loads(pickle.dumps(graph))
    others = [None, make(name="b"), make(version=1), make(texts=("", "a")), make(deps=()), make(inner=graph)]
    ids = {mstore.save_file({"x": np.ones(2)}, tmp_path / "f.mstore", graph=other) for other in others}
    assert len(ids | {version.id}) == len(others) + 1


def test_equal_graphs_give_equal_ids_however_they_are_written(store):
    document = json.loads(mixed().to_json(remove_amp_cast=False))
    last = len(document["nodes"]) - 1
    for entry in [*document["heads"], *(entry for node in document["nodes"] for entry in node["inputs"])]:
        entry[:] = [last - entry[0], entry[1]]
    shuffled = Graph.from_json(symbol(document["nodes"][::-1], document["heads"], attrs=document["attrs"]))
    assert store.save("a", {}, graph=shuffled).id == store.save("b", {}, graph=mixed()).id


def test_every_route_keeps_the_graph(store, tmp_path, cli):
    with store.writer("m", graph=mixed()) as writer:
        writer.add("y", np.ones(3))
    store.derive("m", "derived", tensors={"y": np.zeros(3)})
    store.copy("derived", tmp_path / "other")
    mstore.Store(tmp_path / "other").export_model("derived", tmp_path / "a.mstore")
    mstore.convert(tmp_path / "a.mstore", tmp_path / "b.mstore")
    assert mstore.open_file(tmp_path / "b.mstore", verify=True).graph == mixed()
    assert not store.diff("m", "derived").graph_changed

    mixed().save(tmp_path / "bare.json")
    cli("derive", "m", "bare", "--graph", tmp_path / "bare.json")
    assert store.diff("m", "bare").graph_changed
    assert "graph" in cli("diff", "m", "bare", status=1).stdout
    for destination in ("m.safetensors", "folder"):
        with pytest.warns(mstore.LossWarning, match="cannot hold the graph"):
            store.export_model("m", tmp_path / destination)


def test_a_long_chain_needs_no_stack(store):
    count = 100_000
    links = [{"op": "amp_cast", "name": "c", "inputs": [[i + 1, 0]]} for i in range(count)]
    store.save("m", {}, graph=Graph.from_json(symbol([*links, {"op": "null", "name": "x"}], [[0, 0]])))
    graph = store.open("m").graph
    assert graph.summary().casts == count
    assert len(json.loads(graph.to_json())["nodes"]) == 2
    assert graph.to_dot().count("->") == count + 1


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ({"inputs": [[1, 0]]}, "depends on itself"),
        ({"control_deps": [1]}, "depends on itself"),
        ({"inputs": [[7, 0]]}, "refers to node 7"),
        ({"control_deps": [7]}, "refers to node 7"),
        ({"inputs": [[-1, 0]]}, "out of range"),
        ({"inputs": [[0, 1]]}, "uses output 1"),
        ({"inputs": [[0.0, 0]]}, "inputs has 0.0 in place of a whole number"),
        ({"inputs": [[0]]}, "must be"),
        ({"attrs": {"k": 1}}, "must be a string"),
        ({"op": "Custom"}, "op_type"),
        ({"op": "amp_cast"}, "which has 0"),
        ({"colour": "red"}, "no key 'colour'"),
    ],
)
def test_a_bad_node_is_named(node, cause):
    nodes = [{"op": "null", "name": "x"}, {"op": "relu", "name": "culprit"} | node]
    with pytest.raises(mstore.FormatError, match=rf"node 1 \('culprit'\).*{cause}"):
        Graph.from_json(symbol(nodes, [[1, 0]]))


def test_a_variable_has_one_output():
    with pytest.raises(mstore.ArgumentError, match=r"'x'.*more than one output"):
        Graph([GraphNode("null", "x", outputs=2)], [(0, 0)])


def test_a_symbol_may_use_a_shard_indexs_word(tmp_path):
    (tmp_path / "s.json").write_text(symbol([{"op": "null", "name": "weight_map"}], [[0, 0]]))
    assert mstore.open_file(tmp_path / "s.json").graph.nodes[0].name == "weight_map"


def test_unused_nodes_are_dropped_with_a_warning():
    with pytest.warns(mstore.LossWarning, match="no output needs"):
        graph = Graph.from_json(symbol([{"op": "null", "name": "a"}, {"op": "null", "name": "b"}], [[1, 0]]))
    assert [node.name for node in graph.nodes] == ["b"]


def test_inspect_summarises_the_graph(fixtures, cli):
    path = fixtures / "mxnet" / "cifar_resnet20_v1-0000.params"
    summary = cli("inspect", path, "--json")["graph"]
    assert (summary["inputs"], summary["casts"], summary["custom_operators"]) == (["data"], 0, [])
    assert summary["operators"]["Convolution"] == 21
    assert "21 Convolution" in cli("inspect", path).stdout


def test_graphviz_shows_names_as_text(store, cli):
    name = 'a" [x]; \\N &lt; -> {é}'
    loop = GraphNode("_foreach", "loop", inputs=[(0, 0)], control_deps=[0], subgraphs=[mixed()])
    store.save("m", {}, graph=Graph([variable(name), loop], [(1, 0)]))
    dot = cli("inspect", "m", "--dot").stdout
    drawn = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, text=True, check=True).stdout
    assert {name, "elemwise_sub"} <= {text.text for text in ET.fromstring(drawn).findall(".//{*}text")}
    store.save("plain", {})
    assert "no graph" in cli("inspect", "plain", "--dot", status=1).stderr
