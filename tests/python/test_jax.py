"""`framework="jax"`."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from mapped_memory import Mappings

import mstore

pytestmark = pytest.mark.long


@pytest.fixture
def jax():
    import jax

    return jax


@pytest.mark.parametrize("mode", ["private", "readonly"])
def test_arrays_view_the_store(jax, store, mode):
    kinds = [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int32, np.uint8, np.complex64]
    tree = {str(i): np.arange(7 + i).astype(kind) for i, kind in enumerate(kinds)}
    store.save("m", tree | {"tied": tree["0"], "step": 3})
    loaded = store.load("m", framework="jax", mode=mode)
    assert loaded["tied"] is loaded["0"] and loaded["step"] == 3
    store.remove("m", all=True)
    mappings = Mappings()
    store.gc()
    for name, array in tree.items():
        assert isinstance(loaded[name], jax.Array) and loaded[name].dtype == array.dtype
        assert mappings.place(loaded[name].unsafe_buffer_pointer()) is not None
        np.testing.assert_array_equal(loaded[name], array)
    # A donated buffer must not be written where it lies.
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(loaded["0"]).sum() == 28


def test_views_odd_shapes_and_every_way_in(jax, store, tmp_path):
    flat = np.arange(24, dtype=np.float32)
    tree = {"t": flat.reshape(4, 6).T, "part": flat[3:9], "empty": flat[:0], "scalar": np.array(2, np.float32)}
    store.push(remote := mstore.Remote(tmp_path / "remote"), store.save("m", tree))
    (file,) = store.export_model("m", tmp_path / "m.safetensors")
    for loaded in (
        store.load("m", framework="jax", device="cpu"),
        remote.load("m", framework="jax", device=jax.devices()[0]),
        mstore.Cache(remote, tmp_path / "cache").load("m", framework="jax"),
        pickle.loads(pickle.dumps(store.open("m", framework="jax"))),
        mstore.load_file(file, framework="jax"),
    ):
        for name, array in tree.items():
            assert isinstance(loaded[name], jax.Array) and loaded[name].tolist() == array.tolist()
    assert store.load("m", framework="jax", dtype=jax.numpy.bfloat16)["t"].dtype == jax.numpy.bfloat16
    with pytest.raises(mstore.ArgumentError, match="no device 'cpu:99'"):
        store.load("m", framework="jax", device="cpu:99")


def test_safe_open_gives_what_safetensors_gives(jax, tmp_path):
    import safetensors.numpy

    safetensors.numpy.save_file({"w": np.eye(3, dtype=np.float32)}, path := tmp_path / "m.safetensors")
    with mstore.torch.safe_open(path, "flax") as ours, safetensors.safe_open(path, "flax") as theirs:
        for take in (lambda f: f.get_tensor("w"), lambda f: f.get_slice("w")[1:], lambda f: f.get_tensors()["w"]):
            assert isinstance(take(ours), jax.Array) and take(ours).tolist() == take(theirs).tolist()


def test_narrowing_is_never_silent(jax, store):
    store.save("m", {"ids": np.arange(3), "large": np.array([1 << 40]), "pi": np.array([np.pi])})
    assert store.load("m", framework="jax", select="ids")["ids"].dtype == np.int32
    with pytest.raises(mstore.UnsupportedError, match="jax_enable_x64"):
        store.load("m", framework="jax", select="large")
    with pytest.warns(mstore.LossWarning, match="jax_enable_x64"):
        store.load("m", framework="jax", select="pi")
    with jax.enable_x64(True):
        assert store.load("m", framework="jax")["pi"].tolist() == [np.pi]


def test_jax_arrays_are_saved(jax, store):
    weight = jax.random.normal(jax.random.key(0), (3, 4), jax.numpy.bfloat16)
    version = store.save("m", {"w": weight, "tied": weight})
    loaded = store.load("m", framework="jax")
    assert (loaded["w"] == weight).all() and loaded["w"] is loaded["tied"]
    assert store.save("again", loaded).id == version.id
    with pytest.raises(mstore.UnsupportedError, match="key_data"):
        store.save("m", {"key": jax.random.key(0)})
