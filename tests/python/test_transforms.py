import ml_dtypes
import numpy as np
import psutil
import pytest
import torch

import mstore


def reference(x):
    """BigDL's formulas, as it evaluates them."""
    rows = np.asarray(x, np.float32).reshape(1 if x.ndim == 1 else len(x), -1)
    high, low = rows.max(1), rows.min(1)
    peak = np.maximum(abs(high), abs(low))[:, None]
    with np.errstate(invalid="ignore"):
        values = np.nan_to_num(np.floor(rows.astype(np.float64) / peak * 127 + 0.5)).astype(np.int8)
    parts = {"values": values.reshape(x.shape), "max": high, "min": low, "sum": rows.cumsum(1)[:, -1]}
    return parts, (values.astype(np.float32) / np.float32(127) * peak).reshape(x.shape)


def assert_as_bigdl(x):
    parts, restored = reference(x)
    composite = mstore.quantize(x)
    assert composite.kind == "rowwise_int8"
    assert list(composite.parts) == list(parts)
    for name, expected in parts.items():
        np.testing.assert_array_equal(composite.parts[name], expected, strict=True)
    assert mstore.dequantize(composite).tobytes() == restored.tobytes()


def layout(tree, store):
    with store.open(store.save("layout", tree)) as model:
        infos = [model.info(name) for name in model]
    return {i.name: (i.storage, i.offset, i.strides, i.tied_to, i.compacted) for i in infos}


def test_compact_makes_one_storage_for_each_dtype(store):
    w = np.arange(12, dtype=np.float32).reshape(3, 4)
    tree = {"w": w, "n": np.arange(3), "deep": [w.T[::2], ("text", w)], "none": np.zeros(0), "m": np.array(7)}
    packed = mstore.compact(tree)
    assert packed["deep"][1][0] == "text"
    assert packed["deep"][1][1] is packed["w"]
    assert not np.shares_memory(packed["w"], w)
    np.testing.assert_array_equal(packed["deep"][0], w.T[::2])
    found = layout(packed, store)
    assert {name: found[name][:2] for name in ("w", "deep/0", "n", "m")} == {
        "w": (0, 0),
        "deep/0": (0, 48),
        "n": (1, 0),
        "m": (1, 24),
    }
    assert [name for name, fields in found.items() if not fields[4]] == ["none"]


def test_sizes_that_add_up_are_not_taken_for_compaction(store):
    flat = np.arange(8, dtype=np.float32)
    assert not any(fields[4] for fields in layout({"a": flat[:4], "b": flat[4:].copy()}, store).values())


def test_compact_keeps_parameters_on_one_torch_storage():
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    module[1].weight = module[0].weight
    module[0].bias.requires_grad_(False)
    packed = mstore.compact(module.state_dict(keep_vars=True))
    assert packed["0.weight"] is packed["1.weight"]
    assert [p.requires_grad for p in packed.values()] == [True, False, True, True]
    assert {p.untyped_storage().nbytes() for p in packed.values()} == {(9 + 3 + 3) * 4}
    assert all(torch.equal(packed[name], value) for name, value in module.state_dict().items())


def test_compact_copies_long_and_converted_tensors():
    tree = [np.arange(3_000_001, dtype=">i4"), np.arange(5_000_000, dtype=np.int32)[::-2]]
    for packed, original in zip(mstore.compact(tree), tree, strict=True):
        np.testing.assert_array_equal(packed, original)


@pytest.mark.parametrize("transform", [mstore.compact, mstore.zeros_like])
@pytest.mark.parametrize("tree", [{}, [], None, {"lr": 0.1, "steps": [1, 2]}])
def test_trees_without_tensors_come_back_equal(transform, tree):
    assert transform(tree) == tree


def test_zeros_like_keeps_the_layout_and_storages_apart(store):
    w = np.ones((4, 4), np.float32)
    tree = mstore.compact({"a": w, "b": np.ones(3, np.float32), "tied": w})
    tree |= {"t": np.ones((2, 5)).T, "c": np.ones(16), "d": np.ones(16), "empty": np.ones((0, 2))}
    zeros = mstore.zeros_like(tree)
    assert layout(zeros, store) == layout(tree, store)
    assert zeros["tied"] is zeros["a"]
    for name in ("a", "b", "t", "c", "d"):
        assert not zeros[name].any()
        zeros[name][...] = 5
    assert (tree["a"] == 1).all()


def test_zeros_like_costs_no_memory_until_written():
    tree = [np.empty(4 << 20, np.float32) for _ in range(32)]
    before = psutil.Process().memory_info().rss
    zeros = mstore.zeros_like(tree)
    assert psutil.Process().memory_info().rss - before < 16 << 20
    assert zeros[-1][-1] == 0


def test_zeros_like_gives_plain_tensors_and_keeps_sparse_indices():
    zeros = mstore.zeros_like([torch.nn.Parameter(torch.ones(2)), torch.eye(3).to_sparse()])
    assert type(zeros[0]) is torch.Tensor
    assert torch.equal(zeros[1].indices(), torch.eye(3).to_sparse().indices())
    assert not zeros[1].values().any()


