"""Hosts upgrade at different times, so release 1 must load, verify, save into and collect what today's code leaves.

A feature that writes to a store adds one function with `@fills`.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from store_visitor import contents, fingerprint

import mstore

RELEASE_1 = "b9fccd5"
HERE = Path(__file__).resolve().parent
MIB = 1 << 20
FILLERS = []


def fills(function):
    """It takes the store and a scratch folder, and yields refs with the fingerprints of the trees they must give."""
    FILLERS.append(function)
    return function


def noise(size, seed):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@fills
def saves(store, scratch):
    flat = noise(5 * MIB, 1)
    tree = {"flat": flat, "tied": flat, "view": flat[8:72].reshape(8, 8).T, "zeros": np.zeros(3 * MIB, np.uint8)}
    tree |= {"equal": [np.arange(9), np.arange(9)], "empty": np.ones(0), "plain": (1, 2.5, "x", b"y", None)}
    graph = mstore.Graph([mstore.GraphNode("null", "flat")], [(0, 0)])
    yield store.save("saved", tree, metadata={"step": 1}, files={"a/b.txt": b"c"}, graph=graph).ref, fingerprint(tree)
    flat[3 * MIB] += 1
    yield store.save("saved", tree).ref, fingerprint(tree)


@fills
def direct_saves(store, scratch):
    tree = {"large": noise(5 * MIB + 7, 40), "small": noise(99, 41)}
    yield store.save("direct", tree, direct=True).ref, fingerprint(tree)


@fills
def derives(store, scratch):
    kept, head = noise(MIB, 2), noise(999, 3)
    store.save("base", {"kept": kept, "head": noise(999, 4), "deleted": noise(99, 5)}, files={"note": b"base"})
    store.derive("base", "derived", tensors={"head": head, "added": head[:9]}, delete="deleted", metadata={"by": 1})
    yield "derived", fingerprint({"kept": kept, "head": head, "added": head[:9]})


@fills
def tags(store, scratch):
    for number in range(3):
        store.save("tagged", [np.full(9, number)], tags=["moved", f"own{number}"])
    store.tag("tagged:v1", "moved")
    store.untag("tagged", "own1")
    yield "tagged:moved", fingerprint([np.full(9, 0)])
    yield "tagged:own2", fingerprint([np.full(9, 2)])


@fills
def a_writer(store, scratch):
    tree = {"large": noise(3 * MIB, 6), "small": noise(9, 7)}
    with store.writer("streamed") as writer:
        for name, tensor in tree.items():
            writer.add(name, tensor)
    yield "streamed", fingerprint(tree)


@fills
def a_history_past_the_segment_budget(store, scratch):
    tree = {f"t{i}": noise(100 if i % 2 else 5000, 100 + i) for i in range(200)}
    store.save("long", tree)
    for step, place in enumerate(np.random.default_rng(8).integers(0, len(tree), 300)):
        name = f"t{place}"
        tree[name] = noise(tree[name].size, 1000 + step)
        version = store.derive("long", tensors={name: tree[name]}) if step % 2 else store.save("long", tree)
        if step % 50 == 49:
            yield version.ref, fingerprint(tree)


@fills
def copies(store, scratch):
    source, trees = mstore.Store(scratch / "source"), [[noise(3 * MIB, 9), noise(99, 10 + i)] for i in range(4)]
    versions = [source.save("copied", tree, tags=f"tag{i}") for i, tree in enumerate(trees)]
    for i in (1, 3, 0, 2):
        source.copy(versions[i], store)
        yield f"copied:tag{i}", fingerprint(trees[i])


@fills
def a_collection(store, scratch):
    kept = noise(MIB, 20)
    old = store.save("repacked", [noise(4 * MIB, 21), kept])
    store.save("repacked", [kept])
    store.remove(old)
    assert store.gc().repacked_segments > 0
    yield "repacked", fingerprint([kept])


@fills
def pulls(store, scratch):
    source, remote = mstore.Store(scratch / "pusher"), scratch / "remote"
    weights = np.random.default_rng(30).standard_normal(MIB, np.float32)
    trees = [{"coded": weights + np.float32(i * 1e-4), "kept": noise(MIB, 31)} for i in range(4)]
    for tree in trees:
        source.push(remote, source.save("pulled", tree))
    # Out of order, and with a gap in the numbers.
    for number in (4, 1, 2):
        store.pull(remote, f"pulled:v{number}", verify=True)
        yield f"pulled:v{number}", fingerprint(trees[number - 1])


@fills
def checkpoints(store, scratch):
    tree, remote = {"frozen": noise(3 * MIB, 50), "trained": noise(MIB, 51)}, scratch / "backup"
    # The second resumes from the remote, with a gap in its numbers.
    for host in mstore.Store(scratch / "first host"), store:
        with mstore.Checkpointer(host, "checkpointed", keep=1, remote=remote) as saver:
            saver.latest()
            for _ in range(2):
                tree["trained"] += 1
                saver.save(tree, tags="last")
    yield "checkpointed:v4", fingerprint(tree)


@fills
def promotions(store, scratch):
    for number in range(4):
        store.promote(store.save("promoted", [np.full(9, number)]), "live")
    store.rollback("promoted", "live")
    yield "promoted:live", fingerprint([np.full(9, 2)])
    yield "promoted:live~2", fingerprint([np.full(9, 0)])


@fills
def a_seal(store, scratch):
    tree = [noise(3 * MIB, 32)]
    yield f"sealed@{store.seal(store.save('sealed', tree))}", fingerprint(tree)


@fills
def a_checkout(store, scratch):
    tree = {"w": noise(999, 33)}
    store.checkout(store.save("checked-out", tree))
    yield "checked-out", fingerprint(tree)


@fills
def many_ranks(store, scratch):
    from gloo_ranks import on_ranks
    from test_distributed import save_in_shards

    tree = {name: noise(5_000_000, 34 + i).reshape(-1, 1000) for i, name in enumerate("ab")}
    on_ranks(3, save_in_shards, store, tree)
    yield "sharded", fingerprint(tree)


@fills
def garbage_for_release_1(store, scratch):
    store.remove(store.save("removed", [noise(MIB, 22)]))
    yield from ()


@pytest.fixture(scope="session")
def release_1():
    """The folder with its Python package."""
    script = HERE.parents[1] / "tools/build-commit"
    done = subprocess.run([script, RELEASE_1], capture_output=True, text=True, check=False)
    if done.returncode == 3 and os.environ.get("CI") != "true":
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())


def visit_by(release_1, store):
    before = contents(store)
    command = [sys.executable, HERE / "store_visitor.py", store.path]
    visit = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(release_1)}))
    assert Path(visit["package"]).is_relative_to(release_1)
    assert visit["before"] == before
    return visit


def test_release_1_uses_a_store_that_we_wrote(release_1, store, tmp_path):
    expected = dict(entry for fill in FILLERS for entry in fill(store, tmp_path))
    before = contents(store)
    visit = visit_by(release_1, store)
    assert visit["freed_bytes"] >= MIB

    for _ in range(2):
        assert store.verify().ok
        after = contents(store)
        assert after == visit["after"] and after.items() > before.items()
        assert {ref: fingerprint(store.load(ref)) for ref in expected} == expected
        store.gc()
    assert store.load(store.derive("visitor", tensors={"ours": np.ones(1)}), verify=True).keys() == {"w", "ours"}


def test_release_1_reaches_the_tensors_in_records_and_keeps_the_records(release_1, store):
    config = argparse.Namespace(mean=np.arange(3), out=Path("/data"), layers={"q"})
    store.save("m", {"config": config, "by key": {(0, 1): np.ones(2)}}, metadata={"out": config.out})
    program = """
