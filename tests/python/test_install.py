"""The library, the command and the Perl module, installed by Meson or as a subproject, used from outside the tree."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from installing import ROOT, only, run

INPUT = [1.0, -2.0, 0.5]

pytestmark = pytest.mark.xdist_group("install")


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
    run("meson", "setup", "build", "--force-fallback-for=mstore", "--buildtype=plain", cwd=folder)
    return folder / "build"


def test_a_subproject_configures_without_the_bindings(tmp_path):
    targets = json.loads(run("meson", "introspect", "--targets", configure_as_subproject(tmp_path)))
    kinds = {(target["name"], target["type"]) for target in targets}
    assert {("mlp", "executable"), ("mstore", "shared library")} <= kinds
    assert "shared module" not in {kind for _, kind in kinds}


@pytest.mark.long
def test_the_example_builds_with_a_subproject(store, tmp_path):
    """Each file is compiled alone here, as by default, so it must include what it uses."""
    build = configure_as_subproject(tmp_path)
    run("meson", "compile", "-C", build, "mlp")
    expected = save_perceptron(store)
    output = run(build / "mlp", store.path, "mlp", *INPUT)
    np.testing.assert_allclose(list(map(float, output.split())), expected, rtol=1e-4)
