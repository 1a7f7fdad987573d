"""The samplers' names and defaults, as plain values."""

from typing import Literal

SamplerName = Literal["ddpm", "sde", "ddim", "dpm++", "unipc", "heun", "tuned"]
GridName = Literal["uniform", "quadratic", "log_snr", "karras"]

MAX_TUNED_STEPS = 20
TUNED_STEPS = 10
MAX_SAMPLES = 10**8
