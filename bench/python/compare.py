#!/usr/bin/env python3
"""Runs attnd-bench, then a plain read and PyTorch's SDPA on the same shapes, and prints a Markdown table.

Arguments that are not listed here go to attnd-bench, whose exit status this returns.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peers
import torch
from peers import Case

Figure = dict[str, Any]  # has "p50_us", or else "failure"


def run_attnd(bin_dir: Path, arguments: list[str]) -> tuple[list[Case], int]:
    cases = []
    with subprocess.Popen([bin_dir / "attnd-bench", "--json", *arguments], stdout=subprocess.PIPE) as bench:
        for line in bench.stdout or ():
            cases.append(case := json.loads(line))
            times = ", ".join(f"{mode} {cell(figure)}" for mode, figure in case["modes"].items())
            print(f"{case['case']}: {times}", file=sys.stderr)
    return cases, bench.returncode


def sdpa_figure(case: Case) -> Figure:
    try:
        return {"p50_us": peers.time_sdpa(peers.Shape.of(case))}
    except RuntimeError as error:
        return {"failure": str(error).partition("\n")[0]}


def plain_reads(bin_dir: Path, cases: list[Case]) -> list[Figure]:
    sizes = [(case["kv_bytes"], case["layers"]) for case in cases]
    if cases[0]["backend"] == "cpu":
        return [{"p50_us": peers.time_cpu_read(*size)} for size in sizes]
    distinct = list(dict.fromkeys(sizes))
    command = [str(bin_dir / "attnd-plain-read"), *(str(number) for size in distinct for number in size)]
    try:
        reader = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        return [{"failure": str(error)} for _ in sizes]
    times = dict(zip(distinct, map(float, reader.stdout.split()), strict=False))
    return [{"p50_us": times[size]} if size in times else {"failure": reader.stderr.strip()} for size in sizes]


def cell(figure: Figure | None) -> str:
    if figure is None:
        return ""
    if "failure" in figure:
        return "failed"
    return f"{figure['p50_us']:.1f}" + (f" / {figure['p99_us']:.1f}" if "p99_us" in figure else "")


def rate(case: Case, figure: Figure) -> str:
    if "p50_us" not in figure:
        return ""
    if case["compute_bound"]:
        return f"{case['flops'] / figure['p50_us'] / 1e6:,.1f} TFLOP/s"
    return f"{case['kv_bytes'] / figure['p50_us'] / 1e3:,.1f} GB/s"


def notes(case: Case, peer: str) -> str:
    figures = {**case["modes"], "plain read": case["plain_read"], peer: case["sdpa"]}
    texts = [f"{name} failed: {figure['failure']}" for name, figure in figures.items() if "failure" in figure]
    if differences := case["sdpa"]["differences"]:
        texts.append(f"{peer}: {', '.join(differences)}")
    if peak := max(figure.get("daemon_peak_bytes", 0) for figure in figures.values()):
        texts.append(f"daemon's peak memory {peak >> 20} MiB")
    return "; ".join(texts)


def print_row(*cells: str) -> None:
    print("| " + " | ".join(text.replace("|", r"\|") for text in cells) + " |", flush=True)


def compare(bin_dir: Path, cases: list[Case], save: Callable[[Case], None]) -> None:
    """Prints and saves each case as its peers finish, so that a run which is cut short keeps what it has."""
    first = cases[0]
    peer = "cuDNN" if first["backend"] == "cuda" else "SDPA"
    versions = peers.versions(first["backend"])
    modes = list(dict.fromkeys(mode for case in cases for mode in case["modes"]))
    print(f"attnd {first['version']} on {first['device']}; {versions}. Microseconds a step: p50, or p50 / p99.\n")
    print_row("Case", "Plain read", peer, *modes, f"{peer}'s rate", "attnd's rate, back to back", "Notes")
    print_row("---", *["---:"] * (len(modes) + 4), "---")
    for case, read in zip(cases, plain_reads(bin_dir, cases), strict=True):
        sdpa = sdpa_figure(case)
        case.update(plain_read=read, sdpa={**sdpa, "differences": peers.sdpa_differences(case), "versions": versions})
        save(case)
        times = [cell(figure) for figure in (read, sdpa, *map(case["modes"].get, modes))]
        rates = [rate(case, figure) for figure in (sdpa, case["modes"].get("back-to-back", {}))]
        print_row(case["case"], *times, *rates, notes(case, peer))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--bin", type=Path, default=Path(__file__).parents[2] / "build/bin", help="attnd-bench's folder"
    )
    parser.add_argument("--json", type=Path, default=os.devnull, metavar="FILE", help="write a line of JSON a case")
    options, arguments = parser.parse_known_args()
    if "--list" in arguments:
        parser.error("--list runs nothing to compare: give it to attnd-bench itself")
    torch.set_num_threads(len(os.sched_getaffinity(0)))  # as many as the CPU backend starts
    try:
        with options.json.open("w") as output:
            cases, status = run_attnd(options.bin.absolute(), arguments)
            if cases:
                compare(options.bin.absolute(), cases, lambda case: print(json.dumps(case), file=output, flush=True))
    except OSError as error:
        sys.exit(f"compare.py: {error}")
    return status


if __name__ == "__main__":
    sys.exit(main())
