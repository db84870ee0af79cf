"""The core on arm64, under qemu: its own tests, and bytes that cross between the two kinds of machine."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from installing import ROOT, run

import mstore

BUILD = ROOT / "build/arm64"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
# Not the suites of faults and races, which repeat their work thousands of times.
SUITES = (
    "CodedBytes Coding Deltas Distance Catalogs Collecting Compact Comparing Deriving FileHeader FolderRemote Graph"
)
SUITES += " GraphFiles Inflater Moving Ops Quantize Reading Records Refs TreeEdit Verifying Writing ZerosLike"

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("arm64")]


@pytest.fixture(scope="module", autouse=True)
def _built():
    run(ROOT / "tools/build-arm64")


def command(*arguments):
    return run(*QEMU, BUILD / "tools/cli/mstore", *arguments)


@pytest.mark.parametrize("suite", SUITES.split())
def test_the_cpp_tests_pass(suite):
    tests = [BUILD / "tests/cpp/mstore_tests", f"--gtest_filter={suite}.*:*/{suite}.*"]
    assert "[       OK ]" in run(*QEMU, *tests, MSTORE_LONG_TESTS=0)


def test_what_was_released_opens(tmp_path):
    golden = shutil.copytree(ROOT / "tests/golden/format-1", tmp_path / "golden")
    stores, remotes = list(golden.glob("*/format")), list(golden.glob("*/root"))
    assert stores and remotes
    for option, marks in (("--store", stores), ("--remote", remotes)):
        for mark in marks:
            command(option, mark.parent, "verify")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_deltas_cross_in_both_directions(store, tmp_path, dtype):
    random = np.random.default_rng(0)
    base = random.normal(0, 0.02, 300_000)
    step = np.where(random.random(base.size) < 0.01, base * 1.01, base)
    versions = [values.astype(dtype) for values in (base, step, step + random.normal(0, 0.001, base.size))]
    for values in versions:
        store.save("m", {"w": values})
    here = store.push(tmp_path / "from-here", "m", all=True)
    there = json.loads(command("push", tmp_path / "from-arm", "m", "--all", "--json"))
    assert there["moved_bytes"] == pytest.approx(here.moved_bytes, rel=0.01)
    assert here.moved_bytes_each[1] < versions[1].nbytes / 10

    command("--store", tmp_path / "arm", "pull", tmp_path / "from-here", "m", "--all")
    for place in (mstore.Store(tmp_path / "arm"), mstore.Remote(tmp_path / "from-arm")):
        for number, values in enumerate(versions, 1):
            assert place.load(f"m:v{number}")["w"].tobytes() == values.tobytes()
            assert place.seal(f"m:v{number}") == store.seal(f"m:v{number}")
