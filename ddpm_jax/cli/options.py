"""Options that several commands share."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from tyro.conf import Positional

from ddpm_jax.data.source_uri import get_source_path
from ddpm_jax.errors import UserError, require, require_seed
from ddpm_jax.nn.config import DType
from ddpm_jax.runtime import atomic_io
from ddpm_jax.runtime.paths import detect_directory_type
from ddpm_jax.sampling.config import GridName, SamplerName

if TYPE_CHECKING:
    from jax import Array
    from numpy import ndarray

    from ddpm_jax.data.dataset import Dataset
    from ddpm_jax.diffusion.model import Model
    from ddpm_jax.sampling.step_rule import StepRule

STEP_RULE_OPTIONS = ("grid", "eta", "order", "churn", "clip")


class InputOptions:
    """Options that list their input files, so that no output overwrites an input."""

    def list_input_paths(self) -> list[str | None]:
        return []


@dataclass(frozen=True, kw_only=True)
class SeedOptions:
    seed: int = 0
    """The random seed."""

    @property
    def key(self) -> "Array":
        import jax

        require_seed(self.seed)
        return jax.random.key(self.seed)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(InputOptions):
    model: Positional[str]
    """A run directory, a diffusers directory or a Hugging Face model id."""
    step: int | Literal["best"] | None = None
    """The checkpoint's step. best: the lowest validation loss. None: the latest."""
    dtype: DType = "auto"
    """The compute dtype (mixed precision). auto: bfloat16 on a TPU or a recent GPU, else
    float32."""
    image_size: int | None = None
    """The image height and width, for a model that stores none."""

    def load_model(self) -> "Model":
        from ddpm_jax.storage.model_io import load

        return load(self.model, step=self.step, dtype=self.dtype, image_size=self.image_size)

    def list_input_paths(self) -> list[str | None]:
        """Includes the training data of a run."""
        sources: list[str | None] = []
        if detect_directory_type(self.model) == "run":
            from ddpm_jax.storage.dataset_lookup import list_dataset_locations
            from ddpm_jax.storage.run_replacement import resolve_run_directory

            run = resolve_run_directory(self.model)
            with contextlib.suppress(UserError):  # Sampling works without a valid config.
                locations = list_dataset_locations(run, run.read_record() or {})
                sources = [name for location in locations for name in location.sources]
        return [*super().list_input_paths(), self.model, *map(get_source_path, sources)]


@dataclass(frozen=True, kw_only=True)
class ClassOptions(ModelOptions):
    label: str | None = None
    """The class label: its name, or its index unless the class names are numbers."""
    condition: str | None = None
    """The input of a conditional model: an image file, a source, or numbers such as 0.5,2."""
    vector: str | None = None
    """The vector beside a spatial --condition: numbers such as 0.5,2, or a source with one row per
    input."""
    guidance: float | None = None
    """The classifier-free guidance (CFG) scale. 1 disables it; 2 to 4 trade diversity for
    fidelity."""
    autoguidance: float | None = None
    """The autoguidance scale, against an earlier checkpoint. 1 disables it. None: the model's
    default."""
    guidance_interval: tuple[float, float] | None = None
    """Apply guidance only between these two noise levels σ. None: the model's default, or all."""

    @property
    def guidance_options(self) -> dict[str, Any]:
        from ddpm_jax.sampling.sample import GUIDANCE_OPTIONS

        return {name: getattr(self, name) for name in GUIDANCE_OPTIONS}

    def list_input_paths(self) -> list[str | None]:
        return [*super().list_input_paths(), *map(get_source_path, (self.condition, self.vector))]

    def get_labels(self, model: "Model", num: int) -> "ndarray | None":
        """Returns `num` labels: all of the class `--label`, or else cycling through the classes."""
        import numpy as np

        from ddpm_jax.diffusion.labels import is_number, to_labels

        require(
            math.isfinite(self.guidance or 0), f"--guidance is {self.guidance}, but must be finite."
        )
        if not model.classes:
            needs_classes = self.label is not None or (
                self.guidance is not None and not model.condition
            )
            require(not needs_classes, "This model has no classes. Remove --label and --guidance.")
            return None
        if self.label is None:
            return np.arange(num) % model.num_classes
        indices = [] if any(map(is_number, model.classes)) else map(str, range(model.num_classes))
        is_index = self.label in indices
        return np.full(num, int(self.label) if is_index else to_labels(self.label, model.classes))

    def open_conditions(self, model: "Model") -> "Dataset | None":
        from ddpm_jax.inference.input_files import open_conditions

        return open_conditions(self.model, model, self.condition, self.vector)

    def get_conditioning(self, model: "Model", num: int) -> dict[str, Any]:
        """Returns the labels, conditions and guidance options, as keyword arguments of `sample`."""
        import numpy as np

        settings = {"labels": self.get_labels(model, num)} | self.guidance_options
        if conditions := self.open_conditions(model):
            settings |= conditions.read_as_condition(np.arange(num) % len(conditions))
        return settings


