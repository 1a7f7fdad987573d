"""Every feature's speed beside diffusers, on random weights and the present device.

Each ratio is diffusers' time over ours, with the two sides taking turns. No network is needed.
"""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import commands
import jax
import network
import storage_and_metrics
import torch
import tyro
from cases import Case
from common import print_table
from peer import DEVICE

import ddpm_jax as ddpm
from ddpm_jax.runtime import devices

ON_CPU = DEVICE == "cpu"
Table = Literal["network", "around", "commands"]
CPU_ROWS = (
    "digits:8:forward,train",
    "digits:256:forward,train",
    "cifar10_small:4:forward",
    "cifar10_small:32:forward,train,ddpm,ddim,dpm++,unipc,tuned,bound",
    "cifar10:1:forward,ddpm",
    "cifar10:16:forward,train:compiled",
    "celebahq256:1:forward,train",
)
GPU_ROWS = (
    "digits:64:train",
    "cifar10_small:1000:ddpm",
    "cifar10:128:train:compiled",
    "cifar10:256:ddpm,unipc,bound",
    "celebahq256:8:forward",
)


@dataclass(frozen=True)
class Options:
    tables: tuple[Table, ...] = get_args(Table) if ON_CPU else ("network",)
    rows: tuple[str, ...] = CPU_ROWS if ON_CPU else GPU_ROWS
    """Each is PRESET:BATCH:WORK,WORK. A last :compiled also times torch.compile, which is slow to
    start. WORK is forward, train, bound or a sampler."""
    main_case: tuple[str, int] = ("cifar10", 16 if ON_CPU else 128)
    """The preset and batch size of the other tables."""
    dtype: str = "float32" if ON_CPU else "bfloat16"
    calls: int = 8 if ON_CPU else 20
    """Of the network, for a sampler or the bound."""
    seconds: float = 3
    """Spent on each row after its warm-up, in at least three turns."""


def measure_networks(options: Options) -> list[dict]:
    rows = []
    for row in options.rows:
        preset, size, works, *compiled = row.split(":")
        case = Case.of(preset, int(size), options.dtype)
        rows += network.measure_workloads(
            case, works.split(","), options.calls, options.seconds, bool(compiled)
        )
        print(f"Measured {row}", file=sys.stderr)
    return rows


def main(options: Options, scratch: Path) -> None:
    os.environ["DDPM_JAX_CACHE"] = str(scratch / "cache")  # So that nothing is compiled already.
    ddpm.start_jax()  # PyTorch gains from its memory setting too.
    print(
        f"JAX {jax.__version__} on {devices.describe_devices()}, PyTorch {torch.__version__} "
        f"on {DEVICE}"
    )
    print(f"{options.dtype}\n")
    case = Case.of(*options.main_case, options.dtype)
    if "commands" in options.tables:
        print_table(commands.time_start_up(case, scratch))
    if "network" in options.tables:
        print_table(measure_networks(options))
    if "around" in options.tables:
        print_table(
            storage_and_metrics.time_storage(case, scratch) + storage_and_metrics.time_metrics()
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(tyro.cli(Options, description=__doc__), Path(directory))
