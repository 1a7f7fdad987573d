"""Compiles the package's outermost programs, with the backend's compiler options."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from ddpm_jax.runtime.trace_cache import call_with_cached_trace


def get_compiler_options(inline_calls: bool = False) -> dict[str, Any]:
    """Returns options that halve a CPU's compile time and leave the run time unchanged (AVX2).

    The fast preset does not inline a function that has several callers. XLA runs a convolution
    in such a function as a naive loop, over 10 times as slowly, unless its layout is NHWC and HWIO.
    Set `inline_calls` for a program that may have one, such as an autodiff gradient.
    """
    if jax.default_backend() != "cpu" or jax.config.values["jax_disable_most_optimizations"]:
        return {}
    preset = {} if inline_calls else {"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}
    # The scheduler saves 17% of the scratch memory of a `cifar10` step, at the same step time.
    return preset | {
        "xla_backend_optimization_level": 1,
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }


@functools.cache
def jit_with_options(function: Callable[..., Any], **jit_options: Any) -> Any:
    """`jax.jit` with the backend's compiler options. No other `jit` can enclose the result."""
    return jax.jit(function, compiler_options=get_compiler_options(), **jit_options)


def jit_program(
    function: Callable[..., Any],
    get_result_like: Callable[..., Any],
    inline_calls: bool = False,
    **jit_options: Any,
) -> Any:
    """`jax.jit` with the trace cache and the backend's compiler options.

    Args:
        function: The function to compile. The result cannot be called inside another `jit`.
        get_result_like: Maps the arguments to a pytree with the structure of the result.
        inline_calls: See `get_compiler_options`.
        **jit_options: Passed to `jax.jit`.
    """

    @functools.wraps(function)
    def call_function(*arguments: Any) -> Any:
        return call_with_cached_trace(function, arguments, get_result_like(*arguments))

    return jax.jit(
        call_function, compiler_options=get_compiler_options(inline_calls), **jit_options
    )


def compile_in_background(lowered: jax.stages.Lowered) -> None:
    """Starts compiling on another thread. A later call of the jitted function reuses the result."""
    executor = ThreadPoolExecutor(1)
    executor.submit(lowered.compile)
    # GPU hosts exchange autotuning results, so all must compile their programs in the same order.
    executor.shutdown(wait=jax.process_count() > 1)
