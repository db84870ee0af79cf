import json
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mstore
from mstore import Graph, ops

NODES = [{"op": "null", "name": "x", "inputs": []}] + [
    {"op": "Custom", "name": f"clip{i}", "param": {"op_type": "clip", "limit": str(i)}, "inputs": [[i, 0]]}
    for i in range(3)
]
OLD = json.dumps({"nodes": NODES, "arg_nodes": [0], "heads": [[3, 0]]})


class Clip:
    created = destroyed = 0

    def __init__(self, attrs):
        Clip.created += 1
        self.attrs = attrs

    def __del__(self):
        Clip.destroyed += 1

    def list_arguments(self):
        return ["data", "scale"]

    def list_outputs(self):
        return ["output", "mask"]

    def list_auxiliary_states(self):
        return ("seen" + self.attrs["limit"],)


@pytest.fixture(autouse=True)
def _empty_registry():
    Clip.created = Clip.destroyed = 0
    yield
    if "clip" in ops.names():
        ops.unregister("clip")


def test_repeated_upgrades_leave_the_registration_alone(tmp_path):
    ops.register("clip", Clip)
    (tmp_path / "old.json").write_text(OLD)
    for _ in range(4):
        graph = Graph.load(tmp_path / "old.json")
        seen = {graph.nodes[i].name: instance.attrs for i, instance in graph.instantiate().items()}
        assert seen == {f"clip{i}": {"limit": str(i)} for i in range(3)}
        assert [node.name for node in graph.nodes[:4]] == ["x", "clip0_scale", "clip0_seen0", "clip0"]
        assert graph.nodes[3].outputs == 2
        assert "clip" in ops.names()
        assert Clip.created == Clip.destroyed > 0


@pytest.mark.parametrize("version", [800, 903, 10901])
@pytest.mark.parametrize("source", ["m-symbol.json", "m-0000.params", ""])
def test_a_files_id_does_not_depend_on_the_registry(store, tmp_path, source, version):
    nodes = [*NODES[:3], NODES[3] | {"attrs": {"data_lr_mult": "2"}, "inputs": [[0, 0]]}]
    heads, attrs = [[2, 0], [3, 0]], {"mxnet_version": ["int", version]}
    text = json.dumps({"nodes": nodes, "arg_nodes": [0], "heads": heads, "attrs": attrs})
    (folder := tmp_path / "in").mkdir()
    mstore.mxnet.export(store.open(store.save("m", {"arg:x": np.ones(1)})), folder / "m")
    (folder / "m-symbol.json").write_text(text)
    before = store.import_model(folder / source, "m")
    ops.register("clip", Clip)
    assert store.import_model(folder / source, "m").id == before.id
    assert Clip.created == 0
    assert store.open("m").graph.to_json() == Graph.from_json(text).to_json()


def test_a_name_is_replaced_only_on_request():
    ops.register("clip", Clip)
    with pytest.raises(mstore.ConflictError, match="'clip'"):
        ops.register("clip", Clip)
    ops.register("clip", lambda attrs: Clip({"limit": "new"}), replace=True)
    assert Graph.from_json(OLD).nodes[2].name == "clip0_seennew"
    ops.unregister("clip")
    with pytest.raises(mstore.NotFoundError, match="'clip'"):
        ops.unregister("clip")


def test_a_factory_lives_until_its_last_instance_goes():
    def factory(attrs):
        return Clip(attrs)

    before, watch = sys.getrefcount(factory), weakref.ref(factory)
    ops.register("clip", factory)
    assert sys.getrefcount(factory) == before + 1
    instance = Graph.from_json(OLD).instantiate()[3]
    ops.unregister("clip")
    del factory
    assert watch() is not None
    del instance
    assert watch() is None


def test_a_failing_factory_raises_its_own_error_and_changes_nothing():
    def factory(attrs):
        if attrs["limit"] == "2":
            raise ZeroDivisionError("mine")
        return Clip(attrs)

    graph = Graph.from_json(OLD)
    ops.register("clip", factory)
    for attempt in (graph.instantiate, graph.to_json, lambda: Graph.from_json(OLD)):
        with pytest.raises(ZeroDivisionError, match="mine"):
            attempt()
    assert Clip.created == Clip.destroyed == 6
    assert "clip" in ops.names()
    ops.register("clip", lambda attrs: None, replace=True)
    with pytest.raises(mstore.ArgumentError, match="list_arguments"):
        graph.instantiate()


def test_an_unregistered_operator_blocks_only_what_needs_it(store, tmp_path, cli):
    store.save("m", {"x": np.ones(1), "clip0_seen0": np.ones(1)}, graph=Graph.from_json(OLD))
    store.copy("m", tmp_path / "other")
    model = mstore.Store(tmp_path / "other").open("m")
    assert cli("inspect", "m", "--json")["graph"]["custom_operators"] == ["clip"]
    assert Graph.from_json(model.graph.to_json()) == model.graph
    for attempt in (model.graph.instantiate, lambda: mstore.mxnet.export(model, tmp_path / "m")):
        with pytest.raises(mstore.NotFoundError, match=r"'clip0'.*'clip'"):
            attempt()

    ops.register("clip", Clip)
    back = mstore.open_file(mstore.mxnet.export(model, tmp_path / "m").params_path)
    assert list(back) == ["arg:x", "aux:clip0_seen0"]
    assert back.graph == Graph.from_json(OLD)


def test_factories_may_use_the_registry_from_many_threads():
    def factory(attrs):
        ops.register("clip", factory, replace=True)
        return Clip(attrs)

    ops.register("clip", factory)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: len(Graph.from_json(OLD).instantiate()), range(100))) == {3}


def test_exit_is_clean_with_an_operator_registered():
    program = "import mstore; mstore.ops.register('a', lambda attrs: None)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
