import contextlib

import diffusers
import jax
import numpy as np
import optax
import pytest
import torch
from diffusers.pipelines.ddpm import pipeline_ddpm
from diffusers.schedulers import scheduling_ddpm
from helpers import (
    assert_identical,
    compute_relative_error,
    make_gaussian_model,
    make_random_model,
    snapshot_files,
)
from networks import make_custom_model

import ddpm_jax as ddpm
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.diffusion.model import GuideParams
from ddpm_jax.diffusion.rng import fold_in_keys, sample_normal_per_example
from ddpm_jax.distillation.gan_loss import GanLoss
from ddpm_jax.sampling.sample import sample_initial_noise
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training import loop

DATA = np.float32(np.random.default_rng(0).normal((1.0, -0.5), 0.5, (2000, 2)))
TRAIN_SETTINGS = {"steps": 600, "batch_size": 128, "lr": 5e-3, "sample_every": 0}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    settings = TRAIN_SETTINGS | {"lr": 2e-2, "choose_sampler": False}
    config = ddpm.load_config("small_images", train=settings)
    return ddpm.train(
        config, tmp_path_factory.mktemp("t"), model=make_custom_model("plain"), data=DATA
    )


@pytest.fixture(scope="module")
def student(teacher, tmp_path_factory):
    return ddpm.distill(teacher, tmp_path_factory.mktemp("s"), 2, data=DATA, train=TRAIN_SETTINGS)


@pytest.mark.one_device
def test_student_matches_data_std_where_teacher_fails_at_equal_nfe(teacher, student, key):
    x = ddpm.sample(student, key, 4000)
    np.testing.assert_allclose([x.mean(0), x.std(0)], [DATA.mean(0), DATA.std(0)], atol=0.06)
    assert ddpm.sample(teacher, key, 4000, grid=student.defaults.times).std(0).max() < 0.35


@pytest.mark.one_device
def test_interrupted_distillation_resumes_bit_identically(teacher, student, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(loop.TrainingInterrupted):
        patch.setattr(
            loop, "handle_stop_signals", lambda: contextlib.nullcontext(lambda step: step >= 200)
        )
        ddpm.distill(teacher, tmp_path, 2, data=DATA, train=TRAIN_SETTINGS)
    with pytest.raises(ddpm.UserError, match=r"distillation\.calls 2 → 4"):
        ddpm.distill(teacher, tmp_path, 4, data=DATA, train=TRAIN_SETTINGS, allow_changes=True)
    assert_identical(ddpm.distill(teacher, tmp_path, 2, data=DATA, train=TRAIN_SETTINGS), student)
    assert ddpm.load(tmp_path, like=teacher).defaults == student.defaults


@pytest.mark.one_device
def test_student_learns_teacher_autoguidance(teacher, key, tmp_path):
    """With a guide trained on data shifted by −0.3, the samples are shifted by +0.3."""
    config = ddpm.load_config(
        "small_images", train=TRAIN_SETTINGS | {"lr": 2e-2, "choose_sampler": False}
    )
    lower = ddpm.train(
        config, tmp_path / "lower", model=make_custom_model("plain"), data=DATA - 0.3
    )
    guided = teacher.replace(
        weaker=GuideParams(lower.params), defaults=SamplerDefaults("sde", 16, 2.0)
    )
    student = ddpm.distill(guided, tmp_path / "student", 2, data=DATA, train=TRAIN_SETTINGS)
    np.testing.assert_allclose(
        ddpm.sample(student, key, 4000).mean(0), DATA.mean(0) + 0.3, atol=0.1
    )


def test_gan_loss_recovers_data_contrast_at_each_step(key):
    """The prediction is the true image times a gain, so the optimal gain is 1."""
    schedule, times, step_index = ddpm.cosine_schedule(), np.array([500, 100]), np.arange(16) % 2
    adversary, optimizer = GanLoss(tuple(times)), optax.adam(3e-3, b1=0.5)

    def compute_loss(weights, key):
        x_0, noise, z = jax.random.normal(key, (3, 16, 2, 2, 1))
        x_t = ddpm.q_sample(schedule, x_0, times[step_index], noise)
        examples = ddpm.Examples(x_0, times[step_index], noise, x_t)
        prediction = weights["gains"][step_index, None, None, None] * x_0
        return adversary.compute_loss(
            weights["discriminator"], schedule, examples, step_index, prediction, z
        ).mean()

    @jax.jit
    def take_step(weights, optimizer_state, index):
        grads = jax.grad(compute_loss)(weights, jax.random.fold_in(key, index))
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return optax.apply_updates(weights, updates), optimizer_state

    discriminator = jax.jit(adversary.init_params)(make_gaussian_model(shape=(2, 2, 1)))
    weights = {"gains": np.float32([0.4, 0.4]), "discriminator": discriminator}
    optimizer_state, gains = optimizer.init(weights), []
    for index in range(500):
        weights, optimizer_state = take_step(weights, optimizer_state, index)
        gains.append(weights["gains"])
    np.testing.assert_allclose(np.mean(gains[250:], 0), 1, atol=0.15)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda model, key: ddpm.sample(model, key, 1, sampler="unipc"), "sampler unipc"),
        (lambda model, key: ddpm.sample(model, key, 1, steps=3), "steps = 3"),
        (lambda model, key: ddpm.sample(model, key, 1, autoguidance=2), "autoguidance"),
        (lambda model, key: ddpm.redraw(model, key, DATA[:1]), "from an image"),
        (lambda model, key: ddpm.invert(model, DATA[:1]), "sampler ddim"),
        (lambda model, key: ddpm.variational_bound(model, key, DATA[:1]), "The bound"),
        (lambda model, key: ddpm.tune_solver(model, key), "tuned"),
    ],
)
def test_student_rejects_unsupported_operation(operation, message, student, key):
    with pytest.raises(ddpm.UserError, match=f"{message} has no meaning for a distilled"):
        operation(student, key)


