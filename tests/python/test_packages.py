"""A wheel built with this system's compiler, the sdist and a Git URL, each used from outside the tree."""

import email
import re
import sys
import tarfile
import zipfile

import pytest
from installing import ROOT, commit_working_tree, do_main_job, new_environment, only, run

import mstore

# As tools/check builds, so that ccache has the core already.
CACHED = "-Dwerror=true"

pytestmark = pytest.mark.xdist_group("packages")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    return commit_working_tree(tmp_path_factory.mktemp("clone"))


@pytest.fixture(scope="module")
def dist(clone):
    run(clone / "tools/dist", CACHED, PYTHON=sys.executable)
    assert len(list((clone / "dist").iterdir())) == 2
    return clone / "dist"


def test_the_wheel_does_the_main_job(dist, tmp_path, s3):
    do_main_job(new_environment(tmp_path, only(dist, "*.whl")), s3)


FROM_SOURCE = ["--no-cache-dir", "-Cbuild-dir=build/wheel", f"-Csetup-args={CACHED}"]


@pytest.mark.long
def test_the_sdist_does_the_main_job(dist, tmp_path, s3):
    do_main_job(new_environment(tmp_path, *FROM_SOURCE, only(dist, "*.tar.gz")), s3)


@pytest.mark.long
def test_a_git_url_does_the_main_job(clone, tmp_path, s3):
    do_main_job(new_environment(tmp_path, *FROM_SOURCE, f"git+{clone.as_uri()}"), s3)


def test_the_sdist_holds_the_commit_and_nothing_else(clone, dist):
    with tarfile.open(dist / f"mstore-{mstore.__version__}.tar.gz") as sdist:
        names = {name.split("/", 1)[1] for name in sdist.getnames()}
    assert names == {"PKG-INFO", *run("git", "-C", clone, "ls-files", "-z").split("\0")[:-1]}


@pytest.fixture(scope="module")
def unpacked(dist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with zipfile.ZipFile(only(dist, "*-manylinux*.whl")) as wheel:
        wheel.extractall(folder)
    return folder


def test_the_wheel_holds_nothing_stray(unpacked):
    stem = f"mstore-{mstore.__version__}"
    package = ROOT / "bindings/python"
    expected = {str(path.relative_to(package)) for path in package.glob("mstore/**/*.py")}
    expected |= {"mstore/py.typed", "mstore/_swig.py", f"mstore/{only(unpacked, '_mstore.*.so').name}"}
    data = ["scripts/mstore", "data/share/man/man1/mstore.1", "data/share/bash-completion/completions/mstore"]
    expected |= {f"{stem}.data/{name}" for name in data}
    records = ["METADATA", "RECORD", "WHEEL", "licenses/LICENSE", "licenses/LICENSE.bundled"]
    expected |= {f"{stem}.dist-info/{name}" for name in records}
    assert {str(path.relative_to(unpacked)) for path in unpacked.rglob("*") if path.is_file()} == expected


def test_the_wheel_states_its_licence_and_needs(unpacked):
    metadata = email.message_from_bytes(only(unpacked, "METADATA").read_bytes())
    assert (metadata["License-Expression"], metadata["Requires-Python"]) == ("Apache-2.0", ">=3.10")
    required = [line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert required == ["numpy>=1.23", "ml_dtypes>=0.4"]
    table = (ROOT / "docs/install.md").read_text().split("| Extra | For |")[1].split("\n\n")[0]
    documented = {extra for row in table.splitlines()[1:] for extra in re.findall(r"`(.+?)`", row.split("|")[1])}
    assert {"onnx", "spark", "torch", "transformers"} <= set(metadata.get_all("Provides-Extra")) == documented


@pytest.mark.parametrize("name", ["scripts/mstore", "_mstore.*.so"])
def test_the_wheel_needs_only_the_c_and_cpp_runtimes(unpacked, name):
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", run("readelf", "--dynamic", only(unpacked, name)))
    assert (
        {"libc"} <= {name for name in needed if not name.startswith("ld-")} <= {"libc", "libm", "libgcc_s", "libstdc++"}
    )


def test_the_module_shows_only_its_entry_point(unpacked):
    assert run("nm", "-Dj", "--defined-only", only(unpacked, "_mstore.*.so")).split() == ["PyInit__mstore"]
