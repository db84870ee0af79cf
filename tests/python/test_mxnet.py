import hashlib
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import mstore
from mstore import Graph, GraphNode
from mstore.mxnet import export

ARRAY_FILES = [
    "cifar_resnet20_v1-0000.params",
    "legacy_ndarray.v0",
    "mlp_v2-0000.params",
    "sockeye_2_1.params",
    "sockeye_2_4_npz.params",
    "tiny_v1-0000.params",
]
WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


def dense(*weights):
    nodes = [GraphNode("null", name) for name in ("data", *weights)]
    return Graph([*nodes, GraphNode("add_n", "sum", inputs=[(i, 0) for i in range(len(nodes))])], [(len(nodes), 0)])


def csr(indices=(0, 2), indptr=(0, 1, 2)):
    parts = {"data": np.ones(2, np.float32), "indices": np.array(indices), "indptr": np.array(indptr)}
    return mstore.Composite("mxnet.csr", parts, {"shape": [2, 3]})


def written(store, tmp_path, tree, graph=None, **options):
    store.save("m", tree, graph=graph)
    return Path(export(store.open("m"), tmp_path / "m", **options).params_path)


def list_file(path, records, names):
    tail = b"".join(struct.pack("<Q", len(name)) + name for name in names)
    path.write_bytes(
        struct.pack("<3Q", 0x112, 0, len(records)) + b"".join(records) + struct.pack("<Q", len(names)) + tail
    )
    return path


def v0_record(*values):
    return struct.pack(f"<5i{len(values)}f", 1, len(values), 2, 3, 0, *values)


@pytest.mark.parametrize("name", ARRAY_FILES)
def test_fixtures_match_what_is_expected(fixtures, store, name):
    path = fixtures / "mxnet" / name
    expected = json.loads(path.with_name(name + ".expected.json").read_text())["arrays"]
    store.import_model(path, "m")
    for model in (mstore.open_file(path), store.open("m")):
        found = {n: (a.dtype.name, list(a.shape), hashlib.sha256(a.tobytes()).hexdigest()) for n, a in model.items()}
        wanted = {a["name"] or str(i): (a["dtype"], a["shape"], a["sha256"]) for i, a in enumerate(expected)}
        assert list(found.items()) == list(wanted.items())
        assert (model.graph is not None) == name.endswith("-0000.params")


@pytest.mark.parametrize("name", ["cifar_resnet20_v1-0000.params", "mlp_v2-0000.params", "sockeye_2_1.params"])
def test_export_gives_back_the_same_bytes(fixtures, tmp_path, name):
    source = fixtures / "mxnet" / name
    assert mstore.convert(source, tmp_path / name)[-1] == str(tmp_path / name)
    assert (tmp_path / name).read_bytes() == source.read_bytes()


def test_roles_come_from_the_graph(fixtures, store, tmp_path):
    model = mstore.open_file(fixtures / "mxnet" / "cifar_resnet20_v1-0000.params")
    path = written(store, tmp_path, {name[4:]: array for name, array in model.items()}, model.graph)
    assert mstore.open_file(path).id == model.id


def test_a_folder_and_a_zip_are_paired_with_their_symbol(fixtures, tmp_path):
    for name in ("tiny_v1-0000.params", "tiny_v1-symbol.json"):
        shutil.copy(fixtures / "mxnet" / name, tmp_path)
    graph = Graph.load(tmp_path / "tiny_v1-symbol.json")
    folder = mstore.open_file(tmp_path)
    assert (folder.graph, list(folder.files)) == (graph, [])
    with (tmp_path / "tiny_v1-12345.params").open("wb") as file:
        np.savez(file, **{"arg:fc1_weight": WEIGHT})
    assert mstore.open_file(tmp_path / "tiny_v1-12345.params").graph == graph


def test_a_zips_sparse_arrays_are_written_as_records(tmp_path):
    parts = csr().parts | {"shape": np.array([2, 3]), "format": np.array(b"csr")}
    np.savez(tmp_path / "zip.npz", **{f"s/{name}": part for name, part in parts.items()})
    mstore.convert(tmp_path / "zip.npz", tmp_path / "list.params")
    assert mstore.open_file(tmp_path / "list.params").id == mstore.open_file(tmp_path / "zip.npz").id


