"""`sample --condition`: one output for each input, at its size and under its name."""

import dataclasses
from pathlib import Path

import imagecodecs
import jax
import numpy as np
import pytest
from helpers import PoolingCodec, make_normal_array, make_uint8_images, snapshot_files
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.cli.options import ModelOptions
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.inference import sample_set
from ddpm_jax.inference.output_names import name_outputs
from ddpm_jax.inference.paired_inputs import MAX_PADDING_RATIO, group_rows_by_size
from ddpm_jax.inference.sampling_plan import SamplingPlan
from ddpm_jax.storage.sample_writer import SampleWriter

VECTOR = ConditionSpec((2,), Normalization((10.0,), (2.0,), extent=(-2.0, 2.0)))


def copy_condition(params, x_t, t, condition, vector=None, labels=None):
    if vector is not None:
        return condition * vector[:, None, None, :1]
    if condition.ndim == 2:
        return condition + params * x_t
    sign = 1 if labels is None else (1 - 2 * labels)[:, None, None, None]
    return sign * jax.image.resize(condition, x_t.shape, "nearest")


@pytest.fixture
def use_model(monkeypatch):
    """Returns a function that makes every command load a model whose x̂₀ is its condition."""

    def install_model(shape=(8, 8, 1), condition=None, **fields):
        condition = condition or ConditionSpec(shape)
        schedule = ddpm.linear_schedule()
        model = ddpm.Model(schedule, 0.0, copy_condition, shape, "x0", condition=condition)
        model = model.replace(**fields)
        monkeypatch.setattr(ModelOptions, "load_model", lambda options: model)
        monkeypatch.setattr(sample_set, "compute_model_fingerprint", lambda model: "")
        return model

    return install_model


@pytest.fixture
def sample(cli):
    return lambda source, *flags: cli("sample", "run", "--steps", 2, "--condition", source, *flags)


def write_inputs(sizes):
    images = {
        name: make_uint8_images(*size, seed=i) for i, (name, size) in enumerate(sizes.items())
    }
    for name, image in images.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("in", name))
    return images


def read_outputs(directory):
    paths = sorted(path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): np.asarray(Image.open(path)) for path in paths}


def test_outputs_keep_names_and_mixed_sizes(sample, use_model):
    use_model()
    names = ["a.png", "b/a.png", "b/c/d.png", "test/e.png", "train/e.png", "한.png"]
    images = write_inputs({name: (21 - i, 17 + i) for i, name in enumerate(names)})
    assert sample("in") == f"Wrote 6 samples to {Path('samples').absolute()}\n"
    np.testing.assert_equal(read_outputs("samples"), images)


def test_single_input_gives_upscaled_image(sample, use_model):
    use_model(condition=ConditionSpec((4, 4, 1)))
    image = write_inputs({"a.png": (11, 9)})["a.png"]
    sample("in/a.png", "--out", "large.png")
    np.testing.assert_array_equal(Image.open("large.png"), image.repeat(2, 0).repeat(2, 1))


def test_latent_model_decodes_at_size_of_input(sample, use_model):
    use_model((4, 4, 1), ConditionSpec((8, 8, 1)), codec=PoolingCodec())
    write_inputs({"a.png": (11, 13)})
    sample("in", "--out", "x.npy")
    assert np.load("x.npy").shape == (1, 11, 13, 1)


@pytest.mark.parametrize("flags", [("--num", 3), ("--output-size", "model")])
def test_inputs_are_resized_on_request(flags, sample, use_model):
    use_model()
    write_inputs({"a.png": (16, 24), "b.png": (9, 9), "c.png": (8, 8)})
    sample("in", *flags, "--out", "x.npy")
    assert np.load("x.npy").shape == (3, 8, 8, 1)


def test_ensemble_array_has_axis_per_input(sample, use_model):
    use_model((2,), VECTOR, units=VECTOR.units, params=0.01)
    np.save("rows.npy", rows := 10 + 2 * make_normal_array(5, 2))
    sample("rows.npy", "--samples-per-condition", 3, "--batch-size", 4, "--out", "x.npy")
    x = np.load("x.npy")
    np.testing.assert_allclose(x, rows[:, None].repeat(3, 1), atol=0.1)
    assert len(np.unique(x)) == x.size


def test_ensembles_are_regrouped_across_batches(use_model, key):
    model = use_model((2,), ConditionSpec((2,), Normalization()))
    inputs = ddpm.load_dataset(make_normal_array(5, 2))
    plan = SamplingPlan(model, key, 5, {"steps": 2}, conditions=inputs, batch_size=4)
    x = np.concatenate(list(plan.generate_ensembles(plan.build_rule(), 3)))
    np.testing.assert_allclose(x, inputs.examples(slice(None))[:, None].repeat(3, 1), atol=1e-4)


def test_literal_condition_is_in_data_units(sample, use_model):
    use_model((2,), VECTOR, units=VECTOR.units)
    sample("9.5,12", "--out", "x.npy")
    np.testing.assert_allclose(np.load("x.npy"), np.tile([9.5, 12], (64, 1)), atol=1e-3)


def test_vector_rows_follow_inputs(sample, use_model):
    use_model(condition=ConditionSpec((8, 8, 1), vector=VECTOR))
    images = write_inputs({"a.png": (9, 9), "b.png": (8, 8)})
    np.save("vectors.npy", [[12.0, 10], [8, 10]])
    sample("in", "--vector", "vectors.npy", "--samples-per-condition", 1)
    expected = {"a_0.png": images["a.png"], "b_0.png": 255 - images["b.png"]}
    np.testing.assert_equal(read_outputs("samples"), expected)


