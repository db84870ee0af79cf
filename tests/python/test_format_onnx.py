import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from onnx import TensorProto, helper, numpy_helper

import mstore


def model_of(initializers, nodes=(), inputs=(), outputs=()):
    graph = helper.make_graph(list(nodes), "g", list(inputs), list(outputs), list(initializers))
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])


def affine():
    weight = numpy_helper.from_array(np.arange(1200, dtype=np.float32).reshape(4, 300), "w")
    bias = helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(np.ones(300, np.float32)))
    nodes = [bias, helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Add", ["p", "b"], ["y"])]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, size]) for n, size in [("x", 4), ("y", 300)])
    return model_of([weight], nodes, [x], [y])


def tensors_in(message):
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from tensors_in(inner)


def with_raw_data(model):
    for tensor in tensors_in(model):
        raw = numpy_helper.to_array(tensor).tobytes()
        for field in ("float_data", "int32_data", "int64_data", "data_location"):
            tensor.ClearField(field)
        tensor.raw_data = raw
    return model


@pytest.mark.parametrize(
    "name", ["mnist", "silero_vad", "light_squeezenet", "nested_if_loop_if_scan", "pytorch03_conv2d"]
)
def test_public_models_read_and_export_as_onnx_sees_them(fixtures, store, tmp_path, name):
    source = fixtures / "onnx" / f"{name}.onnx"
    original = onnx.load(source)
    model = store.open(store.import_model(source, "m"))
    marked = list(tensors_in(onnx.load_from_string(model.files["model.onnx"])))
    assert [entry.value for tensor in marked for entry in tensor.external_data] == list(model)
    for flat_name, tensor in zip(model, tensors_in(original), strict=True):
        ours, theirs = model[flat_name], numpy_helper.to_array(tensor)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_array_equal(ours, theirs)
    store.export_model("m", tmp_path / "out.onnx")
    assert with_raw_data(onnx.load(tmp_path / "out.onnx")) == with_raw_data(original)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.needs(onnx="1.19")
def test_every_type_in_both_encodings(tmp_path, raw):
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128"
    dtypes = [*names.split(), ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    arrays = {np.dtype(dtype).name: np.array([[0, 1, -2], [3, -4, 6]]).astype(dtype) for dtype in dtypes}
    protos = [
        helper.make_tensor(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape, a.tobytes() if raw else a, raw)
        for name, a in arrays.items()
    ]
    onnx.save(model_of(protos), tmp_path / "m.onnx")
    loaded = mstore.load_file(tmp_path / "m.onnx")
    assert {k: (a.dtype, a.shape, a.tobytes()) for k, a in loaded.items()} == {
        k: (a.dtype, a.shape, a.tobytes()) for k, a in arrays.items()
    }


def test_int4_strings_and_sparse_initializers_survive(tmp_path):
    protos = [helper.make_tensor("q", TensorProto.INT4, [3], [1, -2, 3])]
    protos.append(helper.make_tensor("s", TensorProto.STRING, [1], [b"text"]))
    model = model_of(protos)
    values, indices = numpy_helper.from_array(np.ones(2, np.float32), "v"), numpy_helper.from_array(np.array([1, 4]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [8]))
    onnx.save(model, tmp_path / "m.onnx")
    assert mstore.load_file(tmp_path / "m.onnx")["q"].tolist() == [0xE1, 0x03]
    mstore.convert(tmp_path / "m.onnx", tmp_path / "out.onnx")
    graph = onnx.load(tmp_path / "out.onnx").graph
    assert [numpy_helper.to_array(t).tolist() for t in graph.initializer] == [[1, -2, 3], ["text"]]
    assert graph.sparse_initializer == model.graph.sparse_initializer


def test_the_main_graph_keeps_its_names(tmp_path):
    def named_w(value):
        return [numpy_helper.from_array(np.array(value), "w")]

    branches = {"else_branch": model_of(named_w(1)).graph, "then_branch": model_of(named_w(2)).graph}
    onnx.save(model_of(named_w(3), [helper.make_node("If", ["c"], ["y"], **branches)]), tmp_path / "m.onnx")
    assert mstore.load_file(tmp_path / "m.onnx") == {"w#2": 1, "w#3": 2, "w": 3}


@pytest.mark.parametrize("subfolder", ["", "onnx"])
@pytest.mark.filterwarnings("ignore:ONNX has no nesting")
def test_changed_weights_and_metadata_reach_the_runtime(store, tmp_path, subfolder):
    (tmp_path / "in" / subfolder).mkdir(parents=True)
    onnx.save(affine(), tmp_path / "in" / subfolder / "model.onnx", save_as_external_data=True, location="w.bin")
    store.import_model(tmp_path / "in", "m")
    prefix = subfolder and subfolder + "/"
    assert list(store.open("m").files) == [prefix + "model.onnx"]
    store.derive("m", tensors={prefix + "w": np.full((4, 300), 2, np.float32)}, metadata={"note": "doubled"})
    store.export_model("m", tmp_path / "out.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    assert (session.run(None, {"x": np.ones((1, 4), np.float32)})[0] == 9).all()
    assert mstore.open_file(tmp_path / "out.onnx").metadata == {"note": "doubled"}


@pytest.mark.parametrize("graph", [affine(), model_of([])], ids=["weights", "none"])
def test_a_folder_is_exported_as_onnx(store, tmp_path, graph):
    names = ["config.json", "decoder/net.onnx", "model.onnx"]
    (tmp_path / "in" / "decoder").mkdir(parents=True)
    (tmp_path / "in" / names[0]).write_text("{}")
    onnx.save(affine(), tmp_path / "in" / names[1], save_as_external_data=True, location="w.bin")
    onnx.save(graph, tmp_path / "in" / names[2])
    version = store.import_model(tmp_path / "in", "m")
    assert store.export_model("m", out := tmp_path / "out") == [str(out / name) for name in names]
    assert [onnx.load(out / name) for name in names[1:]] == [affine(), graph]
    assert mstore.open_file(out).id == version.id


def test_a_tensor_that_no_longer_fits_the_graph_is_refused(store, tmp_path):
    onnx.save(affine(), tmp_path / "m.onnx")
    version = store.import_model(tmp_path / "m.onnx", "m")
    for change, cause in [({"tensors": {"w": np.ones(2)}}, "as float32"), ({"delete": ["w"]}, "lacks")]:
        with pytest.raises(mstore.UnsupportedError, match=f"'w'.*{cause}"):
            store.export_model(store.derive(version, "other", **change), tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


def test_external_data_is_confined_to_the_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "outside").write_bytes(bytes(4))
    (folder / "link").symlink_to(tmp_path / "outside")
    for location in ["../outside", str(tmp_path / "outside"), "link", "absent"]:
        tensor = TensorProto(name="w", dims=[1], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=location)
        (folder / "m.onnx").write_bytes(model_of([tensor]).SerializeToString())
        with pytest.raises(mstore.FormatError, match="missing" if location == "absent" else "within the model's"):
            mstore.open_file(folder / "m.onnx")


def test_a_hub_cache_of_links_is_followed(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    onnx.save(affine(), tmp_path / "blobs" / "m.onnx", save_as_external_data=True, location="m.data")
    for name in ("m.onnx", "m.data"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert mstore.open_file(tmp_path / "snapshot" / "m.onnx").locate("w")[1:] == (0, 4800)


@pytest.mark.parametrize("shared", ["m.onnx", "m.data", "m.onnx m.data"])
def test_links_into_the_blobs_that_repositories_share(tmp_path, shared):
    blobs, snapshot = (tmp_path / "hub" / "models--a--b" / name for name in ("blobs", "snapshots/0"))
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    onnx.save(affine(), blobs / "m.onnx", save_as_external_data=True, location="m.data")
    for name, digest in ("m.onnx", "a" * 64), ("m.data", "b" * 64):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
        where = {"blob_path": str(blobs / name), "cache_dir": tmp_path / "hub"}
        if name in shared:
            assert publish_blob_to_shared_store(xet_hash=digest, expected_size=(blobs / name).stat().st_size, **where)
    assert "w" in mstore.open_file(snapshot) and "w" in mstore.open_file(snapshot / "m.onnx")
    (tmp_path / "hub" / "token").write_bytes((blobs / "m.data").read_bytes())
    (blobs / "m.data").unlink()
    (blobs / "m.data").symlink_to("../../token")
    with pytest.raises(mstore.FormatError, match="within the model's"):
        mstore.open_file(snapshot)


def test_tensors_with_no_graph_become_initializers(tmp_path):
    mstore.save_file({"a": np.arange(6.0).reshape(2, 3).T}, tmp_path / "m.mstore")
    with pytest.warns(Warning, match="no ONNX graph"):
        mstore.convert(tmp_path / "m.mstore", tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    written = numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0])
    assert written.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_names_taken_from_one_node_are_bounded(tmp_path):
    node = helper.make_node("Many", [], ["y" * 1024], **{"t" * 1024: [TensorProto(dims=[0], data_type=1)] * 140_000})
    onnx.save(model_of([], [node]), tmp_path / "m.onnx")
    with pytest.raises(mstore.UnsupportedError, match="names pass the limit"):
        mstore.open_file(tmp_path / "m.onnx")


def test_a_file_cut_short_is_refused(tmp_path):
    (tmp_path / "m.onnx").write_bytes(affine().SerializeToString()[:-100])
    with pytest.raises(mstore.FormatError, match=r"m\.onnx.*cut short"):
        mstore.open_file(tmp_path / "m.onnx")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*no ONNX graph")
def test_past_two_gibibytes_the_data_is_external(tmp_path):
    tree = {"big": np.broadcast_to(np.arange(1024, dtype=np.int32), (1 << 19, 1024)), "small": np.arange(3)}
    mstore.save_file(tree | {"last": np.arange(500)}, tmp_path / "m.mstore", durable=False)
    written = mstore.convert(tmp_path / "m.mstore", tmp_path / "m.onnx")
    assert written == [str(tmp_path / "m.onnx"), str(tmp_path / "m.onnx.data")]
    _, small, last = onnx.load(written[0], load_external_data=False).graph.initializer
    assert small.raw_data == np.arange(3).tobytes()
    assert numpy_helper.to_array(last, str(tmp_path)).tolist() == list(range(500))
    assert mstore.load_file(written[0])["big"][-1].tolist() == list(range(1024))
