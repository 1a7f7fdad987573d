"""Evaluation, editing and figures of latent models and of data that is not images."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PoolingCodec, make_gaussian_model, make_normal_array, make_uint8_images
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.cli.edit import EditOptions
from ddpm_jax.data.model_inputs import get_data_spec
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.normalization import BYTES, Normalization
from ddpm_jax.figures.colors import apply_color_scale, create_color_scale
from ddpm_jax.figures.pairs import render_pairs_figure

KELVIN = Normalization((280.0,), (10.0,), extent=(-3, 3))


LATENT_MODEL = make_gaussian_model(shape=(4, 4, 1), codec=PoolingCodec(), units=BYTES)
FIELD_MODEL = make_gaussian_model(shape=(3, 4, 1), units=KELVIN)


@pytest.fixture
def use_model(monkeypatch):
    """Makes commands load a model with an exact denoiser, and returns the MODEL argument."""

    def patch_model(model):
        monkeypatch.setattr(EditOptions, "load_model", lambda self: model)
        monkeypatch.setattr(EditOptions, "read_spec", lambda self, _: get_data_spec(model, None))
        return "model"

    return patch_model


def test_reconstruction_is_scored_beside_latent_model():
    images = make_uint8_images(32, 4, 4, 1).repeat(2, 1).repeat(2, 2)
    scores = ddpm.evaluate(LATENT_MODEL, images, "fid", "pixels", 32, sampler="unipc", steps=4)
    assert scores["fid"] > 1 and scores["fid_reconstruction"] == pytest.approx(0, abs=1e-3)


def test_reconstruction_psnr_measures_codec_error():
    def predict_zero(params, x_t, t, condition):
        return jnp.zeros_like(x_t)

    model = LATENT_MODEL.replace(apply=predict_zero, condition=ConditionSpec((8, 8, 1)))
    stripes = np.broadcast_to(np.uint8([100, 151] * 4)[:, None], (4, 8, 8, 1))
    scores = ddpm.evaluate(
        model, ddpm.load_dataset(stripes, condition=stripes + 1), "psnr", steps=2
    )
    assert scores["psnr_reconstruction"] == pytest.approx(20)


def test_bound_of_latent_model_is_rejected():
    with pytest.raises(ddpm.UserError, match="no autoencoder"):
        ddpm.evaluate(LATENT_MODEL, make_uint8_images(4, 8, 8, 1), "bits")


def test_latent_inpainting_takes_pixel_mask(key):
    mask = np.zeros((8, 8), bool)
    mask[0, 0] = True
    x = ddpm.inpaint(LATENT_MODEL, key, jnp.full((1, 4, 4, 1), 9.0), mask, steps=4, repeats=1)
    np.testing.assert_array_equal(np.argwhere(x[0, ..., 0] != 9), [[0, 0]])


def test_samples_figure_decodes_latents():
    z = make_normal_array(4, 4, 4, 1)
    assert ddpm.samples_figure(LATENT_MODEL, z) == ddpm.image_grid(LATENT_MODEL.decode(z))


def test_inpaint_command_keeps_unmasked_pixels_of_latent_model(cli, use_model):
    image, mask = make_uint8_images(8, 8), np.arange(64).reshape(8, 8) >= 32
    Image.fromarray(image).save("image.png")
    Image.fromarray(mask).save("mask.png")
    cli("inpaint", use_model(LATENT_MODEL), "image.png", "mask.png", "--steps", 4, "--repeats", 1)
    result = np.asarray(Image.open("inpainted.png"))
    assert (result == image)[~mask].all() and (result == image)[mask].mean() < 0.2


def test_inpaint_command_completes_array_in_data_units(cli, use_model):
    field = np.full((3, 4), np.nan, np.float32)
    field[1, 2] = 291.7
    np.save("field.npy", field)
    cli("inpaint", use_model(FIELD_MODEL), "field.npy", "--num", 100, "--steps", 20)
    x = np.load("inpainted.npy")
    assert x.shape == (100, 3, 4, 1) and (x[:, 1, 2] == field[1, 2]).all()
    np.testing.assert_allclose([x[:, 0].mean(), x[:, 0].std()], [283, 5], atol=0.8)


@pytest.mark.parametrize(
    ("field", "mask", "message"),
    [
        (np.full((3, 4), 280), np.zeros((3, 4)), "nothing to inpaint"),
        (np.full((4, 3), 280), np.ones((3, 4)), "has shape (4, 3)"),
        (np.zeros((3, 4)), np.ones((3, 4)), "training data's units"),
        (np.full((3, 4), 280), np.full((3, 4), 0.5), "Use 1 to inpaint"),
    ],
)
def test_inpaint_command_rejects_invalid_array(
    field, mask, message, run_cli_expecting_error, use_model
):
    np.save("field.npy", field)
    np.save("mask.npy", mask)
    model = use_model(FIELD_MODEL)
    assert message in run_cli_expecting_error("inpaint", model, "field.npy", "mask.npy")


def test_volume_figure_shows_outer_slices():
    model, volumes = make_gaussian_model(shape=(4, 4, 4, 1)), make_normal_array(2, 4, 4, 4, 1)
    assert ddpm.samples_figure(model, volumes) != ddpm.samples_figure(
        model, volumes[:, [3, 1, 2, 0]]
    )


def test_missing_values_are_grey():
    values = np.array([0, np.nan, 1])
    assert (apply_color_scale(create_color_scale(values), values)[1] == 191).all()


def test_unevenly_spaced_class_ids_get_distinct_colors():
    ids = np.array([0, 1, 2, 255])
    assert len(np.unique(apply_color_scale(create_color_scale(ids, tuple(ids)), ids), axis=0)) == 4


@pytest.mark.parametrize("shape", [(5, 1), (4, 4, 4, 1)])
def test_pairs_figure_shows_vector_condition(shape):
    model = make_gaussian_model(shape=shape, condition=ConditionSpec((2,), KELVIN))
    x = make_normal_array(1, *shape)
    figures = [render_pairs_figure(model, {"condition": np.full((1, 2), v)}, x, x) for v in (0, 1)]
    assert figures[0] != figures[1]
