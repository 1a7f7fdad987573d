"""The start-up message of a run, which states how its data was read."""

from ddpm_jax.diffusion.model_factory import find_network
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.errors import format_shape
from ddpm_jax.nn.precision import get_gpu_generation
from ddpm_jax.runtime import devices
from ddpm_jax.runtime.progress import format_duration
from ddpm_jax.training.setup.session import TrainingSession
from ddpm_jax.tree_utils import count_params


def format_summary(session: TrainingSession) -> str:
    path, dataset, step = (
        (session.replaced_run or session.run).path,
        session.source_dataset,
        session.step,
    )
    remaining_steps, validation_count = session.config.train.steps - step, session.validation_count
    if remaining_steps <= 0:
        return f"{path} is already at step {step}. Increase --train.steps to continue."
    model, condition = session.state.model, dataset.condition
    verb = f"Resuming at step {step} in" if step else "Starting"
    kind = "images" if is_image_shape(dataset.shape) else "examples"
    data_format = f" ({dataset.reading})" if dataset.reading else ""
    encoding = "class codes" if model.data_units.class_ids else "latents"
    latents = f" as {encoding} of {format_shape(model.shape)}" if model.codec else ""
    held_out = f", {validation_count:,} of them held out" if validation_count else ""
    summary = (
        f"{verb} {path}: {count_params(session.state.ema):,} parameters, "
        f"{len(dataset) + validation_count:,} {kind} of "
        f"{format_shape(dataset.shape)}{data_format}{latents}{held_out}, "
        f"{devices.describe_devices()}."
    )
    for name, source in {
        "condition": condition,
        "vector": condition and condition.condition,
    }.items():
        if source and source.reading and not source.is_downscaled:
            summary += f" The {name} has shape {format_shape(source.shape)} ({source.reading})."
    if session.estimated_seconds:
        duration = format_duration(session.estimated_seconds)
        summary += f" {remaining_steps:,} steps should take {duration}."
    if session.replaced_run:
        summary += " The old run is kept until the new one has a checkpoint."
    network = find_network(model)
    if get_gpu_generation() == 7 and network and network.dtype == "float32":
        summary += " This GPU has tensor cores for --model.dtype float16."
    return summary