@dataclass(frozen=True, kw_only=True)
class SamplerOptions(SeedOptions, ClassOptions):
    sampler: SamplerName | None = None
    """The sampler (scheduler, solver). None: the model's default with its autoguidance, or else
    ddpm."""
    steps: int | None = None
    """Sampling steps, as network evaluations (NFE); guidance doubles the NFE. None: T for ddpm,
    and 10 to 50 for the other samplers."""
    grid: GridName | None = None
    """The timestep spacing. None: the sampler's default."""
    eta: float | None = None
    """DDIM's η, from 0 (deterministic, the default) to 1."""
    order: int | None = None
    """The solver order of dpm++ and unipc: 1, 2 or 3. None: 2 below 15 steps, else 3."""
    churn: float | None = None
    """The stochasticity of heun, as EDM's S_churn. None: 0."""
    clip: bool | None = None
    """Clip x̂₀ to the data's range at every step. None: for ddpm, sde and ddim only."""

    def apply_model_defaults(self, model: "Model") -> Self:
        """Returns these options with the model's default sampler, unless `--sampler` is set."""
        from ddpm_jax.sampling.registry import resolve_sampler_options

        return replace(self, **resolve_sampler_options(model, self.sampling_options))

    @property
    def sampler_options(self) -> dict[str, Any]:
        """The keyword arguments of `build_step_rule`."""
        return {name: getattr(self, name) for name in ("sampler", "steps", *STEP_RULE_OPTIONS)}

    @property
    def sampling_options(self) -> dict[str, Any]:
        """The sampler and guidance options of `sample`."""
        return self.sampler_options | self.guidance_options

    def build_rule(self, model: "Model", conditions: "Dataset | None") -> "StepRule":
        from ddpm_jax.inference.sampling_plan import SamplingPlan

        plan = SamplingPlan(model, self.key, 1, self.sampling_options, conditions=conditions)
        return plan.build_rule()


@dataclass(frozen=True, kw_only=True)
class ImageOutputOptions(InputOptions):
    out: str | None = None
    """The output image. None: a .png with an unused name in the current directory."""
    overwrite: bool = False
    """Replace OUT if it exists."""

    def reserve_output(
        self, stem: str, suffixes: tuple[str, ...] = (".png",)
    ) -> contextlib.AbstractContextManager[atomic_io.OutputFile]:
        if self.out is None and not self.overwrite:
            return atomic_io.reserve_unique_path(stem + suffixes[0])
        path = self.out or stem + suffixes[0]
        require(path.lower().endswith(suffixes), f"{path} must end in {' or '.join(suffixes)}.")
        return atomic_io.reserve_file(path, self.overwrite, self.list_input_paths())


def write_image(file: atomic_io.OutputFile, image: Any) -> None:
    """Writes a PIL image as a PNG, or an `Animation` as a GIF."""
    from ddpm_jax.storage.png import encode_png

    file.write(image.gif if hasattr(image, "gif") else encode_png(image))
    print(f"Wrote {file.name}")


def require_image_model(model: "Model") -> "Model":
    require(
        model.is_image_model,
        "This command needs a model of greyscale or RGB images, but this one generates other data, "
        f"of shape {model.data_shape}.",
    )
    return model
