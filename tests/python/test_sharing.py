"""Tied, compacted and equal; and what views cost."""

import numpy as np
import pytest
import torch

import mstore

MIB = 1 << 20
MODES = ["private", "copy"]


def noise(size, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_tied_names_are_stored_once_and_load_as_one_object(store, make):
    weight = make(1000)
    version = store.save("m", {"embedding": weight, "head": weight[:]})
    tree, model = store.load("m"), store.open("m")
    assert version.bytes_added == weight.nbytes
    assert tree["embedding"] is tree["head"]
    assert model["embedding"] is model["head"]
    assert [model.info(name).tied_to for name in model] == [None, "embedding"]


def test_empty_tensors_never_tie(store):
    empty = np.zeros(0)
    assert store.open(store.save("m", {"a": empty, "b": empty})).info("b").tied_to is None


@pytest.mark.parametrize("mode", MODES)
def test_the_halves_of_a_buffer_stay_one_storage(store, mode):
    flat = torch.arange(12.0)
    store.save("m", {"a": flat[:6].view(2, 3), "b": flat[6:].view(3, 2).T})
    a, b = store.load("m", mode=mode).values()
    assert a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    assert (a.untyped_storage().nbytes(), b.storage_offset(), b.stride()) == (48, 6, (1, 2))
    assert torch.equal(b, flat[6:].view(3, 2).T)
    x, y = store.load("m", mode=mode, framework="numpy").values()
    assert x.base is y.base


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [4, 4096, 5000, 2 * MIB, 5 * MIB])
@pytest.mark.parametrize("make", [noise, lambda size: np.zeros(size, np.uint8)])
def test_equal_storages_are_stored_once_and_never_alias(store, mode, size, make):
    data = make(size)
    assert store.save("m", [data.copy() for _ in range(3)]).bytes_added <= size
    model = store.open("m", mode=mode)
    model["0"][:] = 1
    model["2"][:] = 2
    assert np.array_equal(model["1"], data)
    assert (model["0"] == 1).all()
    assert all(np.array_equal(array, data) for array in store.load("m"))


def test_a_storage_that_is_part_of_another_does_not_alias_it(store):
    whole = noise(6 * MIB)
    store.save("m", [whole, whole[2 * MIB :].copy(), whole[2 * MIB : 4 * MIB].copy()])
    for written in range(3):
        arrays = store.load("m")
        arrays[written][:] = 0
        assert [bool(array.any()) for array in arrays] == [i != written for i in range(3)]
        assert all(np.count_nonzero(array) > 0.99 * array.size for i, array in enumerate(arrays) if i != written)


BASE = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
VIEWS = {
    "fortran": np.asfortranarray(BASE),
    "channels last": torch.from_numpy(BASE).contiguous(memory_format=torch.channels_last),
    "stepped": BASE[:, ::2, :, 1::3],
    "reversed": BASE[::-1, :, ::-1],
    "broadcast": np.broadcast_to(BASE[0, :, 0, :1], (4, 3, 7)),
    "big-endian": BASE.astype(">f4")[:, 1:],
    "big-endian complex": (BASE + 2j).astype(">c8"),
    "field": np.array([(1, 2.5), (3, 4.5)], "u1,<f4")["f1"],
    "misaligned": np.frombuffer(b"\0" + BASE.tobytes(), np.float32, offset=1),
    "windows": np.lib.stride_tricks.sliding_window_view(BASE.ravel()[::3], 5),
    "conj": torch.from_numpy(BASE + 2j).conj(),
    "neg": torch.from_numpy(BASE + 2j).conj().imag,
    "memmap-like subclass": BASE.view(np.recarray),
}


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("kind", VIEWS)
def test_any_layout_gives_the_right_values(store, kind, framework):
    view = VIEWS[kind]
    loaded = store.load(store.save("m", {"x": view, "y": view}), framework=framework)
    assert loaded["x"].tolist() == view.tolist()
    assert loaded["x"] is loaded["y"]


def test_a_dense_tensor_keeps_its_strides(store):
    loaded = store.load(store.save("m", {kind: VIEWS[kind] for kind in ("fortran", "channels last")}))
    assert loaded["fortran"].flags.f_contiguous
    assert loaded["channels last"].stride() == VIEWS["channels last"].stride()


