import math
import re

import chex
import jax
import numpy as np
import pytest
from helpers import assert_identical, assert_same_weights, make_normal_array
from jax.sharding import Mesh
from networks import POINTS, make_custom_model, make_muon_config

import ddpm_jax as ddpm
from ddpm_jax.runtime import devices
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training.optim.optimizers import choose_shard_count
from ddpm_jax.training.sharding import infer_state_shardings, jit_train_step

BATCH = ddpm.Batch(make_normal_array(16, 64))


def apply_residual_mlp(kernels, x, t):
    for kernel in kernels:
        x = jax.nn.silu(x @ kernel) + x
    return x


MODEL = ddpm.Model(
    ddpm.cosine_schedule(50), list(make_normal_array(8, 64, 64) / 16), apply_residual_mlp, (64,)
)


@pytest.fixture
def forced_sharding(monkeypatch):
    monkeypatch.setattr(devices, "MIN_SHARDED_PARAMS_ON_CPU", 0)


def run_one_step(recipe, mesh, memory=None):
    state, key = recipe.init(MODEL), jax.random.key(0)
    shardings = infer_state_shardings(state, mesh, memory)
    program = jit_train_step(recipe, shardings).lower(state, key, BATCH, None).compile()
    return program, program(devices.put_on_devices(state, shardings), key, BATCH, None)[0]


def compute_local_fraction(tree):
    return sum(x.addressable_data(0).size for x in jax.tree.leaves(tree)) / sum(
        x.size for x in jax.tree.leaves(tree)
    )


@pytest.mark.parametrize(("memory", "params_fraction"), [(None, 1), (10**6, 1 / 4)])
def test_sharded_state_matches_one_device(memory, params_fraction, forced_sharding):
    recipe, single_device_mesh = (
        ddpm.Recipe(ddpm.muon(0.1)),
        Mesh(np.array(jax.devices()[:1]), ("a",)),
    )
    (single, expected), (sharded, state) = (
        run_one_step(recipe, single_device_mesh),
        run_one_step(recipe, devices.create_mesh(), memory),
    )
    assert_same_weights(state, expected)
    assert sharded.cost_analysis()["flops"] < 0.35 * single.cost_analysis()["flops"]
    fractions = list(map(compute_local_fraction, (state.model, state.ema, state.optimizer)))
    assert fractions == pytest.approx([params_fraction, 1 / 4, 1 / 4], abs=0.01)


def compile_muon_update(kernels, mesh):
    optimizer = ddpm.muon(0.1)

    def compute_updates(grads):
        return optimizer.update(grads, optimizer.init(grads), grads, mesh=mesh)

    return jax.jit(compute_updates).lower(kernels).compile()


@pytest.mark.parametrize("kernel_count", [1, 2, 3, 5])
def test_sharded_muon_matches_one_device(kernel_count):
    kernels = list(make_normal_array(kernel_count, 3, 8, 16))
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("hosts", "local"))
    sharded, expected = (compile_muon_update(kernels, m)(kernels) for m in (mesh, None))
    chex.assert_trees_all_close(sharded, expected, atol=1e-6)


def test_muon_scratch_memory_is_independent_of_mesh_size():
    kernels = list(make_normal_array(1, 1024, 16))
    one, four = (
        compile_muon_update(kernels, Mesh(jax.devices()[:count], ("a",))).memory_analysis()
        for count in (1, 4)
    )
    assert four.temp_size_in_bytes < 1.2 * one.temp_size_in_bytes


@pytest.mark.parametrize(
    ("length", "device_count", "expected"),
    [(1, 64, 1), (3, 64, 4), (9, 64, 16), (100, 64, 64), (5, 12, 6), (2, 7, 1), (6, 4, 4)],
)
def test_shard_count_minimizes_padding(length, device_count, expected):
    assert choose_shard_count(length, device_count) == expected


@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradients_are_reduced_once_outside_loops(accumulate, forced_sharding):
    text = run_one_step(ddpm.Recipe(ddpm.adam(0.1), accumulate=accumulate), devices.create_mesh())[
        0
    ].as_text()

    def count_reduced_elements(text):
        results = re.findall(r"= (.*?) (?:all-reduce|reduce-scatter)(?:-start)?\(", text)
        shapes = re.findall(r"f32\[([\d,]+)\]", " ".join(results))
        return sum(math.prod(map(int, shape.split(","))) for shape in shapes)

    others, entry = text.split("\nENTRY")
    assert (
        count_reduced_elements(others) == 0
        and 0.25 <= count_reduced_elements(entry) / (8 * 64 * 64) < 1.1
    )


def test_sharded_run_resumes_unsharded(tmp_path, monkeypatch):
    def train_model(directory, steps):
        return ddpm.train(
            make_muon_config(steps), tmp_path / directory, model=MODEL, data=BATCH.images
        )

    with monkeypatch.context() as patch:
        patch.setattr(devices, "MIN_SHARDED_PARAMS_ON_CPU", 0)
        train_model("resumed", 3)
    assert_same_weights(train_model("resumed", 6), train_model("uninterrupted", 6))


def test_steps_per_call_changes_no_result(tmp_path):
    def train_model(directory, steps, steps_per_call):
        config = make_muon_config(
            steps, steps_per_call=steps_per_call, checkpoint_every=7, log_every=1
        )
        return ddpm.train(
            config, tmp_path / directory, model=make_custom_model("plain"), data=POINTS
        )

    train_model("resumed", 5, 4)
    assert_identical(train_model("resumed", 13, 4), train_model("uninterrupted", 13, 4))
    assert_same_weights(train_model("uninterrupted", 13, 4), train_model("single", 13, 1))
    assert RunDirectory(tmp_path / "uninterrupted").list_steps() == [7, 13]
    losses = (
        [row["loss"] for row in ddpm.read_metrics(tmp_path / name)]
        for name in ("uninterrupted", "single")
    )
    np.testing.assert_allclose(*losses, rtol=1e-4)
