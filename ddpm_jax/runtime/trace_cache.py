"""Stores traced functions as StableHLO, so that a command with a warm cache does not trace them.

The key covers all that tracing reads: the function with its closure, the arguments' structure and
shapes, the source files, JAX's config and the devices. It is enabled for commands only, because a
Python caller can change any module's attributes at run time. XLA's output has a cache of its own.
"""

import contextlib
import dataclasses
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ddpm_jax.runtime import cache

TRACED_PACKAGES = ("ddpm_jax", "jax", "jaxlib", "flax", "optax", "chex")
_is_enabled = ContextVar("is_trace_cache_enabled", default=False)


class UncacheableError(Exception):
    """The traced program depends on code or data that the cache key cannot cover."""


@contextlib.contextmanager
def enable_trace_cache() -> Iterator[None]:
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def call_with_cached_trace(
    function: Callable[..., Any], arguments: tuple[Any, ...], result_like: Any
) -> Any:
    """Returns `function(*arguments)` under `jit`. `result_like` has the result's tree structure."""
    import jax

    from ddpm_jax.runtime.fingerprints import compute_fingerprint

    settings = jax.config.values
    has_compilation_cache = (
        settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    )
    if not (_is_enabled.get() and has_compilation_cache and cache.get_available_bytes("compiled")):
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    abstract_leaves = [jax.typeof(leaf) for leaf in leaves]
    try:
        key = compute_fingerprint([_describe_value((function, structure)), abstract_leaves])
        version = compute_fingerprint([_describe_sources(), _describe_runtime()])
    except UncacheableError:
        return function(*arguments)

    def call_flat(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    def export_function() -> bytes:
        return bytes(jax.export.export(jax.jit(call_flat))(*abstract_leaves).serialize())

    serialized = cache.get_or_compute("compiled", key, version, ".stablehlo", export_function)
    results = jax.export.deserialize(bytearray(serialized)).call(*leaves)
    return jax.tree.unflatten(jax.tree.structure(result_like), results)


def _describe_value(value: Any) -> Any:
    """Returns a value whose `repr` is equal across processes if, and only if, `value` is."""
    import jax
    import numpy as np

    from ddpm_jax.runtime.fingerprints import compute_fingerprint

    match value:
        case None | bool() | int() | float() | str() | bytes() | jax.sharding.Mesh():
            return value
        case np.ndarray() | np.generic() | jax.Array():
            return compute_fingerprint([value])
        case type() if value in (tuple, list, dict, type(None), jax.tree_util.Partial):
            return value
        case type():
            return _get_qualified_name(value)
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = [_get_qualified_name(value), value.__code__.co_firstlineno, value.__defaults__]
            parts += [value.__kwdefaults__, cells]
        case types.MethodType():
            parts = [value.__func__, value.__self__]
        case functools.partial():
            parts = [value.func, value.args, value.keywords]
        case jax.tree_util.PyTreeDef():
            parts = [value.node_data(), value.children()]
        case tuple() | list():
            return [_describe_value(item) for item in (type(value), *value)]
        case dict():
            parts = [type(value), *value.items()]
        case _ if dataclasses.is_dataclass(value):
            # A field that equality ignores, such as a codec's weights, is identified by another.
            names = [field.name for field in dataclasses.fields(value) if field.compare]
            parts = [type(value), *(getattr(value, name) for name in names)]
        case _:
            raise UncacheableError(f"A {type(value).__name__} has no stable description.")
    return [_describe_value(part) for part in parts]


def _get_qualified_name(definition: type | types.FunctionType) -> str:
    name = f"{definition.__module__}.{definition.__qualname__}"
    if not name.startswith("ddpm_jax."):
        raise UncacheableError(f"{name} is not defined in ddpm_jax.")
    return name


def _describe_sources() -> list[tuple[int, ...]]:
    """Returns the size and modification times of every source file that tracing can execute."""
    import psutil

    from ddpm_jax.runtime.fingerprints import get_file_signature

    directories = [Path(importlib.import_module(name).__path__[0]) for name in TRACED_PACKAGES]
    paths = sorted(path for directory in directories for path in directory.rglob("*.py"))
    if max(path.stat().st_ctime for path in paths) > psutil.Process().create_time():
        raise UncacheableError("A source file has changed, possibly after it was imported.")
    return [get_file_signature(path) for path in paths]


def _describe_runtime() -> list[Any]:
    import jax
    import numpy as np

    devices = [(device.platform, device.device_kind) for device in jax.devices()]
    backend_version = jax.devices()[0].client.platform_version
    return [sys.version, np.__version__, backend_version, devices, jax.config.values]
