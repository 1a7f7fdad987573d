"""Timing calls and processes, and printing tables."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

# PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A child's peak memory starts at its parent's, so a small process goes between the two.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Timed(NamedTuple):
    result: Any
    seconds: float


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float


def time_call(work: Callable, *arguments: object) -> Timed:
    began = time.perf_counter()
    return Timed(work(*arguments), time.perf_counter() - began)


def run_command(*arguments: object, env: dict[str, str] | None = None) -> Cost:
    """Runs `ddpm-jax` in a process of its own."""
    return run_python("-m", "ddpm_jax", *arguments, env=env)


def run_python(*arguments: object, env: dict[str, str] | None = None) -> Cost:
    """Runs Python, and shows its output only if it fails."""
    words = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    done, seconds = time_call(
        partial(subprocess.run, words, env=env, capture_output=True, text=True)
    )
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stderr[-4000:]}")
    return Cost(seconds, int(done.stdout.split()[-1]) / 1000)


def time_alternately(
    candidates: dict[str, Callable[[], object]], seconds: float
) -> dict[str, float]:
    """Each one's median time, over turns taken in alternation. Each must wait for its device."""
    times: dict[str, list[float]] = {name: [] for name in candidates}
    deadline, turns = time.perf_counter() + seconds, 0
    while turns < 3 or time.perf_counter() < deadline:
        turns += 1
        for name, work in candidates.items():
            times[name].append(time_call(work).seconds)
    return {name: statistics.median(each) for name, each in times.items()}


def print_table(rows: list[dict]) -> None:
    """As Markdown."""

    def format_value(value: object) -> str:
        if isinstance(value, str | int):
            return f"{value}"
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [
        names,
        ["---"] * len(names),
        *([format_value(row.get(n, "")) for n in names] for row in rows),
    ]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)
