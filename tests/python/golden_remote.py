"""The models of tests/golden/format-1/whole-remote, and how it was made. Never change either: start another."""

from datetime import timedelta
from pathlib import Path

import ml_dtypes
import numpy as np
from test_golden import FILES, METADATA, everything, graph
from test_records import golden_tree
from test_remote_format import noise

import mstore

CHUNK = 2 << 20
#: One for each head that a coded chunk is given.
FLOATS = ["float8_e3m4", "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]
DTYPES = [np.dtype(getattr(ml_dtypes, name, name)) for name in [*FLOATS, "int8", "int16", "int32", "int64"]]
STEPS = 5
#: Its catalog shrinks too well to be compressed.
TEXT = "a" * 20_000
NOTES = {"notes.txt": b"".join(b"line %d of a file that shrinks\n" % i for i in range(100))}


def bits(seed: str, dtype: np.dtype, count: int) -> np.ndarray:
    """Small values of either sign, as unsigned integers."""
    bell = noise(seed, 4 * count, "i1").reshape(4, count).sum(0)
    return (bell // 8 if dtype.kind == "i" else bell / 64).astype(dtype).view(f"u{dtype.itemsize}")


def weights(step: int) -> dict[str, np.ndarray]:
    """The last step goes back by one, so that some chunks are deltas on each other."""
    step = STEPS - 2 if step == STEPS else step
    tree = {}
    for dtype in DTYPES:
        # Only so many floats are put in several groups.
        drifting = bits(f"drift {dtype}", dtype, 512 if dtype.kind == "i" else 4096)
        edited = bits(f"edit {dtype}", dtype, 1024 // dtype.itemsize)
        for each in range(step):
            drifting += noise(f"step {each}", drifting.size, "u1") % 2
            edited[each::100] ^= 1
        pruned = bits(f"pruned {dtype}", dtype, 600) * (noise("mask", 600, "u1") < 12)
        tree |= {
            f"{role} {dtype}": x.view(dtype) for role, x in [("drift", drifting), ("edit", edited), ("pruned", pruned)]
        }
    # Its chunks are zeros, twice the same, and a short one of zeros.
    tree["long"] = np.repeat(np.array([0, 5, 5, 0], "i4"), CHUNK // 4)[: 3 * CHUNK // 4 + 99]
    tree["far apart"] = np.zeros(9000, "i2")
    tree["far apart"][[0, 700 * step, -1]] = 3
    # A storage that is no whole number of its first tensor's elements.
    odd = np.append(bits("odd", np.dtype("f4"), 300).view("u1"), np.uint8([1, 2, 3]))
    return tree | {"odd head": odd[:-3].view("f4"), "odd tail": odd[-4:], "noise": noise("noise", 300, "u1")}


def tuned() -> dict[str, np.ndarray]:
    return weights(4) | {"drift float32": (weights(4)["drift float32"].view("u4") + 1).view("f4")}


def survivor() -> dict[str, np.ndarray]:
    return {"kept": noise("kept", 500, "u1")}


def write(store: mstore.Store, folder: Path) -> None:
    remote = mstore.Remote(folder)

    def push(name, tree, base=False, **attachments):
        store.push(remote, store.save(name, tree, **attachments), base=base)

    for step in range(1, STEPS + 1):
        push("org/run", weights(step), None, metadata={"step": step}, files=NOTES)
        remote.promote("org/run", "live", keep=2)
    push("org/run", "removed, so that the counter is above the newest")
    push("gone", [noise("gone", 300, "u1")])
    remote.remove("org/run:v6")
    remote.prune("org/run", keep=1)
    remote.remove("gone", all=True)
    remote.gc(grace=timedelta(0))

    push("repacked", survivor() | {"dead": noise("dead", 2000, "u1")})
    push("repacked", survivor())
    remote.remove("repacked:v1")
    remote.gc()

    push("tuned", tuned(), "org/run:v4")
    push("größe", everything(), metadata=METADATA, files=FILES, graph=graph())
    push("records", golden_tree())
    for _ in range(2):
        push("text", TEXT)
    remote.tag("text:v1", "first")
