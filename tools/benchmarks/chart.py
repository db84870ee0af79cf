"""Draws the README's chart from the tables of docs/performance.md, so that the figures stand in one place."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
#: For each peer: a bar's label, and the first cell of its row.
HEADLINES = {
    "Serve, against safetensors": {
        "Load 1 GiB and read it": "L touched",
        "Load 50,000 small tensors": "S as torch",
        "Memory of four workers with three fine-tunes": "Summed PSS of four workers with three fine-tunes, MiB",
    },
    "Ship at 1 Gbit/s, against s5cmd": {
        "First push": "L, first push",
        "First pull, bfloat16": "bfloat16, cold pull, moving 66%",
        "Pull a full fine-tune": "bfloat16, full fine-tune, 40%",
        "Pull one training step": "bfloat16, one step, 0.57%",
        "Pull after 1% of the tensors changed": "L, pull after 1% changed",
    },
    "Train, against torch.distributed.checkpoint": {
        "Stall of a background save": "Stall",
        "Load on two ranks": "Load, 2 ranks",
        "Durable save on two ranks": "Durable save, 2 ranks",
    },
}


def ratios() -> dict[str, str]:
    """As the page prints them: in the first column whose heading starts with Ratio."""
    found, column = {}, None
    for line in (DOCS / "performance.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        headings = [index for index, cell in enumerate(cells) if cell.startswith("Ratio")]
        if headings or not cells:
            column = min(headings, default=None)
        elif column is not None and (number := re.search(r"[\d.,]+", cells[column])):
            found[cells[0]] = number[0]
    return found


def main() -> None:
    from matplotlib import pyplot, ticker

    printed = ratios()
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "mstore"}
    heights = [len(bars) for bars in HEADLINES.values()]
    chart, panels = pyplot.subplots(3, figsize=(8, 4.6), sharex=True, height_ratios=heights, layout="constrained")
    for axes, (title, bars) in zip(panels, HEADLINES.items(), strict=True):
        figures = [printed[row] for row in bars.values()]
        gains = [float(figure) - 1 for figure in figures]
        drawn = axes.barh(list(bars), gains, left=1, color=["#4878a8" if gain > 0 else "#c0504d" for gain in gains])
        axes.bar_label(drawn, figures, padding=4)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.set(xscale="log", xlim=(0.6, 50))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xticks([1, 2, 5, 10, 20])
    panels[-1].xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    panels[-1].set_xlabel("times less time or memory than the peer, in the same run")
    chart.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
