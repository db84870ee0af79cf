import contextlib
import gc
import json
import os
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import backends
import pytest
import servers
from packaging.version import Version

import mstore

ROOT = Path(__file__).resolve().parents[2]


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that take minutes")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: takes minutes, and runs only with --long")
    config.addinivalue_line("markers", "needs(library=release): is skipped with an older release of that library")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        for library, release in mark.kwargs.items():
            if Version(installed := metadata.version(library)) < Version(release):
                pytest.skip(f"needs {library} {release}, not {installed}")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the frameworks makes a million lasting objects, which each full collection would visit again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if "long" in item.keywords])
        items[:] = [item for item in items if "long" not in item.keywords]


@pytest.fixture(autouse=True)
def _default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MSTORE_DIR", str(tmp_path / "store"))


@pytest.fixture(scope="session", autouse=True)
def _no_cloud():
    """Keeps every test from the user's keys and from real services: a bucket's server refuses to connect."""
    with pytest.MonkeyPatch.context() as patch, servers.closed_port() as url:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in servers.isolation(url).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def minio():
    """In memory where there is room, since its syncs would take most of the time."""
    memory = Path("/dev/shm")
    with servers.MinIO(memory if shutil.disk_usage(memory).free > 4 << 30 else None) as server:
        yield server


@pytest.fixture
def s3(minio, monkeypatch):
    """A fresh s3:// location, with the environment set for it."""
    for name, value in minio.environment().items():
        monkeypatch.setenv(name, value)
    return minio.fresh_location()


@pytest.fixture
def proxy(s3, minio, monkeypatch):
    """A `servers.FaultProxy` through which the `s3` fixture's location is reached."""
    with servers.FaultProxy(minio.url) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def served_folder(tmp_path):
    """A `servers.ServedFolder`: push to its `path`, and read from its `url`."""
    with servers.ServedFolder(tmp_path / "served") as server:
        yield server


@pytest.fixture
def serve():
    """Starts a `servers.Server` for a function, or for replies of which the last is repeated."""
    with contextlib.ExitStack() as stack:

        def start(*replies, tls=None):
            def answer(request):
                reply = replies[min(request.number, len(replies) - 1)]
                return reply(request) if callable(reply) else reply

            return stack.enter_context(servers.Server(answer, tls))

        yield start


@pytest.fixture
def setenv(monkeypatch):
    """Sets variables, and unsets those given as None."""

    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.delenv(name, raising=False)
            if value is not None:
                monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture
def open_backend(build_dir, tmp_path):
    with contextlib.ExitStack() as stack:
        driver = build_dir / "tests/cpp/backend_driver"
        yield lambda location: stack.enter_context(contextlib.closing(backends.Backend(driver, location, tmp_path)))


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


@pytest.fixture
def run_example(monkeypatch, capfd):
    """Gives what a script of examples/ prints. It runs in this process, which has its slow imports already."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [str(ROOT / "examples" / name), *arguments])
        runpy.run_path(sys.argv[0], run_name="__main__")
        return capfd.readouterr().out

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
