"""Child processes with one device. Most are forked from a server that has imported the package."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec.config
import jax
from compile_savings import install_compile_savings

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 240
CLI_PROGRAM = "import ddpm_jax.__main__"
# They read the storage and metadata addresses on import, before a child sets its environment.
CLOUD_CLIENTS = {"gcsfs", "google.auth", "tensorstore"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["shallow_network", "ddpm_jax.cli.main", "ddpm_jax.training.loop", "pytest", __name__]
)


class ForkedProcess:
    """Runs Python source like `python -c`, and has the methods of `Popen` that the tests use."""

    def __init__(self, program, *arguments, env=None, cwd=None):
        reader, writer = _context.Pipe(duplex=False)
        env = {name: str(value) for name, value in get_subprocess_options(env)["env"].items()}
        settings = program, list(map(str, arguments)), env, cwd or os.getcwd(), writer
        self._process = _context.Process(target=_run_program, args=settings, daemon=True)
        with reader, writer:
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()))
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def communicate(self, timeout):
        with self.stdout, ThreadPoolExecutor(1) as pool:
            output = pool.submit(self.stdout.read)
            self._process.join(timeout)
            self.kill()
            return output.result(), None


def _run_program(program, arguments, env, cwd, output):
    assert not CLOUD_CLIENTS & sys.modules.keys()
    os.environ.clear()
    os.environ.update(env)
    fsspec.config.set_conf_env(fsspec.config.conf)
    os.chdir(cwd)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", 1) for descriptor in (1, 2))
    sys.argv = ["-c", *arguments]
    install_compile_savings()
    try:
        exec(program, {"__name__": "__main__"})
    finally:
        jax.distributed.shutdown()  # JAX's exit handler, which `multiprocessing` unregisters


def spawn_cli(*arguments, prelude="", **options):
    """Runs the source `prelude`, and then `ddpm-jax`, in a forked process."""
    return ForkedProcess(f"{prelude}\n{CLI_PROGRAM}", *arguments, **options)


def spawn_cli_in_new_interpreter(*arguments, env=None, **options):
    """For tests of the interpreter's start-up or exit. It takes 2 seconds more than `spawn_cli`."""
    command = [sys.executable, "-m", "ddpm_jax", *map(str, arguments)]
    return subprocess.Popen(command, **get_subprocess_options(env) | options)


def spawn_two_processes(*arguments, directories=(None, None), envs=(None, None), prelude=""):
    cluster = ("--cluster.coordinator", find_free_address(), "--cluster.num-processes", 2)
    return [
        spawn_cli(
            *arguments, *cluster, "--cluster.process-id", i, prelude=prelude, cwd=cwd, env=env
        )
        for i, (cwd, env) in enumerate(zip(directories, envs, strict=True))
    ]


def get_subprocess_options(env=None):
    """Returns `Popen` options for a process with one device."""
    flags = os.environ["XLA_FLAGS"].replace("device_count=4", "device_count=1")
    env = (
        os.environ | {"XLA_FLAGS": flags, "PJRT_NPROC": "2", "PYTHONPATH": str(ROOT)} | (env or {})
    )
    return {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "{}:{}".format(*probe.getsockname())


def wait_for_exit(process, code=0):
    try:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    finally:
        process.kill()
    assert process.returncode == code and "Traceback" not in output, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)
