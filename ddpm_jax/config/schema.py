"""The settings of a training run. `config/policy.py` defines the field metadata."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ddpm_jax.data.config import DataConfig
from ddpm_jax.diffusion.config import DiffusionConfig, LossConfig
from ddpm_jax.errors import require, require_count, require_seed
from ddpm_jax.nn.config import DType, UNetConfig

_MUTABLE = {"on_resume": "mutable"}
_IMMUTABLE = {"on_resume": "immutable"}
_LENGTH = {"restore": "length"}
_MODEL = {"component": "model"}
_ANY_MODEL = {"component": None}
_OPTIMIZER = {"component": "optimizer"}
_NOT_INHERITED = {"inherited": False}


@dataclass(frozen=True)
class ModelConfig(UNetConfig):
    """The network architecture."""

    conditional: bool = field(default=False, metadata=_NOT_INHERITED)
    """Train a class-conditional model on the dataset's labels."""
    dtype: DType = field(default="auto", metadata=_MUTABLE | _NOT_INHERITED | _ANY_MODEL)
    """Mixed precision compute dtype. auto: bfloat16 on a TPU or a recent GPU, else float32."""
    autoencoder: str | None = None
    """Train a latent diffusion model on this AutoencoderKL: a Hugging Face id or a directory."""

    @property
    def unet(self) -> UNetConfig:
        return UNetConfig(**{entry.name: getattr(self, entry.name) for entry in fields(UNetConfig)})


@dataclass(frozen=True)
class TrainConfig:
    """Optimization, logging and checkpointing."""

    steps: int = field(default=800_000, metadata=_MUTABLE)
    """Total number of training steps."""
    minutes: float | None = field(default=None, metadata=_MUTABLE | _LENGTH)
    """Time budget in minutes. It sets the step count, up to an explicit --train.steps."""
    batch_size: int = 128
    """Global batch size: examples per step, summed over all devices and hosts."""
    optimizer: Literal["adam", "muon"] = field(default="adam", metadata=_IMMUTABLE | _OPTIMIZER)
    """Muon orthogonalizes the update of each hidden kernel, and uses Adam for other parameters."""
    lr: float = field(default=2e-4, metadata=_OPTIMIZER)
    """Peak learning rate, reached at the end of the warmup."""
    warmup_steps: int = field(default=5000, metadata=_OPTIMIZER | _LENGTH)
    """Number of linear learning rate warmup steps."""
    decay_steps: int | None = field(default=None, metadata=_OPTIMIZER | _LENGTH)
    """Step at which the linear learning rate decay ends, at 5% of the peak. None: no decay."""
    extensions: tuple[tuple[int, int], ...] = field(
        default=(), metadata=_MUTABLE | _OPTIMIZER | {"restore": "always"}
    )
    """First and last step of each learning rate warm restart. Extending a run adds one."""
    momentum: float | None = field(default=None, metadata=_OPTIMIZER)
    """Momentum (Adam's β₁). None: 0.9 for Adam, 0.95 for Muon. Short runs do better with less."""
    weight_decay: float = field(default=0.0, metadata=_OPTIMIZER)
    """Decoupled weight decay of the kernels, multiplied by the learning rate as in AdamW."""
    grad_clip: float = field(default=1.0, metadata=_OPTIMIZER)
    """Gradient clipping: the maximum global gradient norm."""
    augment_start: int = field(default=0, metadata={"restore": "always"})
    """Step at which augmentation starts. Its probability reaches model.augment at twice that."""
    ema_decay: float = 0.9999
    """Maximum decay of the exponential moving average (EMA) of the weights, used for sampling."""
    init_from: str | None = field(default=None, metadata=_IMMUTABLE)
    """Fine-tune this pretrained MODEL, with its network, noise schedule and prediction type."""
    accumulate: int = field(default=1, metadata=_MUTABLE)
    """Gradient accumulation: microbatches per step. It saves memory and gives the same update."""
    remat: bool = field(default=False, metadata=_MUTABLE | _MODEL)
    """Gradient checkpointing: recompute activations in the backward pass, to save memory."""
    steps_per_call: int | None = field(default=None, metadata=_MUTABLE)
    """Steps per dispatch to the devices. None: 10 for a small model on an accelerator."""
    log_every: int = field(default=100, metadata=_MUTABLE | _LENGTH)
    """Steps between rows of metrics.jsonl."""
    sample_every: int = field(default=5000, metadata=_MUTABLE | _LENGTH)
    """Steps between preview grids of samples. 0: no previews."""
    validate_every: int | None = field(default=None, metadata=_MUTABLE)
    """Steps between validations. None: up to 50 validations, in about 2% of the training time."""
    choose_sampler: bool = field(default=False, metadata=_MUTABLE | _LENGTH)
    """Store a fast default sampler, fitted to the data. Otherwise the default is ddpm."""
    checkpoint_every: int = field(default=0, metadata=_MUTABLE)
    """Steps between checkpoints. 0: use --train.checkpoint-minutes only."""
    checkpoint_minutes: float = field(default=10.0, metadata=_MUTABLE)
    """Maximum time between checkpoints, in minutes."""
    milestone_every: int = field(default=50_000, metadata=_MUTABLE | _LENGTH)
    """Steps between permanent checkpoints of the EMA weights. 0: none."""

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // self.accumulate

    def __post_init__(self) -> None:
        may_be_zero = {"warmup_steps", "augment_start", "ema_decay", "momentum", "weight_decay"}
        may_be_zero |= {"sample_every", "checkpoint_every", "milestone_every"}
        for name, value in vars(self).items():
            if type(value) in (int, float):
                require(
                    0 < value < 2**31 or (value == 0 and name in may_be_zero),
                    f"train.{name} is {value}, but must be "
                    f"{'non-negative' if name in may_be_zero else 'positive'} and below 2³¹.",
                )
        require_count("train.steps_per_call", self.steps_per_call or 1, 100)
        for name, value in (("ema_decay", self.ema_decay), ("momentum", self.momentum)):
            require((value or 0) < 1, f"train.{name} is {value}, but must be below 1.")
        bounds = [self.decay_steps or 2**31, *(step for pair in self.extensions for step in pair)]
        require(
            not self.extensions
            or (bounds == sorted(bounds) and all(a < b < 2**31 for a, b in self.extensions)),
            f"train.extensions is {self.extensions}, but must be increasing and start at or after "
            f"train.decay_steps, {self.decay_steps}.",
        )


