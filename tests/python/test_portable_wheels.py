"""The two wheels that tools/dist makes for other systems, on old and new Pythons, and on the libraries of RHEL 8."""

import platform
import sys
import zipfile

import pytest
from installing import ROOT, commit_working_tree, do_main_job, new_environment, only, run, set_up

BUILD = ROOT / "build"
PLATFORM = f"manylinux_2_28_{platform.machine()}"

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("portable")]


@pytest.fixture(autouse=True)
def _no_preloading(monkeypatch):
    """tools/check preloads a library of this system's."""
    monkeypatch.delenv("LD_PRELOAD", raising=False)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    clone = commit_working_tree(tmp_path_factory.mktemp("clone"))
    # To keep the toolchain.
    (clone / "build").symlink_to(BUILD)
    run(clone / "tools/dist", "-Dwerror=true", PYTHON="")
    return clone / "dist"


def installed_for(version, dist, folder):
    set_up(f"install_conda_python {version}")
    wheel = only(dist, "*-cp310-*.whl" if version == "3.10" else "*-abi3-*.whl")
    return new_environment(folder, "--only-binary=:all:", wheel, python=BUILD / f"python-{version}/bin/python")


def old_loader(*folders):
    """Starts a program with glibc 2.28, and no library of this system."""
    set_up("create_conda build/cpp-runtime libstdcxx libgcc libzlib")
    glibc = only(BUILD / "glibc-2.28", "ld-2.28.so")
    search = ":".join(map(str, [glibc.parent, BUILD / "cpp-runtime/lib", *folders]))
    return [glibc, "--inhibit-cache", "--library-path", search]


def test_there_are_two_wheels(dist):
    tags = {wheel.stem.split("-", 2)[2] for wheel in dist.glob("*.whl")}
    assert tags == {f"cp310-cp310-{PLATFORM}", f"cp311-abi3-{PLATFORM}"}


@pytest.mark.parametrize("version", ["3.12", "3.13", "3.14"])
def test_a_newer_python_does_the_main_job(dist, version, tmp_path, s3):
    do_main_job(installed_for(version, dist, tmp_path), s3)


@pytest.mark.parametrize("version", ["3.10", "3.11"])
def test_the_libraries_of_rhel_8_do_the_main_job(dist, version, tmp_path, s3):
    set_up("create_conda build/libcurl-7.61 libcurl=7.61")
    python, loader = installed_for(version, dist, tmp_path), old_loader(BUILD / "libcurl-7.61/lib")
    versions = "import ctypes, os; f = ctypes.CDLL('libcurl.so.4').curl_version; f.restype = ctypes.c_char_p\n"
    versions += "print(os.confstr('CS_GNU_LIBC_VERSION'), f().decode())"
    assert run(*loader, python, "-I", "-c", versions).startswith("glibc 2.28 libcurl/7.61")
    do_main_job(python, s3, loader)


def test_without_libcurl_only_a_server_is_out_of_reach(dist, tmp_path, s3):
    python, loader = installed_for("3.11", dist, tmp_path), old_loader()
    do_main_job(python, tmp_path / "remote", loader)
    command = [*loader, python.with_name("mstore"), "--remote", s3, "ls"]
    assert "dnf install libcurl" in run(*command, status=1)


def test_the_stable_abi_passes_the_tests_of_the_binding(dist, tmp_path):
    with zipfile.ZipFile(only(dist, "*-abi3-*.whl")) as wheel:
        wheel.extractall(tmp_path / "site")
    environment = {"PYTHONPATH": tmp_path / "site", "cwd": ROOT}
    module = run(sys.executable, "-c", "import mstore._mstore as m; print(m.__file__)", **environment)
    assert module.strip() == str(tmp_path / "site/mstore/_mstore.abi3.so")
    files = [f"tests/python/test_{name}.py" for name in ("trees", "torch", "records", "graph", "exit", "mistakes")]
    run(sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'tests'}", *files, **environment)
