"""Compiles each variant's train step and sampler, checks their results, and times them."""

import functools
import statistics
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from accelerator_report import Options
from cases import Case
from common import time_call
from kernel_profile import profile_kernels
from variants import VARIANTS

import ddpm_jax as ddpm
from ddpm_jax.nn.precision import resolve_dtype
from ddpm_jax.runtime import devices
from ddpm_jax.runtime.programs import jit_program
from ddpm_jax.training.setup.builders import build_recipe
from ddpm_jax.training.sharding import infer_state_shardings, jit_train_step

ROUNDS = 3


@functools.cache
def create_case(options: Options, dtype: str, optimizer: str) -> tuple[Case, Any]:
    """Returns the case and its first train state, which the variants share."""
    case = Case.of(options.preset, options.batch_size, dtype, optimizer)
    return case, ddpm.init_state(case.config, case.model)


class TrainProgram:
    def __init__(self, case: Case, first_state: Any, step_count: int) -> None:
        self.first_state, self.step_count, mesh = first_state, step_count, devices.create_mesh()
        self.shardings = infer_state_shardings(first_state, mesh)
        batch = devices.put_on_devices(ddpm.Batch(case.images), devices.get_batch_sharding(mesh))
        self.arguments = jax.random.key(0), batch, None
        step = jit_train_step(build_recipe(case.config, case.model), self.shardings)
        self.lowered = step.lower(first_state, *self.arguments)

    def take_first_step(self, compiled: Any) -> Any:
        state = jax.device_put(self.first_state, self.shardings, may_alias=False)
        return jax.block_until_ready(compiled(devices.wait_on_cpu(state), *self.arguments)[0])

    def check(self, compiled: Any) -> np.ndarray:
        """Returns the first step's gradient, up to a factor, from the optimizer's momentum."""
        state = self.take_first_step(compiled)
        return np.concatenate([np.ravel(each) for each in jax.tree.leaves(state.optimizer.mean)])

    def create_run(self, compiled: Any) -> Any:
        state = self.take_first_step(compiled)

        def run_steps() -> dict[str, float]:
            # Only a call to an idle device shows the dispatch time: later ones wait for the queue.
            (current, metrics), dispatch = time_call(compiled, state, *self.arguments)
            for _ in range(self.step_count - 1):
                current, metrics = compiled(*devices.wait_on_cpu((current, *self.arguments)))
            return {"dispatch (ms)": 1e3 * dispatch, "last loss": float(metrics.loss)}

        return run_steps


class SamplerProgram:
    def __init__(self, case: Case, first_state: Any, step_count: int) -> None:
        self.step_count, mesh = step_count, devices.create_mesh()
        shape = (2 * len(case.images), *case.model.shape)
        x_T = np.random.default_rng(0).standard_normal(shape, np.float32)
        model = devices.put_on_devices(case.model, devices.get_replicated_sharding(mesh))
        self.arguments = model, devices.put_on_devices(x_T, devices.get_batch_sharding(mesh))

        def generate_samples(model: ddpm.Model, x_T: jax.Array) -> jax.Array:
            return ddpm.sample(model, jax.random.key(0), x_T=x_T, steps=step_count)

        self.lowered = jit_program(generate_samples, lambda _, x_T: x_T).lower(*self.arguments)

    def check(self, compiled: Any) -> np.ndarray:
        return np.ravel(compiled(*self.arguments))

    def create_run(self, compiled: Any) -> Any:
        return lambda: {"sample std": float(np.std(compiled(*self.arguments)))}


class Job(NamedTuple):
    variant: str
    work: str
    program: Any
    tracing_seconds: float
    compilation: Future


def time_variants(options: Options, scratch: Path) -> Iterator[tuple[str, dict]]:
    """Yields (table, row). The default is first, and the others reuse its autotuning results."""
    ddpm.start_jax()
    row = {
        "devices": devices.describe_devices(),
        "jax": jax.__version__,
        "dtype": resolve_dtype("auto"),
    }
    yield "device", row | {"preset": options.preset, "batch size": options.batch_size}
    defaults = {job.work: job for job in _compile_variants(options, ["default"])}
    for work, job in defaults.items():
        yield "step", _time_job(job, job)
        run = job.program.create_run(job.compilation.result().result)
        for row in profile_kernels(run, options.steps):
            yield "profile", {"work": work} | row

    backend = jax.default_backend()
    names = [
        name
        for name in options.variants or VARIANTS
        if name != "default" and backend in VARIANTS[name].platforms
    ]
    # A CPU has no spare cores to compile on.
    for group in [[name] for name in names] if backend == "cpu" else [names]:
        for job in _compile_variants(options, group):
            try:
                yield "step", _time_job(job, defaults[job.work])
            except jax.errors.JaxRuntimeError as error:
                yield "failure", {"variant": job.variant, "error": str(error)[:300]}


def _compile_variants(options: Options, names: list[str]) -> list[Job]:
    """Traces them in turn, compiles them on threads, and waits for all."""
    jobs = []
    with ThreadPoolExecutor() as executor:
        for name in names:
            variant = VARIANTS[name]
            inputs = create_case(options, variant.dtype or "auto", variant.optimizer)
            works = {"train": TrainProgram, "sample": SamplerProgram}
            with variant.activate():
                for work in works if variant.affects_sampler else ["train"]:
                    program, seconds = time_call(works[work], *inputs, options.steps)
                    compilation = executor.submit(time_call, program.lowered.compile)
                    jobs.append(Job(name, work, program, seconds, compilation))
    return jobs


def _time_job(job: Job, default: Job) -> dict:
    """Alternates with the default, so that a drifting clock rate affects both alike."""
    (compiled, compile_seconds), default_compiled = (
        job.compilation.result(),
        default.compilation.result().result,
    )
    result, reference = job.program.check(compiled), default.program.check(default_compiled)
    timings, ratios = [], []
    for _ in range(ROUNDS):
        timings.append(time_call(job.program.create_run(compiled)))
        ratios.append(
            timings[-1].seconds / time_call(default.program.create_run(default_compiled)).seconds
        )
    memory = compiled.memory_analysis()
    return {
        "variant": job.variant,
        "work": job.work,
        "step (ms)": 1e3
        * statistics.median(each.seconds for each in timings)
        / job.program.step_count,
        "time over the default's": statistics.median(ratios),
        "range of that ratio": float(np.ptp(ratios)),
        "relative difference from the default": float(
            np.linalg.norm(result - reference) / np.linalg.norm(reference)
        ),
        **timings[-1].result,
        "tracing (s)": job.tracing_seconds,
        "compiling (s)": compile_seconds,
        "memory (GB)": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9,
    }
