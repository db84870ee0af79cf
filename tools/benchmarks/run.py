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
from statistics import median
from typing import Any

HERE = Path(__file__).resolve().parent
SUITES = ["weights", "upkeep", "scale", "quantize", "spark"]
Row = dict[str, Any]


def run_suite(name: str, scratch: Path, runs: int) -> list[Row]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        command = [sys.executable, str(HERE / f"{name}.py"), folder]
        environment = os.environ | {"MSTORE_BENCH_RUNS": str(runs)}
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
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; by default, all")
    parser.add_argument("--runs", type=int, default=5, help="samples for each figure")
    parser.add_argument("--json", metavar="FILE", help="write every sample here")
    parser.add_argument("--chart", metavar="FILE", help="draw the weights suite, as SVG or PNG")
    parser.add_argument("--scratch", type=Path, default=HERE.parents[1] / "build", help="a folder on the disk to test")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    if arguments.chart and arguments.suites and "weights" not in arguments.suites:
        parser.error("--chart needs the weights suite")

    rows: list[Row] = []
    for suite in arguments.suites or SUITES:
        print_table(found := run_suite(suite, arguments.scratch, arguments.runs))
        rows += found
        if arguments.json:
            Path(arguments.json).write_text(json.dumps(rows, indent=1) + "\n")
    if arguments.chart:
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
