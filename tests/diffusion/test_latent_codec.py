import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy
from autoencoders import call_torch, make_diffusers_autoencoder, save_autoencoder
from helpers import compute_relative_error, make_normal_array

import ddpm_jax as ddpm
from ddpm_jax.diffusion import latent_codec
from ddpm_jax.interop.diffusers.autoencoder_files import load_autoencoder
from ddpm_jax.interop.diffusers.weight_files import WEIGHTS_FILE

IMAGES, LATENTS = make_normal_array(3, 8, 8, 3), make_normal_array(3, 4, 4, 4)
MINIMAL = dict.fromkeys(("use_quant_conv", "use_post_quant_conv", "mid_block_add_attention"), False)


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    return load_autoencoder(save_autoencoder(tmp_path_factory.mktemp("vae")), "float32")


@pytest.mark.parametrize("settings", [{}, MINIMAL])
def test_outputs_match_diffusers(settings, tmp_path):
    peer = make_diffusers_autoencoder(**settings)
    codec = load_autoencoder(save_autoencoder(tmp_path, **settings), "float32")
    latents = call_torch(lambda x: peer.encode(x).latent_dist.mean, IMAGES)
    images = call_torch(lambda z: peer.decode(z).sample, LATENTS)
    assert compute_relative_error(codec.encode(IMAGES), latents) < 1e-4
    assert compute_relative_error(codec.decode(LATENTS), images) < 1e-4


def test_legacy_names_in_pipeline_subdirectory_give_same_checksum(codec, tmp_path):
    save_autoencoder(tmp_path / "vae")
    path, weights = tmp_path / "vae" / WEIGHTS_FILE, {}
    for name, weight in safetensors.numpy.load(path.read_bytes()).items():
        weights[name.replace("to_q", "query").replace("to_out.0", "proj_attn")] = weight
    safetensors.numpy.save_file(weights, path)
    assert load_autoencoder(str(tmp_path)).spec.checksum == codec.spec.checksum


def test_other_autoencoder_class_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "VQModel"}))
    with pytest.raises(ddpm.UserError, match="'VQModel', which is not implemented"):
        load_autoencoder(str(tmp_path))


def test_normalization_cancels_in_reconstruction(codec):
    normalized = codec.with_normalization([1, 2, 3, 4], [0.5, 1, 2, 4])
    expected = codec.decode(codec.encode(IMAGES))
    np.testing.assert_allclose(normalized.decode(normalized.encode(IMAGES)), expected, atol=1e-4)


def test_batches_match_exported_program(codec, monkeypatch):
    monkeypatch.setattr(latent_codec, "MAX_DEVICE_BATCH_SIZE", 2)
    latents = make_normal_array(2 * jax.local_device_count() + 1, 4, 4, 4)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 4"), np.float32)
    exported = jax.export.export(jax.jit(codec.decode))(shape)
    np.testing.assert_allclose(codec.decode(latents), exported.call(latents), atol=1e-4)


class ResamplingNetwork:
    """Has a receptive field of one pixel, so tiling must not change its output."""

    def __init__(self, config, dtype):
        self.config = replace(config, latent_channels=3)

    def apply(self, variables, x, method):
        assert max(x.shape[1:3]) <= (8 if method == "encode" else 4)
        return x[:, ::2, ::2] if method == "encode" else x.repeat(2, 1).repeat(2, 2)


def test_tiles_cover_image(codec, monkeypatch):
    monkeypatch.setattr(latent_codec, "AutoencoderKL", ResamplingNetwork)
    spec = replace(codec.spec, config=replace(codec.spec.config, latent_channels=3))
    tiled, latents = replace(codec, spec=spec, tile_size=4), make_normal_array(1, 11, 5, 3)
    images = np.repeat(np.repeat(latents, 2, 1), 2, 2)
    np.testing.assert_allclose(tiled.decode(latents), images, atol=1e-5)
    np.testing.assert_allclose(tiled.encode(images), latents, atol=1e-5)


def test_indivisible_size_is_rejected(codec):
    with pytest.raises(ddpm.UserError, match=r"9×8.*multiples of 2, such as 8×8"):
        codec.encode(np.zeros((1, 9, 8, 3), np.float32))
