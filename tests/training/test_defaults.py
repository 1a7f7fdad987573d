"""Normalization, conditioning and resuming under the default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    make_gaussian_model,
    make_normal_array,
    make_tiny_config,
    make_uint8_images,
    write_images,
)
from networks import POINTS, make_custom_model, make_muon_config

import ddpm_jax as ddpm
from ddpm_jax.diffusion.model import GuideParams
from ddpm_jax.distillation.api import plan_distillation
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training import loop
from ddpm_jax.training.setup.builders import ComponentOverrides
from ddpm_jax.training.setup.resolve import resolve_new_run

TEMPERATURES = np.random.default_rng(0).uniform(280, 320, (4000, 1))
PAIRS = ddpm.load_dataset(TEMPERATURES + make_normal_array(4000, 1), condition=TEMPERATURES)
NO_RESIZING = {"image_size": None, "channels": None}


@pytest.fixture(scope="module")
def scalar_model(tmp_path_factory):
    settings = {"steps": 600, "sample_every": 0, "choose_sampler": False}
    config = ddpm.load_config("small_images", model={"widths": [16], "blocks": 1}, train=settings)
    return ddpm.train(config, tmp_path_factory.mktemp("scalar"), data=PAIRS)


def sample_temperatures(model, temperature, **settings):
    condition = model.normalize_condition([temperature])
    x = ddpm.sample(model, jax.random.key(0), 2000, condition=condition, steps=100, **settings)
    return np.asarray(model.to_data(x))


@pytest.mark.parametrize("temperature", [290, 300])
@pytest.mark.one_device
def test_samples_match_conditional_distribution(scalar_model, temperature):
    samples = sample_temperatures(scalar_model, temperature)
    np.testing.assert_allclose([samples.mean(), samples.std()], [temperature, 1], atol=0.3)


@pytest.mark.one_device
def test_null_condition_gives_marginal_distribution(scalar_model):
    samples = sample_temperatures(scalar_model, 290, guidance=0.0)
    np.testing.assert_allclose([samples.mean(), samples.std()], [300, 11.6], atol=2)


def test_unnormalized_condition_is_rejected(scalar_model, key):
    with pytest.raises(ddpm.UserError, match="normalize_condition"):
        ddpm.sample(scalar_model, key, 2, condition=np.float32([300]))


def test_custom_network_gets_out_of_range_null_condition(key):
    model = make_gaussian_model(shape=(1,)).replace(
        apply=lambda w, x_t, t, condition: w[0] * condition
    )
    model = resolve_new_run(make_muon_config(1), ComponentOverrides(model, PAIRS)).model
    conditioning = PAIRS.conditioning(slice(None))

    def is_out_of_range(model, examples):
        return jnp.float32(
            abs(model.conditioning["condition"]) > abs(conditioning["condition"]).max() + 1
        )

    recipe = ddpm.Recipe(optax.sgd(0.1), is_out_of_range)
    batch = ddpm.Batch(PAIRS.examples(slice(None)), **conditioning)
    assert recipe.step(recipe.init(model), key, batch)[1].loss == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(
    ("shape", "mean", "std"), [((2,), 1.013, 0.01), ((2, 2, 2, 1), 500, 20), ((), 3, 0.1)]
)
def test_custom_network_gets_standardized_values(shape, mean, std):
    values = mean + std * make_normal_array(50, *shape)
    model = make_gaussian_model(shape=shape, clip=(-1, 1))
    run = resolve_new_run(make_muon_config(1), ComponentOverrides(model, values))
    x = run.dataset.examples(slice(None))
    np.testing.assert_allclose([x.mean(), x.std()], [0, 1], atol=1e-3)
    np.testing.assert_allclose(run.model.to_data(x), values, rtol=1e-5)
    assert run.model.clip is None


def test_custom_network_gets_values_near_unit_scale_unchanged():
    run = resolve_new_run(
        make_muon_config(1), ComponentOverrides(make_custom_model("plain"), POINTS[:50])
    )
    np.testing.assert_array_equal(run.dataset.examples(slice(None)), POINTS[:50])
    assert run.dataset.reading == "values as they are"


def test_single_class_is_rejected(tmp_path):
    write_images(tmp_path / "images", make_uint8_images(2, 8, 8))
    config = make_tiny_config(data={"source": str(tmp_path)}, model={"conditional": True})
    with pytest.raises(ddpm.UserError, match="the only one is images"):
        resolve_new_run(config, ComponentOverrides())


def test_student_reads_new_source_with_teacher_spec(tmp_path):
    for name, level in (("first", 8000.0), ("second", 9000.0)):
        table = {"x": np.full((8, 4, 4), level).tolist(), "kind": ["a", "b"] * 4}
        pq.write_table(pa.table(table), tmp_path / f"{name}.parquet")
    data = {"source": str(tmp_path / "first.parquet"), "range": (0, 20_000), "label_column": "kind"}
    config = make_tiny_config(
        data=data | NO_RESIZING, model={"conditional": True}, train={"steps": 1}
    )
    ddpm.train(config, tmp_path / "run")
    plan = plan_distillation(
        tmp_path / "run", tmp_path / "student", data=tmp_path / "second.parquet"
    )
    run = resolve_new_run(*plan)
    np.testing.assert_allclose(run.dataset.examples([0]), -0.1, rtol=1e-5)
    assert (run.model.pixel_range, run.dataset.labels[:2].tolist()) == ((0, 20_000), [0, 1])


def train_points(workdir, steps, data=POINTS, **flags):
    config = make_muon_config(steps, validate_every=2)
    return ddpm.train(config, workdir, model=make_custom_model("plain"), data=data, **flags)


def test_best_checkpoint_resets_on_new_data(tmp_path):
    train_points(tmp_path, 4)
    train_points(tmp_path, 6, POINTS + 1, allow_changes=True)  # Its losses are far higher.
    train_points(tmp_path, 8, POINTS + 1)
    losses = {line["step"]: line.get("validation_loss") for line in ddpm.read_metrics(tmp_path)}
    assert losses[4] < losses[8] < losses[6]
    assert RunDirectory(tmp_path).read_weights("best")[0] == 8


def test_resume_error_names_changed_labels(tmp_path):
    def train_with_labels(labels):
        pq.write_table(pa.table({"a": POINTS[:4, 0], "b": POINTS[:4, 1], "label": labels}), source)
        train_points(tmp_path / "run", 1, source)

    source = tmp_path / "a.parquet"
    train_with_labels([0, 0, 1, 1])
    with pytest.raises(ddpm.UserError, match=r"dataset\.labels"):
        train_with_labels([0, 1, 0, 1])


def test_interrupted_extension_keeps_default_sampler(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    finished = train_points(tmp_path, 4)
    monkeypatch.setattr(loop, "_run_steps", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_points(tmp_path, 8)
    assert finished.defaults is not None
    assert ddpm.load(tmp_path, like=finished).defaults == finished.defaults


def test_checkpoints_of_one_run_can_be_averaged(trained):
    models = [ddpm.load(trained, step=step) for step in (6, 10)]
    mean = jax.tree.map(lambda a, b: (a + b) / 2, *models)
    first, second, actual = (m.params["conv_out"]["bias"] for m in (*models, mean))
    assert all(model.weaker for model in models) and actual == (first + second) / 2


def test_jitted_function_uses_guide_params_of_its_argument(key):
    def sample_with_guide(model):
        return ddpm.sample(model, key, 4, sampler="ddim", steps=4, autoguidance=2.0)

    jitted = jax.jit(sample_with_guide)
    for mean in (0.0, -1.0):
        model = make_gaussian_model().replace(weaker=GuideParams(make_gaussian_model(mean).params))
        np.testing.assert_allclose(jitted(model), sample_with_guide(model), atol=1e-5)


@pytest.mark.one_device
def test_custom_loss_works_with_learned_variance_preset(tmp_path):
    small = {"widths": [8], "architecture": "shallow"}
    settings = {"steps": 1, "batch_size": 8, "sample_every": 0}
    config = ddpm.load_config("cifar10_improved", model=small, train=settings)
    assert ddpm.train(config, tmp_path, data=POINTS, loss=ddpm.hybrid_loss).learns_variance


def test_learned_variance_with_simple_loss_is_rejected_before_loading(run_cli_expecting_error):
    flags = ("--config", "cifar10_improved", "--data.source", "missing.npy")
    assert "never trains" in run_cli_expecting_error("train", *flags, "--loss.objective", "simple")