import sys, mstore, numpy
store = mstore.Store(sys.argv[1])
print({name: tensor.tolist() for name, tensor in store.open("m").items()}, store.verify().ok)
print(store.save("again", store.load("m"), metadata=store.open("m").metadata).id)
store.derive("m", tensors={"config/mean": numpy.zeros(1)})
store.gc()
"""
    environment = os.environ | {"PYTHONPATH": str(release_1)}
    lines = subprocess.check_output(
        [sys.executable, "-c", program, store.path], env=environment, text=True
    ).splitlines()
    assert lines == ["{'config/mean': [0, 1, 2], 'by key/(0, 1)': [1.0, 1.0]} True", store.resolve("m:v1").id]
    config.mean = np.zeros(1)
    assert (store.load("m")["config"], list(store.load("m")["by key"])) == (config, [(0, 1)])


def test_release_1_uses_a_cache_as_a_store(release_1, store, tmp_path):
    """A cache has a folder of its own, since it evicts whatever that holds."""
    cache = mstore.Cache(tmp_path / "remote", tmp_path / "cache", max_bytes=5 * MIB)
    for seed in range(3):
        tree = [noise(2 * MIB, 40 + seed)]
        store.push(cache.remote, store.save("m", tree))
        cache.load("m")
    assert visit_by(release_1, mstore.Store(cache.path))["before"]
    for ref in "m:v3", "m":
        assert fingerprint(cache.load(ref, verify=True)) == fingerprint(tree)
