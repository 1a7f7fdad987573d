"""Images per second of an autoencoder's encoder and decoder, beside diffusers'.

Both sides start from a host array and end with one. diffusers runs channels-last, at our batch
size. The error is the largest difference between the outputs, relative to the largest output.
"""

from functools import partial

import numpy as np
import torch
import tyro
from common import print_table, time_alternately
from diffusers import AutoencoderKL

import ddpm_jax as ddpm
from ddpm_jax.interop.diffusers.autoencoder_files import load_autoencoder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.inference_mode()
def call_peer(peer: AutoencoderKL, direction: str, x: np.ndarray) -> np.ndarray:
    inputs = torch.from_numpy(x).to(DEVICE, peer.dtype).permute(0, 3, 1, 2)
    if direction == "encode":
        outputs = peer.encode(inputs).latent_dist.mean
    else:
        outputs = peer.decode(inputs).sample
    return outputs.permute(0, 2, 3, 1).float().cpu().numpy()


def main(
    source: str = "stabilityai/sd-vae-ft-mse",
    sizes: tuple[int, ...] = (64, 256),
    dtype: str = "float32" if DEVICE == "cpu" else "bfloat16",
    seconds: float = 10,
) -> None:
    ddpm.start_jax()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    codec = load_autoencoder(source, dtype)
    peer = AutoencoderKL.from_pretrained(source).eval()
    peer.to(DEVICE, getattr(torch, dtype), memory_format=torch.channels_last)
    rows = []
    for size in sizes:
        shape = (size, size, codec.spec.config.image_channels)
        batch_size = codec.get_batch_size(shape)
        x = np.random.default_rng(0).uniform(-1, 1, (batch_size, *shape)).astype(np.float32)
        for direction in ("encode", "decode"):
            candidates = {
                "ours": partial(getattr(codec, direction), x),
                "diffusers": partial(call_peer, peer, direction, x),
            }
            x, expected = (call() for call in candidates.values())  # Also the warm-up.
            times = time_alternately(candidates, seconds)
            rows.append(
                {"size": size, "direction": direction, "batch": batch_size}
                | {f"{name} (images/s)": batch_size / time for name, time in times.items()}
                | {"speed-up": times["diffusers"] / times["ours"]}
                | {"error": float(np.abs(x - expected).max() / np.abs(expected).max())}
            )
    print_table(rows)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
