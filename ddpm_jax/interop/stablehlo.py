"""Serializes a model's entire sampler as a StableHLO program, with `jax.export`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.diffusion.condition import list_condition_specs
from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import format_list, require
from ddpm_jax.sampling.sample import get_sample_shape, sample

PLATFORMS = ("cpu", "cuda", "tpu")
MAX_PROGRAM_BYTES = 2**31 - 2**24
"""`jax.export` writes a FlatBuffer, which holds under 2 GiB."""


def serialize_sampler(model: Model, data_units: bool = False, **settings: Any) -> bytes:
    """Returns a program that maps seeds and the model's conditioning to samples.

    Args:
        model: The model. Its weights are constants of the program.
        data_units: Whether conditions and samples are in the data's units, not the model's scale.
        **settings: The sampler and guidance options of `sample`.

    Returns:
        Bytes for `jax.export.deserialize`. The program takes the arguments that `list_arguments`
        gives, for any batch size n, and returns float32 samples [n, *model.data_shape].
    """
    get_sample_shape(model)
    arguments = list_arguments(model)
    bound = [name for name in ("labels", "condition", "vector") if name in settings]
    require(not bound, f"Omit {format_list(bound)}: the exported program takes it as an argument.")
    require(
        not model.conditioning,
        f"The model is bound to {format_list(model.conditioning)}, which an export cannot store. "
        "Export the model from before `bind`.",
    )

    def generate_sample(seed: Array, *inputs: Array) -> Array:
        conditioning = {name: x[None] for name, x in zip(list(arguments)[1:], inputs, strict=True)}
        if data_units:
            for name, spec in list_condition_specs(model.condition).items():
                conditioning[name] = spec.units.from_data(conditioning[name])
        options: dict[str, Any] = settings | conditioning
        x = sample(model, jax.random.key(seed), 1, **options)
        return jnp.asarray(model.to_data(x) if data_units else model.decode(x), jnp.float32)[0]

    # The network is traced for one example, because its layers need a concrete batch size.
    (n,) = jax.export.symbolic_shape("n")
    exported = jax.export.export(jax.jit(jax.vmap(generate_sample)), platforms=PLATFORMS)(
        *(jax.ShapeDtypeStruct((n, *each.shape), each.dtype) for each in arguments.values())
    )
    size = len(exported.mlir_module_serialized)
    require(
        size <= MAX_PROGRAM_BYTES,
        f"The program has {size / 2**30:.1f} GiB, but jax.export stores under 2 GiB. "
        "Set autoguidance to 1, which omits the guide weights, or use the format ddpm-jax.",
    )
    return bytes(exported.serialize())


def list_arguments(model: Model) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the program's positional arguments in order, with their shapes for one sample."""
    return {"seeds": jax.ShapeDtypeStruct((), np.uint32)} | {
        name: jax.ShapeDtypeStruct(spec.shape, spec.dtype)
        for name, spec in model.conditioning_specs.items()
    }


def format_signature(model: Model) -> str:
    """Returns the program's signature, such as "(seeds: uint32[n]) -> float32[n, 8, 8, 1]"."""

    def format_batch(dtype: Any, shape: tuple[int, ...]) -> str:
        return f"{dtype}[{', '.join(map(str, ('n', *shape)))}]"

    arguments = [f"{k}: {format_batch(v.dtype, v.shape)}" for k, v in list_arguments(model).items()]
    return f"({', '.join(arguments)}) -> {format_batch('float32', model.data_shape)}"
