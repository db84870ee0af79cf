"""Runs the fenced blocks of a Markdown page, in order, in one folder.

| Fence        | Run as                                                                                    |
| python, perl | One interpreter for the page. A comment after `print(...)` or `say ...;` is what it prints.|
| python mxnet | The same, in MXNet's own environment.                                                     |
| sh           | One Bash for the page, which stops at the first failure.                                  |
| console      | The same Bash: each `$ command`, then all that it prints. `...` stands for any text.      |
| cpp          | A whole program. A comment after `std::cout << ...;` is what it prints.                   |
| meson        | Not run here: it must quote the example that test_install.py builds.                      |
"""

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import mstore

ROOT = Path(__file__).resolve().parents[2]

# The only lines that are not run: they fetch, build, install, test or benchmark the project itself.
PROJECT_COMMANDS = [
    "tools/quickstart",
    "tools/check",
    "tools/bench",
    "tools/fuzz",
    "tools/dist",
    "pytest",
    "apt-get",
    "python3 -m venv",
    "pip install",
    "pip wheel",
    "meson setup",
    "meson compile",
    "meson install",
    "meson test",
    "ldconfig",
]
PROJECT_COMMAND = re.compile(rf"(sudo |\w+=\S+ )*({'|'.join(map(re.escape, PROJECT_COMMANDS))})( |$)")

# After each block, an interpreter prints this line and waits for one.
DONE = "-- end of snippet --"
PYTHON_PAUSE = f"print({DONE!r}, flush=True); input()"
PAUSES = {
    "python": PYTHON_PAUSE,
    "python mxnet": PYTHON_PAUSE,
    "perl": f"; STDOUT->printflush(qq({DONE}\\n)); readline STDIN;",
    "sh": f"echo '{DONE}'; read -r",
}
PRINTED = re.compile(r"^\s*(?:print\(.*\)|say .*;|std::cout .*;)\s+(?:#|//) (.*)$", re.MULTILINE)
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


@dataclass
class Snippet:
    place: str
    language: str
    code: str
    output: str  # a regular expression


def whole_lines(code):
    return ".*" + "".join(rf"^{re.escape(line)}$.*" for line in PRINTED.findall(code))


def transcript(shown):
    pieces = [".*".join(map(re.escape, piece.split("..."))) for piece in re.split(TIME, shown)]
    return TIME.join(pieces)


def shell(place, code, output):
    code = "".join(line for line in code.replace("\\\n", "").splitlines(True) if not PROJECT_COMMAND.match(line))
    assert "&&" not in code, f"{place}: Bash would go on after a failure before &&; use two lines"
    assert not re.search(r"(^|\s)(sudo |~|/(?!dev/null))", code), f"{place}: a snippet must stay in its folder"
    return [Snippet(place, "sh", f"{{ {code}\n}} </dev/null", output)] if code.strip() else []


def session(place, text):
    before, *commands = re.split(r"^\$ ", text, flags=re.MULTILINE)
    assert commands and not before, f"{place}: a console block starts with '$ '"
    for command in commands:
        code, shown = command.replace("\\\n", "").split("\n", 1)
        # Output that is shown in full may be that of a failure.
        may_fail = shown.strip() and "..." not in shown and not PROJECT_COMMAND.match(code)
        yield from shell(place, f"{{ {code}\n}} || true" if may_fail else code, transcript(shown.rstrip()) + r"\s*")


def parse(page):
    text, snippets = page.read_text(), []
    blocks = list(re.finditer(r"^```(.*?)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL))
    fences = re.findall(r"^[\s>]*(?:```|~~~)", text, re.MULTILINE)
    assert len(fences) == 2 * len(blocks), f"{page.name}: a fence is indented, unclosed or made of tildes"
    for block in blocks:
        language, code = block.groups()
        place = f"{page.name}:{len(text[: block.end(1)].splitlines())}"
        if language == "sh":
            snippets += shell(place, code, ".*")
        elif language == "console":
            snippets += session(place, code)
        elif language == "meson":
            assert code in (ROOT / "examples/mlp/meson.build").read_text(), f"{place}: not what the example says"
        else:
            assert language in {*PAUSES, "cpp"}, f"{place}: no way to run a block of '{language}'"
            snippets.append(Snippet(place, language, code, whole_lines(code)))
    return snippets


class Runner(contextlib.ExitStack):
    """The interpreters of one page. Each is given all of its blocks as one script, and is stepped through it."""

    def __init__(self, snippets, scratch, build_dir):
        super().__init__()
        self.snippets, self.scratch, self.interpreters = snippets, scratch, {}
        self.folder = scratch / "page"
        self.folder.mkdir()
        (self.folder / "examples").symlink_to(ROOT / "examples")
        self.environment = os.environ | {
            "PERL5LIB": str(build_dir / "bindings/perl/lib"),
            "PKG_CONFIG_PATH": str(build_dir / "meson-uninstalled"),
            "CPATH": str(ROOT / "include"),
            "LD_LIBRARY_PATH": str(build_dir / "src"),
            "MSTORE_BROADCAST_CACHE": str(scratch / "broadcast"),
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_LOCAL_IP": "127.0.0.1",
        }

    def start(self, command, **variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=self.folder, env=self.environment | variables, text=True, **pipes)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start_interpreter(self, language):
        script = self.scratch / f"snippets.{language.split()[-1]}"
        script.write_text("".join(f"{s.code}\n{PAUSES[language]}\n" for s in self.snippets if s.language == language))
        if language == "python mxnet":
            # Only the package: its neighbours would shadow MXNet's old NumPy.
            (self.scratch / "path").mkdir()
            (self.scratch / "path/mstore").symlink_to(Path(mstore.__file__).parent)
            python = os.environ.get("MSTORE_MXNET_PYTHON", ROOT / "build/mxnet-venv/bin/python")
            return self.start([python, script], PYTHONPATH=str(self.scratch / "path"))
        commands = {"python": [sys.executable], "perl": ["perl"], "sh": ["bash", "-euo", "pipefail"]}
        return self.start([*commands[language], script])

    def interpret(self, snippet):
        if process := self.interpreters.get(snippet.language):
            print(file=process.stdin, flush=True)
        else:
            process = self.interpreters[snippet.language] = self.start_interpreter(snippet.language)
        output = ""
        for line in process.stdout:
            if line.endswith(DONE + "\n"):
                return True, output + line.removesuffix(DONE + "\n")
            output += line
        return False, output

    def compile_and_run(self, snippet):
        (self.scratch / "snippet.cpp").write_text(snippet.code)
        build = "${CXX:-c++} -std=c++20 ../snippet.cpp -o ../snippet $(pkg-config --cflags --libs mstore)"
        process = self.start(["sh", "-c", f"{build} && ../snippet"])
        output, _ = process.communicate()
        return process.returncode == 0, output

    def run(self):
        for snippet in self.snippets:
            passed, output = (self.compile_and_run if snippet.language == "cpp" else self.interpret)(snippet)
            story = f"{snippet.code}\nIt printed:\n{output}"
            assert passed, f"{snippet.place} failed:\n{story}"
            assert re.fullmatch(snippet.output, output, re.M | re.S), f"{snippet.place} shows other output:\n{story}"
        for language, process in self.interpreters.items():
            output, _ = process.communicate("\n")
            assert process.returncode == 0, f"{language} failed as it ended:\n{output}"
