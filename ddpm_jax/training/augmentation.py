"""Augmentation that does not leak into samples (Karras et al. 2022, appendix F.2).

The network is conditioned on each image's augmentation labels. Sampling omits them, which means
no augmentation. Each transform only permutes pixels or channels, so none blurs.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ddpm_jax.diffusion.model import Conditioning
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.errors import require

MAX_SHIFT_FRACTION = 1 / 8


def augment_batch(
    x_0: Array, conditioning: Conditioning, keys: Array, probability: float | Array
) -> tuple[Array, Conditioning]:
    """Applies flips, transposition, translation and channel rotation, each with `probability`."""
    require(
        is_image_shape(x_0.shape[1:]),
        f"`augment` needs images, got examples of shape {x_0.shape[1:]}.",
    )
    augment = partial(_augment_image, probability)
    images = {
        name: value for name, value in conditioning.items() if is_image_shape(value.shape[1:])
    }
    x_0, images, labels = jax.vmap(augment)(keys, x_0, images)
    return x_0, conditioning | images | {"augment": labels}


def _augment_image(
    probability: float | Array, key: Array, x: Array, conditions: Conditioning
) -> tuple[Array, Conditioning, Array]:
    height, width, channels = x.shape
    variates, amounts = jax.random.uniform(key, (2, 5))
    # A condition may differ in size and channels, so only the first three transforms apply to it.
    is_unconditional = not conditions
    is_applicable = jnp.array(
        [True, True, height == width, is_unconditional, is_unconditional and channels == 3]
    )
    flip_x, flip_y, transpose, shift, rotate_channels = is_applicable & (variates < probability)

    def reorient_image(image: Array) -> Array:
        image = jnp.where(flip_x, image[:, ::-1], image)
        image = jnp.where(flip_y, image[::-1], image)
        return jnp.where(transpose, image.swapaxes(0, 1), image) if height == width else image

    x, shifts = reorient_image(x), []
    for axis, size in enumerate((height, width)):
        pixels = jnp.round(shift * (2 * amounts[axis] - 1) * MAX_SHIFT_FRACTION * size).astype(int)
        reflected = size - 1 - abs(size - 1 - abs(jnp.arange(size) + pixels))
        x = jnp.take(x, reflected, axis, mode="clip")
        shifts.append(pixels / (MAX_SHIFT_FRACTION * size))
    rotation = rotate_channels * jnp.where(amounts[2] < 0.5, 1, 2)
    x = jnp.roll(x, rotation, axis=-1)
    labels = jnp.array(
        [flip_x, flip_y, transpose, *shifts, rotation == 1, rotation == 2], jnp.float32
    )
    return x, jax.tree.map(reorient_image, conditions), labels
