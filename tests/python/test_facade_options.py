"""A key that a binding mistypes is refused, before the call does anything."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import mstore
from mstore._native import native

FACADES = Path(__file__).resolve().parents[2] / "bindings/swig"
TREE = {"w": np.ones((2, 2), np.float32)}
GRAPH = mstore.Graph([mstore.GraphNode(op="null", name="w")], [(0, 0)])


def beside(file):
    return native.RemoteHandle(file.with_name("remote"))


def cache(file, out):
    return native.CacheHandle(beside(file), out, {})


def checkpointer(store, options):
    return native.CheckpointerHandle(store, "run", None, options)


#: Each takes a store's handle, a file, a path that is free, and options.
CALLS = {
    "StoreHandle.save": lambda store, file, out, options: store.save("new", TREE, None, options),
    "StoreHandle.writer": lambda store, file, out, options: store.writer("new", None, options),
    "StoreHandle.derive": lambda store, file, out, options: store.derive("m", TREE, {"a": 1}, options),
    "StoreHandle.import_model": lambda store, file, out, options: store.import_model(file, "new", options),
    "PlaceHandle.open": lambda store, file, out, options: store.open("m", options),
    "PlaceHandle.load": lambda store, file, out, options: store.load("m", options),
    "HistoryHandle.export_model": lambda store, file, out, options: store.export_model("m", out, options),
    "StoreHandle.checkout": lambda store, file, out, options: store.checkout("m", "", options),
    "CacheHandle.checkout": lambda store, file, out, options: cache(file, out).checkout("pushed", "", options),
    "StoreHandle.gc": lambda store, file, out, options: store.gc(options),
    "StoreHandle.push": lambda store, file, out, options: store.push(native.RemoteHandle(out), "m", options),
    "StoreHandle.pull": lambda store, file, out, options: store.pull(beside(file), "pushed", options),
    "StoreHandle.follow": lambda store, file, out, options: store.follow(beside(file), "pushed", options),
    "PlaceHandle.watch": lambda store, file, out, options: store.watch("m", options),
    "HistoryHandle.tag": lambda store, file, out, options: store.tag("m", "new", options),
    "HistoryHandle.promote": lambda store, file, out, options: store.promote("m", "new", options),
    "HistoryHandle.prune": lambda store, file, out, options: store.prune("m", {"keep": 1} | options),
    "RemoteHandle.gc": lambda store, file, out, options: beside(file).gc(options),
    "CacheHandle": lambda store, file, out, options: native.CacheHandle(beside(file), out, options),
    "CheckpointerHandle": lambda store, file, out, options: checkpointer(store, options),
    "Checkpointer.begin_save": lambda store, file, out, options: checkpointer(store, {}).begin_save(
        TREE, None, options
    ),
    "GraphHandle.to_json": lambda store, file, out, options: GRAPH._handle.to_json(options),
    "GraphHandle.save": lambda store, file, out, options: GRAPH._handle.save(out, options),
    "save_file": lambda store, file, out, options: native.save_file(TREE, out, None, options),
    "open_file": lambda store, file, out, options: native.open_file(file, options),
    "load_file": lambda store, file, out, options: native.load_file(file, options),
    "load_file_unread": lambda store, file, out, options: native.load_file_unread(file, options),
    "convert": lambda store, file, out, options: native.convert(file, out, options),
    "convert_quantized": lambda store, file, out, options: native.convert_quantized(file, out, options),
    "mxnet_export": lambda store, file, out, options: native.mxnet_export(store.open("m", {}), out, options),
    "mxnet_match": lambda store, file, out, options: native.mxnet_match(store.open("m", {}), [("w", "w")], options),
}


@pytest.mark.parametrize("value", [True, None])
@pytest.mark.parametrize("name", CALLS)
def test_an_unread_option_is_refused_before_any_work(store, tmp_path, name, value):
    store.save("m", TREE)
    store.remove(store.save("garbage", {"w": np.arange(999)}))
    file = tmp_path / "in.mstore"
    mstore.save_file(TREE, file)
    store.push(tmp_path / "remote", store.save("pushed", TREE))
    store.remove("pushed", all=True)
    arguments = store._handle, file, tmp_path / "out.mstore"
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(mstore.ArgumentError, match="there is no option 'mistyped'; choose from '"):
        CALLS[name](*arguments, {"mistyped": value})
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    CALLS[name](*arguments, {})


def test_every_call_with_options_is_tried():
    declared = "".join(header.read_text() for header in FACADES.glob("*facade.hpp"))
    names = re.findall(r"(\w+)\([^()]*const Value& options\)", declared)
    assert sorted(names) == sorted(name.split(".")[-1] for name in CALLS)


def test_an_option_of_another_call_is_refused(store, tmp_path):
    with pytest.raises(mstore.ArgumentError, match="no option 'select'"):
        store._handle.open("m", {"select": "w"})
    with pytest.raises(mstore.ArgumentError, match="no option 'durable'"):
        native.save_file(TREE, tmp_path / "m.safetensors", None, {"format": "safetensors", "durable": False})


def test_an_unread_field_of_a_graph_is_refused():
    whole = GRAPH._handle.packed()
    for mistyped in whole | {"head": []}, whole | {"nodes": [whole["nodes"][0] | {"input": []}]}:
        with pytest.raises(mstore.ArgumentError, match="there is no option"):
            native.graph_from_packed(mistyped)


def test_a_users_own_fields_on_a_node_are_not_options():
    @dataclass(frozen=True, kw_only=True)
    class Coloured(mstore.GraphNode):
        colour: str

    assert mstore.Graph([Coloured("null", "w", colour="red")], [(0, 0)]) == GRAPH
