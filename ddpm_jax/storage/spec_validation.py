"""Checks a `model.json` that someone else may have written, beyond the types of its fields."""

import base64
import math
import re
import zlib
from collections.abc import Iterator

from ddpm_jax.diffusion.missing_mask import MissingMask
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.errors import require
from ddpm_jax.interop.hub import is_repository_id
from ddpm_jax.storage.model_spec import ModelSpec

MAX_MASK_VALUES = 2**32


def validate_downloaded_spec(spec: ModelSpec, origin: object) -> None:
    """Rejects values that would give NaN, an unclear error, or a read of the user's files."""
    for is_valid, description in _iterate_checks(spec):
        require(is_valid, f"{origin} is corrupt: {description:.200}.")


def _iterate_checks(spec: ModelSpec) -> Iterator[tuple[object, str]]:
    yield spec.betas and all(0 < beta <= 1 for beta in spec.betas), "betas must be in (0, 1]"
    yield from _check_array("", spec.shape, None)
    yield from _check_array("", spec.data_shape, spec.units)
    if codec := spec.class_codec:
        class_count = len(spec.units.class_ids) if spec.units else 0
        is_valid = codec.class_count == class_count > 2
        yield (
            is_valid and codec.get_encoded_shape(spec.data_shape) == spec.shape,
            f"class_codec has {codec.class_count} classes, which shape or units do not match",
        )
    condition, prefix = spec.condition, "condition."
    while condition:
        yield from _check_array(prefix, condition.shape, condition.units)
        condition, prefix = condition.vector, f"{prefix}vector."
    times = (spec.defaults and spec.defaults.times) or ()
    yield all(0 <= t < len(spec.betas) for t in times), f"times {times} exceed the schedule"
    if autoencoder := spec.autoencoder:
        source, revision = autoencoder.source, autoencoder.revision
        is_pinned = is_repository_id(source) and re.fullmatch("[0-9a-f]{40}", revision or "")
        yield (
            is_pinned or not (source or revision),
            f"autoencoder.source is {source!r}, but must be empty, or a Hub id with a commit hash",
        )


def _check_array(
    prefix: str, shape: tuple[int | None, ...], units: Normalization | None
) -> Iterator[tuple[object, str]]:
    yield all(size is None or size >= 1 for size in shape), f"{prefix}shape is {shape}"
    yield (
        units is None or {len(units.offset), len(units.scale)} <= {1, *shape[-1:]},
        f"{prefix}units do not have one value for each channel of {shape}",
    )
    if units and units.missing_mask:
        yield _is_valid_mask(units.missing_mask), f"{prefix}units.missing_mask cannot be decoded"


def _is_valid_mask(mask: MissingMask) -> bool:
    """Decompresses no more than the mask's shape allows."""
    if min(mask.shape, default=0) < 1 or math.prod(mask.shape) > MAX_MASK_VALUES:
        return False
    byte_count, decompressor = math.ceil(math.prod(mask.shape) / 8), zlib.decompressobj()
    try:
        content = decompressor.decompress(base64.b64decode(mask.bits), byte_count + 1)
    except (ValueError, zlib.error):
        return False
    return decompressor.eof and len(content) == byte_count
