"""What is released must stay. A line of public_declarations.txt may be added, or be extended at its end by a field,
an enumerator or a parameter with a default, but never be lost. An extended line also needs a new soname."""

import subprocess
from pathlib import Path

import pytest
from cpp_declarations import Headers

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def declarations():
    return Headers(ROOT / "include").declarations


def test_the_declarations_are_the_released_ones(declarations):
    pinned = Path(__file__).with_name("public_declarations.txt").read_text().splitlines()
    assert sorted(map(str, declarations)) == pinned


def test_the_library_exports_what_the_headers_declare(declarations, build_dir):
    exported = subprocess.check_output(["nm", "-Dj", "--defined-only", build_dir / "src/libmstore.so"], text=True)
    declared = {declaration.symbol for declaration in declarations} - {None}
    assert len(declared) > 100 and declared - set(exported.split()) == set()
