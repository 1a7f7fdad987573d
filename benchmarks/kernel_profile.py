"""Sums a profiler trace's kernel times by category."""

import collections
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

# The first pattern that matches a kernel's name decides.
CATEGORIES = {
    "attention": "sdpa|flash|softmax",
    "convolution": "conv(?!ert)|fprop|dgrad|wgrad|cudnn",
    "matmul": "gemm|nvjet|cutlass|dot|ynn",
    "reduction": "reduce",
    "copy": "copy|transpose|memcpy|memset|concatenate|slice|pad",
    "elementwise and other": "",
}


def profile_kernels(run: Callable[[], object], step_count: int) -> list[dict]:
    """Returns each category's kernels and milliseconds per step. `run` takes `step_count` steps."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            run()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    durations = collections.defaultdict(list)
    for event in _get_kernel_events(trace):
        category = next(
            c for c, pattern in CATEGORIES.items() if re.search(pattern, event.name, re.I)
        )
        durations[category].append(event.duration_ns / 1e6)
    return [
        {"category": name, "kernels": len(times) // step_count, "ms": sum(times) / step_count}
        for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))
    ]


def _get_kernel_events(trace: Any) -> list[Any]:
    lines = [line for plane in trace.planes for line in plane.lines]
    if jax.default_backend() == "cpu":
        return [event for line in lines for event in line.events if "hlo_op" in dict(event.stats)]
    name = "Stream" if jax.default_backend() == "gpu" else "XLA Ops"
    return [event for line in lines if line.name.startswith(name) for event in line.events]
