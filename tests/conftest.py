import contextlib
import os

# Four CPU devices, so that every test of training and sampling splits its batches.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
# With no more threads than devices, XLA's pool can deadlock in an exchange between them.
os.environ["PJRT_NPROC"] = "8"
# The threads of PyTorch and OpenBLAS would spin on the core of the other worker.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each child process compiles the package.
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # httpcore2 2.19 overflows past 2³¹ ms.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 2_000_000))
if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

import shallow_network  # noqa: F401

# isort: split
import hypothesis
import jax
import pytest
from compile_savings import enable_optimizations, install_compile_savings, limit_devices
from helpers import make_random_model, make_tiny_config

import ddpm_jax as ddpm
from ddpm_jax.cli.main import main

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")
install_compile_savings()


def pytest_configure(config):
    config.addinivalue_line("markers", "one_device: skips XLA's partitioner, to compile faster")
    config.addinivalue_line("markers", "optimized: runs for longer than it compiles")


def pytest_collection_modifyitems(items):
    """Runs the directories of short files last, so that the workers finish together."""
    last = {"sampling": 1, "evaluation": 2, "nn": 3, "diffusion": 4, "data": 5}
    items.sort(key=lambda item: last.get(item.path.parent.name, 0))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The markers also apply to the fixtures that the test sets up."""
    with contextlib.ExitStack() as stack:
        if item.get_closest_marker("one_device"):
            stack.enter_context(limit_devices(1))
        if item.get_closest_marker("optimized"):
            stack.enter_context(enable_optimizations())
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """All workers share it, so that each program is compiled once."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["DDPM_JAX_CACHE"] = str(base / "cache")
    ddpm.start_jax()


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run of 10 steps. A test that changes it must copy it first."""
    workdir = tmp_path_factory.mktemp("runs") / "tiny"
    with limit_devices(4):
        ddpm.train(make_tiny_config(), workdir)
    return workdir


@pytest.fixture(scope="session")
def saved_unet(tmp_path_factory):
    """A saved U-Net with the shape and the schedule of `trained`, for diffusers' format."""
    directory = tmp_path_factory.mktemp("models") / "unet"
    ddpm.save(make_random_model(schedule=ddpm.cosine_schedule(50)), directory)
    return directory


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty directory, and returns its standard output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def run_cli_expecting_error(cli):
    """Runs a command that must fail with at most two lines, and returns them."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli(*arguments)
        message = stop.value.code
        assert isinstance(message, str) and len(message.splitlines()) <= 2, message
        return message

    return run_command
