"""diffusers on PyTorch, with the same network and weights as a `Model`.

As a script it trains and saves an exported model, or writes a sample grid. It imports no JAX.
"""

import tempfile
from collections.abc import Callable
from typing import Literal

import diffusers
import numpy as np
import torch
import tyro
from diffusers.training_utils import EMAModel, compute_snr

import ddpm_jax as ddpm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# float32 means float32 on both sides.
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.benchmark = True
diffusers.utils.logging.set_verbosity_error()
diffusers.utils.logging.disable_progress_bar()

_DPM, _UNIPC = diffusers.DPMSolverMultistepScheduler, diffusers.UniPCMultistepScheduler
SCHEDULERS = {
    "DPM++ 2M": (_DPM, {}),
    "DPM++ 2M, log-SNR": (_DPM, {"use_lu_lambdas": True}),
    "DPM++ 3M, Karras": (_DPM, {"solver_order": 3, "use_karras_sigmas": True}),
    "UniPC 2": (_UNIPC, {}),
    "UniPC 3": (_UNIPC, {"solver_order": 3}),
    "UniPC 2, log-SNR": (_UNIPC, {"use_exponential_sigmas": True}),
    "UniPC 3, log-SNR": (_UNIPC, {"solver_order": 3, "use_exponential_sigmas": True}),
    "UniPC 3, Karras": (_UNIPC, {"solver_order": 3, "use_karras_sigmas": True}),
}


def load_pipeline(directory: str) -> diffusers.DDPMPipeline:
    pipeline = diffusers.DDPMPipeline.from_pretrained(directory)
    pipeline.unet.to(DEVICE, memory_format=torch.channels_last)
    return pipeline


def export_to_pipeline(model: "ddpm.Model") -> diffusers.DDPMPipeline:
    with tempfile.TemporaryDirectory() as directory:
        ddpm.export(model, directory)
        return load_pipeline(directory)


def to_torch(x: np.ndarray) -> torch.Tensor:
    """NHWC memory under NCHW indices, which is what channels-last means."""
    return torch.tensor(np.asarray(x)).to(DEVICE, non_blocking=True).permute(0, 3, 1, 2)


def to_numpy(x: torch.Tensor) -> np.ndarray:
    return x.permute(0, 2, 3, 1).float().cpu().numpy()


def autocast(dtype: str) -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16")


def build_peer_sampler(
    unet, trained_with, name: str, calls: int, dtype: str = "float32"
) -> Callable:
    """From x_T to samples. `name` is one of SCHEDULERS, "DDPM" or "DDIM"."""
    kind, settings = SCHEDULERS.get(name) or (getattr(diffusers, f"{name}Scheduler"), {})

    @torch.no_grad()
    def generate_samples(x_T: np.ndarray) -> np.ndarray:
        scheduler, x = kind.from_config(trained_with.config, **settings), to_torch(x_T)
        scheduler.set_timesteps(calls)
        for t, on_device in zip(scheduler.timesteps, scheduler.timesteps.to(DEVICE), strict=True):
            with autocast(dtype):
                output = unet(x, on_device).sample
            x = scheduler.step(output.float(), t, x).prev_sample
        return to_numpy(x)

    return generate_samples


def build_peer_step(unet, scheduler, optimizer, dtype: str, ema=None, min_snr=None) -> Callable:
    """The step of diffusers' training examples. It takes uint8 NHWC images."""
    predicts_v = scheduler.config.prediction_type == "v_prediction"

    def take_step(images: np.ndarray) -> torch.Tensor:
        x_0 = to_torch(images) / 127.5 - 1
        noise, t = (
            torch.randn_like(x_0),
            torch.randint(len(scheduler), (len(x_0),), device=DEVICE),
        )
        with autocast(dtype):
            output = unet(scheduler.add_noise(x_0, noise, t), t).sample
        target = scheduler.get_velocity(x_0, noise, t) if predicts_v else noise
        losses = (output.float() - target).square().mean((1, 2, 3))
        if min_snr:
            snr = compute_snr(scheduler, t)
            losses = losses * snr.clamp(max=min_snr) / (snr + predicts_v)
        loss = losses.mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if ema:
            ema.step(unet.parameters())
        return loss.detach()

    return take_step


def create_optimizer_and_ema(unet) -> tuple[torch.optim.Adam, EMAModel]:
    optimizer = torch.optim.Adam(unet.parameters(), 2e-4, fused=True)
    return optimizer, EMAModel(unet.parameters(), foreach=True)


def build_adam_step(unet, scheduler, dtype: str) -> Callable:
    optimizer, ema = create_optimizer_and_ema(unet)
    return build_peer_step(unet.train(), scheduler, optimizer, dtype, ema)


def main(
    model: str, work: Literal["train", "sample"], num: int, steps: int, dtype: str, out: str, /
) -> None:
    pipeline = load_pipeline(model)
    unet, scheduler = pipeline.unet, pipeline.scheduler
    shape = (num, *[unet.config.sample_size] * 2, unet.config.in_channels)
    random = np.random.default_rng(0)
    if work == "sample":
        draw = build_peer_sampler(unet, scheduler, "DDPM", steps, dtype)
        samples = draw(random.standard_normal(shape, np.float32))
        pipeline.numpy_to_pil(np.concatenate(samples).clip(-1, 1)[None] / 2 + 0.5)[0].save(out)
        return
    optimizer, ema = create_optimizer_and_ema(unet)
    step = build_peer_step(unet.train(), scheduler, optimizer, dtype, ema)
    for _ in range(steps):
        step(random.integers(0, 256, shape, np.uint8)).item()
    torch.save([each.state_dict() for each in (unet, optimizer, ema)], out)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