@pytest.mark.parametrize(
    "times", [(985,), (985, 650, 350, 120), (985, 800, 660, 480, 290, 170, 90, 47)]
)
def test_exported_student_samples_match_diffusers(times, key, tmp_path, monkeypatch):
    network = ddpm.UNetConfig((32,), 1, (), middle_attention=False, groups=2)
    model = make_random_model(network, schedule=ddpm.cosine_schedule(), prediction="v")
    student = model.replace(defaults=SamplerDefaults("ddpm", len(times), times=times))
    ddpm.export(student, tmp_path)
    frames = ddpm.sample(student, key, 2)
    assert compute_relative_error(ddpm.sample(ddpm.load(tmp_path), key, 2), frames) < 1e-3

    x_T, keys = sample_initial_noise(key, np.arange(2), model.shape)
    noises = [
        x_T,
        *(sample_normal_per_example(fold_in_keys(keys, i), model.shape) for i in range(len(times))),
    ]
    noise_tensors = (torch.tensor(np.asarray(z)).permute(0, 3, 1, 2) for z in noises)
    for module in (pipeline_ddpm, scheduling_ddpm):
        monkeypatch.setattr(module, "randn_tensor", lambda *_, **__: next(noise_tensors))
    pipeline = diffusers.DDPMPipeline.from_pretrained(tmp_path)
    diffusers_samples = pipeline(2, num_inference_steps=len(times), output_type="np").images
    assert compute_relative_error(2 * diffusers_samples - 1, frames) < 2e-3


def test_distill_command_end_to_end(cli, run_cli_expecting_error, trained):
    before = snapshot_files(trained)
    command = ("distill", trained, "--calls", 4, "--autoguidance", 2, "--num", 8)
    command += ("--train.sample-every", 0, "--train.steps", 2)
    output = cli(*command, "--workdir", "student")
    assert [line.split()[:2] for line in output.splitlines()[2:5]] == [
        ["teacher", "100"],
        ["teacher", "4"],
        ["student", "4"],
    ]
    assert "would change the teacher" in run_cli_expecting_error(
        *command, "--workdir", trained, "--overwrite"
    )
    assert snapshot_files(trained) == before
    assert (
        RunDirectory("student").read_checkpoint()["critic"]["adversary/readout_embedding_0"].any()
    )
    cli("sample", "student", "--num", 4)
    assert "ddpm, 4 steps" in cli("evaluate", "student", "--features", "pixels", "--num", 4)
    assert "The bound" in run_cli_expecting_error("evaluate", "student", "--metrics", "bits")
    assert "distill" in run_cli_expecting_error("train", "--config", "student/config.toml")