def test_vector_table_is_matched_by_file_name(sample, use_model):
    use_model(condition=ConditionSpec((8, 8, 1), vector=VECTOR))
    images = write_inputs({"a.png": (8, 8), "b.png": (8, 8)})
    Path("vectors.csv").write_text("file_name,u,v\nb.png,8,10\nc.png,9,10\na.png,12,10\n")
    sample("in", "--vector", "vectors.csv")
    np.testing.assert_equal(read_outputs("samples"), images | {"b.png": 255 - images["b.png"]})


def test_single_input_is_repeated_for_each_vector(sample, use_model):
    use_model(condition=ConditionSpec((8, 8, 1), vector=VECTOR))
    image = write_inputs({"a.png": (8, 8)})["a.png"]
    np.save("vectors.npy", [[12.0, 10], [8, 10]])
    sample("in", "--vector", "vectors.npy")
    np.testing.assert_equal(read_outputs("samples"), {"a#0.png": image, "a#1.png": 255 - image})


@pytest.mark.parametrize(("interval", "expected"), [((0, 1e9), 14), ((1e8, 1e9), 12)])
def test_guidance_applies_only_within_interval(interval, expected, sample, use_model):
    use_model((2,), VECTOR, units=VECTOR.units)
    sample("12,12", "--guidance", 2, "--guidance-interval", *interval, "--out", "x.npy")
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=1e-3)


def test_class_directories_label_inputs(sample, use_model):
    use_model(classes=("positive", "negative"))
    images = write_inputs({"negative/a.png": (8, 8), "positive/a.png": (8, 8)})
    sample("in")
    images["negative/a.png"] = 255 - images["negative/a.png"]
    np.testing.assert_equal(read_outputs("samples"), images)


@pytest.mark.parametrize(
    ("channels", "values", "units"),
    [
        (1, np.arange(4096), Normalization.from_pixel_range(0, 4095)),
        (3, np.arange(65536), Normalization.from_pixel_range(0, 65535)),
        (1, np.array([0, 3, 7]), Normalization.from_pixel_range(0, 7, (0, 3, 7))),
    ],
    ids=["12 bits", "16-bit RGB", "class IDs"],
)
def test_outputs_keep_stored_values(channels, values, units, sample, use_model):
    use_model((8, 8, channels), ConditionSpec((8, 8, channels), units), units=units)
    image = np.random.default_rng(0).choice(values, (9, 9, channels))
    Path("a.png").write_bytes(imagecodecs.png_encode(image.astype(np.min_scalar_type(image.max()))))
    sample("a.png"), sample("a.png", "--overwrite")
    np.testing.assert_array_equal(imagecodecs.imread("samples/a.png"), image.squeeze())


def test_fields_are_written_as_npy_files(sample, use_model):
    use_model(condition=dataclasses.replace(VECTOR, shape=(8, 8, 1)), units=VECTOR.units)
    Path("in").mkdir()
    np.save("in/a.npy", field := 10 + make_normal_array(9, 9, 1))
    sample("in"), sample("in", "--overwrite")
    np.testing.assert_allclose(np.load("samples/a.npy"), field, atol=1e-4)


def test_interrupted_set_resumes(sample, use_model, monkeypatch):
    use_model()
    images = write_inputs({"a.png": (9, 9), "b/c.png": (8, 8), "d.png": (9, 9)})
    add, starts = SampleWriter.add_batch, []

    def add_and_interrupt(writer, start, samples):
        add(writer, start, samples)
        starts.append(start)
        if start == 1:
            raise ZeroDivisionError

    monkeypatch.setattr(SampleWriter, "add_batch", add_and_interrupt)
    with pytest.raises(ZeroDivisionError):
        sample("in", "--batch-size", 1)
    sample("in")
    assert starts == [0, 1, 2]
    np.testing.assert_equal(read_outputs("samples"), images)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--out in --overwrite", "input"),
        ("--out mine --overwrite", "did not write"),
        ("--out x.npy", "differ in size"),
        ("--num 2 --samples-per-condition 2", "no effect with --num"),
        ("--samples-per-condition 0", "samples_per_condition is 0"),
        ("--tile-size 0", "tile_size is 0"),
        ("--vector 1,2", "Remove --vector"),
    ],
)
def test_invalid_request_changes_no_file(flags, expected, run_cli_expecting_error, use_model):
    use_model()
    write_inputs({"a.png": (9, 9), "b/c.png": (8, 8), "../mine/b/c.png": (8, 8)})
    before = snapshot_files(".")
    assert expected in run_cli_expecting_error("sample", "run", "--condition", "in", *flags.split())
    assert snapshot_files(".") == before


def test_output_names_never_collide():
    names = ["a.jpg", "A.png", "b.tif#1", "../c.nii.gz", "d.jpg", "d.png/e.bmp", "f.1", "f.1"]
    expected = ["a.jpg", "A.png", "b#1", "c", "d-2", "d.png/e", "f.1", "f.1-2"]
    assert name_outputs(names) == expected


def test_many_sizes_share_few_padded_sizes():
    sizes = np.random.default_rng(0).integers(60, 120, (200, 2))
    groups = group_rows_by_size(sizes, 1)
    assert len(groups) <= 12
    assert sorted(np.concatenate(list(groups.values()))) == list(range(200))
    for size, rows in groups.items():
        assert (sizes[rows] <= size).all()
        assert np.prod(size) <= MAX_PADDING_RATIO * sizes[rows].prod(1).min()
