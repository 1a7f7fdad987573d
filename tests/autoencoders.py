"""Tiny random autoencoders in diffusers' format."""

import diffusers
import numpy as np
import torch


def make_diffusers_autoencoder(seed=0, **settings):
    """Returns an `AutoencoderKL` that downsamples by 2."""
    torch.manual_seed(seed)
    autoencoder = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=(4, 8),
        norm_num_groups=2,
        **settings,
    )
    for weight in autoencoder.parameters():  # Norms start as the identity.
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    return autoencoder.eval()


def save_autoencoder(directory, seed=0, **settings):
    make_diffusers_autoencoder(seed, **settings).save_pretrained(directory)
    return str(directory)


def call_torch(function, x):
    """Calls a channels-first `function` on the channels-last array `x`."""
    with torch.no_grad():
        return function(torch.tensor(np.asarray(x)).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).numpy()
