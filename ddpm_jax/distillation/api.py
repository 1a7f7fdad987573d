"""`distill`: trains a student that samples in a few network evaluations (NFE)."""

import dataclasses
import math
import os
import time
from typing import Any

import jax
import numpy as np

from ddpm_jax.config.loading import flatten_tables, parse_config
from ddpm_jax.config.schema import Config
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.model_inputs import get_data_spec
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.guidance import (
    build_denoiser,
    count_evaluations_per_step,
    is_guidance_active,
)
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import find_network
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.distillation.gan_loss import GanLoss
from ddpm_jax.distillation.moment_matching import MomentMatchingLoss
from ddpm_jax.distillation.validation import PatchDistanceValidator
from ddpm_jax.errors import require
from ddpm_jax.runtime import devices
from ddpm_jax.runtime.dataclass_parsing import parse_dataclass
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.paths import PathLike, is_within
from ddpm_jax.sampling.registry import resolve_sampler_options
from ddpm_jax.sampling.sample import get_sample_shape
from ddpm_jax.sampling.time_grids import round_to_distinct_timesteps
from ddpm_jax.storage.dataset_lookup import open_model_data, read_stored_config
from ddpm_jax.storage.model_io import load, open_model_directory
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training.loop import run_session
from ddpm_jax.training.method import TrainingMethod
from ddpm_jax.training.setup.auto_defaults import choose_muon_learning_rate
from ddpm_jax.training.setup.builders import ComponentOverrides
from ddpm_jax.training.setup.session import open_run
from ddpm_jax.training.timestep_sampling import Timesteps

NOISE_LEVELS = {1: (), 2: (0.4,), 4: (1.0, 0.3, 0.08), 8: np.geomspace(2.6, 0.05, 7)}
"""By NFE, σ of each step after the first, for 16×16 images. Other data has about twice the std."""
MAX_NOISE_SHIFT = 4
INITIAL_NOISE_LEVELS = {"v": 20, "x0": 20, "epsilon": 12, "mean": 12}
"""x̂₀ magnifies an error in ε by the noise level."""
LR_FRACTION, MOMENTUM = 1 / 8, 0.5
DEFAULT_TEACHER_STEPS, MAX_TEACHER_STEPS = 6000, 60_000
"""The assumed step count of a teacher that is not a run, and the cap on any teacher's."""
MIN_MINUTES = 4.0
"""A shorter time limit would be spent on compiling and scoring."""


