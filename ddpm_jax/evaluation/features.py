"""The built-in feature extractors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import jax
import numpy as np

from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.errors import require, require_choice
from ddpm_jax.evaluation.config import DINOV2_SIZES, Dinov2Size, FeaturesName
from ddpm_jax.evaluation.dinov2 import PATCH_SIZE, compute_dinov2_features, load_dinov2_weights
from ddpm_jax.evaluation.inception import Inception
from ddpm_jax.evaluation.inception_weights import SHA256, load_inception_params
from ddpm_jax.runtime import devices
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.paths import PathLike

IMAGES_PER_DEVICE = {"cpu": 8, "accelerator": 64}


@dataclass(frozen=True)
class FeatureExtractor:
    """A feature function, with a display name and a fingerprint for the statistics cache."""

    function: Callable[[np.ndarray], Any]
    name: str
    fingerprint: str | None
    """None disables the cache of reference statistics."""
    published_features: str | None = None
    """The features that papers use for FID, KID and IS. None: these features."""
    has_logits: bool = False
    """Whether `function` returns `(features, logits)`, as the Inception score needs."""

    def __call__(self, images: np.ndarray) -> Any:
        return self.function(images)

    def format_caveat(self, metric: str) -> str | None:
        """Returns why `metric` on these features differs from published values, if it does."""
        published = "VGG-16" if metric in ("precision", "recall") else self.published_features
        return published and f"not comparable with published values, which use {published}"


PIXELS = FeatureExtractor(
    lambda images: as_float(images).reshape(len(images), -1), "pixels", "pixels", "Inception"
)


def load_feature_extractor(
    name: str,
    is_image_data: bool,
    inception_weights: PathLike | None = None,
    inception_sha256: str | None = None,
) -> FeatureExtractor:
    """Returns the feature extractor that `--features` names."""
    require_choice("features", name, get_args(FeaturesName))
    if name == "pixels":
        return PIXELS
    require(is_image_data, f"{name} needs greyscale or RGB images. Use --features pixels.")
    if name in DINOV2_SIZES:
        return dinov2_features(size=DINOV2_SIZES[name])
    return inception_features(inception_weights, inception_sha256)


def inception_features(
    weights: PathLike | None = None, sha256: str | None = None
) -> FeatureExtractor:
    """Loads the Inception-v3 network that defines FID. It runs on all devices.

    Args:
        weights: A local weights file. None downloads the standard file, once.
        sha256: The file's checksum, if it is not the standard file.

    Returns:
        A function from uint8 images `[n, h, w, c]` to features `[n, 2048]` and logits `[n, 1008]`.
    """
    sha256 = (sha256 or SHA256).lower()
    function = _create_sharded_extractor(_apply_inception, load_inception_params(weights, sha256))
    if sha256 == SHA256:
        return FeatureExtractor(function, "Inception", sha256, has_logits=True)
    name = f"Inception with other weights ({sha256[:8]})"
    return FeatureExtractor(
        function, name, sha256, "the standard Inception weights", has_logits=True
    )


def dinov2_features(side: int = 224, size: Dinov2Size = "small") -> FeatureExtractor:
    """Loads DINOv2 as a feature extractor. It runs on all devices.

    Args:
        side: Images are resized to this height and width, a multiple of 14 pixels.
        size: "small", "base", "large" or "giant", with d = 384, 768, 1,024 or 1,536.
            Published distances use "large" at 224 pixels (Stein et al. 2023).

    Returns:
        A function from uint8 images `[n, h, w, c]` to class tokens `[n, d]`.
    """
    require(
        side > 0 and side % PATCH_SIZE == 0,
        f"side must be a positive multiple of {PATCH_SIZE}, got {side}.",
    )
    require_choice("DINOv2 size", size, get_args(Dinov2Size))
    weights = load_dinov2_weights(size)
    return FeatureExtractor(
        _create_sharded_extractor(partial(compute_dinov2_features, side=side), weights),
        f"DINOv2-{size} at {side} px",
        compute_fingerprint([side, *weights.values()]),
        None if (size, side) == ("large", 224) else "DINOv2-large (ViT-L/14) at 224 px",
    )


def _create_sharded_extractor(
    network: Callable[[Any, Any], Any], params: Any
) -> Callable[[np.ndarray], Any]:
    params = devices.replicate_arrays(params)
    batch_size = devices.select_backend_size(IMAGES_PER_DEVICE) * jax.device_count()

    def extract_features(images: np.ndarray) -> Any:
        batch_outputs = [
            devices.gather_to_host(network(params, devices.shard_batch(images[indices])))
            for indices, _ in devices.iterate_padded_batches(0, len(images), batch_size)
        ]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(images)], *batch_outputs)

    return extract_features


@jax.jit
def _apply_inception(params: Any, images: jax.Array) -> Any:
    return Inception().apply({"params": params}, images)
