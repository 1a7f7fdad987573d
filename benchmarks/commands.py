"""Whole commands, each in a process of its own: start-up, peak memory and the loop's overhead."""

import json
import os
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tomli_w
from accelerator_report import Options
from cases import Case, create_config
from common import Cost, run_command, run_python

import ddpm_jax as ddpm
from ddpm_jax.config.loading import config_to_tables
from ddpm_jax.config.schema import Config

PEER = Path(__file__).with_name("peer.py")
SAMPLE_STEPS, ROUNDS, LOG_LINES = 2, 3, 6


def time_start_up(case: Case, scratch: Path) -> list[dict]:
    """Times short commands with an empty cache, with a warm one, and in diffusers, in turns."""
    exported, batch_size = scratch / "exported", len(case.images)
    ddpm.export(case.model, exported, overwrite=True)
    sample = [
        "sample",
        exported,
        "--dtype",
        case.dtype,
        "--out",
        scratch / "ours.png",
        "--overwrite",
    ]
    jobs = {
        ("train", batch_size, 1): [*_prepare_training(case.config, scratch), "--train.steps", 1]
    }
    for count in (1, 64):
        jobs["sample", count, SAMPLE_STEPS] = [*sample, "--num", count, "--steps", SAMPLE_STEPS]
    rows = []
    for (work, count, steps), arguments in jobs.items():
        peer_output = scratch / f"peer_{work}.png"
        peer = PEER, exported, work, count, steps, case.dtype, peer_output
        costs = []
        for index in range(ROUNDS):
            env = os.environ | {
                "DDPM_JAX_CACHE": str(scratch / f"cache_{case.preset}_{work}_{count}_{index}")
            }
            ours = []
            for _ in range(2):  # The first run fills the cache.
                shutil.rmtree(scratch / "run", ignore_errors=True)  # Deletion is not timed.
                ours.append(run_command(*arguments, env=env))
            peer_output.unlink(missing_ok=True)
            costs.append([*ours, run_python(*peer)])
        cold, warm, theirs = map(Cost._make, np.median(costs, axis=0))
        rows.append(
            {
                "command": f"{work} `{case.preset}`, {count} images, {steps} step(s)",
                "empty cache (s)": cold.seconds,
                "warm cache (s)": warm.seconds,
                "diffusers (s)": theirs.seconds,
                "warm cache (MB)": warm.peak_megabytes,
                "diffusers (MB)": theirs.peak_megabytes,
            }
        )
    return rows


def time_train_script(options: Options, scratch: Path) -> Iterator[tuple[str, dict]]:
    """Times `train.py` with its loader, logging and one checkpoint, against the bare step."""
    interval = 5 * options.steps
    arguments = _prepare_training(
        create_config(options.preset, options.batch_size, "auto"), scratch
    )
    arguments += ["--train.steps", LOG_LINES * interval, "--train.log-every", interval]
    run_command(*arguments, "--train.checkpoint-every", (LOG_LINES - 2) * interval)
    lines = ddpm.read_metrics(scratch / "run")[1:]  # The first includes compiling.
    milliseconds = [1e3 * options.batch_size / line["images_per_second"] for line in lines]
    row = {
        "mean step (ms)": statistics.mean(milliseconds),
        "median step (ms)": statistics.median(milliseconds),
    }
    results = options.out.read_text(encoding="utf-8").splitlines() if options.out.exists() else []
    for result in map(json.loads, results):
        if (result["table"], result.get("variant"), result.get("work")) == (
            "step",
            "default",
            "train",
        ):
            row["bare step (ms)"] = result["step (ms)"]
    yield "train.py", row


def compare_float16_training(options: Options, scratch: Path) -> Iterator[tuple[str, dict]]:
    """Trains `digits` in float16, with loss scaling, and in float32."""
    for dtype in ("float16", "float32"):
        flags = ["--model.dtype", dtype, "--train.steps", 15 * options.steps]
        flags += ["--train.sample-every", 0]
        run_command("train", *flags, "--workdir", scratch / dtype)
        last = ddpm.read_metrics(scratch / dtype)[-1]
        yield (
            "digits",
            {"dtype": dtype}
            | {name: last[name] for name in ("step", "validation_loss", "skipped_steps")},
        )


def _prepare_training(config: Config, scratch: Path) -> list:
    """Writes the config and random images, and returns the arguments that train on them."""
    config_file, data_file = scratch / "case.toml", scratch / "images.npy"
    config_file.write_text(tomli_w.dumps(config_to_tables(config)))
    shape = (10 * config.train.batch_size, *config.data.size, config.data.channels)
    np.save(data_file, np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    arguments = ["train", "--config", config_file, "--data.source", data_file]
    arguments += ["--train.sample-every", 0, "--train.warmup-steps", 0]
    return [*arguments, "--workdir", scratch / "run", "--overwrite"]
