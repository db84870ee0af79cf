"""Files that released versions wrote must open whole, for ever. Never rewrite them: add new ones."""

import collections
import json
import re
import shutil
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import reference_reader
import torch

import mstore

ROOT = Path(__file__).resolve().parents[2]
GOLDEN = ROOT / "tests" / "golden"
IDS = {
    "everything": "3294ae241ee14413969e28f3a69d6e0a",
    "derived": "67c12934b967872cfc225033607be530",
    "packed": "e7c0205bac714311c809df935400547d",
}
METADATA = {"step": 7, "notes": ["ü", None, {"nested": 1.5}]}
FILES = {"config.json": b"{}", "folder/empty": b""}
DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float16", "bfloat16"]
DTYPES += ["float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]
DTYPES += ["float8_e5m2fnuz", "float8_e8m0fnu", "float8_e4m3", "float8_e3m4", "float8_e4m3b11fnuz"]
PACKED = {"F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn", "F4": "float4_e2m1fn"}


def everything():
    weight, flat = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3)), np.arange(12, dtype=np.int16)
    stitched = np.zeros((2 << 20) + 3, np.uint8)
    stitched[-1] = 9
    state = collections.OrderedDict(tied=weight, again=weight)
    state._metadata = {"": {"version": 1}}
    return {
        "plain": [
            None,
            True,
            -5,
            2**70,
            0.5,
            "é",
            b"\xff",
            np.float16(2),
            np.dtype("int8"),
            torch.bfloat16,
            (),
            {3: "int key"},
        ],
        "state": state,
        "compacted": collections.OrderedDict(a=flat[:6].reshape(2, 3).T, b=flat[:5:-1]),
        "equal": (np.ones(3), np.ones(3)),
        "broadcast": np.broadcast_to(np.arange(2.0), (3, 2)),
        "empty": torch.zeros(0, 2),
        "stitched": stitched,
        "composite": mstore.Composite("example", {"values": np.arange(2)}, {"block": 32}),
        "dtypes": {name: np.ones(2, getattr(ml_dtypes, name, name)) for name in DTYPES},
    }


def graph():
    inner = {"nodes": [{"op": "null", "name": "i", "inputs": []}], "arg_nodes": [0], "heads": [[0, 0, 0]]}
    nodes = [
        {"op": "null", "name": "x", "inputs": []},
        {"op": "amp_cast", "name": "cast", "attrs": {"dtype": "float16"}, "inputs": [[0, 0, 1]]},
        {"op": "_CachedOp", "name": "call", "inputs": [[1, 0, 0]], "control_deps": [0], "subgraphs": [inner]},
    ]
    attrs = {"mxnet_version": ["int", 10901], "s": ["str", "a"], "li": ["list_int", [-1]], "ls": ["list_str", ["b"]]}
    return mstore.Graph.from_json(json.dumps({"nodes": nodes, "arg_nodes": [0], "heads": [[2, 0, 0]], "attrs": attrs}))


