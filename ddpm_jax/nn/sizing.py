"""Counts of resolution levels and tokens, from which each network derives its default size."""

import math

MAX_TOKEN_COUNT = 256


def count_unet_levels(image_size: int) -> int:
    """Returns the U-Net levels that downsample `image_size` to about 8, or to 4 if it is small."""
    return 2 if image_size < 16 else min(max(math.ceil(math.log2(image_size / 4)), 3), 6)


def count_halvings(spatial_shape: tuple[int, ...], max_token_count: int) -> int:
    """Returns how often to halve all axes to reach `max_token_count`, as the shortest allows."""
    limit = min(min(spatial_shape).bit_length() - 1, 8)
    return next(
        (n for n in range(limit) if count_tokens(spatial_shape, n) <= max_token_count), limit
    )


def count_tokens(spatial_shape: tuple[int, ...], halvings: int) -> int:
    return math.prod(math.ceil(size / 2**halvings) for size in spatial_shape)
