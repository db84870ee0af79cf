"""Old kernels, FUSE, other users and other numbers of CPUs, each in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from page_cache import cached_bytes, is_in_memory

import mstore

MIB = 1 << 20
SIZE = 16 * MIB

PRELUDE = """
import ctypes, os, sys, numpy as np, mstore
def counted(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(None), name).value
def resident():
    total, ours = 0, False
    for line in open("/proc/self/smaps"):
        if not line.split()[0].endswith(":"):
            ours = sys.argv[1] in line
        elif ours and line.startswith("Rss:"):
            total += int(line.split()[1]) << 10
    return total
def become_nobody(may_read_pagemap):
    import mstore._leaves  # The package may lie where that user cannot read.
    os.setgid(65534)
    os.setuid(65534)
    ctypes.CDLL(None).prctl(4, may_read_pagemap, 0, 0, 0)  # PR_SET_DUMPABLE
    assert os.access("/proc/self/pagemap", os.R_OK) == may_read_pagemap
"""

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "other_host.so"
    source = Path(__file__).parent / "hosts/other_host.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


@pytest.fixture
def run(shim, tmp_path):
    """Runs code in the temporary folder, and returns the numbers that it prints."""

    def run_on(host, code, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "MSTORE_THREADS"}
        environment = inherited | {"LD_PRELOAD": str(shim), "OTHER_HOST": host} | variables
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), tmp_path]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return [int(word) for word in done.stdout.split()]

    return run_on


@pytest.fixture
def models(store, tmp_path):
    tree = {"w": np.arange(SIZE // 4, dtype=np.uint32)}
    store.save("m", tree)
    mstore.save_file(tree, tmp_path / "m.mstore")
    mstore.convert(tmp_path / "m.mstore", tmp_path / "m.safetensors")


OPENERS = pytest.mark.parametrize(
    "opener",
    ["mstore.Store().open('m', mode={!r})", "mstore.open_file('m.safetensors', mode={!r})"],
    ids=["store", "file"],
)


@OPENERS
@pytest.mark.usefixtures("models")
def test_prefetch_maps_every_page_on_an_old_kernel(run, opener):
    before, after = run(
        "linux-4.18", f"m = {opener.format('private')}; print(resident()); m.prefetch(); print(resident())"
    )
    assert before < SIZE / 2
    assert after >= SIZE


@pytest.mark.usefixtures("models")
def test_a_file_cut_short_is_no_signal_on_an_old_kernel(run):
    code = """
    model = mstore.open_file("m.mstore")
    print(len(model.verify().damaged))
    os.truncate("m.mstore", (9 << 20) + 5)
    model.prefetch()
    print(len(model.verify().damaged))
    """
    assert run("linux-4.18", code) == [0, 1]


@pytest.mark.usefixtures("models")
def test_every_mode_reads_where_files_cannot_be_shared(run, tmp_path):
    # Its table is large enough to be mapped.
    mstore.save_file({"w": np.arange(3)} | {f"layer.{i}": np.full(2, i) for i in range(3000)}, tmp_path / "many.mstore")
    code = """
    for mode in "readonly", "private", "copy":
        names = "m.mstore", "m.safetensors", "many.mstore"
        opened = [mstore.open_file(name, mode=mode, verify=True) for name in names]
        for model in [*opened, mstore.Store().open("m", mode=mode, verify=True)]:
            assert np.array_equal(model["w"], np.arange(model["w"].size))
            assert model["w"].flags.writeable == (mode != "readonly")
    print(counted("shared_mappings"))
    """
    assert run("fuse-direct-io", code) == [0]
    assert run("this", code)[0] > 0


@OPENERS
@pytest.mark.parametrize("mode", ["private", "readonly"])
@pytest.mark.parametrize(
    ("host", "change_user"),
    [
        pytest.param("linux-4.18", "", id="old-kernel"),
        pytest.param("this", "become_nobody(True)", id="other-user", marks=needs_root),
        pytest.param("this", "become_nobody(False)", id="no-pagemap", marks=needs_root),
    ],
)
@pytest.mark.usefixtures("models")
def test_evict_needs_neither_rights_nor_a_new_kernel(run, opener, mode, host, change_user):
    code = f"""
    model = {opener.format(mode)}
    {change_user}
    weights = model["w"]
    expected = np.arange(weights.size)
    assert np.array_equal(weights, expected)
    print(resident())
    model.evict()
    print(resident())
    assert np.array_equal(weights, expected)
    if weights.flags.writeable:
        for array in weights, expected:
            array[::100_003] = array[-1] = 7
    model.evict()
    print(resident())
    assert np.array_equal(weights, expected)
    """
    used, evicted, written = run(host, code)
    assert used >= SIZE
    assert evicted < MIB
    assert written < MIB or (change_user == "become_nobody(False)" and mode == "private")


@pytest.mark.usefixtures("models")
def test_evict_risks_no_write_where_the_kernel_can_page_out(run):
    if tuple(map(int, os.uname().release.split(".")[:2])) < (5, 4):
        pytest.skip("this kernel cannot page out")
    code = """
    model = mstore.Store().open("m")
    model["w"].sum()
    before = counted("discards")
    model.evict()
    print(counted("discards") - before)
    """
    assert run("this", code) == [0]
    assert run("linux-4.18", code)[0] > 0


@pytest.mark.parametrize("host", ["no-direct", "huge-sectors"])
def test_a_direct_save_that_is_refused_still_leaves_the_cache_alone(run, store, host):
    tree = {"w": np.arange(SIZE // 4 + 1, dtype=np.uint32)}
    code = f"""
        tree = {{"w": np.arange({SIZE // 4 + 1}, dtype=np.uint32)}}
        for _ in range(2):
            print(mstore.Store().save("m", tree, direct=True).bytes_added)
        print(counted("refusals"))
    """
    first, again, refusals = run(host, code)
    assert (first, again) == (tree["w"].nbytes, 0) and refusals > 0
    assert cached_bytes(store) < MIB or is_in_memory(store)
    np.testing.assert_array_equal(store.load("m", verify=True)["w"], tree["w"])


COUNT_THREADS = """
model = mstore.open_file("m.mstore")
before = counted("threads_started")
model.verify()
print(1 + counted("threads_started") - before)
"""


@pytest.mark.usefixtures("models")
def test_threads_follow_the_affinity_mask_unless_a_number_is_set(run):
    pinned = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])" + COUNT_THREADS
    assert run("this", pinned) == [1]
    assert run("this", pinned, MSTORE_THREADS="") == [1]
    assert run("this", pinned, MSTORE_THREADS="5") == [5]
    assert run("this", COUNT_THREADS, MSTORE_THREADS="1") == [1]


@pytest.mark.usefixtures("models")
def test_threads_are_counted_among_thousands_of_cpus(run):
    if run("this", COUNT_THREADS) == [1]:
        pytest.skip("a quota may allow only one CPU here")
    assert run("4096-cpus", COUNT_THREADS) in ([2], [3])


@pytest.mark.parametrize("setting", ["0", "-1", "two", "2 ", "1.5", "4097", "9" * 30])
def test_a_malformed_number_of_threads_is_refused(setting, monkeypatch, tmp_path):
    mstore.save_file({"w": np.ones(3)}, tmp_path / "m.mstore")
    monkeypatch.setenv("MSTORE_THREADS", setting)
    with pytest.raises(mstore.ArgumentError, match=f"MSTORE_THREADS is '{setting}'; set it to a whole number"):
        mstore.open_file(tmp_path / "m.mstore")
