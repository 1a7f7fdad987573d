"""The work around the network, called from Python: loading, saving and metrics."""

from pathlib import Path

import jax
import numpy as np
import torch
from cases import Case, make_random_weights
from common import time_alternately, time_call
from diffusers.training_utils import EMAModel
from peer import load_pipeline

import ddpm_jax as ddpm
from ddpm_jax.evaluation.inception import Inception
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training.serialization import serialize_state

IMAGES, VECTORS = 16, 5000


def time_storage(case: Case, scratch: Path) -> list[dict]:
    run, exported = scratch / "saved", scratch / "exported"
    ddpm.save(case.model, run, overwrite=True)
    ddpm.export(case.model, exported, overwrite=True)
    state, pipeline = ddpm.init_state(case.config, case.model), load_pipeline(exported)
    # Moments of zero would shrink to nothing on the disk.
    state = state._replace(optimizer=make_random_weights(state.optimizer))
    weights = list(pipeline.unet.parameters())
    ema, moments = EMAModel(weights), [w.detach() * scale for w in weights for scale in (2, 3)]

    training = RunDirectory(scratch / "run")

    def save_checkpoint_once() -> None:
        training.save_checkpoint(0, serialize_state(state))

    def save_first_checkpoint() -> None:
        RunDirectory(scratch / "run").save_checkpoint(0, serialize_state(state))

    def save_with_diffusers() -> None:
        pipeline.unet.save_pretrained(scratch / "unet")
        torch.save([ema.state_dict(), moments], scratch / "state.bin")

    def create_loaders(directory: Path) -> dict:
        return {
            "ours": lambda: jax.block_until_ready(ddpm.load(directory)),
            "diffusers": lambda: load_pipeline(exported),
        }

    comparisons = {
        "load a run": create_loaders(run),
        "load a diffusers directory": create_loaders(exported),
        "save a checkpoint": {"ours": save_checkpoint_once, "diffusers": save_with_diffusers},
        "save the first, and read it back": {
            "ours": save_first_checkpoint,
            "diffusers": save_with_diffusers,
        },
    }
    return [_compare_times(f"{name}, `{case.preset}`", each) for name, each in comparisons.items()]


def time_metrics() -> list[dict]:
    """diffusers has none."""
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (IMAGES, 32, 32, 3), np.uint8)
    weights = make_random_weights(jax.eval_shape(Inception().init, jax.random.key(0), images))
    inception = jax.jit(Inception().apply)

    def extract_features(batch: np.ndarray) -> np.ndarray:
        return random.standard_normal((len(batch), 2048), np.float32)

    many = images[np.arange(VECTORS) % IMAGES]
    a, b = (ddpm.feature_statistics(many, extract_features) for _ in range(2))
    jobs = {
        f"Inception, {IMAGES} images": lambda: jax.block_until_ready(inception(weights, images)),
        f"statistics of {VECTORS:,} vectors": lambda: ddpm.feature_statistics(
            many, extract_features
        ),
        "FID from them": lambda: ddpm.fid(a, b),
        "KID from them": lambda: ddpm.kid(a, b),
    }
    jax.block_until_ready(inception(weights, images))
    return [{"work": name, "ours (s)": time_call(job).seconds} for name, job in jobs.items()]


def _compare_times(work: str, candidates: dict) -> dict:
    times = time_alternately(candidates, seconds=5)
    return {"work": work, "ours (s)": times["ours"], "ratio": times["diffusers"] / times["ours"]}
