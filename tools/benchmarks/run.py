"""Runs benchmark suites and reports their rows.

A suite is a script that takes a scratch folder and prints, as its last line, a JSON list of rows. A row has
samples for mstore and for a peer from the same run, the least acceptable ratio of peer to mstore, and
perhaps samples for other peers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles
from typing import Any

HERE = Path(__file__).resolve().parent
SUITES = ["weights", "saves", "upkeep", "scale", "quantize", "coding", "spark", "remote", "serving", "training"]
#: Run only by name.
NEED_HARDWARE = ["gpu"]
#: How often each build runs a suite in a comparison, at most.
ROUNDS = 3
Row = dict[str, Any]


def run_suite(name: str, scratch: Path, runs: int, build: Path | None = None) -> list[Row]:
    """`build` is another commit's, from tools/build-commit."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        command = [sys.executable, str(HERE / f"{name}.py"), folder]
        environment = os.environ | {"MSTORE_BENCH_RUNS": str(runs)}
        if build is not None:
            environment |= {"PYTHONPATH": str(build), "PATH": f"{build}/bin:{os.environ['PATH']}"}
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = json.loads(output.splitlines()[-1])
    return [row | {"suite": name, "ratio": median(row["peer"]) / max(median(row["mstore"]), 1e-9)} for row in rows]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(samples: list[float]) -> str:
    return figure(median(samples)) + (f" ({figure(min(samples))}-{figure(max(samples))})" if len(samples) > 1 else "")


def print_table(rows: list[Row]) -> None:
    print("\n| | mstore | peer | peer / mstore | goal | other peers |\n|---|---|---|---|---|---|")
    for row in rows:
        goal = (
            ""
            if row["target"] is None
            else f"{row['target']:.3g}" + (" MISSED" if row["ratio"] < row["target"] else "")
        )
        others = [
            f"{name} {figure(median(samples))}" + (" BETTER" if median(samples) < median(row["mstore"]) else "")
            for name, samples in row.get("others", {}).items()
        ]
        cells = [f"{row['name']}, {row['unit']}", spread(row["mstore"]), f"{row['peer_name']} {spread(row['peer'])}"]
        print("|", " | ".join([*cells, figure(row["ratio"]), goal, ", ".join(others)]), "|", flush=True)


def build_commit(commit: str) -> Path:
    done = subprocess.run([HERE.parent / "build-commit", "--optimised", commit], stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        sys.exit(done.returncode)
    return Path(os.fsdecode(done.stdout.strip()))


def run_against(name: str, scratch: Path, runs: int, build: Path) -> list[Row]:
    """Rows whose peer is mstore in the other build. Whichever went second in one round goes first in the next."""
    rows: dict[tuple[str, str], Row] = {}
    sides = [("mstore", None), ("peer", build)]
    for turn in range(min(ROUNDS, max(runs, 2))):
        for side, used in reversed(sides) if turn % 2 else sides:
            # Two rows may show the same samples beside different peers.
            for key, row in {
                (r["name"], r["unit"]): r for r in run_suite(name, scratch, -(-runs // ROUNDS), used)
            }.items():
                blank = {"suite": name, "name": row["name"], "unit": row["unit"], "mstore": [], "peer": []}
                rows.setdefault(key, blank)[side] += row["mstore"]
    return list(rows.values())


def is_slower(ours: list[float], theirs: list[float]) -> bool:
    """Beyond the noise: the medians differ by more than a twentieth, and the middle halves do not overlap."""
    lowest, highest = quantiles(ours, method="inclusive")[0], quantiles(theirs, method="inclusive")[-1]
    return median(ours) > 1.05 * median(theirs) and lowest > highest


def print_comparison(rows: list[Row], commit: str) -> None:
    print(f"\n| | this checkout | {commit} | this / {commit} |\n|---|---|---|---|")
    for row in rows:
        ours, theirs = row["mstore"], row["peer"]
        ratio = figure(median(ours) / median(theirs)) if median(theirs) > 0 else "-"
        verdict = " SLOWER" if is_slower(ours, theirs) else ""
        print(f"| {row['name']}, {row['unit']} | {spread(ours)} | {spread(theirs)} | {ratio}{verdict} |", flush=True)


def draw(rows: list[Row], path: str) -> None:
    from matplotlib import pyplot, ticker

    shown = [row for row in reversed(rows) if row["suite"] == "weights" and row["target"] is not None]
    names, ratios = [row["name"] for row in shown], [row["ratio"] for row in shown]
    pyplot.rcParams["svg.fonttype"] = "none"
    chart, axes = pyplot.subplots(figsize=(8, 0.35 * len(shown) + 1), layout="constrained")
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#4878a8")
    axes.bar_label(bars, [figure(ratio) for ratio in ratios], padding=8)
    axes.scatter([row["target"] for row in shown], names, marker="|", s=200, color="black", label="goal", zorder=3)
    axes.set(xscale="log", xlim=(0.5, 4 * max(ratios)), xlabel="times faster than safetensors, in the same run")
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.legend(loc="lower right")
    chart.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench", description="Measures mstore beside its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}, by default all; or gpu")
    parser.add_argument("--against", metavar="COMMIT", help="compare with that commit, and not with the peers")
    parser.add_argument("--runs", type=int, default=5, help="samples for each figure")
    parser.add_argument("--scale", type=float, help="the workloads' size, as a part of the usual; goals are for 1")
    parser.add_argument("--rows", metavar="GROUPS", help="these of the remote, saves or gpu suite, with commas between")
    parser.add_argument("--json", metavar="FILE", help="write every sample here")
    parser.add_argument("--chart", metavar="FILE", help="draw the weights suite, as SVG or PNG")
    parser.add_argument("--scratch", type=Path, default=HERE.parents[1] / "build", help="a folder on the disk to test")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - {*SUITES, *NEED_HARDWARE}:
        parser.error(f"there is no suite {unknown.pop()!r}")
    if arguments.chart and arguments.suites and "weights" not in arguments.suites:
        parser.error("--chart needs the weights suite")
    if arguments.chart and arguments.against:
        parser.error("--chart shows the peers, so leave out --against")
    if arguments.against and "coding" in arguments.suites:
        parser.error("the coding suite builds this checkout's sources itself, so leave out --against")
    if arguments.rows and not {"remote", "saves", "gpu"} & set(arguments.suites):
        parser.error("--rows needs the remote, saves or gpu suite")
    for name, value in (("MSTORE_BENCH_SCALE", arguments.scale), ("MSTORE_BENCH_ROWS", arguments.rows)):
        if value is not None:
            os.environ[name] = str(value)

    build = build_commit(arguments.against) if arguments.against else None
    rows: list[Row] = []
    for suite in arguments.suites or SUITES:
        if build is None:
            print_table(found := run_suite(suite, arguments.scratch, arguments.runs))
        elif suite == "coding":
            continue
        else:
            found = run_against(suite, arguments.scratch, arguments.runs, build)
            print_comparison(found, arguments.against)
        rows += found
        if arguments.json:
            Path(arguments.json).write_text(json.dumps(rows, indent=1) + "\n")
    if arguments.chart:
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
