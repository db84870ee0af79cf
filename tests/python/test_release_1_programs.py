"""What was written against release 1 works with today's build: its own tests, taken from the history, and its C++."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from cpp_declarations import Headers
from release_1_differences import DIFFERENCES, LEFT_OUT, MOVED
from test_release_1 import RELEASE_1

ROOT = Path(__file__).resolve().parents[2]
SKIPPED = ""

pytestmark = pytest.mark.long


@pytest.fixture
def tree(tmp_path):
    """Release 1's files."""
    done = subprocess.run(["git", "-C", ROOT, "archive", RELEASE_1], capture_output=True, check=False)
    if done.returncode != 0 and os.environ.get("CI") != "true":
        pytest.skip(f"the history of this checkout has no commit {RELEASE_1}")
    assert done.returncode == 0, done.stderr
    subprocess.run(["tar", "-x", "--one-top-level=release-1"], input=done.stdout, cwd=tmp_path, check=True)
    return tmp_path / "release-1"


@pytest.fixture
def tests(tree, build_dir, monkeypatch):
    """Its tests, with today's product in place of its own."""
    for folder in "include", "tools/cli":
        shutil.rmtree(tree / folder)
        (tree / folder).symlink_to(ROOT / folder)
    shutil.rmtree(tree / "bindings")
    monkeypatch.setenv("MSTORE_BUILD", str(build_dir.resolve()))
    monkeypatch.setenv("PERL5LIB", str(build_dir.resolve() / "bindings/perl/lib"))
    for name, path in ("MSTORE_FIXTURES", "../shared/fixtures"), ("MSTORE_MXNET_PYTHON", "build/mxnet-venv/bin/python"):
        monkeypatch.setenv(name, os.environ.get(name, str(ROOT / path)))
    for file, edits in MOVED.items():
        edit(tree / "tests" / file, edits)
    return tree / "tests"


def edit(path, edits):
    text = path.read_text()
    for old, new in edits.items():
        assert old in text, f"{path.name} has no {old!r}"
        text = text.replace(old, new)
    path.write_text(text)


def run_pytest(tests, *arguments):
    """What each test failed with, or None, or `SKIPPED`, by its name from tests/ on."""
    report = tests / "report.xml"
    left_out = [f"--deselect=tests/{name}" if "::" in name else f"--ignore=tests/{name}" for name in LEFT_OUT]
    command = [sys.executable, "-m", "pytest", "--tb=short", f"--basetemp={tests / 'tmp'}", f"--junitxml={report}"]
    done = subprocess.run([*command, *left_out, *arguments], cwd=tests.parent, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"python/{case.get('classname').rpartition('.')[2]}.py::{case.get('name')}"
        fault = "".join(part.text for part in case if part.tag in ("failure", "error")) or None
        outcomes[name] = fault if case.find("skipped") is None else SKIPPED
    return outcomes


def run_prove(tests, *names):
    runs = {name: subprocess.run(["prove", tests / name], capture_output=True, text=True) for name in names}
    return {name: done.stdout + done.stderr if done.returncode else None for name, done in runs.items()}


def assert_only_the_listed_differ(tests, folder, outcomes, run_again):
    differences = [difference for difference in DIFFERENCES if difference.file.startswith(folder)]
    listed = {name for difference in differences for name in difference.names()}
    unlisted = [f"{name}\n{fault}" for name, fault in outcomes.items() if fault and name not in listed]
    assert not unlisted, "\n\n".join(unlisted)
    assert [name for name in listed if outcomes.get(name) is None] == [], "these no longer differ"

    # A difference must not hide what its test goes on to check.
    for difference in differences:
        edit(tests / difference.file, difference.edits)
    amended = [name for difference in differences if difference.edits for name in difference.names()]
    faults = [f"{name}\n{fault}" for name, fault in run_again(sorted(set(amended))).items() if fault]
    assert not faults, "\n\n".join(faults)


def test_its_python_tests(tests):
    outcomes = run_pytest(tests, "-n2", "--dist=loadgroup")
    assert len(outcomes) > 700
    assert_only_the_listed_differ(
        tests, "python", outcomes, lambda names: run_pytest(tests, *(f"tests/{name}" for name in names))
    )


def test_its_perl_tests(tests):
    names = {f"perl/{path.name}" for path in tests.glob("perl/*.t")} - LEFT_OUT.keys()
    assert len(names) == 7
    assert_only_the_listed_differ(tests, "perl", run_prove(tests, *names), lambda names: run_prove(tests, *names))


def pinned_names(root):
    """For each, its positional parameters and then the others, with their defaults; or a class's bases."""
    names = {}
    for line in (root / "tests/python/public_names.txt").read_text().splitlines():
        name, _, rest = line.partition("(")
        source = "" if name.startswith("class ") else re.sub(r"<[^>]*>", "...", rest)
        given = ast.parse(f"def f({source or ')'}: ...").body[0].args
        parts = ast.unparse(given).split(", ") if source else [rest]
        count = next((i for i, part in enumerate(parts) if part.startswith("*")), len(parts))
        names[name] = [part for part in parts[:count] if part], set(parts[count:]) - {"*"}
    return names


def test_its_python_calls_mean_what_they_meant(tree):
    """test_public_names.py holds the product to today's list."""
    earlier, now = pinned_names(tree), pinned_names(ROOT)
    assert len(earlier) > 100
    for name, (positional, keywords) in earlier.items():
        assert now[name][0][: len(positional)] == positional and now[name][1] >= keywords, name
        assert all("=" in added for added in [*now[name][0][len(positional) :], *now[name][1] - keywords]), name


def test_its_cpp_means_what_it_meant(tree):
    """Fields and enumerators are only appended, and parameters only with defaults, so initialisers and calls stand."""
    earlier, now = (Headers(folder / "include").declarations for folder in (tree, ROOT))
    assert len(earlier) > 200
    assert [str(old) for old in earlier if not any(new.serves_callers_of(old) for new in now)] == []


def test_its_example_builds_unchanged_against_a_library_of_another_soname(tree, build_dir, store, tmp_path):
    """Structs have grown, so a program that was linked with release 1 must not be given this library."""
    major = re.search(r"version: '(\d+)\.", (tree / "meson.build").read_text())[1]
    assert "soversion" not in (tree / "src/meson.build").read_text()
    library, program = build_dir.resolve() / "src", tmp_path / "mlp"
    flags = ["-std=c++20", "-Wall", "-Werror", f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lmstore"]
    subprocess.check_call([os.environ.get("CXX", "c++"), tree / "examples/mlp/mlp.cpp", "-o", program, *flags])
    [soname] = re.findall(r"\[(libmstore.*)\]", subprocess.check_output(["readelf", "-d", program], text=True))
    assert soname != f"libmstore.so.{major}"

    weights = np.float32([[1, -1], [2, 1], [0, 3]]), np.float32([[1, 2], [3, 4], [5, 6]]).T
    store.save("mlp", {"layers": [{"weight": weight, "bias": np.ones(len(weight), "f4")} for weight in weights]})
    assert subprocess.check_output([program, store.path, "mlp", "1", "4"], text=True).split() == ["87", "107"]
