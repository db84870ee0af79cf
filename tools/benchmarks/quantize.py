"""Per-row int8 beside the same formulas in NumPy. Usage: quantize.py SCRATCH"""

import json
import os
import time

import numpy as np

import mstore

RUNS = 7


def numpy_quantize(x):
    high, low = x.max(1), x.min(1)
    scaled = x / np.maximum(abs(high), abs(low)).astype(np.float64)[:, None]
    scaled *= 127
    scaled += 0.5
    return {"values": np.floor(scaled, out=scaled).astype(np.int8), "max": high, "min": low, "sum": x.sum(1)}


def numpy_dequantize(parts):
    restored = parts["values"] / np.float32(127)
    restored *= np.maximum(abs(parts["max"]), abs(parts["min"]))[:, None]
    return restored


def compare(name, ours, theirs, target):
    row = {"name": name, "unit": "ms", "mstore": [], "peer_name": "NumPy", "peer": [], "target": target}
    for _ in range(RUNS):
        for side, work in (("mstore", ours), ("peer", theirs)):
            start = time.perf_counter()
            result = work()
            row[side].append((time.perf_counter() - start) * 1000)
            del result
    return row


def main():
    rows = max(1, int(16384 * float(os.environ.get("MSTORE_BENCH_SCALE", "1"))))
    x = np.random.default_rng(0).standard_normal((rows, 4096), np.float32)
    composite, parts = mstore.quantize(x), numpy_quantize(x)
    for name in ("values", "max", "min"):
        np.testing.assert_array_equal(composite.parts[name], parts[name])
    # NumPy adds pairwise, which is quicker than BigDL's order and rounds differently.
    np.testing.assert_allclose(composite.parts["sum"], parts["sum"], atol=1e-2)
    np.testing.assert_array_equal(mstore.dequantize(composite), numpy_dequantize(parts))
    size = f"{x.nbytes >> 20} MiB"
    results = [
        compare(f"quantize {size}", lambda: mstore.quantize(x), lambda: numpy_quantize(x), 3),
        compare(f"dequantize to {size}", lambda: mstore.dequantize(composite), lambda: numpy_dequantize(parts), None),
    ]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
