"""The export formats. It does not import JAX, so that argument parsing can use it."""

from typing import Literal

ExportFormat = Literal["diffusers", "ddpm-jax", "stablehlo"]
