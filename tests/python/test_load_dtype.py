"""`load(dtype=)`. torch's own conversion decides."""

import ml_dtypes
import numpy as np
import pytest
import torch

import mstore

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def telling_values(dtype):
    """Every 16-bit pattern; for the wider ones, both sides of every value half way between two of those."""
    patterns = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16)
    if dtype.itemsize == 2:
        return patterns.view(dtype)
    bits = torch.cat([patterns.view(narrow).float() for narrow in FLOATS[:2]]).view(torch.int32)
    halves = patterns.view(torch.float16).float()
    between = ((halves[:-1] + halves[1:]) / 2).view(torch.int32)
    steps = [bits + step for step in (0, 0x1000, 0x7FFF, 0x8000, 0x8001)] + [between + step for step in (-1, 0, 1)]
    return torch.cat(steps).view(torch.float32).to(dtype)


@pytest.mark.parametrize("stored", FLOATS)
def test_values_are_rounded_as_torch_rounds_them(store, stored):
    values = telling_values(stored)
    store.save("m", values)
    for dtype in FLOATS:
        loaded, expected = store.load("m", dtype=dtype), values.to(dtype)
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(loaded.signbit()[~loaded.isnan()], expected.signbit()[~expected.isnan()])


def test_ties_stay_and_other_tensors_are_left(store):
    weight = torch.nn.Parameter(torch.rand(3, 4))
    left = {
        "ids": torch.arange(3),
        "fp8": torch.ones(2).to(torch.float8_e4m3fn),
        "c": torch.ones(1, dtype=torch.cfloat),
    }
    tree = {"w": weight, "in": [(weight,)], "t": weight.data.T[1:], "equal": weight.data.clone(), "lr": 0.1}
    store.save(
        "m", tree | left | {"empty": torch.ones(0, 2), "scalar": torch.tensor(2.0), "q": mstore.quantize(weight)}
    )
    loaded = store.load("m", dtype="bfloat16")
    assert loaded["w"] is loaded["in"][0][0] and loaded["w"].requires_grad and loaded["lr"] == 0.1
    assert loaded["equal"].data_ptr() != loaded["w"].data_ptr()
    assert torch.equal(loaded["t"], weight.T[1:].bfloat16())
    assert {loaded[name].dtype for name in ("w", "empty", "scalar")} == {torch.bfloat16}
    assert [loaded[name].dtype for name in left] == [tensor.dtype for tensor in left.values()]
    np.testing.assert_array_equal(mstore.dequantize(loaded["q"]), mstore.dequantize(mstore.quantize(weight)))


def test_a_tensor_of_that_dtype_stays_mapped(store):
    store.save("m", {"same": np.ones(9999, np.float16), "other": np.ones(9999)})
    loaded = store.load("m", dtype=np.float16, mode="readonly")
    assert (loaded["same"].flags.writeable, loaded["other"].flags.writeable) == (False, True)


@pytest.mark.parametrize("spelling", ["bfloat16", torch.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_every_place_takes_every_spelling(store, tmp_path, spelling):
    store.push(remote := mstore.Remote(tmp_path / "remote"), store.save("m", {"w": np.arange(3.0)}))
    (file,) = store.export_model("m", tmp_path / "m.safetensors")
    trees = [place.load("m", dtype=spelling) for place in (store, remote, mstore.Cache(remote, tmp_path / "cache"))]
    for tree in *trees, mstore.load_file(file, dtype=spelling, mode="copy"):
        assert (tree["w"].dtype, tree["w"].tolist()) == (ml_dtypes.bfloat16, [0, 1, 2])


@pytest.mark.parametrize("dtype", ["bf16", torch.int8, np.complex64, "float8_e4m3fn", 16])
def test_other_dtypes_are_refused(store, dtype):
    with pytest.raises(mstore.ArgumentError, match="bfloat16"):
        store.load("absent", dtype=dtype)
