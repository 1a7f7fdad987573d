"""Process-wide settings that make JAX faster. The CLI applies them, and a script can opt in."""

import ctypes
import functools
import gc
import os
import platform

from ddpm_jax.runtime import cache
from ddpm_jax.runtime.distributed import Cluster, connect_cluster

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h
MAX_RETAINED_BYTES = 2**31 - 1
XLA_LOG_LEVEL_FATAL = 3
GC_THRESHOLD = 50_000
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def start_jax(cluster: Cluster | None = None, *, join_hosts: bool = True) -> None:
    """Connects the hosts, enables the compilation cache and, on a CPU, tunes the allocator.

    Call it before any other use of JAX.

    Args:
        cluster: The processes to connect. None detects a TPU pod or a Slurm step.
        join_hosts: False for a program that runs on only one host of a cluster.
    """
    import jax

    gc.set_threshold(GC_THRESHOLD)  # Python's default threshold slows tracing.
    # glibc retains large freed blocks only for the main thread, so CPU programs must run there.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if join_hosts:
        connect_cluster(cluster or Cluster())
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only process 0 gets hits, even in a shared cache, and its code deadlocks with new code.
        jax.config.update("jax_enable_compilation_cache", False)
    # Only process 0 writes the cache. On a hit it would skip a compilation that GPU hosts wait in.
    can_use_cache = jax.process_count() == 1 or jax.default_backend() == "tpu"
    if (
        can_use_cache
        and jax.config.values["jax_compilation_cache_dir"] is None
        and cache.get_available_bytes("compiled")
    ):
        cache.evict_entries(
            cache.get_size_limit()
        )  # JAX's own eviction stops working after one failed write.
        jax.config.update(
            "jax_compilation_cache_dir", str(cache.get_cache_directory() / "compiled")
        )
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        if jax.default_backend() == "cpu":
            _silence_cpu_feature_errors()
    if jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        _retain_freed_memory()


def _silence_cpu_feature_errors() -> None:
    """Hides two false errors that XLA logs for each cache hit with AVX-512 (xla #44565).

    XLA mistakes two compiler hints for unsupported CPU features. Real failures still raise.
    """
    import jax
    from jaxlib import utils

    is_default = os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "1"  # Set by `import jax`
    if is_default and jax.config.values["jax_logging_level"] in (None, "NOTSET"):
        utils.absl_set_min_log_level(XLA_LOG_LEVEL_FATAL)


@functools.cache
def _retain_freed_memory() -> None:
    """Stops glibc from releasing the scratch memory of each XLA call, which causes page faults."""
    import jax

    jax.monitoring.register_event_duration_secs_listener(_release_compiler_memory)
    for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(setting, MAX_RETAINED_BYTES)


def _release_compiler_memory(event: str, duration_secs: float, **_: object) -> None:
    """Releases the fragmented free memory that a long compilation leaves, up to gigabytes."""
    if event == COMPILE_EVENT and duration_secs > 1:
        ctypes.CDLL(None).malloc_trim(0)
