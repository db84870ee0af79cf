"""The oldest releases that pyproject.toml allows. Other files' tests run on them, against the package under test."""

import json
import re
from pathlib import Path

import pytest
from installing import ROOT, run

import mstore

HERE = Path(__file__).resolve().parent
#: For each environment, pytest's arguments. `needs` marks the tests for which its libraries are too old.
SUITES = {
    "oldest-1": [
        "-pautocast_by_device",
        *("test_torch.py", "test_torch_attach.py", "test_torch_leaves.py", "test_gpu.py"),
        "test_trees.py::test_every_dtype_keeps_its_bits",
        *("test_transformers.py", "test_transformers_loading.py", "test_transformers_saving.py"),
        *("test_transformers_export.py", "test_format_torch.py", "test_format_onnx.py"),
        *("test_onnx_session.py", "-k", "not minilm and not names_taken_from_one_node"),
        "test_lightning.py::test_the_best_checkpoint_is_validated_and_loaded",
        "test_lightning.py::test_removals_do_not_overtake_the_saves_of_async_checkpoint_io",
        "test_spark.py::test_a_module_trains_on_private_gradients_and_the_drivers_is_untouched[True]",
    ],
    "oldest-2": [
        *("--long", "test_jax.py", "test_transformers_adapters.py"),
        "test_diffusers.py::test_pipelines_are_mapped_and_share_their_common_components",
        "test_sentence_transformers.py::test_a_plain_model_options_and_refusals",
        "test_torch_attach.py::test_fsdp2_gets_its_shards",
        "test_trainer.py::test_a_killed_run_resumes_bit_for_bit[within an epoch]",
        "test_trainer.py::test_a_checkpoint_is_served_and_exported_as_a_model",
        "test_distributed.py::test_ranks_may_hold_different_keys",
        "test_distributed_loading.py::test_a_load_that_rounds_says_so[store]",
    ],
}
REFUSALS = """
from mstore.transformers import *
for statement in "import mstore.distributed", "from mstore.transformers import Trainer":
    try:
        exec(statement)
    except ImportError as error:
        print(error)
"""


def releases(lines, operator):
    """Each library's major and minor number."""
    found = (re.match(rf"([\w-]+){operator}(\d+)\.?(\d*)", line) for line in lines)
    return {(match[1], int(match[2]), int(match[3] or 0)) for match in found if match}


def test_each_extra_is_tested_on_the_oldest_releases_that_it_allows():
    # Python 3.10 has no tomllib.
    section = re.search(r"^dependencies = .*?^\[tool", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)
    pinned = [releases((ROOT / f"tools/needs/{name}.pip").read_text().splitlines(), "==") for name in SUITES]
    for needs in map(json.loads, re.findall(r"(?<!dynamic) = (\[.*?\])", section[0], re.DOTALL)):
        bounds = releases(needs, ">=")
        assert len(bounds) == len(needs), "each needs a lower bound"
        assert any(bounds <= pins for pins in pinned), needs


@pytest.fixture
def run_in(tmp_path):
    package = Path(mstore.__file__).parent
    if not [*package.glob("_mstore.abi3.so"), *package.glob("_mstore.cpython-311-*.so")]:
        pytest.skip("the old releases are installed for Python 3.11, which cannot import this build")
    # Only the package: its neighbours would shadow the old releases.
    (tmp_path / "path").mkdir()
    (tmp_path / "path" / "mstore").symlink_to(package)

    # ONNX Runtime 1.22 copies lent weights as it starts. malloc would keep that memory once it is freed.
    environment = {"PYTHONPATH": tmp_path / "path", "OMP_NUM_THREADS": 1, "MALLOC_MMAP_THRESHOLD_": 1 << 20}
    return lambda name, *arguments: run(ROOT / "build" / name / "bin/python", *arguments, cwd=HERE, **environment)


@pytest.mark.long
@pytest.mark.parametrize("name", SUITES)
def test_the_suite_passes_on_them(run_in, tmp_path, capsys, name):
    options = ["-q", "-pno:cacheprovider", "--tb=short", "--disable-warnings", f"--basetemp={tmp_path / 'runs'}"]
    report = run_in(name, "-m", "pytest", *options, *SUITES[name])
    with capsys.disabled():
        print(f"\n{name}:", *re.findall(r"SKIPPED.*|\d+ passed.*", report), sep="\n  ")


@pytest.mark.long
def test_what_needs_a_later_release_says_which(run_in):
    assert run_in("oldest-1", "-c", REFUSALS).splitlines() == [
        "mstore.distributed needs torch 2.7 or later, not 2.3.0; upgrade torch",
        "mstore's Trainer needs transformers 5.3 or later, not 5.0.0; upgrade transformers",
    ]