def write_golden(folder):
    """How the files were made; for a later format version, run it into a new folder."""
    mstore.save_file(everything(), folder / "everything.mstore", METADATA, files=FILES, graph=graph())
    store = mstore.Store(folder / "store")
    store.save("org/model", "removed later")
    store.import_model(folder / "everything.mstore", "org/model", tags=["first", "best"])
    store.derive("org/model", tensors={"equal/1": np.full(3, 2.0)}, tags=["best"])
    store.remove("org/model:v1")
    store.remove(store.save("gone", 0))
    header = json.dumps(
        {
            name: {"dtype": name, "shape": [6 if name == "F4" else 4], "data_offsets": [3 * i, 3 * i + 3]}
            for i, name in enumerate(PACKED)
        }
    ).encode()
    (source := folder / "packed.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(range(9)))
    store.import_model(source, "packed")
    source.unlink()


@pytest.fixture
def golden_store(tmp_path):
    return mstore.Store(shutil.copytree(GOLDEN / "format-1" / "store", tmp_path / "golden"))


def test_the_file_opens_whole(tmp_path):
    model = mstore.open_file(GOLDEN / "format-1" / "everything.mstore", verify=True)
    tree = model.tree()
    assert (model.id, model.metadata, model.files, model.graph) == (IDS["everything"], METADATA, FILES, graph())
    assert repr(tree) == repr(everything())
    assert tree["state"]["tied"] is tree["state"]["again"]
    assert mstore.save_file(tree, tmp_path / "again", METADATA, files=FILES, graph=model.graph) == model.id


def test_the_store_opens_whole_and_can_be_written_to(golden_store):
    store = golden_store
    assert (store.names(), store.verify().ok) == (["org/model", "packed"], True)
    assert [(v.number, v.id, v.tags) for v in store.log("org/model")] == [
        (3, IDS["derived"], ("best",)),
        (2, IDS["everything"], ("first",)),
    ]
    assert repr(store.load("org/model:first")) == repr(everything())
    assert store.load("org/model:best")["equal"][1].tolist() == [2, 2, 2]
    packed = store.open("packed")
    assert (packed.id, [packed.info(name).dtype for name in packed]) == (IDS["packed"], list(PACKED.values()))
    again = store.save("gone", everything(), metadata=METADATA, files=FILES, graph=graph())
    assert (again.ref, again.id) == ("gone:v2", IDS["everything"])
    assert store.gc().freed_bytes > 0
    assert store.verify().ok


def test_a_reader_written_from_the_schema_agrees(golden_store):
    root = Path(golden_store.path)
    fresh = golden_store.save("org/model", {"large": np.arange(1 << 20)}, tags=["new"])
    ids, tags = reference_reader.read_history(root, "org/model")
    assert (ids, tags) == ({2: IDS["everything"], 3: IDS["derived"], 4: fresh.id}, {"first": 2, "best": 3, "new": 4})
    models = [reference_reader.read_model(root, model_id) for model_id in ids.values()]
    models.append(reference_reader.read_model_file(GOLDEN / "format-1" / "everything.mstore"))
    assert [model.compute_id() for model in models] == [model.stored_id for model in models]
    assert models[2].tree["large"] == (8, [1 << 20], np.arange(1 << 20).tobytes())
    for model in (models[0], models[3]):
        assert (model.metadata, model.files) == (METADATA, FILES)
        assert model.tree["plain"][:7] == everything()["plain"][:7]
        assert [tensor[0] for tensor in model.tree["dtypes"].values()] == list(range(len(DTYPES)))
        for name, array in everything()["compacted"].items():
            assert model.tree["compacted"][name] == (4, list(array.shape), array.tobytes())
        assert model.tree["stitched"][2] == everything()["stitched"].tobytes()


def test_the_ids_in_the_format_document(tmp_path):
    vectors = re.findall(r"^\| `(.+)` \| `([0-9a-f]{32})` \|$", (ROOT / "schema/README.md").read_text(), re.MULTILINE)
    assert len(vectors) >= 3
    for expression, expected in vectors:
        assert mstore.save_file(eval(expression), tmp_path / "m.mstore") == expected
        assert reference_reader.read_model_file(tmp_path / "m.mstore").compute_id() == expected


@pytest.mark.parametrize("field", [8, 12], ids=["version", "feature"])
def test_a_file_from_a_later_version_is_refused_as_such(golden_store, tmp_path, field):
    file = Path(shutil.copy(GOLDEN / "format-1" / "everything.mstore", tmp_path))
    for path, use in ((file, lambda: mstore.open_file(file)), (Path(golden_store.path, "format"), golden_store.names)):
        data = bytearray(path.read_bytes())
        data[field] += 1
        data[56:64] = reference_reader.digest(bytes(data[:56]))[:8]
        path.write_bytes(data)
        with pytest.raises(mstore.UnsupportedError, match=r"later mstore.*upgrade"):
            use()
