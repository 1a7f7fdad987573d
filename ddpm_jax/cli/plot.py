"""`ddpm-jax plot`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from tyro.conf import Positional, subcommand

from ddpm_jax.cli.options import (
    ImageOutputOptions,
    ModelOptions,
    SamplerOptions,
    SeedOptions,
    require_image_model,
    write_image,
)
from ddpm_jax.cli.parsing import parse_arguments, reject_unused_options
from ddpm_jax.cli.reference_data import ReferenceOptions
from ddpm_jax.diffusion.config import DiffusionConfig
from ddpm_jax.errors import require, require_count
from ddpm_jax.evaluation.config import MAX_SAMPLES_PER_CONDITION, SAMPLES_PER_CONDITION
from ddpm_jax.runtime.jax_setup import start_jax
from ddpm_jax.runtime.progress import create_progress_bar
from ddpm_jax.sampling.config import MAX_SAMPLES

if TYPE_CHECKING:
    from PIL.Image import Image

    from ddpm_jax.diffusion.model import Model
    from ddpm_jax.diffusion.schedule import Schedule

MAX_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class Figure(ImageOutputOptions):
    suffixes: ClassVar[tuple[str, ...]] = (".png",)

    def render_figure(self) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Schedules(Figure):
    """The linear and cosine noise schedules: β, α, ᾱ and log-SNR against t."""

    timesteps: int = 1000
    """The number of diffusion timesteps, T."""

    def render_figure(self) -> "Image":
        from ddpm_jax.diffusion.schedule import cosine_schedule, linear_schedule
        from ddpm_jax.figures.forward import schedules_figure

        T = self.timesteps
        return schedules_figure(linear=linear_schedule(T), cosine=cosine_schedule(T))


@dataclass(frozen=True, kw_only=True)
class ForwardFigure(Figure, SeedOptions):
    schedule: Literal["linear", "cosine"] = "linear"
    """The noise schedule."""
    timesteps: int = 1000
    """The number of diffusion timesteps, T."""

    def build_schedule(self) -> "Schedule":
        from ddpm_jax.diffusion.schedule import build_schedule_from_config

        return build_schedule_from_config(DiffusionConfig(self.schedule, self.timesteps))


@dataclass(frozen=True, kw_only=True)
class Gaussian(ForwardFigure):
    """A trimodal distribution converging to a Gaussian."""

    def render_figure(self) -> "Image":
        from ddpm_jax.figures.forward import gaussian_limit_figure

        return gaussian_limit_figure(self.build_schedule(), self.key)


@dataclass(frozen=True, kw_only=True)
class Noising(ForwardFigure):
    """The forward process: an image at increasing noise levels."""

    image: Positional[str]
    """An image file."""
    image_size: int = 64
    """The height and width after resizing."""

    def list_input_paths(self) -> list[str | None]:
        return [self.image]

    def read_x_0(self) -> Any:
        from ddpm_jax.data.image_io import read_image
        from ddpm_jax.diffusion.pixels import to_float

        return to_float(read_image(self.image, self.image_size))

    def render_figure(self) -> "Image":
        from ddpm_jax.figures.forward import noising_figure

        return noising_figure(self.build_schedule(), self.key, self.read_x_0())


@dataclass(frozen=True, kw_only=True)
class Chain(Noising):
    """The forward Markov chain compared with its closed form."""

    def render_figure(self) -> "Image":
        from ddpm_jax.figures.forward import chain_figure

        return chain_figure(self.build_schedule(), self.key, self.read_x_0())


@dataclass(frozen=True, kw_only=True)
class SampleFigure(Figure, SamplerOptions, ModelOptions):
    num: int = 4
    """The number of samples."""

    def __post_init__(self) -> None:
        require_count("num", self.num, MAX_ROWS)

    def run_sampler(self, sample: Any, model: Any, **settings: Any) -> Any:
        """Calls `sample` or `sample_frames`, with a progress bar."""
        options = self.apply_model_defaults(require_image_model(model))
        settings |= options.get_conditioning(model, self.num)
        rule = options.build_rule(model, self.open_conditions(model))
        with create_progress_bar("Sampling", len(rule.times), "step") as bar:
            return sample(model, self.key, self.num, sampler=rule, progress=bar.update, **settings)


@dataclass(frozen=True, kw_only=True)
class Progressive(SampleFigure):
    """Progressive generation: x_t and x̂₀ against t. It is animated if --out ends in .gif."""

    suffixes = (".png", ".gif")
    frames: int | None = None
    """The number of timesteps shown. None: 10 in a PNG, and 50 in a GIF."""

    def render_figure(self) -> Any:
        from ddpm_jax.figures.reverse import progressive_animation, progressive_figure
        from ddpm_jax.sampling.sample import sample_frames

        animated = (self.out or "").lower().endswith(".gif")
        count = (50 if animated else 10) if self.frames is None else self.frames
        model = self.load_model()
        frames = self.run_sampler(sample_frames, model, frames=count)
        frames = frames._replace(
            x_t=_decode_rows(model, frames.x_t), x_0=_decode_rows(model, frames.x_0)
        )
        return progressive_animation(frames) if animated else progressive_figure(frames)


@dataclass(frozen=True, kw_only=True)
class Latents(Figure, SeedOptions, ModelOptions):
    """Samples that share a latent x_t, for several t."""

    steps: int | None = None
    """The maximum number of network evaluations (NFE) per chain. None: every timestep."""

    def render_figure(self) -> "Image":
        from ddpm_jax.figures.reverse import shared_latents_figure
        from ddpm_jax.sampling.editing import shared_latents

        model = require_image_model(self.load_model())
        times, x_t, samples = shared_latents(model, self.key, steps=self.steps)
        return shared_latents_figure(times, model.decode(x_t), _decode_rows(model, samples))


@dataclass(frozen=True, kw_only=True)
class Neighbours(ReferenceOptions, SampleFigure):
    """Samples and their nearest neighbours in the training data, to check for memorization."""

    num: int = 8
    """The number of samples."""

    def render_figure(self) -> "Image":
        from ddpm_jax.evaluation.neighbours import nearest_neighbours
        from ddpm_jax.figures.reverse import neighbours_figure
        from ddpm_jax.sampling.sample import sample

        model = self.load_model()
        dataset, _ = self.load_reference_data(model).split_held_out()
        samples = model.decode(self.run_sampler(sample, model))
        indices, distances = nearest_neighbours(samples, dataset)
        return neighbours_figure(samples, [dataset[row] for row in indices], distances)


@dataclass(frozen=True, kw_only=True)
class RateDistortion(ReferenceOptions, Figure, SeedOptions, ModelOptions):
    """The rate-distortion curve on test images: the error of x̂₀ against bits/dim."""

    num: int = 16
    """The number of test images."""
    steps: int | None = 60
    """Network evaluations (NFE) per image. None: all T."""

    def render_figure(self) -> "Image":
        from ddpm_jax.evaluation.likelihood import compute_mean_bound
        from ddpm_jax.figures.curves import rate_distortion_figure

        model = self.load_model()
        reference = self.load_reference_data(model)
        dataset = reference.sample_test_set(model, self.num, self.seed)
        steps = None if self.steps is None else min(self.steps, model.schedule.T)
        return rate_distortion_figure(compute_mean_bound(model, self.key, dataset, steps))


@dataclass(frozen=True, kw_only=True)
class EnsembleFigure(ReferenceOptions, Figure, SamplerOptions, ModelOptions):
    num: int = 128
    """The maximum number of held-out examples."""

    def __post_init__(self) -> None:
        require_count("num", self.num, MAX_SAMPLES)

    def collect_ensembles(self, model: "Model", size: int) -> tuple[Any, Any]:
        """Returns `size` samples for each held-out example, and those examples."""
        from ddpm_jax.evaluation.held_out_ensembles import collect_ensembles
        from ddpm_jax.inference.sampling_plan import SamplingPlan

        reason = "on this figure, which takes conditions and labels from --data"
        reject_unused_options(self, ["label", "condition", "vector"], reason)
        reference = self.load_reference_data(model)
        targets = reference.sample_test_set(model, self.num, self.seed)
        print(f"Comparing with {len(targets):,} examples of {reference.describe_test_set(targets)}")
        options = self.sampling_options
        return collect_ensembles(SamplingPlan(model, self.key, self.num, options), targets, size)


@dataclass(frozen=True, kw_only=True)
class RankHistogram(EnsembleFigure):
    """The rank of held-out targets among their ensembles. It is flat if they are calibrated."""

    samples_per_condition: int = SAMPLES_PER_CONDITION
    """The size of each ensemble."""

    def render_figure(self) -> "Image":
        from ddpm_jax.evaluation.held_out_ensembles import require_ensemble_model
        from ddpm_jax.figures.ensembles import rank_histogram_figure

        size, model = self.samples_per_condition, self.load_model()
        require_count("--samples-per-condition", size, MAX_SAMPLES_PER_CONDITION)
        require_ensemble_model(model, "A rank histogram")
        return rank_histogram_figure(*self.collect_ensembles(model, size))


@dataclass(frozen=True, kw_only=True)
class PowerSpectra(EnsembleFigure):
    """The radially averaged power spectra of samples and of held-out examples."""

    def render_figure(self) -> "Image":
        from ddpm_jax.figures.ensembles import power_spectra_figure

        model = self.load_model()
        require(model.spatial_shape, "A spectrum needs a spatial axis, but this model has vectors.")
        ensembles, targets = self.collect_ensembles(model, 1)
        return power_spectra_figure(ensembles[:, 0], targets)


@dataclass(frozen=True, kw_only=True)
class Loss(Figure):
    """The loss curves of one or more runs."""

    runs: Positional[tuple[str, ...]]
    """Run directories."""

    def list_input_paths(self) -> list[str | None]:
        return [*self.runs]

    def render_figure(self) -> "Image":
        from ddpm_jax.data.dataset import to_printable
        from ddpm_jax.figures.curves import loss_figure
        from ddpm_jax.storage.model_io import read_metrics

        require(self.runs, "Pass at least one run directory.")
        return loss_figure({to_printable(run): read_metrics(run) for run in self.runs})


Figures = (
    Annotated[Noising, subcommand("noising")]
    | Annotated[Schedules, subcommand("schedules")]
    | Annotated[Chain, subcommand("chain")]
    | Annotated[Gaussian, subcommand("gaussian")]
    | Annotated[Progressive, subcommand("progressive")]
    | Annotated[Latents, subcommand("latents")]
    | Annotated[RateDistortion, subcommand("rate-distortion")]
    | Annotated[Neighbours, subcommand("neighbours")]
    | Annotated[RankHistogram, subcommand("rank-histogram")]
    | Annotated[PowerSpectra, subcommand("power-spectra")]
    | Annotated[Loss, subcommand("loss")]
)


def _decode_rows(model: "Model", rows: Any) -> Any:
    """Decodes an array with two batch axes."""
    images = model.decode(rows.reshape(-1, *rows.shape[2:]))
    return images.reshape(*rows.shape[:2], *images.shape[1:])


def main(arguments: Sequence[str]) -> None:
    """Plot one of the paper's figures, loss curves, a rank histogram or power spectra."""
    figure: Figure = parse_arguments("plot", Figures, arguments)
    start_jax(join_hosts=False)
    with figure.reserve_output(arguments[0], figure.suffixes) as file:
        write_image(file, figure.render_figure())