def distill(
    teacher: Model | PathLike,
    workdir: PathLike,
    calls: int = 4,
    *,
    allow_changes: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Model:
    """Trains a student that samples in `calls` network evaluations, or resumes its run.

    By default it takes no longer than the teacher's training took.

    Args:
        teacher: A `Model`, or a path or Hub id that `load` accepts.
        workdir: The student's run directory.
        calls: The student's network evaluations per sample (NFE): 1, 2, 4 or 8.
        allow_changes: See `train`.
        overwrite: See `train`.
        **options: Any of the following.
        data: An array of shape `[count, *teacher.data_shape]`, a `Dataset`, a source name, or a
            dict of `--data` settings. Defaults to the teacher's training data.
        guidance: The classifier-free guidance (CFG) weight to distill into the student.
        autoguidance: The autoguidance weight to distill. If both weights are None, it is the
            teacher's default.
        seed: The seed of the data order and of all noise.
        train: `--train` settings, by name.
        like: Passed to `load`.
        step: Passed to `load`.

    Returns:
        The student's EMA model.
    """
    start_time = time.monotonic()
    config, overrides = plan_distillation(teacher, workdir, calls, **options)
    with open_run(
        config, RunDirectory(workdir), overrides, allow_changes, overwrite, start_time
    ) as session:
        return run_session(session)


def plan_distillation(
    teacher: Model | PathLike,
    workdir: PathLike,
    calls: int = 4,
    *,
    data: Any = None,
    guidance: float | None = None,
    autoguidance: float | None = None,
    seed: int = 0,
    train: dict[str, Any] | None = None,
    like: Model | None = None,
    step: Any = None,
) -> tuple[Config, ComponentOverrides]:
    """Returns the config and the components of the student's run. See `distill`."""
    require(calls in NOISE_LEVELS, f"`calls` must be 1, 2, 4 or 8, got {calls}.")
    run = None
    if not isinstance(teacher, Model):
        require(
            not (is_within(teacher, workdir) or is_within(workdir, teacher)),
            f"{workdir} would change the teacher, {teacher}. Use another --workdir.",
        )
        run, teacher = open_model_directory(teacher), load(teacher, like=like, step=step)
    teacher.require_not_distilled("Distillation")
    get_sample_shape(teacher)
    sampler_options = resolve_sampler_options(
        teacher, {"guidance": guidance, "autoguidance": autoguidance}
    )
    times = _choose_timesteps(teacher, calls)
    # Samples with classifier-free guidance are meant to differ from the data.
    adversary = (
        GanLoss(times)
        if is_image_shape(teacher.shape) and not is_guidance_active("guidance", guidance)
        else None
    )
    loss = MomentMatchingLoss(
        times,
        guidance,
        sampler_options.get("autoguidance"),
        adversary,
        sampler_options.get("guidance_interval"),
    )
    _check_guidance(teacher, loss)

    explicit = flatten_tables({"seed": seed, "train": train or {}})
    settings = _choose_default_settings(teacher, run, loss)
    if run and "train.steps" not in explicit:
        settings["train.minutes"] = _get_training_minutes(run)
    spec = get_data_spec(teacher, run.read_record() if run else None)
    if data is None or isinstance(data, str | os.PathLike | dict):
        data_settings = data if isinstance(data, dict) else {"source": data and os.fspath(data)}
        source, dataset = open_model_data(teacher, run, parse_dataclass(DataConfig, data_settings))
        spec, data = dataset.spec or spec, None
        settings |= flatten_tables({"data": dataclasses.asdict(source)})
    if settings.get("data.validation", "none") == "none":
        settings["data.validation"] = "auto"
    config = parse_config(settings | explicit, explicit, follows=["length"])

    guide = teacher.weaker if is_guidance_active("autoguidance", loss.autoguidance) else None
    frozen_params = teacher.params, guide and guide.params
    metadata = {"teacher": compute_fingerprint(jax.tree.leaves(frozen_params)), "calls": calls}
    metadata |= {
        name: 1.0 if weight is None else float(weight)
        for name, weight in {"guidance": guidance, "autoguidance": loss.autoguidance}.items()
    }
    student = teacher.bare.replace(defaults=SamplerDefaults("ddpm", calls, times=times))
    method = TrainingMethod(
        frozen_params=frozen_params,
        recipe_changes={"timesteps": Timesteps("stratified", among=times), "augment": 0},
        data_spec=dataclasses.replace(spec, validation_splits=DataSpec.validation_splits),
        tables={"distillation": metadata},
        validator_class=PatchDistanceValidator,
        saves_guide_weights=False,
    )
    return config, ComponentOverrides(student, data, None, loss, method)


def _choose_timesteps(teacher: Model, calls: int) -> tuple[int, ...]:
    schedule = teacher.schedule
    require(
        calls < schedule.T,
        f"`calls` must be below the teacher's {schedule.T} timesteps, got {calls}.",
    )
    diffuses_pixels = teacher.pixel_range and not teacher.codec
    noise_levels = np.array(NOISE_LEVELS[calls]) * (1 if diffuses_pixels else 2)
    if is_image_shape(teacher.shape) and teacher.pixel_range:
        # A larger image's layout survives more noise, but its finest details do not.
        shift = np.clip(math.sqrt(math.prod(teacher.spatial_shape)) / 16, 1, MAX_NOISE_SHIFT)
        noise_levels = noise_levels * shift ** np.linspace(1, 0, len(noise_levels))
    times = schedule.sigma_to_timestep([INITIAL_NOISE_LEVELS[teacher.prediction], *noise_levels])
    # There is no reverse step from t = 0, so the smallest timestep is 1.
    return tuple((round_to_distinct_timesteps(times - 1, schedule.T - 2) + 1).tolist())


def _check_guidance(teacher: Model, loss: MomentMatchingLoss) -> None:
    conditioning = dict.fromkeys(teacher.conditioning_specs, 0)
    build_denoiser(teacher.replace(conditioning=conditioning), loss.guidance, loss.autoguidance)


def _choose_default_settings(
    teacher: Model, run: RunDirectory | None, loss: MomentMatchingLoss
) -> dict[str, Any]:
    record = run and run.read_record()
    teacher_settings = read_stored_config(run, record).train if run and record else None
    # A training step costs 3 forward passes. A distillation step costs 6, plus the teacher's.
    cost = (6 + count_evaluations_per_step(loss.guidance, loss.autoguidance)) / 3
    teacher_steps = min(
        max(run.list_steps()) if run and teacher_settings else DEFAULT_TEACHER_STEPS,
        MAX_TEACHER_STEPS,
    )
    steps = math.ceil(0.9 * teacher_steps / cost)
    batch_size = (
        teacher_settings.batch_size
        if teacher_settings
        else devices.select_backend_size({"cpu": 32, "accelerator": 64})
    )
    microbatch_count = teacher_settings.accumulate if teacher_settings else 1
    divisor = microbatch_count * jax.device_count()
    widths = network.config.widths if (network := find_network(teacher)) else (256,)
    return {
        "loss.label_dropout": Config().loss.label_dropout if teacher.classes else 0.0,
        "train.steps": steps,
        "train.batch_size": math.ceil(batch_size / divisor) * divisor,
        "train.accumulate": microbatch_count,
        "train.optimizer": "muon",
        "train.lr": LR_FRACTION * choose_muon_learning_rate(widths, teacher_steps),
        "train.momentum": MOMENTUM,
    }


def _get_training_minutes(run: RunDirectory) -> float | None:
    """Returns the time that the run's logged steps took, or None if it logged none."""
    record, rows = run.read_record(), run.read_metrics()
    if not record or not rows:
        return None
    examples = (
        np.diff([0, *(row["step"] for row in rows)])
        * read_stored_config(run, record).train.batch_size
    )
    seconds = np.sum(examples / [row["images_per_second"] for row in rows])
    return round(max(float(seconds) / 60, MIN_MINUTES), 2)
