"""Runs every snippet of the manual, and follows its links. snippets.py says how a page is run."""

import re
import shutil
import subprocess

import pytest
from snippets import ROOT, Runner, parse

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
PAGES += [*sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("schema/*.md"))]

# Files that a page takes its reader to have, and cannot make: their names there, and where they come from.
GIVEN = {"lenet.bigdl": "tests/python/bigdl/float.bigdl"}


def run_page(page, scratch, build_dir):
    with Runner(parse(page), scratch, build_dir) as runner:
        for name, source in GIVEN.items():
            shutil.copy(ROOT / source, runner.folder / name)
        runner.run()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in page.read_text()], ids=lambda page: str(page.relative_to(ROOT))
)
def test_every_snippet_runs(page, tmp_path, build_dir):
    run_page(page, tmp_path, build_dir)
    # A checkout is read-only.
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("```py\npass\n```", "no way to run"),
        ("```\nls\n```", "no way to run"),
        ("- item\n  ```sh\n  false\n  ```", "indented"),
        ("```python\nx = 1\n```\n```python\nassert x == 2\n```", "page.md:4 failed"),
        ("```python\nprint(12)  # 1\n```", "other output"),
        ("```perl\ndie;\n```", "failed"),
        ("```sh\nfalse | cat\ntrue\n```", "failed"),
        ("```sh\nfalse && true\ntrue\n```", "two lines"),
        ("```sh\ntools/check\nexit 0\n```", "failed"),
        ("```sh\nls /\n```", "stay in its folder"),
        ("```console\n$ echo one; echo two\none\n```", "other output"),
        ("```console\n$ echo one; false\no...\n```", "failed"),
        ("```cpp\nint main() { return 1; }\n```", r"(?s)failed.*printed:\s*$"),
        ("```meson\nproject('other')\n```", "not what the example says"),
    ],
)
def test_a_wrong_page_fails(text, complaint, tmp_path, build_dir):
    (page := tmp_path / "page.md").write_text(text + "\n")
    with pytest.raises(AssertionError, match=complaint):
        run_page(page, tmp_path, build_dir)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """Pairs of a file and an anchor, which may be empty."""
    targets = re.findall(r"\]\(([^):]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [
        ((page.parent / path).resolve() if path else page, anchor)
        for path, _, anchor in (target.partition("#") for target in targets)
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_lead_somewhere():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_manual_can_be_read_in_one_sitting():
    words = {page.name: len(page.read_text().split()) for page in ROOT.glob("docs/*.md")}
    assert sum(words.values()) <= 18_000, words


def test_the_readme_links_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {target for target, _ in links(README)}
