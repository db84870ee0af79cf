"""Each way to install mstore, used from outside the tree: Meson, a Meson subproject, a wheel, an sdist and Git."""

import email
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import mstore

ROOT = Path(__file__).resolve().parents[2]
INPUT = [1.0, -2.0, 0.5]
# As tools/check builds, so that ccache has the core already.
CACHED = "-Dwerror=true"

pytestmark = pytest.mark.xdist_group("install")


def run(*command, status=0, cwd=None, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, cwd=cwd, env=environment
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def only(folder, name):
    [found] = folder.rglob(name)
    return found


def save_perceptron(store):
    """Returns what it makes of INPUT."""
    random = np.random.default_rng(0)
    first, second, *biases = (random.standard_normal(shape, np.float32) for shape in [(8, 3), (8, 2), 8, 2])
    store.save("mlp", {"layers": [{"weight": first, "bias": biases[0]}, {"weight": second.T, "bias": biases[1]}]})
    return second.T @ np.maximum(first @ INPUT + biases[0], 0) + biases[1]


def example_in(folder):
    return Path(shutil.copytree(ROOT / "examples" / "mlp", folder / "mlp"))


@pytest.fixture(scope="module")
def installed(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("meson", "install", "-C", build_dir, "--no-rebuild", "--destdir", folder)
    return folder


def test_the_example_builds_by_pkg_config_alone(installed, store, tmp_path):
    search = only(installed, "mstore.pc").parent
    flags = run(
        "pkg-config", "--cflags", "--libs", "mstore", PKG_CONFIG_LIBDIR=search, PKG_CONFIG_SYSROOT_DIR=installed
    )
    folder = example_in(tmp_path)
    run(os.environ.get("CXX", "c++"), "-std=c++20", "mlp.cpp", "-o", "mlp", *shlex.split(flags), cwd=folder)

    expected = save_perceptron(store)
    library = {"LD_LIBRARY_PATH": only(installed, "libmstore.so").parent}
    output = run(folder / "mlp", store.path, "mlp", *INPUT, **library)
    np.testing.assert_allclose(list(map(float, output.split())), expected, rtol=1e-4)
    assert "absent" in run(folder / "mlp", store.path, "absent", *INPUT, status=1, **library)


def test_the_command_and_the_perl_module_run_where_they_are_installed(installed, store):
    store.save("m", {"w": np.arange(4.0)})
    assert run(only(installed, "bin/mstore"), "ls").split().count("m") == 1
    script = "print MStore::Store->new->load('m')->{w}"
    assert run("perl", "-MMStore", "-e", script, PERL5LIB=only(installed, "MStore.pm").parent) == "[0 1 2 3]"


def test_internals_are_hidden(installed):
    symbols = run("nm", "-DCj", "--defined-only", only(installed, "libmstore.so")).splitlines()
    headers = "".join(path.read_text() for path in only(installed, "include/mstore").iterdir())
    names = {re.sub(r"^(typeinfo( name)?|vtable) for ", "", symbol) for symbol in symbols}
    assert all(name.startswith("mstore::") for name in names)
    exported = {re.match(r"mstore::(\w+)", name)[1] for name in names}
    assert {"Store", "save_file"} <= exported <= set(re.findall(r"\w+", headers))
    assert not re.search(r"#include .(boost|flatbuffers|sqlite|nlohmann|xxhash)", headers)


def configure_as_subproject(tmp_path):
    folder = example_in(tmp_path)
    (folder / "subprojects").mkdir()
    (folder / "subprojects" / "mstore").symlink_to(ROOT)
    run("meson", "setup", "build", "--force-fallback-for=mstore", "--buildtype=plain", "--unity=on", cwd=folder)
    return folder / "build"


def test_a_subproject_configures_without_the_bindings(tmp_path):
    targets = json.loads(run("meson", "introspect", "--targets", configure_as_subproject(tmp_path)))
    kinds = {(target["name"], target["type"]) for target in targets}
    assert {("mlp", "executable"), ("mstore", "shared library")} <= kinds
    assert "shared module" not in {kind for _, kind in kinds}


@pytest.mark.long
def test_the_example_builds_with_a_subproject(store, tmp_path):
    build = configure_as_subproject(tmp_path)
    run("meson", "compile", "-C", build, "mlp")
    expected = save_perceptron(store)
    output = run(build / "mlp", store.path, "mlp", *INPUT)
    np.testing.assert_allclose(list(map(float, output.split())), expected, rtol=1e-4)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository whose one commit is the working tree."""
    folder = tmp_path_factory.mktemp("clone")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, f"--work-tree={ROOT}", "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=The working tree")
    run(*git, "reset", "--hard")
    return folder


@pytest.fixture(scope="module")
def dist(clone):
    run(clone / "tools/dist", CACHED, PYTHON=sys.executable)
    assert len(list((clone / "dist").iterdir())) == 2
    return clone / "dist"


def check_in_a_new_environment(folder, *requirement):
    python = folder / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    run(*pip, "install", "--no-compile", *requirement, PYTHONPATH="", TMPDIR=folder, CCACHE_BASEDIR=folder)
    packages = json.loads(run(*pip, "list", "--format=json", PYTHONPATH=""))
    assert {package["name"].replace("-", "_") for package in packages} == {"mstore", "numpy", "ml_dtypes"}
    run(python, "-I", "-Werror", Path(__file__).with_name("main_job.py"), cwd=folder, PATH="")


def test_the_wheel_does_the_main_job(dist, tmp_path):
    check_in_a_new_environment(tmp_path, only(dist, "*.whl"))


FROM_SOURCE = ["--no-cache-dir", "-Cbuild-dir=build/wheel", f"-Csetup-args={CACHED}"]


@pytest.mark.long
def test_the_sdist_does_the_main_job(dist, tmp_path):
    check_in_a_new_environment(tmp_path, *FROM_SOURCE, only(dist, "*.tar.gz"))


@pytest.mark.long
def test_a_git_url_does_the_main_job(clone, tmp_path):
    check_in_a_new_environment(tmp_path, *FROM_SOURCE, f"git+{clone.as_uri()}")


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
