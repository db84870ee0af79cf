"""Finds the tests that match some patterns, builds what they need, and runs them."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CPP_TEST = re.compile(r"^TEST(?:_[FP])?\(\s*(\w+),\s*(\w+)\)", re.MULTILINE)
PYTHON_TEST = re.compile(r"^def (test_\w+)", re.MULTILINE)


def matches(patterns: list[str], *texts: object) -> bool:
    return any(pattern.lower() in str(text).lower() for pattern in patterns for text in texts)


def files(glob: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for path in ROOT.glob(glob))


def cpp_tests(patterns: list[str]) -> list[str]:
    """As GoogleTest's filters, which must also find a test that has parameters."""
    found = []
    for file in files("tests/cpp/**/*_test.cpp"):
        names = [f"{suite}.{name}" for suite, name in CPP_TEST.findall(file.read_text())]
        found += [f"{name}:*/{name}/*" for name in names if matches(patterns, file, name)]
    return found


def python_tests(patterns: list[str]) -> list[str]:
    found = []
    for file in files("tests/python/test_*.py"):
        names = [f"{file}::{name}" for name in PYTHON_TEST.findall(file.read_text())]
        found += [str(file)] if matches(patterns, file) else [name for name in names if matches(patterns, name)]
    return found


def link_package(build: Path) -> Path:
    """Makes the package of links to its sources and its built module, so that an edit needs no install."""
    site, built = build / "site", build / "bindings/python"
    sources = ROOT / "bindings/python/mstore"
    targets = {site / "mstore" / file.relative_to(sources): file for file in sources.rglob("*.py")}
    targets |= {site / "mstore" / file.name: file for file in [built / "_swig.py", *built.glob("_mstore*.so")]}
    for stale in set(site.rglob("*.py")) - set(targets):
        stale.unlink()
    for link, target in targets.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(target)
    return site


def main() -> int:
    parser = argparse.ArgumentParser(usage="tools/test [--long] PATTERN...")
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("cores", help=argparse.SUPPRESS)
    parser.add_argument("patterns", nargs="+", metavar="PATTERN", help="part of a test's path or name, in any case")
    parser.add_argument("--long", action="store_true", help="with the tests and rounds that take minutes")
    arguments = parser.parse_args()
    build, patterns = arguments.build, arguments.patterns
    os.chdir(ROOT)

    cpp, python = cpp_tests(patterns), python_tests(patterns)
    perl = [str(file) for file in files("tests/perl/*.t") if matches(patterns, file)]
    commands, targets = [], []
    if cpp:
        targets += ["tests/cpp/mstore_tests"]
        commands += [[str(build / targets[0]), "--gtest_brief=1", "--gtest_filter=" + ":".join(cpp)]]
    if python:
        commands += [["pytest", "-q", *python, *(["--long"] if arguments.long else [])]]
    if perl:
        commands += [["prove", *perl]]
    if not commands:
        parser.error(f"no test's path or name holds {' or '.join(patterns)}")
    if python or perl:
        targets += ["products"]
    if subprocess.call(["ninja", "--quiet", "-C", build, "-j", arguments.cores, *targets]) != 0:
        return 1

    environment = os.environ | {
        "MSTORE_BUILD": str(build),
        "MSTORE_LONG_TESTS": str(int(arguments.long)),
        "OMP_NUM_THREADS": "1",
        "PATH": f"{build}/tools/cli:{os.environ['PATH']}",
        "PERL5LIB": f"{build}/bindings/perl/lib",
        "PYTHONPATH": str(link_package(build)) if python else "",
    }
    return max(subprocess.call(command, env=environment) != 0 for command in commands)


if __name__ == "__main__":
    sys.exit(int(main()))
