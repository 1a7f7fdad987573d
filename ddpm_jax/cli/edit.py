"""The editing commands: `ddpm-jax interpolate`, `inpaint`, `redraw` and `invert`."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tyro.conf import Positional

from ddpm_jax.cli.options import (
    ClassOptions,
    ImageOutputOptions,
    ModelOptions,
    SamplerOptions,
    SeedOptions,
    require_image_model,
    write_image,
)
from ddpm_jax.cli.parsing import parse_arguments, reject_unused_options
from ddpm_jax.errors import require, require_count
from ddpm_jax.runtime.atomic_io import OutputFile
from ddpm_jax.runtime.jax_setup import start_jax
from ddpm_jax.runtime.progress import create_progress_bar
from ddpm_jax.sampling.config import SamplerName

if TYPE_CHECKING:
    from numpy import ndarray

    from ddpm_jax.data.spec import DataSpec
    from ddpm_jax.diffusion.model import Model

MAX_VARIANTS = 1024


@dataclass(frozen=True, kw_only=True)
class EditOptions(ImageOutputOptions, SeedOptions, ClassOptions, ModelOptions):
    image: Positional[str]
    """An image file, which is resized and centre-cropped to the model's size; or an .npy of one
    example in the data's units."""

    def list_input_paths(self) -> list[str | None]:
        return [*super().list_input_paths(), self.image]

    def read_spec(self, model: "Model") -> "DataSpec":
        from ddpm_jax.inference.input_files import read_data_spec

        return read_data_spec(self.model, model)

    def read_values(self, model: "Model", file: str) -> "ndarray":
        """Returns the example in `file` as a batch of one, in the data's units."""
        from ddpm_jax.inference.edit_inputs import read_example

        return read_example(file, model, self.read_spec(model))[None]

    def get_edit_conditioning(self, model: "Model", num: int = 1) -> dict[str, Any]:
        """Without --label, a class-conditional model runs unconditionally."""
        return self.get_conditioning(model, num) | ({"labels": None} if self.label is None else {})


@dataclass(frozen=True, kw_only=True)
class VariantOptions(EditOptions):
    num: int = 1
    """The number of variants. In a .png, one is written at the model's size, and several as a
    grid."""
    out: str | None = None
    """A .png, or an .npy of shape (num, ...) in the data's units. None: an unused name in the
    current directory, with the suffix .npy if the input has it."""

    def __post_init__(self) -> None:
        require_count("num", self.num, MAX_VARIANTS)

    @property
    def output_suffixes(self) -> tuple[str, ...]:
        return (".npy", ".png") if self.image.lower().endswith(".npy") else (".png", ".npy")

    def write_variants(self, file: OutputFile, model: "Model", values: "ndarray") -> None:
        """Writes `values`, which are in the data's units."""
        from ddpm_jax.figures.samples import render_variants

        if str(file.name).lower().endswith(".npy"):
            _write_array(file, values)
        else:
            write_image(file, render_variants(model, values))


@dataclass(frozen=True, kw_only=True)
class InterpolateOptions(SamplerOptions, EditOptions):
    """Noises two images to timestep t, mixes them with weight λ, and denoises each mixture."""

    other: Positional[str]
    """The second image file."""
    t: tuple[int, ...] = ()
    """Timesteps, one row each. Default: a noise level that preserves outlines but not details."""
    lambdas: tuple[float, ...] = (0, 0.2, 0.4, 0.5, 0.6, 0.8, 1)
    """Interpolation weights λ, one column each."""

    def list_input_paths(self) -> list[str | None]:
        return [*super().list_input_paths(), self.other]


@dataclass(frozen=True, kw_only=True)
class RedrawOptions(SamplerOptions, VariantOptions):
    """img2img (SDEdit): noises an image to timestep t and denoises it."""

    t: int | None = None
    """The denoising strength, as a timestep: larger values change more. None: a noise level that
    preserves outlines but not details."""


@dataclass(frozen=True, kw_only=True)
class InpaintOptions(VariantOptions):
    """Regenerates the masked or NaN values of one example, given the others. Pixels use RePaint,
    and other data uses posterior sampling."""

    mask: Positional[str | None] = None
    """An image with the same aspect ratio: white to inpaint and black to keep, or transparent to
    inpaint. Or an .npy that is 1 to inpaint and 0 to keep. None: only NaN is inpainted."""
    noise: float | None = None
    """The std of the errors in the known values, in the data's units. It selects posterior
    sampling. None: they are exact."""
    steps: int = 100
    """Sampling steps."""
    jump: int | None = None
    """RePaint's jump length: the number of steps that are resampled together. None: 10."""
    repeats: int | None = None
    """RePaint's resampling count. Larger values blend the inpainted region better. None: 5."""

    def list_input_paths(self) -> list[str | None]:
        return [*super().list_input_paths(), self.mask]


