"""Remotes are what schema/remote.md says, and the one in tests/golden must be read for ever. Never rewrite it."""

import hashlib
import shutil
from datetime import timedelta
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import reference_remote

import mstore

GOLDEN = Path(__file__).resolve().parents[1] / "golden/format-1/remote"
SEALS = {
    1: "sha256:92743538c94aa8d1294b02e1e1a61a208fd1c7115fa4048321c27732aceb37ff",
    2: "sha256:b141bbb682b62ffae47f07b0a75affa74cc2d9fcff5dced7ebfdb38fdd154a5b",
}
FILES = {"notes.txt": b"".join(b"line %d of a file that shrinks\n" % i for i in range(100))}


def noise(seed: str, count: int, dtype: str) -> np.ndarray:
    """No release of NumPy can change it."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(count * np.dtype(dtype).itemsize), dtype)


def weights(step: int) -> dict[str, np.ndarray]:
    """Between them, two steps need every coding."""
    dense = (noise("dense", 4096, "i4") / 2**36).astype("f4").view("u4") + noise("drift", 4096, "u1") * np.uint32(step)
    few = (noise("few", 1000, "i2") / 2**20).astype(ml_dtypes.bfloat16).view("u2")
    few[: 3 * step] ^= 1
    return {
        "dense": dense.view("f4"),
        "few": few.view(ml_dtypes.bfloat16),
        "pruned": (noise("pruned", 2000, "i2") / 2**15 * (noise("mask", 2000, "u1") < 20)).astype("f2"),
        "noise": noise("noise", 300, "u1"),
        "long": np.concatenate([np.zeros(2 << 20, "i1"), np.ones(5, "i1")]) if step < 3 else np.zeros(0, "i1"),
    }


def push_steps(store: mstore.Store, remote: Path, steps: range, **options: Any) -> None:
    for step in steps:
        store.save("m", weights(step), metadata={"step": step}, files=FILES, tags=["first"] * (step == 1))
        store.push(remote, "m:first" if step == 1 else "m", **options)


def read_step(remote: reference_remote.Remote, step: int) -> reference_remote.Version:
    version = remote.read("m", step)
    assert {name: data for name, (_, _, data) in version.model.tree.items()} == as_bytes(weights(step))
    assert (version.model.metadata, version.model.files) == ({"step": step}, FILES)
    return version


def as_bytes(tensors: dict[str, np.ndarray]) -> dict[str, bytes]:
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def codings_in(versions: list[reference_remote.Version]) -> set[int]:
    """0 stands for raw."""
    pieces = [piece for version in versions for route in version.routes for piece in route]
    return {piece.read()[0] if piece.form != reference_remote.RAW else 0 for piece in pieces}


def test_the_reference_reads_the_golden_remote() -> None:
    remote = reference_remote.Remote(GOLDEN)
    assert (remote.numbers("m"), remote.tags("m")) == ([1, 2], {"first": 1})
    versions = {step: read_step(remote, step) for step in SEALS}
    assert {step: version.seal for step, version in versions.items()} == SEALS
    assert codings_in(list(versions.values())) == set(range(6))


def test_the_golden_remote_can_be_pulled_pushed_to_and_collected(store, tmp_path) -> None:
    folder = shutil.copytree(GOLDEN, tmp_path / "remote")
    remote = mstore.Remote(folder)
    assert remote.verify().ok
    assert remote.resolve("m:first").number == 1
    for step in (2, 1):
        store.pull(remote, f"m@{SEALS[step]}")
        assert as_bytes(store.load(f"m:v{step}")) == as_bytes(weights(step))
        assert store.seal(f"m:v{step}") == SEALS[step]

    push_steps(store, folder, range(3, 4))
    remote.remove("m:v2")
    remote.gc(grace=timedelta(0))
    assert max(len(route) for route in read_step(reference_remote.Remote(folder), 3).routes) > 1


@pytest.mark.parametrize(
    ("options", "codings"), [({}, {0, 1, 2, 3, 4, 5}), ({"base": False}, {0, 1, 2, 3}), ({"compress": False}, {0})]
)
def test_the_reference_reads_what_is_pushed(store, tmp_path, options, codings) -> None:
    push_steps(store, tmp_path / "remote", range(1, 4), **options)
    remote = reference_remote.Remote(tmp_path / "remote")
    assert (remote.numbers("m"), remote.tags("m")) == ([1, 2, 3], {"first": 1})
    versions = [read_step(remote, step) for step in (1, 2, 3)]
    assert [version.seal for version in versions] == [store.seal(f"m:v{step}") for step in (1, 2, 3)]
    assert codings_in(versions) == codings
    assert {piece for version in versions for route in version.routes for piece in route} <= remote.indexed()


@pytest.mark.long
def test_a_long_history_keeps_to_the_bounds_on_routes_before_and_after_gc(store, tmp_path) -> None:
    folder = tmp_path / "remote"
    push_steps(store, folder, range(1, 71))

    def check(steps: list[int]) -> None:
        remote = reference_remote.Remote(folder)
        for step in steps:
            routes = read_step(remote, step).routes
            moved = sum(piece.length for route in routes for piece in route)
            assert moved <= 1.48 * sum(route[-1].raw_length for route in routes)

    check([*range(3, 64, 6), *range(64, 71)])
    mstore.Remote(folder).prune("m", keep=2)
    assert mstore.Remote(folder).gc(grace=timedelta(0)).freed_bytes > 0
    check([1, 69, 70])


def test_the_reference_reads_the_models_of_the_golden_store(store, tmp_path) -> None:
    source = mstore.Store(shutil.copytree(GOLDEN.parent / "store", tmp_path / "source"))
    source.push(tmp_path / "remote", source.names(), all=True)
    remote = reference_remote.Remote(tmp_path / "remote")
    assert sorted(remote.histories) == source.names()
    for name in source.names():
        for version in source.log(name):
            found = remote.read(name, version.number)
            assert (found.model.stored_id, found.seal) == (version.id, source.seal(version))
            assert found.created / 1e9 == pytest.approx(version.created.timestamp(), abs=1e-5)
