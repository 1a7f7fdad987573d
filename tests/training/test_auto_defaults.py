"""Config resolution, validation data, autoguidance weights and augmentation."""

import tomllib
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import (
    assert_identical,
    make_gaussian_model,
    make_random_model,
    make_uint8_images,
    snapshot_files,
    write_images,
)
from networks import POINTS, make_custom_model

import ddpm_jax as ddpm
from ddpm_jax.config.loading import config_to_tables, flatten_tables, parse_config
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.sources import open_dataset
from ddpm_jax.data.validation_split import split_train_validation
from ddpm_jax.diffusion.config import SamplerDefaults
from ddpm_jax.storage.checkpoints import list_checkpoint_steps
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training.augmentation import augment_batch
from ddpm_jax.training.callbacks.validation import Validator
from ddpm_jax.training.setup.auto_defaults import (
    DatasetSize,
    Hardware,
    RunContext,
    needs_timing,
    resolve_config,
    resolve_schedule,
)
from ddpm_jax.training.setup.builders import ComponentOverrides, build_lr_schedule
from ddpm_jax.training.setup.resolve import resolve_new_run

CPU = Hardware(is_cpu=True, device_count=1, memory_bytes=10**10)


def resolve_settings(config, hardware=CPU, budget_steps=None, **facts):
    context = RunContext(hardware, **facts)
    config = resolve_config(config, context)
    return resolve_schedule(config, context.overrides, context.stored_config, budget_steps)


def resolve_train_config(preset, **train):
    return resolve_settings(ddpm.load_config(preset, train=train)).train


def resolve_stored_config(budget_steps=None, **train):
    """Returns a new run's config as it is read back from config.toml."""
    config = ddpm.load_config("small_images", train=train)
    config = resolve_settings(
        config, budget_steps=budget_steps, dataset_size=DatasetSize(500, (8, 8, 1))
    )
    return parse_config(flatten_tables(config_to_tables(config)))


def resolve_resumed_config(stored, hardware=CPU, **train):
    return resolve_settings(
        ddpm.load_config("small_images", train=train), hardware, stored_config=stored
    )


def train_points(workdir, **settings):
    config = ddpm.load_config("small_images", train={"batch_size": 32, "lr": 2e-2} | settings)
    return ddpm.train(config, workdir, model=make_custom_model("plain"), data=POINTS)