class Provenance(NamedTuple):
    """Where the values of a `Config` came from."""

    explicit_keys: frozenset[str] = frozenset()
    """The dotted names of the settings that the user set."""
    follows: frozenset[str] = frozenset()
    parsed_values: Mapping[str, Any] | None = None
    """Every setting as it was parsed. A value that differs was set by `dataclasses.replace`."""


@dataclass(frozen=True)
class Config:
    """The settings of a training run."""

    seed: int = 0
    """Random seed for the initial weights, the data order and all noise."""
    # The data settings are mutable because a resumed run compares the data's fingerprint instead.
    data: DataConfig = field(default_factory=DataConfig, metadata=_MUTABLE | {"component": "data"})
    model: ModelConfig = field(
        default_factory=ModelConfig, metadata=_IMMUTABLE | _MODEL | {"inherited": True}
    )
    diffusion: DiffusionConfig = field(
        default_factory=DiffusionConfig, metadata=_IMMUTABLE | _MODEL | {"inherited": True}
    )
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    provenance: Provenance = field(default=Provenance(), repr=False, compare=False)

    def __post_init__(self) -> None:
        require_seed(self.seed)

    @cached_property
    def given(self) -> frozenset[str]:
        """The dotted names of the explicit settings, which no derived default overrides."""
        values, parsed = flatten_config(self), self.provenance.parsed_values or {}
        return self.provenance.explicit_keys | {n for n in parsed if parsed[n] != values[n]}

    @property
    def follows(self) -> frozenset[str]:
        """What the other settings are derived from: the run's "length", the "data", or both."""
        return self.provenance.follows


def list_sections() -> list[Field[Any]]:
    """Returns the fields of `Config` that are tables of settings."""
    return [entry for entry in fields(Config) if is_dataclass(entry.type)]


def flatten_config(config: Config) -> dict[str, Any]:
    """Returns every setting by its dotted name, such as "train.steps"."""
    return {"seed": config.seed} | {
        f"{section.name}.{name}": value
        for section in list_sections()
        for name, value in vars(getattr(config, section.name)).items()
    }


def require_trained_variance(objective: str, variance: str) -> None:
    require(
        objective != "simple" or not variance.startswith("learned"),
        f"The model's variance is {variance!r}, which loss.objective 'simple' never trains. "
        "Set loss.objective to hybrid or bound.",
    )
