"""Runs the snippets of the manual, and follows its links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("schema/*.md"))]


def snippets(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [p for p in PAGES if snippets(p, "(?:python|perl)")], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, build_dir):
    """A page's Python runs first, then its Perl, then the shell blocks that start by choosing a store."""
    shell = [
        block
        for block in re.findall(r"^```sh\n(.*?)^```$", page.read_text(), re.M | re.S)
        if block.startswith("export MSTORE_DIR")
    ]
    scripts = [
        ([sys.executable], snippets(page, "python")),
        (["perl"], snippets(page, "perl")),
        (["bash", "-e"], "".join(shell)),
    ]
    environment = os.environ | {"PERL5LIB": str(build_dir / "bindings/perl/lib")}
    for interpreter, script in scripts:
        (path := tmp_path / "snippets").write_text(script)
        done = subprocess.run(
            [*interpreter, path], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not (page.parent / link).exists()] == []
    assert {page.name for page in ROOT.glob("docs/*.md")} <= {
        Path(link).name for page, link in links if page == PAGES[0]
    }
