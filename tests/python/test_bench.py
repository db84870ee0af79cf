"""The benchmarks still run, at a toy size. No figure is judged here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).resolve().parents[2] / "tools/benchmarks/run.py"
SLOW = [pytest.param(suite, marks=pytest.mark.long) for suite in ("weights", "spark")]


@pytest.mark.parametrize("suite", ["upkeep", "scale", "quantize", *SLOW])
def test_a_suite_gives_samples_for_both_sides(suite, tmp_path):
    command = [sys.executable, RUN, suite, "--runs=1", "--scratch", tmp_path, "--json", tmp_path / "rows.json"]
    subprocess.run(command, env=os.environ | {"MSTORE_BENCH_SCALE": "0.01"}, check=True)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert rows and all(row["mstore"] and row["peer"] for row in rows)
