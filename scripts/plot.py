#!/usr/bin/env python3
"""Redraws the README's plot. It needs matplotlib.

Usage: cargo run -- demo --vendor | scripts/plot.py [PICTURE]
"""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PICTURE = Path(__file__).parent.parent / "docs/images/finding-the-limit.svg"


def read_rows(demo: str) -> list[list[str]]:
    """Each has a second, the API's limit, the learned rate, the calls accepted and rejected, and the tasks waiting."""
    rows = [line.split() for line in demo.splitlines()]
    return [row for row in rows if len(row) == 6 and row[0].isdigit()]


def draw(rows: list[list[str]]) -> Figure:
    limit, accepted, rejected = ([int(row[column]) for row in rows] for column in [1, 3, 4])
    seconds = range(len(rows) + 1)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.stairs(accepted, seconds, fill=True, color="#9ecbff", label="Accepted calls")
    all_calls = [good + bad for good, bad in zip(accepted, rejected, strict=True)]
    axes.stairs(all_calls, seconds, baseline=accepted, fill=True, color="#cf222e", label="Rejected calls")
    axes.stairs(limit, seconds, baseline=None, color="#1f2328", linewidth=2, label="The API's limit")
    axes.set(xlabel="Seconds", ylabel="Calls a second", xlim=(0, len(rows)), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def main() -> None:
    rows = read_rows(sys.stdin.read())
    if not rows:
        sys.exit("There is nothing to plot. Pipe the output of `demo --vendor` into this script.")
    picture = sys.argv[1] if len(sys.argv) > 1 else PICTURE
    # Text stays text, and the same data gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "plot"}):
        draw(rows).savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
