"""Bilinear functions with custom gradients, as JAX primitives.

`jax.custom_vjp` rules out forward mode. A primitive supports `jvp`, `vmap` and higher derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Array]


def define_bilinear(
    function: Function,
    get_result_shape: Callable[..., tuple[int, ...]],
    left_gradient: Function,
    right_gradient: Function,
    is_left_batched: bool = False,
) -> Function:
    """Returns `function(left, right, **settings)` as a primitive.

    Args:
        function: The implementation.
        get_result_shape: Maps the two shapes and the settings to the result's shape.
        left_gradient: Maps the cotangent, `right` and the settings to the gradient of `left`.
        right_gradient: Maps the cotangent, `left` and the settings to the gradient of `right`.
        is_left_batched: Whether the first axis of `left` and of the result is a batch axis.
    """
    primitive = Primitive(function.__name__.lstrip("_"))

    def evaluate_abstract(left: Any, right: Any, **settings: Any) -> Any:
        shape = get_result_shape(left.shape, right.shape, **settings)
        return jax.core.ShapedArray(shape, left.dtype)

    def transpose(cotangent: Any, left: Any, right: Any, **settings: Any) -> Any:
        cotangent = ad.instantiate_zeros(cotangent)
        if ad.is_undefined_primal(left):
            return left_gradient(cotangent, right, **settings), None
        return None, right_gradient(cotangent, left, **settings)

    def apply_batched(arrays: Any, axes: Any, **settings: Any) -> tuple[Array, int]:
        if is_left_batched and axes[1] is None:  # One larger batch shares the work on `right`.
            left = jnp.moveaxis(arrays[0], axes[0], 0)
            result = primitive.bind(jax.lax.collapse(left, 0, 2), arrays[1], **settings)
            return result.reshape(*left.shape[:2], *result.shape[1:]), 0
        return jax.vmap(functools.partial(function, **settings), tuple(axes))(*arrays), 0

    primitive.def_impl(function)
    primitive.def_abstract_eval(evaluate_abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    ad.defjvp(
        primitive,
        lambda tangent, left, right, **settings: primitive.bind(tangent, right, **settings),
        lambda tangent, left, right, **settings: primitive.bind(left, tangent, **settings),
    )
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = apply_batched
    return primitive.bind
