"""Detection of TPU pods and Slurm steps, with a mock metadata server on loopback."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import jax
import pytest
from jax._src.clusters import cloud_tpu_cluster

import ddpm_jax as ddpm
from ddpm_jax.runtime import distributed


@pytest.fixture
def connect_with_env(monkeypatch):
    """Returns a function that maps an environment to the `jax.distributed.initialize` arguments."""

    def connect_cluster_with_env(env, start=ddpm.start_jax):
        calls = []
        for name in [name for name in os.environ if name.startswith(("TPU_", "JAX_PLATFORMS"))]:
            monkeypatch.delenv(name)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(
            jax.distributed, "initialize", lambda **settings: calls.append(settings)
        )
        start()
        return calls[0] if calls else None

    return connect_cluster_with_env


@pytest.fixture
def metadata(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.responses[self.path.rpartition("/")[2]].encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.responses = {
            "agent-worker-number": "0",
            "worker-network-endpoints": "a:b:c",
            "tpu-env": "",
        }
        monkeypatch.setenv("GCE_METADATA_IP", "{}:{}".format(*server.server_address))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


SKIP_METADATA = {"TPU_SKIP_MDS_QUERY": "1"}


@pytest.mark.parametrize(
    ("env", "responses", "method"),
    [
        ({}, {}, None),
        ({}, {"worker-network-endpoints": "a:b:c,d:e:f"}, "gcetpu"),
        ({}, {"tpu-env": "MEGASCALE_NUM_SLICES: '2'"}, "gcetpu"),
        ({"JAX_PLATFORMS": "cpu"}, {"worker-network-endpoints": "a:b:c,d:e:f"}, None),
        (SKIP_METADATA, {"worker-network-endpoints": "a:b:c,d:e:f"}, None),
        (SKIP_METADATA | {"TPU_WORKER_HOSTNAMES": "a"}, {}, None),
        (SKIP_METADATA | {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, {}, "gketpu"),
        (
            SKIP_METADATA | {"TPU_WORKER_HOSTNAMES": "a", "TPU_PROCESS_ADDRESSES": "a:1,b:1"},
            {},
            "gketpu",
        ),
    ],
)
def test_only_multi_host_tpu_job_initializes_cluster(
    env, responses, method, metadata, connect_with_env, monkeypatch
):
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    metadata.responses |= responses
    assert connect_with_env(env) == (method and {"cluster_detection_method": method})
    assert bool(metadata.requests) == (not env)


SLURM_STEP = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}


def test_join_hosts_false_skips_initialization(connect_with_env):
    assert connect_with_env(SLURM_STEP) is not None
    assert connect_with_env(SLURM_STEP, lambda: ddpm.start_jax(join_hosts=False)) is None


def test_initialized_cluster_is_not_joined_again(connect_with_env, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert connect_with_env(SLURM_STEP) is None


def test_pod_without_start_jax_is_rejected_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "all_gather_int", lambda value: [value, value])
    with pytest.raises(ddpm.UserError, match=r"ddpm\.start_jax\(\)"):
        distributed.require_shared_directory(tmp_path)


def test_machine_without_tpu_does_not_query_metadata(metadata, connect_with_env):
    assert connect_with_env({"TPU_WORKER_HOSTNAMES": "a,b"}) is None and not metadata.requests


@pytest.mark.parametrize(
    ("tasks", "task", "gpus", "expected"),
    [
        ("1(x2)", 0, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [0, 1, 2, 3]),
        ("1(x2)", 0, {}, []),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [3]),
        ("4,2", 1, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [2, 3]),
        ("4(x2)", 3, {"CUDA_VISIBLE_DEVICES": "0"}, [0]),
        ("2(x2)", 1, {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_ON_NODE": "4"}, [0, 1]),
        (
            "2(x2)",
            1,
            {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_TRES_PER_TASK": "gres/gpu:a100=2,cpu=8"},
            [0, 1],
        ),
    ],
)
def test_slurm_task_uses_allocated_gpus(tasks, task, gpus, expected, connect_with_env):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": "1"}
    settings = connect_with_env(
        {"CUDA_VISIBLE_DEVICES": ""} | step | {"SLURM_LOCALID": str(task)} | gpus
    )
    assert settings == {"cluster_detection_method": "slurm", "local_device_ids": expected}


def test_busy_tpu_error_suggests_cpu_platform(run_cli_expecting_error, trained, monkeypatch):
    def raise_tpu_in_use():
        raise RuntimeError("Unable to initialize backend 'tpu': ABORTED: The TPU is already in use")

    monkeypatch.setattr(jax, "default_backend", raise_tpu_in_use)
    assert "JAX_PLATFORMS=cpu" in run_cli_expecting_error("sample", trained)
