"""A direct save stores what an ordinary one does, and leaves it out of the page cache."""

import mmap
from pathlib import Path

import numpy as np
import pytest
from page_cache import cached_bytes, is_in_memory

import mstore

MIB = 1 << 20
#: The kernel reads ahead from a segment's header and table.
SLACK = MIB // 2


def noise(size, seed, lead=0):
    """It starts `lead` bytes into a page."""
    array = np.frombuffer(mmap.mmap(-1, lead + size), np.uint8)[lead:]
    array[:] = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    return array


@pytest.fixture
def tree():
    large, odd = noise(5 * MIB + 7, 1), noise(3 * MIB + 1, 2, lead=64)
    tree = {"large": large, "norm": noise(3072, 3), "odd": odd, "equal": odd.copy(), "strided": noise(MIB, 4)[::2]}
    return tree | {f"small.{i}": noise(3072, 10 + i) for i in range(800)} | {"zeros": np.zeros(3 * MIB, np.uint8)}


def assert_uncached(store):
    if is_in_memory(store):
        pytest.skip("the temporary folder is not on a disk")
    assert cached_bytes(store) < SLACK


def assert_holds(store, tree):
    np.testing.assert_equal(store.load("m", verify=True), tree)
    assert store.verify().ok


def by_writer(store, tree, direct, **_):
    with store.writer("m", direct=direct) as writer:
        for name, tensor in tree.items():
            writer.add(name, tensor)


def by_derive(store, tree, direct, **_):
    store.derive(store.save("m", {}), tensors=tree, direct=direct)


def by_checkpointer(store, tree, direct, **_):
    with mstore.Checkpointer(store, "m", direct=direct) as saver:
        saver.save(tree)


def by_command(store, tree, direct, cli, file):
    cli("--store", store.path, "import", file, "m", *["--direct"] * direct)


def by_derive_command(store, tree, direct, cli, file):
    store.save("m", {})
    cli("--store", store.path, "derive", "m", "--tensors", file, *["--direct"] * direct)


ROUTES = {
    "save": lambda store, tree, direct, **_: store.save("m", tree, direct=direct),
    "writer": by_writer,
    "derive": by_derive,
    "import": lambda store, tree, direct, file, **_: store.import_model(file, "m", direct=direct),
    "checkpointer": by_checkpointer,
    "command": by_command,
    "derive command": by_derive_command,
}


@pytest.mark.parametrize("route", ROUTES)
def test_it_stores_the_same_and_caches_nothing(store, tree, route, cli, tmp_path):
    ordinary, file = mstore.Store(tmp_path / "ordinary"), tmp_path / "m.mstore"
    mstore.save_file(tree, file, durable=False)
    ROUTES[route](ordinary, tree, False, cli=cli, file=file)
    ROUTES[route](store, tree, True, cli=cli, file=file)
    assert cached_bytes(ordinary) > 10 * MIB
    assert_uncached(store)
    ours, theirs = store.resolve("m"), ordinary.resolve("m")
    assert (ours.id, ours.bytes_added) == (theirs.id, theirs.bytes_added)
    assert_holds(store, tree)


def test_old_chunks_are_compared_without_being_cached(store, tree):
    store.save("m", tree, direct=True)
    tree["large"][3 * MIB] += 1
    tree["small.400"][0] += 1
    assert store.save("m", tree, direct=True).bytes_added == 2 * MIB + 3072
    assert_uncached(store)
    assert_holds(store, tree)


def test_what_others_have_cached_stays_so(store, tree):
    store.save("m", tree)
    before = cached_bytes(store)
    assert store.save("m", tree, direct=True).bytes_added == 0
    assert cached_bytes(store) >= before


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(("name", "length"), [("large", 2 * MIB), ("small.400", 3072)])
def test_only_the_damaged_one_of_neighbouring_chunks_is_stored_again(store, tree, direct, name, length):
    store.save("m", tree, direct=direct)
    path, offset, _ = store.open("m").locate(name)
    with Path(path).open("r+b") as segment:
        segment.seek(offset + 9)
        segment.write(bytes([tree[name][9] ^ 1]))
    assert store.save("m", tree, direct=direct).bytes_added == length
    assert_holds(store, tree)


@pytest.mark.parametrize("lead", [0, 8])
def test_a_segment_may_end_anywhere_in_a_page_or_a_block(store, lead):
    # A header and a table of about 200 bytes bring these across each boundary.
    sizes = [end - short for end in (4096, 2 * MIB) for short in range(120, 200, 8)] + [1, 2 * MIB, 4 * MIB]
    for seed, size in enumerate(sizes):
        tree = {"w": noise(size, seed, lead)}
        np.testing.assert_equal(store.load(store.save("m", tree, direct=True)), tree)
    assert store.verify().ok
