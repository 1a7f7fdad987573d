"""Downloads, verifies and converts the standard FID weights."""

import hashlib
import urllib.request
from typing import Any

import numpy as np

from ddpm_jax.errors import UserError, require
from ddpm_jax.interop.torch_state_dict import read_state_dict
from ddpm_jax.runtime import cache
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.runtime.paths import PathLike, as_path
from ddpm_jax.runtime.progress import log_message

FILE_NAME = "pt_inception-2015-12-05-6726825d.pth"
URL = f"https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/{FILE_NAME}"
SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
MAX_BYTES = 2**28
NORM_EPS = 1e-3


def load_inception_params(file: PathLike | None, sha256: str) -> Any:
    """Returns the Flax parameters of `Inception`. If `file` is None, it is downloaded once."""
    if file is None:
        path: object = URL
        key = compute_fingerprint([sha256])
        content = cache.get_or_compute(
            "weights", key, key, ".pth", lambda: _verify_checksum(_download_weights(), URL, sha256)
        )
    else:
        with as_path(file).open("rb") as stream:
            path, content = file, stream.read(MAX_BYTES)
    weights = read_state_dict(_verify_checksum(content, path, sha256))
    require("fc.weight" in weights, f"{path} is not an Inception state dict: fc.weight is missing.")
    params = {"fc": {"kernel": weights["fc.weight"].T}}
    for layer in (name.removesuffix(".conv.weight") for name in weights if ".conv." in name):
        gain = weights[f"{layer}.bn.weight"] / np.sqrt(
            weights[f"{layer}.bn.running_var"] + NORM_EPS
        )
        params[layer] = {
            "kernel": weights[f"{layer}.conv.weight"].transpose(2, 3, 1, 0) * gain,
            "bias": weights[f"{layer}.bn.bias"] - weights[f"{layer}.bn.running_mean"] * gain,
        }
    return params


def _download_weights() -> bytes:
    log_message(f"Downloading {URL}")
    try:
        with urllib.request.urlopen(URL, timeout=60) as response:
            return bytes(response.read(MAX_BYTES))
    except OSError as error:
        raise UserError(
            f"{URL} could not be downloaded ({error}).\n"
            "Pass a local copy with --inception-weights, or use --features pixels."
        ) from None


def _verify_checksum(content: bytes, origin: object, sha256: str) -> bytes:
    actual = hashlib.sha256(content).hexdigest()
    require(actual == sha256, f"{origin} has SHA-256 {actual}, expected {sha256}.")
    return content
