"""The names of metrics and feature extractors. It imports no JAX, so that `--help` is fast."""

from typing import Literal

Dinov2Size = Literal["small", "base", "large", "giant"]
Dinov2Name = Literal["dinov2", "dinov2-small", "dinov2-base", "dinov2-large", "dinov2-giant"]
FeaturesName = Literal["inception", Dinov2Name, "pixels"]
FeatureMetric = Literal["fid", "is", "kid", "precision", "recall"]
EnsembleMetric = Literal["crps", "spread_skill", "psnr"]
Metric = Literal["bits", FeatureMetric, "copies", EnsembleMetric]

SAMPLES_PER_CONDITION, MAX_SAMPLES_PER_CONDITION = 8, 4096

DINOV2_SIZES: dict[str, Dinov2Size] = {
    "dinov2": "small",
    "dinov2-small": "small",
    "dinov2-base": "base",
    "dinov2-large": "large",
    "dinov2-giant": "giant",
}
