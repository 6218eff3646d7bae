#!/usr/bin/env python3
"""Draws the charts that the lines of JSON from compare.py or attnd-bench have the figures for, as SVG files."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Case = dict[str, Any]

GREY, LIGHT, BLUE, ORANGE = "#8a8f98", "#c9cdd3", "#1f6fb5", "#e58a1f"
SHORT_US = 70  # longer steps would leave the short ones too small to read


def figure_of(case: Case, name: str) -> dict[str, Any]:
    """Empty if the case has no such mode or peer, or if that failed."""
    figure: dict[str, Any] = case["modes"].get(name) or case.get(name) or {}
    return figure if "p50_us" in figure else {}


def label_rows(axes: Axes, labels: list[str], unit: str, title: str) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(max(len(labels), 1) - 0.5, -0.5)
    axes.set_xlabel(unit)
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)


def bandwidth(axes: Axes, cases: list[Case]) -> int:
    series = [
        ("plain_read", "Plain read", LIGHT),
        ("sdpa", "cuDNN, back to back", GREY),
        ("back-to-back", "attnd, back to back", BLUE),
        ("looking-ahead", "attnd, from host to host, looking ahead", ORANGE),
    ]
    cases = [case for case in cases if all(figure_of(case, name) for name, _, _ in series)]
    for i, (name, label, colour) in enumerate(series):
        times = [figure_of(case, name)["p50_us"] for case in cases]
        rates = [case["kv_bytes"] / time / 1e3 for case, time in zip(cases, times, strict=True)]
        bars = axes.barh([row + (i - 1.5) * 0.21 for row in range(len(cases))], rates, 0.21, color=colour, label=label)
        axes.bar_label(bars, [f"{time:.1f} µs" for time in times], padding=3, fontsize=7)
    axes.margins(x=0.1)
    label_rows(axes, [case["case"] for case in cases], "GB/s of K and V; longer is faster", "A decode step")
    return len(cases)


def looking_ahead(axes: Axes, cases: list[Case]) -> int:
    series = [("round-trip", "Off", BLUE), ("looking-ahead", "On", ORANGE)]
    cases = [case for case in cases if all(figure_of(case, name) for name, _, _ in series)]
    cases = [case for case in cases if figure_of(case, "round-trip")["p50_us"] < SHORT_US]
    for i, (name, label, colour) in enumerate(series):
        p50, p99 = ([figure_of(case, name)[key] for case in cases] for key in ("p50_us", "p99_us"))
        whiskers = [[0] * len(cases), [high - low for low, high in zip(p50, p99, strict=True)]]
        rows = [row + (i - 0.5) * 0.4 for row in range(len(cases))]
        axes.barh(rows, p50, 0.4, xerr=whiskers, color=colour, ecolor=GREY, label=label)
    label_rows(axes, [case["case"] for case in cases], "µs from host to host: p50, and a line to p99", "Looking ahead")
    return len(cases)


def breakdown(axes: Axes, cases: list[Case]) -> int:
    rows = {
        f"{case['case']}{suffix}": figure["breakdown_us"]
        for case in cases
        for name, suffix in [("round-trip", ""), ("looking-ahead", ", ahead")]
        if "breakdown_us" in (figure := figure_of(case, name)) and figure["p50_us"] < SHORT_US
    }
    starts = [0.0] * len(rows)
    for stage in next(iter(rows.values()), ()):
        times = [row[stage] for row in rows.values()]
        bars = axes.barh(range(len(rows)), times, left=starts, label=stage.replace("_", " "))
        axes.bar_label(bars, [f"{time:.1f}" * (time >= 0.9) for time in times], label_type="center", fontsize=7)
        starts = [start + time for start, time in zip(starts, times, strict=True)]
    label_rows(axes, list(rows), "µs", "Where a round trip's time goes")
    return len(rows)


# Each draws, and returns how many rows it had figures for; and the inches that a row takes.
CHARTS: dict[str, tuple[Callable[[Axes, list[Case]], int], float]] = {
    "decode": (bandwidth, 0.55),
    "looking-ahead": (looking_ahead, 0.4),
    "breakdown": (breakdown, 0.27),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="a line a case")
    parser.add_argument("folder", type=Path, help="where the charts go")
    options = parser.parse_args()
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "attnd", "font.size": 9})
    drawn = 0
    try:
        cases = [json.loads(line) for line in options.json.read_text("utf-8-sig").splitlines() if line.strip()]
        cases = [case for case in cases if "decode" in case["groups"]]
        for name, (draw, row_inches) in CHARTS.items():
            figure = Figure(layout="constrained")
            if rows := draw(figure.add_subplot(), cases):
                figure.set_size_inches(8, 1.3 + rows * row_inches)
                figure.legend(loc="outside lower center", ncols=7, frameon=False)
                options.folder.mkdir(parents=True, exist_ok=True)
                figure.savefig(path := options.folder / f"{name}.svg", metadata={"Date": None, "Creator": None})
                print(path)
                drawn += 1
    except OSError as error:
        sys.exit(f"charts.py: {error}")
    except (KeyError, TypeError, ValueError) as error:
        sys.exit(f"charts.py: {options.json} is not attnd-bench's JSON: {error!r}")
    if drawn == 0:
        sys.exit(f"charts.py: {options.json} has no decode case with the figures for a chart")


if __name__ == "__main__":
    main()
