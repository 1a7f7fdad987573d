"""Subprocesses under signals, I/O failures and multi-host runs."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from etils import epath
from helpers import assert_identical, assert_same_weights, write_rows_config_file
from processes import (
    find_free_address,
    get_subprocess_options,
    spawn_cli,
    spawn_cli_in_new_interpreter,
    spawn_two_processes,
    wait_for_exit,
    wait_until,
)

import ddpm_jax as ddpm
from ddpm_jax.storage.checkpoints import list_checkpoint_steps
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.storage.tensorboard import EventFile

STEPS = 24
UNBOUNDED_STEPS = ("--train.steps", 10**6)


def spawn_training(config, workdir, *flags, **options):
    return spawn_cli("train", "--config", config, "--workdir", workdir, *flags, **options)


def get_latest_step(workdir):
    return max(RunDirectory(workdir).list_steps(), default=0)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    settings = {"steps": STEPS, "checkpoint_every": 4, "milestone_every": 12}
    return write_rows_config_file(tmp_path_factory.mktemp("config"), train=settings)


@pytest.fixture(scope="module")
def reference_run(config):
    wait_for_exit(spawn_training(config, config.parent / "reference"))
    return config.parent / "reference"


def test_resume_after_sigkill_is_bit_identical(config, reference_run, tmp_path):
    kill_points = ("config.toml", "checkpoints/4", "milestones/12/commit_success.txt")
    for kill_point in kill_points:
        process = spawn_training(config, tmp_path)
        wait_until((tmp_path / kill_point).exists, process)
        process.kill()
        wait_for_exit(process, -signal.SIGKILL)
    assert "Resuming" in wait_for_exit(spawn_training(config, tmp_path))
    assert_identical(ddpm.load(tmp_path), ddpm.load(reference_run))
    actual, expected = (
        [(row["step"], row["loss"]) for row in ddpm.read_metrics(run)]
        for run in (tmp_path, reference_run)
    )
    assert actual == expected and len(actual) == STEPS


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_checkpoint_of_locked_run(
    signal_number, config, tmp_path, cli, run_cli_expecting_error
):
    run = tmp_path / "run"
    process = spawn_training(
        config, run, *UNBOUNDED_STEPS, "--train.checkpoint-every", 0, "--train.milestone-every", 50
    )
    try:
        wait_until(lambda: get_latest_step(run), process)
        assert "Another process" in run_cli_expecting_error(
            "train", "--config", config, "--workdir", run
        )
        assert "Wrote" in cli("sample", run, "--num", 4, "--steps", 2)
    finally:
        process.send_signal(signal_number)
    saved = int(re.search(r"Saved step (\d+)", wait_for_exit(process, 130))[1])
    assert get_latest_step(run) == saved == ddpm.read_metrics(run)[-1]["step"]


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGINT])
def test_signal_saves_checkpoint_with_closed_stdout(signal_number, tmp_path_factory, tmp_path):
    config = write_rows_config_file(tmp_path_factory.mktemp("config"), architecture="mlp")
    reader, writer = os.openpty() if signal_number == signal.SIGHUP else os.pipe()
    no_checkpoints = ("--train.checkpoint-every", 0, "--train.milestone-every", 0)
    command = ("train", "--config", config, "--workdir", tmp_path, *UNBOUNDED_STEPS)
    process = spawn_cli_in_new_interpreter(*command, *no_checkpoints, stdout=writer)
    os.close(writer)
    wait_until((tmp_path / "metrics.jsonl").exists, process)
    os.close(reader)
    process.send_signal(signal_number)
    assert process.wait(120) == 130
    assert get_latest_step(tmp_path) == ddpm.read_metrics(tmp_path)[-1]["step"]


def test_full_disk_preserves_earlier_checkpoints(config, reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run")
    process = spawn_training(config, run, *UNBOUNDED_STEPS)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8000, 8000))
    assert "Earlier checkpoints are intact" in wait_for_exit(process, 1)
    assert list_checkpoint_steps(RunDirectory(run).checkpoints) == [16, 20, 24]
    assert_identical(ddpm.load(run), ddpm.load(reference_run))


HOST_PRELUDE = """
import os, jax
from jax._src import pjit
from jax._src.interpreters import pxla