def test_halves_round_upwards():
    composite = mstore.quantize(np.array([1, -0.5, 0.5, 0.25, 0, -1], np.float32))
    assert composite.parts["values"].tolist() == [127, -63, 64, 32, 0, -127]
    assert [composite.parts[name].tolist() for name in ("max", "min", "sum")] == [[1], [-1], [0.25]]


def test_every_half_and_its_neighbours_round_as_in_bigdl():
    scales = np.random.default_rng(0).integers(1, 1 << 16, 500) * 2.0 ** np.arange(-140, 85, 0.45).astype(int)[:500]
    halves = (np.arange(-253, 254) * scales[:, None]).astype(np.float32)
    near = [np.nextafter(halves, np.float32(side)) for side in (-np.inf, np.inf)]
    peaks = (254 * scales[:, None]).astype(np.float32)
    for peak in (peaks, np.nextafter(peaks, np.float32(0)), np.nextafter(peaks, np.float32(np.inf))):
        assert_as_bigdl(np.hstack([halves, *near, peak]))


@pytest.mark.parametrize("shape", [(1, 1), (7,), (13, 5), (1001, 3, 2, 257), (3, 300_000)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64, ">f4"])
def test_quantize_matches_the_formulas(shape, dtype):
    x = np.random.default_rng(1).standard_normal(shape, np.float32).astype(dtype)
    assert_as_bigdl(x)
    assert_as_bigdl(x[..., ::-1])


def test_zero_and_empty_rows():
    assert_as_bigdl(np.array([[0, 0], [-0.0, 0], [-2, -1]], np.float32))
    for shape in [(0, 4), (4, 0), (0,)]:
        assert mstore.dequantize(mstore.quantize(np.zeros(shape, np.float32))).shape == shape


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf, 1e300])
def test_values_that_are_not_finite_are_refused(bad):
    x = np.ones((40, 50))
    x[33, 7] = bad
    with pytest.raises(mstore.ArgumentError, match="row 33"):
        mstore.quantize(x)


@pytest.mark.parametrize("bad", [np.ones((2, 2), np.int32), np.array(1.0), [1.0], np.ones(2, np.complex64)])
def test_only_float_tensors_are_quantised(bad):
    with pytest.raises(mstore.ArgumentError):
        mstore.quantize(bad)


def test_malformed_composites_are_refused():
    parts = mstore.quantize(np.ones((3, 2), np.float32)).parts
    for kind, change in [("other", {}), ("rowwise_int8", {"max": parts["max"][:2]}), ("rowwise_int8", {"values": 1})]:
        with pytest.raises(mstore.ArgumentError, match="rowwise_int8"):
            mstore.dequantize(mstore.Composite(kind, parts | change))


def test_a_quantised_tensor_loads_in_place_beside_floats(store):
    w = torch.randn(64, 32)
    store.save("m", {"w": mstore.quantize(w), "b": torch.ones(64)})
    with store.open("m") as model:
        assert model.locate("w/values")[2] == 64 * 32
        assert (mstore.dequantize(model.tree()["w"]) - w).abs().max() <= w.abs().max() / 253


def test_convert_quantises_matrices_and_reports(cli, tmp_path):
    w = np.random.default_rng(2).standard_normal((50, 40), np.float32)
    tree = {"w": w, "head": [w], "b": w[0].copy(), "ids": np.ones((2, 2), np.int64), "q": mstore.quantize(w * 2)}
    source, out = tmp_path / "in.mstore", tmp_path / "out.mstore"
    mstore.save_file(tree, source, {"by": "me"}, files={"config.json": b"{}"})
    report = cli("convert", "--quantize", "--json", source, out)
    [matrix] = report["quantized"]
    error = reference(w)[1].astype(np.float64) - w
    assert (matrix["name"], matrix["bytes_before"], matrix["bytes_after"]) == ("w", 8000, 2600)
    assert report["bytes_before"] - report["bytes_after"] == 5400
    assert report["max_error"] == pytest.approx(abs(error).max())
    assert matrix["relative_error"] == pytest.approx(np.linalg.norm(error) / np.linalg.norm(w), rel=1e-5)
    with mstore.open_file(out) as model:
        assert (model.metadata, dict(model.files)) == ({"by": "me"}, {"config.json": b"{}"})
        assert model.info("head/0/values").tied_to == "w/values"
        np.testing.assert_array_equal(model["w/values"], reference(w)[0]["values"])
        np.testing.assert_array_equal(model["b"], w[0])
    assert "quantised 1 tensor" in cli("convert", "--quantize", source, out).stdout

    same = mstore.convert_quantized(source, tmp_path / "same.mstore")
    assert (tmp_path / "same.mstore").read_bytes() == out.read_bytes()
    assert same.paths == [str(tmp_path / "same.mstore")] and report["paths"] == [str(out)]
    assert same.quantized == [mstore.QuantizedMatrix(**matrix | {"shape": (50, 40)})]
    assert (same.bytes_before, same.bytes_after) == (report["bytes_before"], report["bytes_after"])


def test_convert_names_the_matrix_that_it_cannot_quantise(cli, tmp_path):
    mstore.save_file({"mask": np.full((2, 2), -np.inf)}, tmp_path / "in.mstore")
    done = cli("convert", "--quantize", tmp_path / "in.mstore", tmp_path / "out.mstore", status=1)
    assert "'mask'" in done.stderr
    assert not (tmp_path / "out.mstore").exists()
