import json
import os
import subprocess
from pathlib import Path

import pytest

import mstore

ROOT = Path(__file__).resolve().parents[2]


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that take minutes")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: takes minutes, and runs only with --long")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if "long" in item.keywords])
        items[:] = [item for item in items if "long" not in item.keywords]


@pytest.fixture(autouse=True)
def _default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MSTORE_DIR", str(tmp_path / "store"))


@pytest.fixture
def store():
    return mstore.Store()


@pytest.fixture
def cli():
    """Runs the command on the `store` fixture's store, and checks its exit status."""

    def run(*arguments, status=0):
        done = subprocess.run(["mstore", *map(str, arguments)], capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        return json.loads(done.stdout) if "--json" in arguments and done.stdout else done

    return run


@pytest.fixture(scope="session")
def fixtures():
    """Public files written by other tools. They are not part of the project."""
    folder = Path(os.environ.get("MSTORE_FIXTURES", ROOT.parent / "shared" / "fixtures"))
    if not folder.is_dir():
        pytest.skip("no folder of public model files; set MSTORE_FIXTURES")
    return folder


@pytest.fixture(scope="session")
def build_dir():
    """The Meson build with the library, the Perl module and the C++ tests."""
    return Path(os.environ.get("MSTORE_BUILD", ROOT / "build" / "release"))
