"""All that runs the network, called from Python, beside diffusers."""

import copy
from collections.abc import Callable

import jax
import numpy as np
import torch
from cases import Case
from common import time_alternately, time_call
from peer import (
    DEVICE,
    autocast,
    build_adam_step,
    build_peer_sampler,
    export_to_pipeline,
    to_numpy,
    to_torch,
)

import ddpm_jax as ddpm
from ddpm_jax.runtime import devices
from ddpm_jax.training.setup.builders import build_recipe
from ddpm_jax.training.sharding import infer_state_shardings, jit_train_step

# The tuned solver has no like in diffusers, so it meets the scheduler that it replaces.
PEER_SCHEDULERS = {
    "ddpm": "DDPM",
    "sde": "DDPM",
    "ddim": "DDIM",
    "dpm++": "DPM++ 2M",
    "unipc": "UniPC 2",
    "tuned": "UniPC 2",
}
# On a GPU both sides queue several steps before they wait, as a training loop does.
STEPS_PER_TURN = 1 if DEVICE == "cpu" else 10
# On a GPU, CUDA graphs spare PyTorch its launches.
COMPILE_MODE = "default" if DEVICE == "cpu" else "reduce-overhead"


def compile_forward(case: Case) -> tuple[Callable, jax.stages.Compiled]:
    x = jax.device_put(ddpm.to_float(case.images))
    forward = jax.jit(lambda model, x: model(x, 500)).lower(case.model, x).compile()
    return lambda: np.asarray(forward(case.model, x)), forward


def compile_step(case: Case) -> tuple[Callable, jax.stages.Compiled]:
    mesh, key, batch = devices.create_mesh(), jax.random.key(0), ddpm.Batch(case.images)
    recipe = build_recipe(case.config, case.model)
    state = recipe.init(case.model)
    shardings = infer_state_shardings(state, mesh)
    state = devices.put_on_devices(state, shardings)
    step = jit_train_step(recipe, shardings).lower(state, key, batch, None).compile()

    def run_train_step() -> None:
        nonlocal state
        for _ in range(STEPS_PER_TURN):
            state, _ = step(state, key, batch, None)
        jax.block_until_ready(state)

    return run_train_step, step


def build_workload(
    case: Case, work: str, calls: int
) -> tuple[Callable, jax.stages.Compiled | None]:
    if work in ("forward", "train"):
        return compile_forward(case) if work == "forward" else compile_step(case)
    model, key, x = case.model, jax.random.key(0), jax.device_put(ddpm.to_float(case.images))
    if work == "bound":
        return lambda: np.asarray(ddpm.variational_bound(model, key, x, calls).total), None
    settings = {"sampler": work, "steps": calls}
    if work == "tuned":  # Its weights do not change its cost, so they are fitted to a toy.
        toy = ddpm.Model(model.schedule, None, lambda _, x_t, t: x_t, model.shape)
        settings = {"sampler": ddpm.tune_solver(toy, key, calls)}
    return lambda: np.asarray(ddpm.sample(model, key, x_T=x, **settings)), None


def build_peer_workload(case: Case, work: str, calls: int, unet, scheduler) -> Callable:
    x = ddpm.to_float(case.images)
    if work == "train":
        step = build_adam_step(unet, scheduler, case.dtype)
        return lambda: [step(case.images) for _ in range(STEPS_PER_TURN)][-1].item()
    unet.eval()
    if work == "forward":
        x, t = to_torch(x), torch.tensor(500, device=DEVICE)
        return torch.no_grad()(autocast(case.dtype)(lambda: to_numpy(unet(x, t).sample)))
    draw = build_peer_sampler(unet, scheduler, PEER_SCHEDULERS[work], calls, case.dtype)
    return lambda: draw(x)


def measure_workloads(
    case: Case, works: list[str], calls: int, seconds: float, compiled: bool
) -> list[dict]:
    peer, rows = export_to_pipeline(case.model), []
    unets = {"eager": peer.unet}
    if compiled:
        torch.compiler.reset()
        unets["compiled"] = torch.compile(copy.deepcopy(peer.unet), mode=COMPILE_MODE)
    for work in works:
        (ours, program), compiling = time_call(build_workload, case, work, calls)
        candidates = {"ours": ours}
        if work != "bound":
            candidates |= {
                name: build_peer_workload(case, work, calls, unet, peer.scheduler)
                for name, unet in unets.items()
            }
        first = {name: time_call(entrant).seconds for name, entrant in candidates.items()}
        repeats = STEPS_PER_TURN if work == "train" else 1
        times = {
            name: each / repeats for name, each in time_alternately(candidates, seconds).items()
        }
        label = work if program else f"{work}, {calls} calls"
        row = {"network, batch": case.name, "work": label, "ours (s)": times.pop("ours")}
        row |= {f"ratio to {name}": each / row["ours (s)"] for name, each in times.items()}
        row["compiling (s)"] = round(compiling if program else first["ours"] - row["ours (s)"])
        rows.append(
            row
            | (get_program_costs(program) if program else {})
            | _measure_peer_gpu_memory(candidates)
        )
    return rows


def get_program_costs(program: jax.stages.Compiled) -> dict:
    cost, memory = program.cost_analysis(), program.memory_analysis()
    return {
        "GFLOP": cost["flops"] / 1e9,
        "GB moved": cost["bytes accessed"] / 1e9,
        "GB held": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9,
    }


def _measure_peer_gpu_memory(candidates: dict[str, Callable]) -> dict:
    """On a CPU, the commands' table has the memory of both sides."""
    if DEVICE == "cpu" or "eager" not in candidates:
        return {}
    torch.cuda.reset_peak_memory_stats()
    candidates["eager"]()
    return {"GB held by eager": torch.cuda.max_memory_allocated() / 1e9}
