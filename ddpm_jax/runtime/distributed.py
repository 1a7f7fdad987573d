"""Multi-process setup and collectives, on `jax.distributed`."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from etils import epath

from ddpm_jax.errors import UserError, require
from ddpm_jax.runtime.atomic_io import write_atomically
from ddpm_jax.runtime.cluster_detection import detect_tpu_pod, get_slurm_gpu_indices


@dataclass(frozen=True)
class Cluster:
    """The processes of a multi-host job. A TPU pod or a Slurm step is detected without these."""

    coordinator: str | None = None
    """HOST:PORT of process 0, which listens on that address only."""
    num_processes: int | None = None
    """The total number of processes."""
    process_id: int | None = None
    """The index of this process, from 0."""


def connect_cluster(cluster: Cluster) -> None:
    """Initializes `jax.distributed` for a multi-host job. Call it before any other use of JAX."""
    import jax

    if jax.distributed.is_initialized():  # By an earlier call, or by the user's program.
        return
    if cluster != Cluster():
        count, index = cluster.num_processes, cluster.process_id
        require(
            cluster.coordinator and count and index is not None and 0 <= index < count,
            "Set all three of --cluster.coordinator, --cluster.num-processes and "
            f"--cluster.process-id, with 0 <= process-id < num-processes. Got {cluster}.",
        )
        jax.distributed.initialize(
            cluster.coordinator,
            count,
            index,
            coordinator_bind_address=cluster.coordinator,
            cluster_detection_method="deactivate",
        )
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        jax.distributed.initialize(
            cluster_detection_method="slurm", local_device_ids=get_slurm_gpu_indices()
        )
    elif pod := detect_tpu_pod():
        jax.distributed.initialize(cluster_detection_method=pod)


def is_main_process() -> bool:
    """Returns whether this is process 0, the only one that logs and writes."""
    import jax

    return bool(jax.process_index() == 0)


def all_gather_int(value: int) -> list[int]:
    """Returns every process's `value`, which must fit an int32. All processes must call it."""
    import jax
    import numpy as np
    from jax.experimental import multihost_utils

    if jax.process_count() == 1:
        return [value]
    return [int(item) for item in multihost_utils.process_allgather(np.int32(value))]


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Synchronizes on exit, and raises in all processes if one raised, to prevent a deadlock."""
    all_gather_int(0)  # Connects the hosts now: a late first collective would time out.
    try:
        yield
    except Exception:
        all_gather_int(1)
        raise
    failed = [process for process, flag in enumerate(all_gather_int(0)) if flag]
    if failed:
        raise UserError(f"Stopping, because process {failed[0]} failed: see its output.")


def require_equal_across_processes(**values: int) -> None:
    for name, value in values.items():
        require(len(set(all_gather_int(value))) == 1, f"The hosts differ in their {name}.")


def require_shared_directory(directory: epath.Path) -> None:
    """Raises unless all processes see the same directory at this path."""
    import jax

    nonces = all_gather_int(secrets.randbelow(2**31))
    if len(nonces) == 1:
        return
    # A TPU pod's hosts compute together without jax.distributed, but Orbax needs it to save.
    require(
        jax.distributed.is_initialized(),
        f"This job has {len(nonces)} hosts, and saving a checkpoint needs jax.distributed. "
        "Call ddpm.start_jax() before any other use of JAX.",
    )
    probe = directory / f".probe-{nonces[0]}"
    with propagate_errors():
        if is_main_process():
            write_atomically(probe, "")
    has_access = all_gather_int(probe.exists())
    without_access = [process for process, flag in enumerate(has_access) if not flag]
    if is_main_process():
        probe.unlink()
    require(
        not without_access,
        f"Processes {without_access} do not see the files that process 0 writes to {directory}. "
        "Use a gs:// path or a shared file system as --workdir.",
    )
