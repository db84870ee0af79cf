"""Runs mxnet_oracle.py in MXNet's own environment, against the mstore package under test."""

import os
import subprocess
from pathlib import Path

import pytest

import mstore

HERE = Path(__file__).resolve().parent


@pytest.fixture
def run_with_mxnet(tmp_path):
    python = os.environ.get("MSTORE_MXNET_PYTHON", HERE.parents[1] / "build" / "mxnet-venv" / "bin" / "python")
    # Only the package: its neighbours would shadow the old NumPy.
    (tmp_path / "path").mkdir()
    (tmp_path / "path" / "mstore").symlink_to(Path(mstore.__file__).parent)

    def run(selection, **variables):
        command = [python, "-m", "pytest", "-q", "--noconftest", "-c", os.devnull, "-p", "no:cacheprovider"]
        command += ["--tb=short", "--disable-warnings"]
        command += ["--basetemp", tmp_path / "runs", "-k", selection, HERE / "mxnet_oracle.py"]
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "path"), "OMP_NUM_THREADS": "1"} | variables
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def test_mxnet_agrees_on_its_own_models(run_with_mxnet):
    run_with_mxnet("not public")


def test_mxnet_agrees_on_public_files(run_with_mxnet, fixtures):
    run_with_mxnet("public", MXNET_FIXTURES=str(fixtures / "mxnet"))