jax.config.update("jax_compilation_cache_dir", "cache")  # A shared cache must not deadlock.
log, launch = open(os.environ["LAUNCHES"], "a", buffering=1), pxla.ExecuteReplicated.__call__
pjit._get_fastpath_data = lambda *arguments, **settings: None  # It bypasses the hook below.
pxla.ExecuteReplicated.__call__ = lambda self, *a: print(self.name, file=log) or launch(self, *a)
"""


@pytest.fixture(scope="module")
def two_host_run(config, tmp_path_factory):
    """Stops one host with a signal, and resumes both. Each host logs the programs it launches."""
    directory = tmp_path_factory.mktemp("hosts")
    run, logs = directory / "run", [directory / f"log{i}" for i in (0, 1)]
    spawn_hosts = partial(
        spawn_two_processes,
        *("train", "--config", config, "--workdir", run),
        directories=[directory] * 2,
        envs=[{"LAUNCHES": log} for log in logs],
        prelude=HOST_PRELUDE,
    )
    hosts = spawn_hosts()
    wait_until((run / "checkpoints/4").exists, hosts[0])
    hosts[1].terminate()
    stop_outputs = [wait_for_exit(host, 130) for host in hosts]
    hosts = spawn_hosts("--train.sample-every", STEPS - 2, "--train.checkpoint-minutes", 1e-9)
    resume_outputs = list(map(wait_for_exit, hosts))
    return SimpleNamespace(
        path=run, logs=logs, stop_outputs=stop_outputs, resume_outputs=resume_outputs
    )


def test_signal_to_one_host_stops_both(two_host_run):
    assert all("Saved step" in output for output in two_host_run.stop_outputs)


def test_only_first_host_reports_progress(two_host_run):
    assert ["Resuming" in output for output in two_host_run.resume_outputs] == [True, False]


def test_two_hosts_write_each_preview_once(two_host_run):
    previews = sorted(path.stem for path in two_host_run.path.glob("samples/*.png"))
    assert previews == [f"step_{step:07}" for step in (STEPS - 2, STEPS)]


def test_resumed_two_host_run_matches_single_host(two_host_run, reference_run):
    runs = two_host_run.path, reference_run
    assert_same_weights(*map(ddpm.load, runs))
    losses = ([row["loss"] for row in ddpm.read_metrics(run)] for run in runs)
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_two_host_run_resumes_on_four_devices(two_host_run, config, tmp_path):
    run = shutil.copytree(two_host_run.path, tmp_path / "run")
    ddpm.train(ddpm.load_config(config, train={"steps": STEPS + 1}), run)
    assert get_latest_step(run) == STEPS + 1


def test_two_hosts_launch_identical_programs(two_host_run):
    first, second = (log.read_text().splitlines() for log in two_host_run.logs)
    assert first == second and sum("step" in name for name in first) >= STEPS


def test_tensorboard_reads_appended_events(tmp_path):
    host, port = find_free_address().split(":")
    events, directory = EventFile(0), epath.Path(tmp_path)
    flags = ["--logdir", tmp_path, "--host", host, "--port", port, "--reload_interval", "1"]
    command = [sys.executable, "-m", "tensorboard.main", *flags, "--load_fast", "true"]
    server = subprocess.Popen(command, **get_subprocess_options(), start_new_session=True)

    def count_points():
        url = f"http://{host}:{port}/data/plugin/scalars/scalars?run=.&tag=loss"
        try:
            return len(json.load(urllib.request.urlopen(url)))
        except OSError:
            return time.sleep(0.2)

    try:
        for step in (1, 2, 3):
            events.add_scalars(step, {"loss": 1 / step})
            events.flush(directory)
            wait_until(lambda step=step: count_points() == step, server)
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def test_two_host_samples_match_single_host(trained, tmp_path, cli):
    command = ("sample", trained, "--num", 5, "--sampler", "ddim", "--steps", 3, "--out")
    envs = [{"DDPM_JAX_CACHE": tmp_path / f"cache{i}"} for i in (0, 1)]
    for host in spawn_two_processes(*command, tmp_path / "two.npz", envs=envs):
        wait_for_exit(host)
    assert not list(tmp_path.glob("cache*/compiled/*"))  # A hit on one host would deadlock.
    cli(*command, "one.npz")
    one, two = (np.load(tmp_path / name)["arr_0"].astype(int) for name in ("one.npz", "two.npz"))
    np.testing.assert_allclose(one, two, atol=1)


def test_hosts_without_shared_workdir_are_rejected(config, tmp_path):
    directories = [tmp_path / "a", tmp_path / "b"]
    for directory in directories:
        directory.mkdir()
    for host in spawn_two_processes(
        "train", "--config", config, "--workdir", "run", directories=directories
    ):
        assert "do not see" in wait_for_exit(host, 1)


def test_killed_sampling_resumes_with_identical_samples(trained, tmp_path, run_cli_expecting_error):
    command = ("sample", trained, "--num", 40, "--batch-size", 2, "--out")

    def spawn_sampling(name):
        return spawn_cli(*command, tmp_path / name)

    process = spawn_sampling("resumed.npz")
    wait_until((tmp_path / "resumed.npz.partial/2-4.uint8").exists, process)
    process.kill()
    wait_for_exit(process, -signal.SIGKILL)
    assert "other values of: seed" in run_cli_expecting_error(*command, "resumed.npz", "--seed", 1)
    for process in (spawn_sampling("resumed.npz"), spawn_sampling("reference.npz")):
        wait_for_exit(process)
    assert sorted(os.listdir(tmp_path)) == ["reference.npz", "resumed.npz"]
    np.testing.assert_array_equal(*(np.load(path)["arr_0"] for path in tmp_path.iterdir()))
