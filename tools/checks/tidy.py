"""Runs clang-tidy over a unity build, which parses the standard headers once for each library."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OURS = r"(^|\.\./|" + str(ROOT) + r"/)(bindings|examples|include|src|tests|tools)/"
#: A third of the time, for faults that are rare or harmless, so only `--long` looks for them.
SLOW = [
    "bugprone-standalone-empty",
    "bugprone-stringview-nullptr",
    "bugprone-undelegated-constructor",
    "misc-unused-using-decls",
    "performance-unnecessary-value-param",
]


def lint(build: Path, source: Path) -> bool:
    options = [f"--config-file={ROOT / '.clang-tidy'}", f"--header-filter={OURS}", "--extra-arg=-w", "--quiet"]
    if os.environ.get("MSTORE_LONG_TESTS") != "1":
        options.append("--checks=" + ",".join(f"-{check}" for check in SLOW))
    done = subprocess.run(["clang-tidy-19", "-p", build, *options, source], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout, done.stderr)
    return done.returncode == 0


def is_generated(source: Path) -> bool:
    return "wrapper" in source.name or "wrapper.cpp" in source.read_text()


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    commands = json.loads((build / "compile_commands.json").read_text())
    sources = sorted({(build / command["file"]).resolve() for command in commands})
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda source: lint(build, source), [s for s in sources if not is_generated(s)]))
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
