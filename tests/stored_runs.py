"""Defines the runs in storage/format_N_runs.tar.xz, and the outputs that are compared.

As a script, with a release first on PYTHONPATH, it writes one:

    JAX_PLATFORMS=cpu python tests/stored_runs.py tests/storage/format_4_runs.tar.xz

The releases are ff8064f (format 2), cafaab9 (3) and e400f66 (4). Each archive has a copy of the
script that wrote it.

All paths are relative to the unpacked archive, which must be the working directory.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

import ddpm_jax as ddpm
from ddpm_jax.cli.main import main

STORED_STEPS = {
    "muon": 200,
    "student": 4,
    "pairs": 30,
    "rows": 30,
    "counts": 30,
    "pressure": 30,
    "passed_adam": 3,
    "ocean": 30,
    "segments": 30,
    "patches": 30,
}
FORMAT_4_RUNS = ("ocean", "segments", "patches")
RESUMED_STEP_COUNT = 3
SAMPLE_COUNT = 4
CONDITION_SOURCES = {
    "pairs": "data/masks",
    "rows": "data/conditions.npy",
    "ocean": "data/ocean_observations.npy",
    "segments": "data/segment_vectors.npy",
}

_NETWORK = {"widths": [4], "groups": 2}
_TRANSFORMER = {"widths": [8], "groups": 2, "head_width": 4}
_TRAIN = {"batch_size": 16, "choose_sampler": False}
_TRAIN |= {"log_every": 1, "sample_every": 0, "milestone_every": 0}
_SETTINGS = {
    # Muon, classes, autoguidance, the default flip and augmentation, train and test splits only.
    "muon": {
        "source": "photos",
        "data": {"source": "data/letters"},
        "model": _NETWORK | {"conditional": True},
        "train": {"batch_size": 32},
    },
    # The condition is 16×16 masks of the class IDs 0, 1 and 2, resized to 8×8.
    "pairs": {
        "source": "photos",
        "data": {"source": "data/scenes", "condition": CONDITION_SOURCES["pairs"]},
        "model": _NETWORK,
        "train": {"optimizer": "adam", "lr": 1e-2},
    },
    # A vector condition with dropout, and importance sampling past its warm-up.
    "rows": {
        "source": "small_images",
        "data": {"source": "data/rows.npy", "condition": CONDITION_SOURCES["rows"]},
        "model": _NETWORK,
        "diffusion": {"timesteps": 10},
        "loss": {"timesteps": "importance", "low_noise_share": 0.0, "label_dropout": 0.25},
        "train": {"lr": 1e-2},
    },
    # float16, and int32 counts that release 0.3.0 read as pixels from 0 to 255.
    "counts": {
        "source": "small_images",
        "data": {"source": "data/counts.npy"},
        "model": _NETWORK | {"dtype": "float16"},
    },
    # A passed network and a passed optax optimizer, on unscaled values of 1.013 ± 0.010.
    "pressure": {"source": "small_images"},
    # The same with `ddpm.adam`, whose state is stored by index.
    "passed_adam": {"source": "small_images"},
    # Missing values (a constant mask and random gaps) in the data and the condition, and log1p.
    "ocean": {
        "source": "small_images",
        "data": {
            "source": "data/ocean.npy",
            "condition": CONDITION_SOURCES["ocean"],
            "transform": "log1p",
        },
        "model": _NETWORK,
        "train": {"optimizer": "adam", "lr": 1e-2},
    },
    # A class map as the target, a vector condition of an image model, and a DiT.
    "segments": {
        "source": "small_images",
        "data": {"source": "data/segments.npy", "condition": CONDITION_SOURCES["segments"]},
        "model": _TRANSFORMER | {"architecture": "dit", "depth": 1},
        "train": {"optimizer": "adam", "lr": 1e-2},
    },
    # Random crops, asinh, a U-ViT, and flow matching with logit-normal timesteps.
    "patches": {
        "source": "small_images",
        "data": {
            "source": "data/fields.npy",
            "crop": "random",
            "image_size": 8,
            "transform": "asinh",
        },
        "model": _TRANSFORMER | {"architecture": "uvit", "depth": 2},
        "diffusion": {"prediction": "flow"},
        "loss": {"timesteps": "logit_normal"},
        "train": {"optimizer": "adam", "lr": 1e-2},
    },
}


def apply_network(params, x_t, t):
    features = jnp.concatenate([x_t, t[:, None] / 50], -1)
    return jax.nn.silu(features @ params["hidden"] + params["bias"]) @ params["output"]


def create_custom_model():
    shapes = {"hidden": (3, 8), "bias": (8,), "output": (8, 2)}
    params = {name: jnp.asarray(create_ramp(*shape)) for name, shape in shapes.items()}
    return ddpm.Model(ddpm.cosine_schedule(50), params, apply_network, (2,), "v")


def create_ramp(*shape):
    return np.linspace(-1, 1, np.prod(shape), dtype=np.float32).reshape(shape)


def train_run(name, steps, **train):
    """Repeats the call that started the run, with `train` settings on top."""
    workdir, train = f"runs/{name}", train | {"steps": steps}
    if name == "student":
        return ddpm.distill("runs/muon", workdir, 2, train=_TRAIN | train)
    settings = _SETTINGS[name]
    config = ddpm.load_config(**settings | {"train": _TRAIN | settings.get("train", {}) | train})
    if name not in ("pressure", "passed_adam"):
        return ddpm.train(config, workdir)
    optimizer = optax.adamw(1e-2) if name == "pressure" else ddpm.adam(1e-3)
    data = np.load("data/pressure.npy")
    return ddpm.train(config, workdir, model=create_custom_model(), data=data, optimizer=optimizer)


def load_run(name):
    like = create_custom_model() if name in ("pressure", "passed_adam") else None
    return ddpm.load(f"runs/{name}", like=like)


def create_conditioning(model):
    if model.condition:
        ramp = create_ramp(SAMPLE_COUNT, *model.condition.shape)
        return {"condition": ramp}
    return {"labels": np.arange(SAMPLE_COUNT) % 2} if model.classes else {}


def compute_output(model):
    t = model.defaults.times[0] if model.defaults and model.defaults.times else 5
    return model(create_ramp(SAMPLE_COUNT, *model.shape), t, **create_conditioning(model))


def draw_samples(model):
    """In data units, with the model's default sampler, and with guidance where it applies."""
    settings = create_conditioning(model)
    if not (model.defaults and model.defaults.times):
        settings |= {"guidance": 2.0} if settings else {}
        settings |= {} if model.defaults else {"sampler": "ddim", "steps": 4}
    return model.to_data(ddpm.sample(model, jax.random.key(0), SAMPLE_COUNT, **settings))