def test_a_parameter_that_a_file_holds_twice_is_stored_once(store, tmp_path):
    big = np.random.default_rng(0).random(10_000)
    store.import_model(written(store, tmp_path, {"a": big, "b": big}), "back")
    assert store.open("back").sizes().stored_bytes == big.nbytes
    loaded = store.load("back")
    loaded["a"][0] = -1
    assert loaded["b"][0] == big[0]


def test_deduplication_is_by_tie_and_not_by_content(store, tmp_path):
    sparse = csr()
    tree = {"first": WEIGHT, "equal": WEIGHT.copy(), "s1": sparse, "last": WEIGHT, "s2": sparse}
    assert list(mstore.load_file(written(store, tmp_path, tree))) == list(tree)
    assert list(mstore.load_file(written(store, tmp_path, tree, deduplicate=True))) == ["last", "equal", "s2"]


def test_deduplication_keeps_the_names_that_the_graph_needs(store, tmp_path):
    tree = {"a": WEIGHT, "b": WEIGHT}
    assert list(mstore.load_file(written(store, tmp_path, tree, dense("a"), deduplicate=True))) == ["arg:a"]
    with pytest.warns(mstore.LossWarning, match="written again: 'b'"):
        path = written(store, tmp_path, tree, dense("a", "b"), deduplicate=True)
    assert list(mstore.load_file(path)) == ["arg:a", "arg:b"]


@pytest.mark.parametrize(("epoch", "name"), [(0, "m-0000"), (42, "m-0042"), (12345, "m-12345")])
def test_export_returns_mxnets_names(store, tmp_path, monkeypatch, epoch, name):
    store.save("m", {"w": WEIGHT}, graph=dense("w"))
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    paths = export(store.open("m"), "./m", epoch)
    assert (paths.symbol_path, paths.params_path) == paths == ("./m-symbol.json", f"./{name}.params")
    assert sorted(map(str, Path().iterdir())) == [f"{name}.params", "m-symbol.json"]


def test_the_caller_can_choose_the_names(store, tmp_path, cli):
    store.save("m", {"w": WEIGHT}, graph=dense("w"))
    symbol, params = str(tmp_path / "s.json"), str(tmp_path / "p.bin")
    assert export(store.open("m"), "unused", symbol_path=Path(symbol), params_path=params) == (symbol, params)
    assert cli("export", "m", "x", "--format", "mxnet", "--symbol-path", symbol, "--params-path", params, "--json") == [
        symbol,
        params,
    ]
    printed = cli("export", "m", tmp_path / "c", "--format", "mxnet", "--epoch", 7, "--deduplicate").stdout
    assert printed.split() == [f"{tmp_path}/c-symbol.json", f"{tmp_path}/c-0007.params"]
    assert store.export_model("m", tmp_path / "d", format="mxnet")[1] == f"{tmp_path}/d-0000.params"
    assert "--format mxnet" in cli("export", "m", tmp_path / "m.mstore", "--epoch", 1, status=2).stderr
    for options in ({"symbol_path": params, "params_path": params}, {"epoch": -1}):
        with pytest.raises(mstore.ArgumentError):
            export(store.open("m"), tmp_path / "m", **options)


def test_the_command_removes_casts_unless_told_not_to(store, tmp_path, cli):
    nodes = [
        GraphNode("null", "x"),
        GraphNode("amp_cast", "c", inputs=[(0, 0)]),
        GraphNode("relu", "r", inputs=[(1, 0)]),
    ]
    graph = Graph(nodes, [(2, 0)])
    store.save("m", {}, graph=graph)
    for flags, remove in (([], True), (["--keep-amp-cast"], False)):
        cli("export", "m", tmp_path / "m", "--format", "mxnet", *flags)
        assert (tmp_path / "m-symbol.json").read_text() == graph.to_json(remove)


