"""`ddpm-jax sample`."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from ddpm_jax.cli.options import ImageOutputOptions, ModelOptions, SamplerOptions
from ddpm_jax.cli.parsing import parse_arguments, reject_unused_options
from ddpm_jax.errors import require, require_count
from ddpm_jax.runtime import distributed
from ddpm_jax.runtime.jax_setup import start_jax
from ddpm_jax.runtime.paths import as_path
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.sampling.config import MAX_SAMPLES

if TYPE_CHECKING:
    from numpy import ndarray

    from ddpm_jax.data.dataset import Dataset
    from ddpm_jax.diffusion.model import Model
    from ddpm_jax.inference.sample_set import SampleSet
    from ddpm_jax.inference.sampling_plan import SamplingPlan

DEFAULT_SAMPLE_COUNT = 64
UNSUPPORTED_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".pdf")


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(SamplerOptions, ModelOptions):
    num: int | None = None
    """The number of samples, at the model's size and with --condition used cyclically. None: one
    for each input of --condition, or else 64."""
    batch_size: int | None = None
    """Samples per batch, over all devices. It does not affect the samples. None: automatic."""
    cluster: distributed.Cluster = field(default_factory=distributed.Cluster)

    def __post_init__(self) -> None:
        require_count("num", self.sample_count, MAX_SAMPLES)

    @property
    def sample_count(self) -> int:
        return DEFAULT_SAMPLE_COUNT if self.num is None else self.num

    def plan_sampling(
        self, model: "Model", labels: "ndarray | None", conditions: "Dataset | None"
    ) -> "SamplingPlan":
        from ddpm_jax.inference.sampling_plan import SamplingPlan

        options, num = self.sampling_options, self.sample_count
        return SamplingPlan(
            model, self.key, num, options, labels, conditions, self.batch_size, self.model
        )


@dataclass(frozen=True, kw_only=True)
class Options(ImageOutputOptions, GenerationOptions):
    """Generates samples from a model, or applies a conditional model to each of its inputs."""

    out: str | None = None
    """A .png grid, an .npz of uint8, an .npy in the data's original units, or a directory. None: a
    directory for the files of --condition, or else a grid, under an unused name."""
    noise: str | None = None
    """An .npy of initial noise x_T, as `invert` writes: one sample each. The default sampler is
    then unipc."""
    samples_per_condition: int | None = None
    """The ensemble size K for each input of --condition. An array then has shape (inputs, K, ...).
    """
    output_size: Literal["input", "model"] | None = None
    """input: each input's own size, times the factor of a super-resolution model. model: resize and
    centre-crop the inputs as in training. None: input."""
    tile_size: int | None = None
    """The network runs on overlapping tiles with this side, in output pixels. None: the training
    size."""

    def list_input_paths(self) -> list[str | None]:
        return [*super().list_input_paths(), self.noise]

    def plan_sample_set(self, model: "Model") -> "SampleSet":
        from ddpm_jax.inference.input_files import open_inputs, parse_numbers
        from ddpm_jax.inference.paired_inputs import plan_outputs

        if self.condition is None or self.num or self.noise:
            reason = "with --num or --noise" if self.condition else "without --condition"
            reject_unused_options(self, ["samples_per_condition", "output_size"], reason)
            return self._plan_numbered_samples(model)
        if self.samples_per_condition is not None:
            require_count("samples_per_condition", self.samples_per_condition, MAX_SAMPLES)
        elif parse_numbers(self.condition) and not self.output_size:
            return self._plan_numbered_samples(model)
        inputs = open_inputs(self.model, model, self.condition, self.vector, self.output_size)
        label = self.get_labels(model, 1)
        plan = self.plan_sampling(model, None if self.label is None else label, inputs)
        return plan_outputs(replace(plan, tile_size=self.tile_size), self.samples_per_condition)

    def _plan_numbered_samples(self, model: "Model") -> "SampleSet":
        import numpy as np

        from ddpm_jax.inference.input_files import has_resized_inputs, read_initial_noise
        from ddpm_jax.inference.sample_set import SampleSet

        options, x_T = self, None
        if self.noise:
            x_T = read_initial_noise(self.noise, model)
            require(
                self.num in (None, len(x_T)),
                f"--num is {self.num}, but {self.noise} has {len(x_T)} examples. Remove --num.",
            )
            sampler = self.sampler or (None if model.fixed_timesteps else "unipc")
            options = replace(self, num=len(x_T), sampler=sampler)
        labels = self.get_labels(model, options.sample_count)
        if self.noise and self.label is None:  # To match `invert`.
            labels = None
        elif labels is not None and not self.condition and _is_grid(self.out or ".png"):
            labels = np.sort(labels)
        conditions = self.open_conditions(model)
        if conditions and has_resized_inputs(conditions, model):
            log_message(
                "--condition is resized and cropped to the model's size. For outputs at the size "
                "of each input, use --samples-per-condition without --num or --noise."
            )
        plan = options.plan_sampling(model, labels, conditions)
        return SampleSet([replace(plan, tile_size=self.tile_size)], x_T=x_T)


def main(arguments: Sequence[str]) -> None:
    """Generate samples from a model."""
    options: Options = parse_arguments("sample", Options, arguments)
    require(
        not (options.out or "").lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES),
        f"--out {options.out} is not a .png, an .npz, an .npy or a directory.",
    )
    start_jax(options.cluster)
    from ddpm_jax.inference.sample_output import render_sample_set, write_sample_set

    with distributed.propagate_errors():
        samples, inputs = options.plan_sample_set(options.load_model()), options.list_input_paths()
    out = options.out or (_name_directory(options.overwrite) if samples.names else ".png")
    if not _is_grid(out):
        if path := write_sample_set(samples, out, options.overwrite, inputs):
            print(f"Wrote {len(samples):,} sample{'s' * (len(samples) > 1)} to {path}")
        return
    with contextlib.ExitStack() as stack:
        with distributed.propagate_errors():
            is_writer = distributed.is_main_process()
            file = stack.enter_context(options.reserve_output("samples")) if is_writer else None
        content = render_sample_set(samples)
        if file:
            file.write(content)
            print(f"Wrote {file.name}")


def _is_grid(out: str) -> bool:
    return out.lower().endswith(".png")


def _name_directory(overwrite: bool) -> str:
    """Returns the first unused name. That of an interrupted job is unused, so the job resumes."""
    names = itertools.chain(["samples"], (f"samples_{index}" for index in itertools.count(2)))
    return next(name for name in names if overwrite or not as_path(name).exists())