def draw_samples_from_source(name):
    """Through the command line, which reads and scales the condition files."""
    flags = f"--condition {CONDITION_SOURCES[name]} --num {SAMPLE_COUNT} --sampler ddim --steps 4"
    main(["sample", f"runs/{name}", *flags.split(), "--out", f"{name}.npy"])
    return np.load(f"{name}.npy")


def resume_run(name):
    """Returns the losses that the new steps log, and the output of the new EMA weights."""
    model = train_run(name, STORED_STEPS[name] + RESUMED_STEP_COUNT)
    rows = ddpm.read_metrics(f"runs/{name}")[-RESUMED_STEP_COUNT:]
    return {
        "losses": [row["loss"] for row in rows],
        "validation_losses": [row["validation_loss"] for row in rows if "validation_loss" in row],
        "resumed_output": compute_output(model),
    }


def write_data():
    random = np.random.default_rng(0)

    def write_png(name, pixels):
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)

    letter = np.zeros((8, 8, 1))
    letter[1:7, 1] = letter[1, 1:6] = letter[3, 1:4] = 1
    for split, count, background in (("train", 8, 0), ("test", 4, 30)):
        for label, color in (("green", (40, 180, 40)), ("red", (180, 40, 40))):
            for index in range(count):
                pixels = letter * color + background + random.integers(0, 40, (8, 8, 3))
                write_png(f"letters/{split}/{label}/{index}.png", pixels)
    for index in range(24):
        mask = random.integers(0, 3, (4, 4)).repeat(4, 0).repeat(4, 1)
        write_png(f"masks/{index:02}.png", mask)
        write_png(f"scenes/{index:02}.png", 200 * np.eye(3)[mask[::2, ::2]] + index)
    conditions = random.uniform(280, 320, (2000, 2))
    np.save("data/conditions.npy", np.float32(conditions))
    np.save("data/rows.npy", np.float32(conditions[:, [0, 1, 0]] + random.normal(size=(2000, 3))))
    rates = np.linspace(1, 12, 64).reshape(8, 8)
    np.save("data/counts.npy", random.poisson(rates, (32, 8, 8)).astype(np.int32))
    np.save("data/pressure.npy", np.float32(random.normal(1.013, 0.010, (64, 2))))
    ocean = np.float32(random.lognormal(1, 1, (32, 8, 8)))
    ocean[:, :3, :2] = ocean[random.random(ocean.shape) < 0.1] = np.nan
    np.save("data/ocean.npy", ocean)
    np.save("data/ocean_observations.npy", np.where(random.random((32, 8, 8)) < 0.3, np.nan, ocean))
    segments = random.choice(np.uint8([0, 1, 4]), (32, 2, 2))
    np.save("data/segments.npy", segments.repeat(4, 1).repeat(4, 2))
    np.save("data/segment_vectors.npy", np.float32(segments[:, 0] + random.normal(size=(32, 2))))
    np.save("data/fields.npy", np.float32(5 * random.standard_t(3, (4, 24, 32))))


def write_archive(archive):
    with tempfile.TemporaryDirectory() as directory:
        original, copy = Path(directory, "original"), Path(directory, "copy")
        original.mkdir()
        with contextlib.chdir(original):
            write_data()
            for name, steps in STORED_STEPS.items():
                train_run(name, steps, choose_sampler=name == "muon")
        shutil.copytree(original, copy)
        expected = {}
        with contextlib.chdir(copy):
            for name in STORED_STEPS:
                model = load_run(name)
                expected[name] = {"output": compute_output(model), "samples": draw_samples(model)}
            for name in CONDITION_SOURCES:
                expected[name]["samples_from_source"] = draw_samples_from_source(name)
            for name in reversed(STORED_STEPS):  # The student resumes before its teacher changes.
                expected[name] |= resume_run(name)
        text = json.dumps(expected, default=lambda array: array.tolist())
        (original / "expected.json").write_text(text)
        shutil.copy(__file__, original)
        shutil.make_archive(archive.removesuffix(".tar.xz"), "xztar", original)


if __name__ == "__main__":
    ddpm.start_jax()
    write_archive(sys.argv[1])
