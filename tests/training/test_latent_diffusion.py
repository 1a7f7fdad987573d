import shutil
from dataclasses import replace

import numpy as np
import pytest
from autoencoders import save_autoencoder
from helpers import make_tiny_config, make_uint8_images

import ddpm_jax as ddpm
from ddpm_jax.diffusion.latent_codec import LatentCodec
from ddpm_jax.distillation.api import plan_distillation
from ddpm_jax.interop.diffusers.autoencoder_files import load_autoencoder
from ddpm_jax.storage.model_spec import build_portable_spec
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training.setup import latent_dataset
from ddpm_jax.training.setup.builders import ComponentOverrides
from ddpm_jax.training.setup.latent_dataset import encode_dataset
from ddpm_jax.training.setup.resolve import encode_run_data, resolve_new_run, resolve_resumed_run

IMAGES = make_uint8_images(40, 8, 8, 3)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("latent")
    np.save(directory / "images.npy", IMAGES)
    save_autoencoder(directory / "vae")
    save_autoencoder(directory / "other", seed=1)
    return directory


@pytest.fixture(scope="module")
def codec(directory):
    return load_autoencoder(str(directory / "vae"))


def make_config(directory, autoencoder="vae", data=None, **train):
    return make_tiny_config(
        data={
            "source": str(directory / "images.npy"),
            "channels": 3,
            "flip": False,
            **(data or {}),
        },
        model={"autoencoder": str(directory / autoencoder)} if autoencoder else {},
        train={"steps": 1, "sample_every": 0, **train},
    )


@pytest.fixture(scope="module")
def trained(directory):
    return ddpm.train(make_config(directory), directory / "run")


def resolve_stored_run(directory, config):
    run = RunDirectory(directory / "run")
    return resolve_resumed_run(config, ComponentOverrides(), run, run.read_record())


def test_training_latents_are_standardized(trained):
    latents = trained.from_data(IMAGES)
    assert (trained.shape, trained.data_shape, trained.clip) == ((4, 4, 4), (8, 8, 3), None)
    np.testing.assert_allclose(latents.mean((0, 1, 2)), 0, atol=1e-4)
    np.testing.assert_allclose(latents.std((0, 1, 2)), 1, atol=1e-4)


def test_load_restores_codec(directory, trained):
    assert ddpm.load(directory / "run").codec == trained.codec


def test_resumed_run_reads_same_latents(directory, trained):
    resolved = resolve_stored_run(directory, make_config(directory, autoencoder=None))
    latents = encode_run_data(resolved, ComponentOverrides()).dataset.examples(slice(None))
    np.testing.assert_array_equal(latents, trained.encode(IMAGES))


def test_resume_accepts_moved_autoencoder(directory, trained):
    shutil.copytree(directory / "vae", directory / "moved")
    spec = resolve_stored_run(directory, make_config(directory, "moved")).model.codec.spec
    assert spec == replace(trained.codec.spec, source=str(directory / "moved"))


def test_resume_rejects_other_autoencoder(directory, trained):
    with pytest.raises(ddpm.UserError, match=f"trained with {trained.codec.spec.checksum}"):
        resolve_stored_run(directory, make_config(directory, "other"))


def test_load_rejects_modified_autoencoder(directory, trained, tmp_path):
    ddpm.save(trained, tmp_path)
    shutil.copytree(directory / "other", tmp_path / "autoencoder")
    with pytest.raises(ddpm.UserError, match="checksum"):
        ddpm.load(tmp_path)


def test_portable_spec_bundles_local_autoencoder(directory, trained, tmp_path):
    spec, files = build_portable_spec(trained)
    (tmp_path / "autoencoder").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert str(directory).encode() not in spec.to_json()
    codec = spec.create_built_in_model("auto", tmp_path).codec
    np.testing.assert_array_equal(codec.encode(IMAGES), trained.codec.encode(IMAGES))


def test_fine_tuning_keeps_normalization(directory, trained, tmp_path):
    np.save(tmp_path / "images.npy", IMAGES // 2)
    config = make_config(tmp_path, autoencoder=None, init_from=str(directory / "run"))
    resolved = encode_run_data(resolve_new_run(config, ComponentOverrides()), ComponentOverrides())
    assert resolved.model.codec == trained.codec


def test_student_trains_on_teacher_latents(directory, trained, tmp_path):
    config, overrides = plan_distillation(directory / "run", tmp_path)
    resolved = encode_run_data(resolve_new_run(config, overrides), overrides)
    np.testing.assert_array_equal(resolved.dataset.examples(slice(None)), trained.encode(IMAGES))


def test_flip_encodes_mirrored_pairs(codec):
    dataset = replace(ddpm.load_dataset(IMAGES, condition=IMAGES[::-1]), flip=True)
    latents, rows = encode_dataset(dataset, codec), np.array([43, 3])
    expected = np.stack([IMAGES[3, :, ::-1], IMAGES[3]])
    np.testing.assert_array_equal(latents.examples(rows), codec.encode(expected))
    np.testing.assert_array_equal(latents.condition[rows], [IMAGES[-4, :, ::-1], IMAGES[-4]])


def test_interrupted_encoding_resumes(codec, monkeypatch):
    images, encode, encoded = make_uint8_images(40, 8, 8, 3, seed=7), LatentCodec.encode, []
    dataset, expected = ddpm.load_dataset(images), codec.encode(images)

    def encode_with_interrupt(self, x):
        encoded.append(len(x))
        if len(encoded) == 2:
            raise KeyboardInterrupt
        return encode(self, x)

    monkeypatch.setattr(LatentCodec, "encode", encode_with_interrupt)
    monkeypatch.setattr(latent_dataset, "IN_MEMORY_BYTES", 0)
    with pytest.raises(KeyboardInterrupt):
        encode_dataset(dataset, codec)
    rows = np.arange(40)[::-1]
    np.testing.assert_array_equal(encode_dataset(dataset, codec).examples(rows), expected[rows])
    assert encoded == [16, 16, 16, 8]


def test_non_pixel_data_is_rejected(directory):
    config = make_config(directory, data={"range": (-np.inf, np.inf)})
    with pytest.raises(ddpm.UserError, match=r"model\.autoencoder needs pixels"):
        resolve_new_run(config, ComponentOverrides())


def test_condition_is_folded_to_latent_size(directory, tmp_path):
    np.save(tmp_path / "inputs.npy", IMAGES[::-1])
    config = make_config(directory, data={"condition": str(tmp_path / "inputs.npy")})
    condition = resolve_new_run(config, ComponentOverrides()).model.condition
    assert condition.expand_channels(np.zeros((1, 8, 8, 3))).shape == (1, 4, 4, 12)


def test_random_crops_are_rejected(directory):
    config = make_config(directory, data={"crop": "random", "image_size": 4})
    with pytest.raises(ddpm.UserError, match=r"data\.crop is 'random'"):
        resolve_new_run(config, ComponentOverrides())
