"""What loading and saving cost in memory, measured in processes of their own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

MIB = 1 << 20

READER = """
import sys, numpy as np, mstore
print(flush=True); input()
trees = [mstore.Store().load(ref) for ref in sys.argv[1:]]
assert all(array.max() == 255 for tree in trees for array in tree.values())
print(flush=True); sys.stdin.read()
"""

SAVER = """
import sys, numpy as np, mstore
def status(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) * 1024
a = np.arange({elements}, dtype=np.uint64).reshape(-1, 4096)
tree = {views}
mstore.Store().save("warm-up", np.ones(1))
before = status("VmRSS")
mstore.Store().save("m", tree)
print(status("VmHWM") - before)
loaded = mstore.Store().load("m")
assert all(np.array_equal(x[::97], y[::97]) for x, y in zip(loaded, tree))
"""

COPIER = """
import numpy as np, mstore
def anonymous():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon")) * 1024
before = anonymous()
loaded = mstore.Store().load("m", mode="copy")
print(anonymous() - before)
kept = {name: array for name, array in loaded.items() if name.startswith("small") or name == "large7"}
del loaded
print(anonymous() - before)
mstore.Store().save("kept", kept)
"""


def noise(size, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def memory(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    return {line.split(":")[0]: int(line.split()[1]) * 1024 for line in lines}


def read_in_processes(*refs):
    """Returns the summed growth in PSS, and the largest growth in anonymous memory."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    readers = [subprocess.Popen([sys.executable, "-c", READER, ref], **pipes) for ref in refs]
    try:
        assert all(reader.stdout.readline() for reader in readers)
        before = [memory(reader.pid) for reader in readers]
        for reader in readers:
            reader.stdin.write(b"\n")
            assert reader.stdout.readline()
        after = [memory(reader.pid) for reader in readers]
    finally:
        for reader in readers:
            reader.communicate()
    growth = [{field: b[field] - a[field] for field in a} for a, b in zip(before, after, strict=True)]
    return sum(g["Pss"] for g in growth), max(g["Anonymous"] for g in growth)


def test_processes_and_fine_tunes_share_one_copy(store, record_property):
    size = 256 * MIB
    base = {f"layer{i}": noise(size // 32, i) for i in range(32)}
    store.save("base", base)
    store.save("first", base | {"layer31": noise(size // 32, 100)})
    store.save("second", base | {"layer0": noise(size // 32, 101)})
    pss, anonymous = read_in_processes(*["base"] * 4)
    tuned_pss, _ = read_in_processes("first", "second")
    record_property("copies", (pss / size, anonymous / size, tuned_pss / size))
    assert 0.9 * size < pss <= 1.1 * size
    assert anonymous < 0.02 * size
    assert tuned_pss <= 1.1 * size


def test_a_small_change_to_a_large_buffer_adds_little_and_loads_without_a_copy(store, record_property):
    flat = noise(256 * MIB, 0)
    store.save("m", {"flat": flat})
    assert store.open("m").locate("flat")[1] % (2 * MIB) == 0
    before = store.usage().disk_bytes
    flat[100 * MIB - 512 : 100 * MIB + 512] ^= 0xFF
    store.save("m", {"flat": flat})
    record_property("added", store.usage().disk_bytes - before)
    assert store.usage().disk_bytes - before <= 4.5 * MIB
    loaded = store.load("m")["flat"]
    assert loaded.flags.c_contiguous
    assert np.array_equal(loaded, flat)
    assert store.open("m").locate("flat") is None
    assert read_in_processes("m")[1] < 2 * MIB


def test_copies_are_separate_and_each_is_freed_when_it_is_dropped(store):
    sizes = {f"{kind}{i}": size for i in range(16) for kind, size in (("large", 3 * MIB + 100), ("small", 100))}
    saved = {name: noise(size, seed) for seed, (name, size) in enumerate(sizes.items())}
    store.save("m", saved)
    with_all, with_few = map(int, subprocess.check_output([sys.executable, "-c", COPIER]).split())
    assert with_all > 40 * MIB and with_few < 16 * MIB
    kept = store.open("kept")
    assert all(np.array_equal(array, saved[name]) for name, array in kept.items())
    assert len({kept.info(name).storage for name in kept}) == len(kept) == 17


SIZES = [pytest.param(1 << 25, id="256MiB"), pytest.param(1 << 28, id="2GiB", marks=pytest.mark.long)]
LAYOUTS = ["[a.T]", "[a[:, ::2]]", "[a[:, ::2], a[:, 1::2]]", "[a.view('>u8')]", "[a[:, :4000], a[0]]"]


@pytest.mark.parametrize("views", LAYOUTS)
@pytest.mark.parametrize("elements", SIZES)
def test_a_save_takes_little_extra_memory_whatever_the_strides(elements, views, record_property):
    script = SAVER.format(elements=elements, views=views)
    extra = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    record_property("extra", extra)
    assert extra < 64 * MIB


def test_a_model_larger_than_memory_opens(store):
    total = int(Path("/proc/meminfo").read_text().split()[1]) * 1024
    piece = np.zeros(256 * MIB, np.uint8)
    piece[-1] = 7
    count = total // piece.nbytes + 2
    if count > 600:
        pytest.skip("hashing more than this machine's memory would take too long")
    with store.writer("m") as writer:
        for i in range(count):
            writer.add(str(i), piece)
    tree = store.load("m")
    assert sum(array.nbytes for array in tree.values()) > total
    assert all((array[0], array[-1]) == (0, 7) for array in tree.values())


def test_importing_mstore_imports_nothing_heavy():
    script = "import sys, mstore; print(*{'numpy', 'torch', 'ml_dtypes', 'transformers', 'jax'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"\n"
