"""Detects a multi-host TPU job or a Slurm step from the environment."""

import os
import re
from typing import Any


def detect_tpu_pod() -> str | None:
    """Returns JAX's `cluster_detection_method` for a multi-host TPU job, or None.

    It uses JAX's detection classes, which query the metadata server only on a machine with TPUs.
    """
    from jax._src import clusters  # JAX's public API cannot detect without connecting.

    if "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu"):
        return None
    cluster_types: list[Any] = [
        cluster_type
        for cluster_type in clusters.ClusterEnv._cluster_types
        if "tpu" in cluster_type.name
    ]
    try:
        cluster_type = next(
            (candidate for candidate in cluster_types if candidate.is_env_present()), None
        )
        if cluster_type is None:
            return None
        if "TPU_SKIP_MDS_QUERY" in os.environ:  # JAX would still query the slice count.
            slice_count = int(os.environ.get("MEGASCALE_NUM_SLICES") or 1)
            process_count = slice_count * len(cluster_type._get_worker_list_in_slice())
        else:
            process_count = cluster_type.get_process_count()
    except OSError:  # No metadata server answers, as in a notebook service.
        return None
    return cluster_type.name if process_count > 1 else None


def get_slurm_gpu_indices() -> list[int] | None:
    """Returns this task's indices among its visible GPUs. An empty list means all of them.

    By default JAX uses only the GPU whose index is the task's local ID, whatever Slurm allocated.
    None selects that default.
    """
    env, task_count = os.environ, _count_node_tasks()
    if env.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible = env.get("CUDA_VISIBLE_DEVICES") or env.get("ROCR_VISIBLE_DEVICES")
    node_gpu_count = int(env.get("SLURM_GPUS_ON_NODE") or 0)
    visible_count = len(visible.split(",")) if visible else node_gpu_count
    if visible_count == 0:
        return [] if task_count == 1 else None

    request = (
        env.get("SLURM_GPUS_PER_TASK") or env.get("SLURM_TRES_PER_TASK", "").partition("gpu")[2]
    )
    per_task = re.search(r"(\d+)(,|$)", request)
    # Slurm has already restricted the visible GPUs to this task's.
    if visible_count < max(task_count, node_gpu_count) or (
        per_task and int(per_task[1]) == visible_count
    ):
        return list(range(visible_count))
    gpus_per_task = visible_count // task_count
    first_index = int(env["SLURM_LOCALID"]) * gpus_per_task
    return list(range(first_index, first_index + gpus_per_task))


def _count_node_tasks() -> int:
    """Parses Slurm's list: "2(x3),1" is two tasks on each of three nodes, and one on a fourth."""
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE")
    if not text:
        node_count = int(os.environ.get("SLURM_STEP_NUM_NODES", "1"))
        return max(int(os.environ["SLURM_STEP_NUM_TASKS"]) // node_count, 1)
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    counts = [int(task_count) for task_count, repeats in groups for _ in range(int(repeats or 1))]
    return counts[int(os.environ.get("SLURM_NODEID", "0"))]
