import ast
import io
import zipfile

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import mstore

CODES = "b1 u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8 c8 c16"


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected.astype(expected.dtype.newbyteorder("=")), strict=True)


def every_kind_of_array():
    base = np.arange(24).reshape(2, 3, 4)
    arrays = {
        f"{end}{code}{o}": base.astype(end + code, order=o) for code in CODES.split() for end in "<>" for o in "CF"
    }
    return arrays | {"scalar": np.array(2.5), "empty": np.zeros((0, 3), ">f4"), "größe/x": np.arange(3)}


def npy_bytes(array, version=None):
    out = io.BytesIO()
    np.lib.format.write_array(out, array, version)
    return out.getvalue()


def raw_npy(header, data):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + data


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("name", ["bool", "f64_big_endian_fortran", "f64_scalar", "f32_fortran_old_header"])
def test_public_arrays(fixtures, name):
    assert_same(mstore.load_file(fixtures / "numpy" / f"{name}.npy"), np.load(fixtures / "numpy" / f"{name}.npy"))


@pytest.mark.parametrize("name", ["numpy/compressed.npz", "mxnet/sockeye_2_4_npz.params"])
def test_public_archives(fixtures, name):
    loaded = mstore.load_file(fixtures / name)
    with np.load(fixtures / name) as expected:
        assert list(loaded) == list(expected)
        for key, array in expected.items():
            assert_same(loaded[key], array)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_array_is_used_in_place(tmp_path, version):
    array = np.arange(6.0).reshape(2, 3)
    (tmp_path / "a.npy").write_bytes(npy_bytes(array, version))
    assert_same(mstore.load_file(tmp_path / "a.npy"), array)
    assert mstore.open_file(tmp_path / "a.npy").locate("")[1:] == (128, 48)
    mstore.convert(tmp_path / "a.npy", tmp_path / "b.npy")
    assert_same(np.load(tmp_path / "b.npy"), array)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_dtype_and_order_in_and_out(store, tmp_path, save):
    arrays = every_kind_of_array()
    save(tmp_path / "in.npz", **arrays)
    store.export_model(store.import_model(tmp_path / "in.npz", "m"), tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as exported:
        for loaded in (mstore.load_file(tmp_path / "in.npz"), mstore.load_file(tmp_path / "out.npz"), exported):
            assert list(loaded) == list(arrays)
            for name, array in arrays.items():
                assert_same(loaded[name], array)
    assert mstore.open_file(tmp_path / "out.npz").locate("<f8C")[1] % 64 == 0


def test_an_empty_archive(tmp_path):
    np.savez(tmp_path / "in.npz")
    mstore.convert(tmp_path / "in.npz", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as exported:
        assert dict(exported) == mstore.load_file(tmp_path / "in.npz") == {}


def test_a_long_deflated_member_can_be_read_again_and_out_of_order(store, tmp_path):
    array = np.repeat(np.arange(5000, dtype=np.int32), 1001)
    np.savez_compressed(tmp_path / "a.npz", a=array)
    model = mstore.open_file(tmp_path / "a.npz")
    assert model.id == store.save("m", {"a": array}).id == store.import_model(tmp_path / "a.npz", "n").id
    assert np.array_equal(model["a"], array)


def test_a_flipped_bit_in_a_deflated_member_is_found(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", a=np.random.default_rng(0).integers(0, 256, 100_000, np.uint8))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[70_000] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(mstore.FormatError, match=r"a\.npz.*'a\.npy' (fails its CRC|does not inflate)"):
        mstore.load_file(tmp_path / "a.npz")


RECORD = np.dtype([("it's a", ">i4", (2,)), ('"é"', [("名", "U3"), ("when", "M8[ns]")]), ("b\\", "S2")], align=True)
STRINGS = {
    "labels": np.array([["cat", "größe"], ["", "a\0b😀"]], "U9"),
    "one": np.array("text"),
    "bytes": np.array([b"a", b"\xff\0b"]),
}
OPAQUE = {
    "record": np.frombuffer(bytes(range(2 * RECORD.itemsize)), RECORD),
    "latin": np.ones((2, 3), [("é", "f2")], order="F"),
    "days": np.arange(3).astype("M8[D]"),
    "wide": np.ones(2, np.longdouble),
    "void": np.zeros(2, "V2"),
    "no strings": np.zeros((0, 3), "U2"),
    "surrogate": np.array(["\ud800"]),
}


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_that_are_not_numbers_are_kept(store, tmp_path, save):
    arrays = {"w": np.ones(2)} | STRINGS | OPAQUE
    save(tmp_path / "in.npz", **arrays)
    for mode in "private", "copy":
        loaded = mstore.load_file(tmp_path / "in.npz", mode=mode)
        assert {name: loaded[name] for name in STRINGS} == {name: array.tolist() for name, array in STRINGS.items()}
        for name, array in OPAQUE.items():
            assert np.lib.format.descr_to_dtype(ast.literal_eval(loaded[name].attrs["descr"])) == array.dtype
    store.export_model(store.import_model(tmp_path / "in.npz", "m"), tmp_path / "out.npz")
    with np.load(tmp_path / "in.npz") as expected, np.load(tmp_path / "out.npz") as exported:
        assert list(exported) == list(arrays)
        for name in arrays:
            np.testing.assert_array_equal(exported[name], expected[name], strict=True)


@pytest.mark.parametrize("array", [STRINGS["labels"].astype(">U9"), OPAQUE["days"]])
def test_such_an_array_alone(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    mstore.convert(tmp_path / "a.npy", tmp_path / "b.npy")
    assert_same(np.load(tmp_path / "b.npy"), array)
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-1])
    with pytest.raises(mstore.FormatError, match="cut short"):
        mstore.open_file(tmp_path / "a.npy")


def test_edited_strings_are_written_whole(store, tmp_path):
    np.savez(tmp_path / "in.npz", labels=np.array(["a"]))
    store.save("m", {"labels": ["longer", "b"]}, metadata=mstore.open_file(tmp_path / "in.npz").metadata)
    store.export_model("m", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as exported:
        assert exported["labels"].tolist() == ["longer", "b"]


def test_pickled_objects_are_named_and_hide_nothing(store, tmp_path):
    np.savez(tmp_path / "a.npz", good=np.ones(2), odd=np.array([{}]), mixed=np.zeros(1, "i4,O"))
    with pytest.warns(mstore.LossWarning, match="'odd', 'mixed'.*pickled objects"):
        assert list(mstore.open_file(tmp_path / "a.npz")) == ["good"]
    np.savez(tmp_path / "a.npz", odd=np.array([{}]))
    with pytest.raises(mstore.UnsupportedError, match=r"'odd\.npy'.*pickled objects"):
        mstore.open_file(tmp_path / "a.npz")
    for descr in "'|O8'", "'|V0,O'", "[('a','|O8')]", "'|V8','descr':'|O'":
        attrs = {"descr": descr, "fortran_order": False, "shape": [1]}
        store.save("m", {"a": mstore.Composite("numpy.array", {"bytes": np.ones(8, np.uint8)}, attrs)})
        with pytest.warns(mstore.LossWarning, match="composites"):
            store.export_model("m", tmp_path / "out.npz")
        with np.load(tmp_path / "out.npz") as exported:
            assert list(exported) == ["a/bytes"]


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_in_another_compression_hides_nothing(tmp_path, method):
    np.savez(path := tmp_path / "m.npz", a=np.ones(2))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("packed.npy", archive.read("a.npy"), method)
    assert list(np.load(path)) == ["a", "packed"]
    with pytest.warns(mstore.LossWarning, match="skipped in .*'packed'.* other than deflate"):
        assert {name: array.tolist() for name, array in mstore.load_file(path).items()} == {"a": [1, 1]}


def test_bfloat16_as_numpy_saves_it(tmp_path):
    np.savez(tmp_path / "a.npz", w=(array := np.array([1.5, -2], ml_dtypes.bfloat16)))
    assert_same(mstore.load_file(tmp_path / "a.npz")["w"], array)


@pytest.mark.parametrize("kind", ["csr_matrix", "csr_array", "csc_matrix", "coo_array", "bsr_matrix", "dia_matrix"])
def test_scipys_matrices_come_back(store, tmp_path, kind):
    matrix = getattr(scipy.sparse, kind)(np.eye(2, 5))
    scipy.sparse.save_npz(tmp_path / "in.npz", matrix)
    store.export_model(store.import_model(tmp_path / "in.npz", "m"), tmp_path / "out.npz")
    exported = scipy.sparse.load_npz(tmp_path / "out.npz")
    assert (type(exported), exported.toarray().tolist()) == (type(matrix), np.eye(2, 5).tolist())


def test_files_cut_short_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(9))
    np.savez(tmp_path / "a.npz", np.ones(9))
    for path in (tmp_path / "a.npy", tmp_path / "a.npz"):
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(mstore.FormatError, match="cut short"):
            mstore.open_file(path)


@pytest.mark.parametrize(("save", "cause"), [(np.save, "several arrays"), (np.savez, "several archives")])
def test_a_second_save_into_one_open_file_is_refused(tmp_path, save, cause):
    with (tmp_path / "a").open("wb") as file:
        for value in (1, 2):
            save(part := io.BytesIO(), np.full(3, value))
            file.write(part.getvalue())
    with pytest.raises(mstore.Error, match=cause):
        mstore.open_file(tmp_path / "a")


def test_a_changed_name_is_refused(tmp_path):
    np.savez(path := tmp_path / "a.npz", weight=np.ones(2))
    path.write_bytes(b"height".join(path.read_bytes().rsplit(b"weight", 1)))
    with pytest.raises(mstore.FormatError, match=r"both 'height\.npy' and 'weight\.npy'"):
        mstore.open_file(path)


@pytest.mark.parametrize("descr", ["[('bfloat16', '<u2')]", "'<b2'"])
def test_mxnets_bfloat16(tmp_path, descr):
    array = np.array([1.5, -2], ml_dtypes.bfloat16)
    header = f"{{'descr': {descr},'fortran_order': False,'shape': (2,), }}\n"
    path = write_zip(tmp_path / "m.params", {"arg:w.npy": raw_npy(header, array.tobytes())})
    with pytest.warns(Warning, match="no bfloat16"):
        mstore.convert(path, tmp_path / "out.npz")
    loaded = mstore.load_file(tmp_path / "out.npz")["arg:w"]
    assert (loaded.dtype, loaded.tolist()) == (array.dtype, [1.5, -2])


@pytest.mark.parametrize("kind", ["csr", "row_sparse"])
def test_mxnets_sparse_arrays(tmp_path, kind):
    parts = {"data": np.ones(2, np.float32), "indices": np.array([0, 2])}
    parts |= {"indptr": np.array([0, 1, 2])} if kind == "csr" else {}
    members = {f"w/{name}.npy": npy_bytes(array) for name, array in (parts | {"shape": np.array([2, 3])}).items()}
    members |= {"w/format.npy": raw_npy("{'descr': |s3,,}", kind.encode()), "dense/data.npy": npy_bytes(np.ones(1))}
    tree = mstore.load_file(write_zip(tmp_path / "m.params", members))
    assert list(tree) == ["w", "dense/data"]
    assert (tree["w"].kind, tree["w"].attrs) == (f"mxnet.{kind}", {"shape": [2, 3]})
    assert {k: a.tolist() for k, a in tree["w"].parts.items()} == {k: a.tolist() for k, a in parts.items()}
    mstore.convert(tmp_path / "m.params", tmp_path / "out.npz")
    assert mstore.open_file(tmp_path / "out.npz").id == mstore.open_file(tmp_path / "m.params").id


def test_what_numpy_cannot_hold_is_refused(tmp_path):
    mstore.save_file({"a": np.ones(2, ml_dtypes.float8_e5m2), "b": np.ones(1)}, tmp_path / "m.mstore")
    for name, cause in [("m.npz", "float8_e5m2 tensor 'a'"), ("m.npy", "holds one array")]:
        with pytest.raises(mstore.UnsupportedError, match=cause):
            mstore.convert(tmp_path / "m.mstore", tmp_path / name)


@pytest.mark.long
def test_an_archive_past_four_gibibytes(tmp_path):
    big = np.broadcast_to(np.arange(1024, dtype=np.int32), ((1 << 20) + 1, 1024))
    mstore.save_file({"big": big, "after": np.arange(3)}, tmp_path / "m.mstore", durable=False)
    mstore.convert(tmp_path / "m.mstore", tmp_path / "m.npz")
    with zipfile.ZipFile(tmp_path / "m.npz") as archive:
        assert archive.testzip() is None
    loaded = mstore.load_file(tmp_path / "m.npz")
    assert (loaded["big"][-1, -1], loaded["after"].tolist()) == (1023, [0, 1, 2])
