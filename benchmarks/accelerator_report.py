"""Times the train step and the sampler on this machine's device, beside their variants.

It needs no network and no PyTorch. Each result is printed, and appended to OUT as a line of JSON,
as soon as it is known. Each section runs in a process of its own, within the time that is left.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import psutil
import tyro

Section = Literal["variants", "train_script", "float16"]


@dataclass(frozen=True)
class Options:
    out: Path = Path("accelerator_report.jsonl")
    sections: tuple[Section, ...] = get_args(Section)
    variants: tuple[str, ...] = ()
    """Names from variants.py, besides the default. Empty: all that apply to this device."""
    preset: str = "cifar10"
    batch_size: int = 128
    """The sampler's batch is twice as large."""
    steps: int = 20
    """Per timing. `train.py` logs at five times this interval."""
    minutes: float = 8
    """The timeout of the whole report."""

    def write_result(self, table: str, row: dict) -> None:
        row = {name: float(f"{v:.4g}") if isinstance(v, float) else v for name, v in row.items()}
        line = json.dumps({"table": table} | row, ensure_ascii=False)
        print(line, flush=True)
        with self.out.open("a", encoding="utf-8") as file:
            file.write(line + "\n")


def run_section(options: Options, section: str, scratch: Path) -> None:
    if section == "variants":
        from variant_timing import time_variants as measure
    elif section == "train_script":
        from commands import time_train_script as measure
    else:
        from commands import compare_float16_training as measure
    for table, row in measure(options, scratch):
        options.write_result(table, row)


def run_sections(options: Options) -> None:
    deadline, failures = time.monotonic() + 60 * options.minutes, []
    with tempfile.TemporaryDirectory() as scratch:
        for section in options.sections:
            environment = {"REPORT_SECTION": section, "DDPM_JAX_CACHE": f"{scratch}/cache"}
            worker = subprocess.Popen([sys.executable, *sys.argv], env=os.environ | environment)
            try:
                worker.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                for process in [*psutil.Process(worker.pid).children(recursive=True), worker]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
            if worker.wait():
                failures.append(section)
    if failures:
        sys.exit(f"These sections failed or exceeded --minutes: {', '.join(failures)}.")


if __name__ == "__main__":
    parsed = tyro.cli(Options, description=__doc__)
    if "REPORT_SECTION" in os.environ:
        run_section(parsed, os.environ["REPORT_SECTION"], Path(os.environ["DDPM_JAX_CACHE"]).parent)
    else:
        run_sections(parsed)