def test_a_view_costs_only_itself(store, tmp_path):
    large = np.arange(1_000_000, dtype=np.float32)
    mstore.save_file({"head": large[:1000]}, tmp_path / "m.mstore")
    assert (tmp_path / "m.mstore").stat().st_size < 4700
    matrix = large.reshape(1000, 1000)
    assert store.save("columns", [matrix[:, 3], matrix[:, 500]]).bytes_added == 8000
    assert store.save("broadcast", np.broadcast_to(matrix[:, 7], (10**6, 1000))).bytes_added == 4000


def test_interleaved_views_that_fill_a_range_are_compacted(store):
    flat = np.arange(10)
    model = store.open(store.save("m", {"even": flat[::2], "odd": flat[1::2]}))
    assert model.info("even").compacted
    assert model["odd"].ctypes.data - model["even"].ctypes.data == flat.itemsize


def test_bytes_that_no_tensor_covers_are_not_stored(tmp_path):
    def save(filler):
        matrix = np.full((50, 50), filler, np.uint8)
        matrix[0], matrix[:, 0] = 1, 1
        mstore.save_file([matrix[0], matrix[:, 0]], tmp_path / "m.mstore")
        return (tmp_path / "m.mstore").read_bytes()

    assert save(0xAB) == save(0xCD)
    row, column = mstore.load_file(tmp_path / "m.mstore")
    row[0] = 9
    assert column[0] == 9


def test_a_group_is_padded_to_align_every_dtype(store):
    raw = np.arange(64, dtype=np.uint8)
    tree = {"bytes": raw[3:20], "doubles": raw[8:24].view(np.float64)}
    loaded = store.load(store.save("m", tree), framework="torch")
    assert loaded["doubles"].data_ptr() % 8 == 0
    assert loaded["doubles"].data_ptr() - loaded["bytes"].data_ptr() == 5
    assert loaded["doubles"].tolist() == tree["doubles"].tolist()


def test_a_fixed_tensor_saved_ten_times_is_stored_once(store):
    fixed = noise(64 * MIB)
    versions = [store.save("m", {"fixed": fixed, "changing": noise(1024, step + 1)}) for step in range(10)]
    assert store.usage().disk_bytes < 64.5 * MIB
    store.remove(versions.pop(0))
    store.gc()
    for step, version in enumerate(versions, 2):
        assert np.array_equal(store.load(version)["changing"], noise(1024, step))
    assert np.array_equal(store.load(versions[0], verify=True)["fixed"], fixed)


def random_view(random, buffers):
    view = buffers[random.integers(len(buffers))].view(random.choice(["u1", "i2", "u4", "i8"]))
    start = random.integers(len(view))
    view = view[start : start + random.integers(0, 25)]
    if len(view) % 2 == 0 and random.random() < 0.6:
        view = view.reshape(2, len(view) // 2).transpose(random.permutation(2))
    view = view[tuple(slice(None, None, random.choice([1, 1, 1, 2, -1, -3])) for _ in view.shape)]
    return np.broadcast_to(view, (2, *view.shape)) if random.random() < 0.1 else view


@pytest.mark.parametrize("seed", range(8))
def test_random_views_keep_their_values_their_aliasing_and_their_id(tmp_path, seed):
    random, path = np.random.default_rng(seed), tmp_path / "m.mstore"
    for _ in range(60):
        buffers = [noise(128, random.integers(2)) for _ in range(2)]
        views = [random_view(random, buffers) for _ in range(random.integers(1, 7))]
        saved_id = mstore.save_file({"head": views[0], "rest": [tuple(views[1:])]}, path, durable=False)
        tree = mstore.load_file(path, mode=str(random.choice([*MODES, "readonly"])))
        loaded = [tree["head"], *tree["rest"][0]]
        for view, copy in zip(views, loaded, strict=True):
            assert (copy.dtype, copy.shape, copy.tolist()) == (view.dtype, view.shape, view.tolist())
            assert [np.shares_memory(copy, other) for other in loaded] == [np.shares_memory(view, v) for v in views]
        assert mstore.save_file(tree, path, durable=False) == saved_id
