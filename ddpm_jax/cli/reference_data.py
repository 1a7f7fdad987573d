"""The `--data` options of the commands that compare a model with real data."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from ddpm_jax.cli.options import ModelOptions
from ddpm_jax.data.config import DataConfig, Layout
from ddpm_jax.data.source_uri import get_source_path

if TYPE_CHECKING:
    from ddpm_jax.diffusion.model import Model
    from ddpm_jax.evaluation.reference_data import ReferenceData


@dataclass(frozen=True)
class DataOptions:
    """The reference data set."""

    source: str | None = None
    """Any source that `train` accepts. None: the run's training data."""
    condition: str | None = None
    """The source of the conditions, for a model that was trained on paired data."""
    vector: str | None = None
    """The source of the vectors, for a model that was trained with --data.vector."""
    layout: Layout | None = None
    """The axis order of an array. None: as in the run, or inferred from the shape."""
    tfds_dir: str | None = None
    """The TFDS data directory."""


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions(ModelOptions):
    data: DataOptions = field(default_factory=DataOptions)

    def list_input_paths(self) -> list[str | None]:
        sources = self.data.source, self.data.condition, self.data.vector
        return [*super().list_input_paths(), *map(get_source_path, sources)]

    def load_reference_data(self, model: "Model") -> "ReferenceData":
        """Opens the `--data` source, or else the run's, with the model's normalization."""
        from ddpm_jax.evaluation.reference_data import find_reference_data

        return find_reference_data(self.model, model, DataConfig(**asdict(self.data)))