@pytest.mark.parametrize("preset", ["digits", "photos", "cifar10_fast"])
@pytest.mark.parametrize("steps", [1, 30, 1000, 10**6])
def test_learning_rate_schedule_scales_to_steps(preset, steps):
    train = resolve_train_config(preset, steps=steps)
    early, final = (float(build_lr_schedule(train)(step)) for step in (steps // 20, steps))
    assert early > 0.9 * train.lr and final == pytest.approx(train.lr / 20)


@pytest.mark.parametrize("preset", ["digits", "photos", "cifar10_fast"])
@pytest.mark.parametrize("steps", [1, 30, 1000, 10**6])
def test_callback_intervals_scale_to_steps(preset, steps):
    train = resolve_train_config(preset, steps=steps)
    assert max(train.sample_every, train.milestone_every, train.log_every) <= (steps + 1) / 2


def test_paper_preset_has_no_derived_settings():
    config = ddpm.load_config("cifar10", train={"steps": 100})
    assert resolve_settings(config, dataset_size=DatasetSize(500, (32, 32, 3))) == config


def test_explicit_settings_are_not_derived():
    train = resolve_train_config("photos", steps=100, lr=0.5, warmup_steps=7, decay_steps=900)
    assert (train.lr, train.warmup_steps, train.decay_steps) == (0.5, 7, 900)


def test_replaced_config_resolves_like_loaded_config():
    config = ddpm.load_config("photos")
    config = replace(config, train=replace(config.train, steps=300, lr=0.5))
    assert resolve_settings(config).train == resolve_train_config("photos", steps=300, lr=0.5)


@pytest.mark.parametrize(("source_size", "expected"), [(7, 6), (30, 28), (70, 32)])
def test_image_size_is_derived_without_upscaling(source_size, expected):
    config = ddpm.load_config("photos", data={"source": "images"})
    assert resolve_settings(config, source_image_size=source_size).data.image_size == expected


@pytest.mark.parametrize(
    ("example_count", "dropout", "augment"),
    [(1000, 0.1, 0.15), (5000, 0.1, 0.05), (20_000, 0.1, 0), (20_001, 0, 0)],
)
def test_regularization_is_derived_from_example_count(example_count, dropout, augment):
    size = DatasetSize(example_count, (8, 8, 1))
    model = resolve_settings(ddpm.load_config("small_images"), dataset_size=size).model
    assert (model.dropout, model.augment) == (dropout, augment)


def resolve_photos_on_gpu(gigabytes):
    gpu = Hardware(is_cpu=False, device_count=4, memory_bytes=gigabytes * 10**9)
    return resolve_settings(
        ddpm.load_config("photos"), gpu, dataset_size=DatasetSize(500, (128, 128, 3))
    )


@pytest.mark.parametrize(("gigabytes", "accumulate"), [(80, 1), (4, 4)])
def test_gradient_accumulation_is_derived_from_device_memory(gigabytes, accumulate):
    train = resolve_photos_on_gpu(gigabytes).train
    assert (train.batch_size, train.accumulate) == (32, accumulate)


def test_accelerator_network_has_attention_at_low_resolutions():
    model = resolve_photos_on_gpu(80).model
    assert len(model.widths) == 5 and model.attention == (3, 4)


def test_fine_tuning_inherits_parent_network():
    parent = make_random_model(ddpm.UNetConfig((8, 16), 1, (), groups=2))
    config = resolve_settings(
        ddpm.load_config("small_images", train={"init_from": "x"}), parent=parent
    )
    assert (config.model.widths, config.data.size) == ((8, 16), parent.shape[:2])


def test_resumed_run_keeps_stored_settings_on_other_hardware():
    stored = resolve_stored_config(budget_steps=300)
    assert resolve_resumed_config(stored, Hardware(False, 8, 10**11)) == stored


def test_time_budget_sets_schedule_length():
    train = resolve_stored_config(budget_steps=300, minutes=1).train
    assert train.steps == train.decay_steps == 300


def test_resumed_run_is_not_timed_again():
    stored = resolve_stored_config(budget_steps=300, minutes=1)
    resumed = resolve_resumed_config(stored, minutes=1)
    assert resumed == stored and not needs_timing(resumed, stored)


def test_explicit_steps_replace_stored_time_budget():
    train = resolve_resumed_config(
        resolve_stored_config(budget_steps=300, minutes=1), steps=400
    ).train
    assert (train.steps, train.minutes) == (400, None)


def test_extended_run_gets_warm_restart():
    train = resolve_resumed_config(resolve_stored_config(steps=20), steps=220).train
    assert (train.decay_steps, train.extensions) == (20, ((20, 220),))


def test_extended_run_gets_longer_intervals():
    assert (
        resolve_resumed_config(resolve_stored_config(steps=20), steps=220).train.milestone_every
        == 110
    )


@pytest.mark.parametrize(
    ("source_size", "count", "size", "split_sizes"), [(30, 120, 28, (110, 10)), (70, 8, 32, (8, 0))]
)
def test_image_directory_determines_run_defaults(source_size, count, size, split_sizes, tmp_path):
    write_images(tmp_path, make_uint8_images(count, source_size, source_size + 9, 3))
    config = ddpm.load_config("photos", data={"source": str(tmp_path)})
    run = resolve_new_run(config, ComponentOverrides())
    assert run.model.shape == (size, size, 3) and run.config.model.widths == (32, 64, 64)
    assert run.recipe.augment == 0.15 and run.config.train.minutes == 15
    assert (len(run.dataset), len(run.validation or ())) == split_sizes


def test_held_out_examples_are_excluded_from_training():
    indexed_rows = np.float32(np.arange(400)[:, None] * [1, 1])
    data = ddpm.load_dataset(indexed_rows, labels=np.minimum(np.arange(400), 200))
    training, held_out = split_train_validation(data, DataConfig(validation="auto"))
    assert sorted(np.append(training[:][:, 0], held_out[:][:, 0])) == list(range(400))
    assert len(held_out) == 20 and len(set(training.labels)) == 201


def test_validation_setting_selects_validation_data(tmp_path):
    np.savez(
        tmp_path / "x.npz",
        x_train=make_uint8_images(9, 4, 4),
        x_val=make_uint8_images(3, 4, 4),
        x_test=make_uint8_images(5, 4, 4),
    )
    np.save(tmp_path / "other.npy", make_uint8_images(7, 8, 8))
    for validation, size in (("auto", 3), (str(tmp_path / "other.npy"), 7), ("none", 0)):
        config = DataConfig(str(tmp_path / "x.npz"), validation=validation)
        assert [
            len(split or ()) for split in split_train_validation(open_dataset(config), config)
        ] == [9, size]


@pytest.fixture(scope="module")
def points_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("points")
    return workdir, train_points(workdir, steps=300, validate_every=20, milestone_every=64)


def read_validation_losses(workdir):
    rows = ddpm.read_metrics(workdir)
    return {row["step"]: row["validation_loss"] for row in rows if "training_loss" in row}


def load_points_model(workdir, **options):
    return ddpm.load(workdir, like=make_custom_model("plain"), **options)


def test_validation_is_logged_at_its_interval(points_run):
    assert list(read_validation_losses(points_run[0])) == list(range(20, 301, 20))
    assert all("loss" in row for row in ddpm.read_metrics(points_run[0]))


def test_best_checkpoint_has_lowest_validation_loss(points_run):
    workdir, losses = points_run[0], read_validation_losses(points_run[0])
    best_step = min(losses, key=losses.get)
    assert list_checkpoint_steps(RunDirectory(workdir).best)[-1] == best_step
    assert_identical(*(load_points_model(workdir, step=step) for step in ("best", best_step)))


def test_guide_params_come_from_early_checkpoint(points_run):
    workdir = points_run[0]
    assert list_checkpoint_steps(RunDirectory(workdir).weaker) == [64, 128, 256]
    assert_identical(load_points_model(workdir).weaker.params, load_points_model(workdir, step=64))


def test_loaded_run_keeps_default_sampler(points_run, key):
    loaded, trained = load_points_model(points_run[0]), points_run[1]
    assert loaded.defaults == trained.defaults == SamplerDefaults("sde", 32)
    np.testing.assert_allclose(ddpm.sample(loaded, key, 4), ddpm.sample(trained, key, 4), atol=1e-5)


def test_default_samples_match_data_mean(points_run, key):
    samples = ddpm.sample(load_points_model(points_run[0]), key, 500)
    np.testing.assert_allclose(samples.mean(0), POINTS.mean(0), atol=0.1)


def test_saved_model_keeps_autoguidance(points_run, tmp_path):
    ddpm.save(points_run[1], tmp_path)
    loaded = ddpm.load(tmp_path, like=make_custom_model("plain"))
    assert loaded.defaults == points_run[1].defaults
    assert_identical(loaded.weaker.params, points_run[1].weaker.params)


@pytest.fixture(scope="module")
def extended_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("extended")
    for steps in (20, 220):
        train_points(workdir, steps=steps, sample_every=0)
    return workdir


def test_extended_run_stores_warm_restart(extended_run):
    train = tomllib.loads((extended_run / "config.toml").read_text())["train"]
    assert (train["decay_steps"], train["extensions"]) == (20, [[20, 220]])


def test_extended_run_trains_with_warm_restart(extended_run):
    fractions = {row["step"]: row["lr"] / 2e-2 for row in ddpm.read_metrics(extended_run)}
    assert fractions[20] < 0.11 and fractions[40] > 0.9 and fractions[220] < 0.06


def test_resuming_finished_run_writes_nothing(extended_run):
    before, config = snapshot_files(extended_run), ddpm.load_config("small_images")
    ddpm.train(config, extended_run, model=make_custom_model("plain"), data=POINTS)
    assert snapshot_files(extended_run) == before


def test_overfitting_warning_is_logged_once(capsys):
    data = ddpm.load_dataset(POINTS)
    validation = Validator(data, data, ddpm.load_config().train, [])
    pairs = [(1.3, 1), (0.66, 0.5), (0.7, 0.4), (0.8, 0.3)]
    results = []
    for held_out, training in pairs:
        is_best = validation.is_best({"validation_loss": held_out, "training_loss": training})
        results.append((is_best, "copying" in "".join(capsys.readouterr())))
    assert results == [(True, False), (True, False), (False, True), (False, False)]


@pytest.mark.parametrize(("steps", "expected"), [(1000, 1000), (1001, 0)])
def test_only_short_run_delays_augmentation(steps, expected):
    config = ddpm.load_config("small_images", train={"steps": steps, "batch_size": 32})
    assert (
        resolve_settings(config, dataset_size=DatasetSize(800, (16, 16, 3))).train.augment_start
        == expected
    )


@pytest.mark.parametrize(("step", "probability"), [(100, 0), (150, 0.2), (900, 0.4)])
def test_augmentation_probability_rises_after_its_start(step, probability, key):
    def compute_flip_share(model, examples):
        return model.conditioning["augment"][:, 0]

    recipe = ddpm.Recipe(ddpm.adam(0.0), compute_flip_share, augment=0.4, augment_start=100)
    state = recipe.init(make_gaussian_model(shape=(2, 2, 1)))._replace(step=np.int32(step))
    _, metrics = jax.jit(recipe.step)(state, key, ddpm.Batch(np.zeros((4000, 2, 2, 1), np.float32)))
    assert metrics.loss == pytest.approx(probability, abs=0.02)


def test_augment_labels_describe_applied_transforms():
    x = np.float32(make_uint8_images(200, 16, 16, 3))
    keys = jax.random.split(jax.random.key(0), len(x))
    augmented, conditioning = augment_batch(x, {}, keys, 0.3)
    assert (
        0.1 < np.mean(~conditioning["augment"].any(1)) < 0.3
        and conditioning["augment"].any(0).all()
    )
    for before, after, label in zip(x, augmented, np.asarray(conditioning["augment"]), strict=True):
        flip_x, flip_y, transpose, down, right, roll_1, roll_2 = label
        before = before[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
        padded = np.pad(
            before.swapaxes(0, 1) if transpose else before, [(2, 2)] * 2 + [(0, 0)], "reflect"
        )
        shifted = padded[2 + int(2 * down) :, 2 + int(2 * right) :][:16, :16]
        np.testing.assert_array_equal(after, np.roll(shifted, int(roll_1 + 2 * roll_2), -1))


def test_augmentation_transforms_condition_with_image():
    x = np.float32(make_uint8_images(200, 16, 16, 3))
    keys = jax.random.split(jax.random.key(0), len(x))
    augmented, conditioning = augment_batch(x, {"condition": x[:, ::-1, ::-1]}, keys, 0.3)
    np.testing.assert_array_equal(conditioning["condition"], augmented[:, ::-1, ::-1])


@pytest.fixture(scope="module")
def augmented_model():
    network = ddpm.UNetConfig((8,), 1, (), middle_attention=False, groups=2, augment=0.1)
    return make_random_model(network), np.float32(make_uint8_images(2, 8, 8, 1)) / 255


def test_omitted_augment_labels_default_to_zero(augmented_model):
    model, x = augmented_model
    np.testing.assert_allclose(model(x, 5, augment=np.zeros((2, 7))), model(x, 5), atol=1e-5)
    assert abs(model(x, 5, augment=np.ones((2, 7))) - model(x, 5)).max() > 1e-3


def test_export_matches_unaugmented_output(augmented_model, tmp_path):
    model, x = augmented_model
    ddpm.export(model, tmp_path)
    np.testing.assert_allclose(ddpm.load(tmp_path)(x, 5), model(x, 5), atol=1e-5)