@dataclass(frozen=True, kw_only=True)
class InvertOptions(SamplerOptions, EditOptions):
    """Finds the noise x_T of an image (DDIM inversion). `sample --noise` reconstructs the image,
    with the same sampler options."""

    image: Positional[str]
    """An image file, or a source of several. Each is resized and cropped to the model's size."""
    sampler: SamplerName | None = "unipc"
    """The deterministic sampler to invert: unipc, dpm++ or ddim."""
    out: str | None = "x_T.npy"
    """The output .npy file."""


def run_interpolate(arguments: Sequence[str]) -> None:
    """Interpolate between two images in latent space."""
    options: InterpolateOptions = parse_arguments("interpolate", InterpolateOptions, arguments)
    require(options.lambdas, "--lambdas needs at least one value.")
    with _start_edit(options, "interpolation", (".png",)) as (file, model):
        from ddpm_jax.figures.reverse import interpolation_figure
        from ddpm_jax.sampling import editing

        require_image_model(model)
        values = [options.read_values(model, name) for name in (options.image, options.other)]
        x_0, other = (model.from_data(each)[0] for each in values)
        times = options.t or (editing.get_default_timestep(model),)
        with _create_denoising_bar(options, model, times) as bar:
            settings = options.sampler_options | options.get_edit_conditioning(model)
            settings["progress"] = bar.update
            rows = [
                editing.interpolate(model, options.key, x_0, other, t, options.lambdas, **settings)
                for t in times
            ]
        first, second = (model.data_units.from_data(each)[0] for each in values)
        rows = [model.decode(row) for row in rows]
        write_image(file, interpolation_figure(first, second, rows, times, options.lambdas))


def run_redraw(arguments: Sequence[str]) -> None:
    """Noise an image and denoise it (img2img, SDEdit)."""
    options: RedrawOptions = parse_arguments("redraw", RedrawOptions, arguments)
    with _start_edit(options, "redrawn", options.output_suffixes) as (file, model):
        from ddpm_jax.sampling import editing

        t = editing.get_default_timestep(model) if options.t is None else options.t
        x_0 = model.from_data(options.read_values(model, options.image)).repeat(options.num, 0)
        settings = options.sampler_options | options.get_edit_conditioning(model)
        with _create_denoising_bar(options, model, [t]) as bar:
            x = editing.redraw(model, options.key, x_0, t, progress=bar.update, **settings)
        options.write_variants(file, model, model.to_data(x))


def run_inpaint(arguments: Sequence[str]) -> None:
    """Inpaint a masked region, or complete sparse observations."""
    options: InpaintOptions = parse_arguments("inpaint", InpaintOptions, arguments)
    with _start_edit(options, "inpainted", options.output_suffixes) as (file, model):
        from ddpm_jax.inference.edit_inputs import read_inpainting_mask
        from ddpm_jax.inference.value_inpainting import inpaint_values

        values = options.read_values(model, options.image)[0]
        mask = read_inpainting_mask(options.mask, options.image, values, options.read_spec(model))
        settings = {name: getattr(options, name) for name in ("noise", "steps", "jump", "repeats")}
        settings |= options.get_edit_conditioning(model)
        results = inpaint_values(model, options.key, values, mask, options.num, **settings)
        options.write_variants(file, model, results)


def run_invert(arguments: Sequence[str]) -> None:
    """Find the noise that generates an image (DDIM inversion)."""
    options: InvertOptions = parse_arguments("invert", InvertOptions, arguments)
    reject_unused_options(options, ["seed"], "on inversion, which is deterministic")
    start_jax(join_hosts=False)
    with options.reserve_output("x_T", (".npy",)) as file:
        from ddpm_jax.inference.batched_inversion import invert_dataset
        from ddpm_jax.inference.input_files import open_examples

        model = options.load_model()
        data = open_examples(options.image, model.data_shape, options.read_spec(model))
        require_count("The number of images", len(data), MAX_VARIANTS)
        conditioning = options.get_edit_conditioning(model, len(data))
        _write_array(file, invert_dataset(model, data, conditioning, **options.sampler_options))


@contextlib.contextmanager
def _start_edit(
    options: EditOptions, stem: str, suffixes: tuple[str, ...]
) -> Iterator[tuple[OutputFile, "Model"]]:
    start_jax(join_hosts=False)
    with options.reserve_output(stem, suffixes) as file:
        yield file, options.load_model()


def _write_array(file: OutputFile, array: "ndarray") -> None:
    import numpy as np

    with file.open() as stream:
        np.save(stream, array)
    print(f"Wrote {file.name}")


def _create_denoising_bar(
    options: InterpolateOptions | RedrawOptions, model: "Model", times: Sequence[int]
) -> Any:
    from ddpm_jax.sampling.sample import build_sampler

    require(
        options.sampler != "tuned",
        "The tuned sampler cannot start from an image. Use --sampler unipc.",
    )
    rules = [
        build_sampler(
            model, start=t, **options.sampler_options, **options.get_edit_conditioning(model)
        )[1]
        for t in times
    ]
    return create_progress_bar("Denoising", sum(len(rule.times) for rule in rules), "step")
