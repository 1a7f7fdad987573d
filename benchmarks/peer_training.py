"""Trains the `fashion_mnist` preset's network as diffusers' examples do, and saves the pipeline.

It has AdamW, a cosine decay after a warm-up, EMA with a warm-up, and the cosine schedule.
"""

import time
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import torch
import tyro
from diffusers import DDPMPipeline, UNet2DModel
from diffusers.training_utils import EMAModel
from peer import DEVICE, build_peer_step, export_to_pipeline

import ddpm_jax as ddpm
from ddpm_jax.data.batching import get_batch_indices
from ddpm_jax.diffusion.config import Target

BATCH, TIMED_STEPS = 32, 60


@dataclass(frozen=True)
class Options:
    source: tyro.conf.Positional[str]
    out: tyro.conf.Positional[Path]
    minutes: float = 15
    steps: int | None = None
    """None: as many as fit in the minutes, at the rate of a short trial. Its start-up is free."""
    prediction: Target = "epsilon"
    min_snr: float | None = None
    rate: float = 4e-3
    dtype: str = "float32" if DEVICE == "cpu" else "bfloat16"


def train_peer(options: Options, data: ddpm.Dataset, steps: int) -> tuple[DDPMPipeline, float]:
    """The pipeline, and the median seconds of a step."""
    network = ddpm.load_config("fashion_mnist").model.unet
    model = ddpm.unet_model(
        jax.random.key(0),
        ddpm.cosine_schedule(),
        data.shape,
        network,
        prediction=options.prediction,
    )
    like = export_to_pipeline(model)
    torch.manual_seed(0)
    unet = UNet2DModel.from_config(like.unet.config).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(
        unet.parameters(), 0, (0.95, 0.999), weight_decay=1e-6, fused=True
    )
    ema = EMAModel(unet.parameters(), use_ema_warmup=True, power=0.75, foreach=True)
    step = build_peer_step(unet, like.scheduler, optimizer, options.dtype, ema, options.min_snr)
    times = []
    for number, spent in enumerate(np.linspace(0, 1, steps, endpoint=False)):
        # The example's 500 steps of warm-up would take up much of so short a run.
        share = min(spent / 0.05, 1) * np.cos(spent * np.pi / 2) ** 2
        optimizer.param_groups[0]["lr"] = options.rate * share
        step(data[get_batch_indices(len(data), BATCH, 0, number)]).item()
        times.append(time.perf_counter())
    ema.copy_to(unet.parameters())
    return DDPMPipeline(unet, like.scheduler), float(np.median(np.diff(times)))


def main(options: Options) -> None:
    ddpm.start_jax()  # PyTorch gains from its memory setting too.
    data = ddpm.load_dataset(options.source)
    steps = options.steps or int(60 * options.minutes / train_peer(options, data, TIMED_STEPS)[1])
    print(f"{steps} steps", flush=True)
    train_peer(options, data, steps)[0].save_pretrained(options.out)


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
