"""Avoids compilation that no test examines. Most of the suite's time is tracing and compiling."""

import collections
import contextlib
from types import SimpleNamespace
from unittest import mock

import jax

from ddpm_jax.nn.ops import convolution, winograd
from ddpm_jax.runtime import programs, trace_cache
from ddpm_jax.training import sharding

MAX_DIRECT_CHANNELS = 8
MAX_RETAINED_PROGRAMS = 32

_programs = collections.OrderedDict()
_get_all_devices = jax.devices


def install_compile_savings():
    sharding.jit_program = _jit_or_reuse_program
    convolution.winograd = SimpleNamespace(convolve=_convolve_narrow_layers_directly)


def _jit_or_reuse_program(function, get_result_like, *options, **jit_options):
    """Shares one `jit` between training runs that the trace cache would consider equal."""
    program = programs.jit_program(function, get_result_like, *options, **jit_options)
    leaves, structure = jax.tree.flatten(jit_options)
    try:
        description = repr((trace_cache._describe_value(function), jax.config.values))
        key = description, options, tuple(leaves), structure
        program = _programs.setdefault(key, program)
    except (trace_cache.UncacheableError, TypeError):  # A custom loss, optimizer or network
        return program
    _programs.move_to_end(key)
    if len(_programs) > MAX_RETAINED_PROGRAMS:
        _programs.popitem(last=False)
    return program


def _convolve_narrow_layers_directly(x, kernel, pad):
    """A tiny U-Net's gradient compiles 30% faster. Wider networks still use Winograd."""
    if max(kernel.shape[2] // 2, kernel.shape[3]) > MAX_DIRECT_CHANNELS:
        return winograd.convolve(x, kernel, pad=pad)
    padding = [(pad, pad)] * 2
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, None, None, winograd.LAYOUT)


@contextlib.contextmanager
def limit_devices(count):
    """Hides all but `count` of JAX's devices from the package."""
    devices = _get_all_devices()[:count]
    with mock.patch.multiple(
        jax,
        devices=lambda: devices,
        local_devices=lambda: devices,
        device_count=lambda: len(devices),
        local_device_count=lambda: len(devices),
    ):
        yield


@contextlib.contextmanager
def enable_optimizations():
    """Enables LLVM's optimizations for new programs. conftest.py disables them for the suite."""
    flag = "jax_disable_most_optimizations"
    was_disabled = jax.config.values[flag]
    jax.config.update(flag, False)
    try:
        # A cached `jit` would keep the package's own options for the rest of the suite.
        with mock.patch.object(programs, "get_compiler_options", return_value={}):
            yield
    finally:
        jax.config.update(flag, was_disabled)