@pytest.mark.parametrize("bad", [np.ones(2, np.complex64), csr(indices=(0, 3)), csr(indptr=(0, 2, 1))])
def test_a_failed_export_leaves_the_folder_as_it_was(store, tmp_path, bad):
    folder = tmp_path / "out"
    folder.mkdir()
    written(store, folder, {"w": WEIGHT}, dense("w"))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(mstore.UnsupportedError, match="'arg:bad'"):
        written(store, folder, {"w": WEIGHT, "bad": bad}, dense("w", "bad"))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_what_mxnet_cannot_hold_is_named(store, tmp_path):
    store.save("m", {"w": WEIGHT, "step": 3}, metadata={"who": "me"}, files={"a.txt": b""})
    with pytest.warns(mstore.LossWarning) as caught:
        assert export(store.open("m"), tmp_path / "m").symbol_path is None
    assert [str(warning.message).split()[-1] for warning in caught] == ["'step'", "'who'", "'a.txt'"]


def test_gpu_records_placeholders_and_repeated_names(tmp_path):
    records = [v0_record(1), bytes(4), struct.pack("<Iii2q", 0xF993FACA, 0, 2, 3, -1), v0_record(2, 3)]
    path = list_file(tmp_path / "f", records, [b"w", b"none", b"unknown", b"w"])
    with pytest.warns(mstore.LossWarning, match="the last is kept: 'w'"):
        tree = mstore.load_file(path)
    assert (tree["w"].tolist(), tree["none"], tree["unknown"]) == ([2, 3], None, None)


@pytest.mark.parametrize("item", [WEIGHT, np.array(1.5)])
def test_placeholders_keep_their_places_in_a_list(store, tmp_path, item):
    with pytest.warns(mstore.LossWarning, match="placeholders written for None: '0'"):
        none, back = mstore.load_file(written(store, tmp_path, [None, item]))
    assert (none, back.tolist()) == (None, item.tolist())


def test_every_truncation_is_an_error_with_an_offset(store, tmp_path):
    path = written(store, tmp_path, {"w": WEIGHT, "s": csr()})
    whole = path.read_bytes()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(mstore.FormatError, match=r"m-0000\.params.*offset \d+"):
            mstore.open_file(path)


@pytest.mark.parametrize(
    ("offset", "patch", "cause"),
    [
        (16, struct.pack("<Q", 2**60), "offset 16, it declares"),
        (24, b"junk", "offset 24, the rank of array 0"),
        (28, b"\x07", "offset 28, the storage type of array 0"),
        (32, struct.pack("<i", -2), "offset 32, the rank"),
        (36, struct.pack("<q", -2), "offset 24, the shape .* negative"),
        (36, struct.pack("<q", 2**62), "offset 24, the shape .* too large"),
        (36, struct.pack("<q", 2**40), "elements of array 0 at offset 64"),
        (60, b"\x63", "offset 60, the dtype of array 0 has the unknown code 99"),
        (88, b"\x02", "offset 88, it has 1 arrays and 2 names"),
        (96, struct.pack("<Q", 2**63), "name 0 at offset 104"),
        (104, b"\xff", "offset 104, name 0 is not UTF-8"),
        (105, b"more", "offset 105, 4 bytes follow"),
    ],
)
def test_an_inconsistent_file_gets_the_offset_and_the_cause(store, tmp_path, offset, patch, cause):
    path = written(store, tmp_path, {"w": WEIGHT})
    data = bytearray(path.read_bytes())
    data[offset : offset + len(patch)] = patch
    path.write_bytes(data)
    with pytest.raises(mstore.FormatError, match=cause):
        mstore.open_file(path)


def test_a_sparse_index_out_of_range_is_refused(store, tmp_path):
    path = written(store, tmp_path, [csr()])
    path.write_bytes(path.read_bytes()[:-16] + struct.pack("<2q", 9, 0))
    with pytest.raises(mstore.FormatError, match=r"offset 24, sparse array 0 .* column 9"):
        mstore.open_file(path)


def test_save_file_takes_gluons_extension_and_no_other_formats(tmp_path):
    assert mstore.save_file({"w": WEIGHT}, tmp_path / "a.params") == mstore.open_file(tmp_path / "a.params").id
    with pytest.raises(mstore.ArgumentError, match="use convert for safetensors"):
        mstore.save_file({"w": WEIGHT}, tmp_path / "a.safetensors")
    assert not (tmp_path / "a.safetensors").exists()
