"""The settings of the diffusion process, the loss and the default sampler."""

import math
from dataclasses import dataclass, field
from typing import Literal

from ddpm_jax.errors import require

Target = Literal["epsilon", "x0", "v", "mean", "flow"]
Variance = Literal["small", "large", "learned", "learned_range"]
TimestepSampling = Literal["uniform", "stratified", "importance", "logit_normal"]
SigmaInterval = tuple[float, float]
"""The lowest and the highest noise level σ = √((1−ᾱ)/ᾱ)."""

_LOSS_COMPONENT = {"component": "loss"}  # See config/policy.py.


@dataclass(frozen=True)
class DiffusionConfig:
    """The forward process and the parameterization of the reverse process."""

    schedule: Literal["linear", "cosine"] = "linear"
    """The noise schedule (beta schedule)."""
    timesteps: int = 1000
    """The number of diffusion timesteps, T."""
    betas: tuple[float, ...] | None = None
    """A custom noise schedule, one β per timestep. It replaces schedule and timesteps."""
    prediction: Target = "epsilon"
    """The prediction type: noise ε, data x₀, v, the posterior mean μ, or flow matching's ε − x₀."""
    variance: Variance = "small"
    """Reverse process variance: β̃, β, a learned log σ², or a learned interpolation of β̃ and β."""


@dataclass(frozen=True)
class LossConfig:
    """The training loss."""

    objective: Literal["simple", "bound", "hybrid"] = field(
        default="simple", metadata=_LOSS_COMPONENT
    )
    """Mean squared error (L_simple), the variational bound (ELBO), or Improved DDPM's L_hybrid."""
    timesteps: TimestepSampling = "uniform"
    """Timestep sampling: uniform, stratified, importance sampling, or logit-normal as in SD3."""
    low_noise_share: float = field(default=0.0, metadata=_LOSS_COMPONENT)
    """Fraction of timesteps sampled in proportion to log(1 + SNR), for v-prediction's L_simple."""
    min_snr: float | None = field(default=None, metadata=_LOSS_COMPONENT)
    """Min-SNR loss weighting: clip the weight of the x₀ error at this γ. Its authors use 5."""
    label_dropout: float = 0.1
    """Probability of dropping the conditioning, for classifier-free guidance (CFG)."""

    def __post_init__(self) -> None:
        require(
            self.min_snr is None or (0 < self.min_snr < math.inf and self.objective != "bound"),
            f"loss.min_snr is {self.min_snr}, but must be positive, or unset for objective bound.",
        )
        require(
            0 <= self.low_noise_share <= 1,
            f"loss.low_noise_share is {self.low_noise_share}, but must be in [0, 1].",
        )
        require(
            0 <= self.label_dropout < 1,
            f"loss.label_dropout is {self.label_dropout}, but must be in [0, 1).",
        )


@dataclass(frozen=True)
class SamplerDefaults:
    """The sampling settings that a model uses when the caller names no sampler."""

    sampler: str
    steps: int
    autoguidance: float | None = None
    """The autoguidance weight. It applies only if the model has guide parameters."""
    times: tuple[int, ...] | None = None
    """The timesteps that a distilled model was trained on. It supports no others."""
    guidance_interval: SigmaInterval | None = None
    """The noise levels at which `autoguidance` applies. None: all."""
    sigma_range: SigmaInterval | None = None
    """The noise levels of all steps after the first. None: the sampler's default grid."""

    def __str__(self) -> str:
        weight = "" if self.autoguidance in (None, 1) else f", autoguidance {self.autoguidance:g}"
        return f"{self.sampler}, {self.steps} steps{weight}"
