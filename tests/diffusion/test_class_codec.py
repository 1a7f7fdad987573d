import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ddpm_jax as ddpm
from ddpm_jax.data.batching import read_training_batch
from ddpm_jax.diffusion.class_codec import ClassCodec
from ddpm_jax.diffusion.missing_mask import MissingMask
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.storage.model_spec import ModelSpec
from ddpm_jax.training.setup.codec_selection import attach_codec, select_class_codec
from ddpm_jax.training.setup.latent_dataset import encode_class_maps

IDS = (0, 3, 7)
MAPS = np.random.default_rng(0).choice(IDS, (8, 4, 4)).repeat(4, 1).repeat(4, 2).astype(np.uint8)


def make_model(ids=IDS, **fields):
    codec = ClassCodec(len(ids))
    units = Normalization((0.0,), (1.0,), True, class_ids=ids, **fields)
    shape, config = codec.get_encoded_shape((2, 2, 1)), ddpm.UNetConfig(widths=(32,), attention=())
    model = ddpm.unet_model(None, ddpm.linear_schedule(), shape, config, units=units)
    return model.replace(codec=codec)


@pytest.mark.parametrize(("class_count", "channels"), [(3, 3), (16, 16), (17, 5), (256, 8)])
@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["numpy", "jit"])
def test_every_class_round_trips(class_count, channels, wrap):
    model = make_model(tuple(range(0, 2 * class_count, 2)))
    values = np.float32([*model.units.class_ids, np.nan]).reshape(1, 1, -1, 1)
    codes = wrap(model.from_data)(values)
    assert codes.shape[-1] == channels
    np.testing.assert_array_equal(wrap(model.to_data)(codes), values)


@pytest.mark.parametrize("pair", [(0, 7), (3, 7)])
def test_mixture_of_two_classes_is_one_of_them(pair):
    model, weights = make_model(), np.linspace(0, 1, 11).reshape(1, 1, -1, 1)
    first, last = (model.from_data(np.full((1, 1, 1, 1), value)) for value in pair)
    assert set(model.to_data(weights * first + (1 - weights) * last).ravel()) == set(pair)


def test_constant_mask_covers_all_code_channels():
    is_missing = np.eye(2, dtype=bool)[..., None]
    model = make_model(has_missing_values=True, missing_mask=MissingMask.from_array(is_missing))
    assert (model.get_missing((1, *model.shape)) == is_missing).all()
    assert (jnp.isnan(model.to_data(jnp.zeros((1, *model.shape)))) == is_missing).all()


def test_codec_is_stored():
    spec = ModelSpec.from_json(ModelSpec.from_model(make_model()).to_json(), "model.json")
    assert spec.create_built_in_model("auto").codec == ClassCodec(3)


def test_random_crops_are_encoded():
    dataset = ddpm.load_dataset(MAPS, crop="random", image_size=8)
    codec = select_class_codec(dataset, None)
    expected = read_training_batch(dataset, 4, 0, 1).images
    codes = read_training_batch(encode_class_maps(dataset, codec), 4, 0, 1).images
    np.testing.assert_allclose(codec.decode(codes), expected, atol=1e-6)


def test_binary_mask_needs_no_codec():
    assert select_class_codec(ddpm.load_dataset(np.uint8(MAPS > 0)), None) is None


def test_fine_tuning_rejects_other_class_count():
    with pytest.raises(ddpm.UserError, match="maps of 4 classes"):
        attach_codec(make_model(), ClassCodec(4), ddpm.load_dataset(MAPS))
