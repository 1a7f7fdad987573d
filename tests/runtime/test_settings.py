import os
import platform
import subprocess
import sys

import jax
import pytest
from helpers import ROOT

from ddpm_jax.runtime.jax_setup import COMPILE_EVENT

PROGRAM = """
import resource, statistics, sys
import jax, jax.numpy as jnp, ddpm_jax as ddpm

if sys.argv[1] == "started":
    ddpm.start_jax()
step = jax.jit(lambda x: jnp.outer(x, x) @ x)  # 64 MB of scratch memory
x = jnp.ones(4096)
faults = []
for _ in range(40):  # The heap may grow a few times before its size is stable.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step(x).block_until_ready()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(statistics.median_low(faults))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Requires glibc's mallopt.")
def test_start_jax_reduces_page_faults_per_call():
    def count_page_faults(mode):
        env = os.environ | {
            "XLA_FLAGS": "",
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
            "PYTHONPATH": str(ROOT),
        }
        return int(subprocess.check_output([sys.executable, "-c", PROGRAM, mode], env=env))

    assert count_page_faults("started") < count_page_faults("default") / 4


def test_compilation_cache_hit_logs_nothing(tmp_path):
    program = """
import jax, ddpm_jax as ddpm

ddpm.start_jax()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(lambda x: x + 1)(1.0)
"""
    env = os.environ | {"DDPM_JAX_CACHE": str(tmp_path), "PYTHONPATH": str(ROOT)}
    env = {name: v for name, v in env.items() if not name.startswith(("JAX_COMP", "TF_CPP"))}
    first, second = (
        subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
        for _ in range(2)
    )
    assert "cache_hits" in second.stdout and "cache_hits" not in first.stdout
    assert second.stderr == ""


def test_compile_event_name_matches_jax(request):
    events = []

    def record_event(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    request.addfinalizer(lambda: jax.monitoring.unregister_event_duration_listener(record_event))
    jax.jit(lambda x: x + 1)(1.0)
    assert COMPILE_EVENT in events


def test_training_imports_no_other_framework():
    program = "import sys, ddpm_jax.training.loop; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert not {"torch", "tensorflow"} & set(modules.split())


def test_imports_do_not_change_environment_warnings_or_logging():
    program = """
import importlib, logging, os, pkgutil, sys, warnings, ddpm_jax

def forbid_package_calls(function):
    def call_checked(*arguments, **settings):
        frame = sys._getframe(1)
        while "collections" in frame.f_code.co_filename:
            frame = frame.f_back
        assert not frame.f_globals["__name__"].startswith("ddpm_jax"), frame
        return function(*arguments, **settings)
    return call_checked

warnings.filterwarnings = forbid_package_calls(warnings.filterwarnings)
warnings.simplefilter = forbid_package_calls(warnings.simplefilter)
logging.basicConfig = forbid_package_calls(logging.basicConfig)
type(os.environ).__setitem__ = forbid_package_calls(type(os.environ).__setitem__)
for module in pkgutil.walk_packages(ddpm_jax.__path__, "ddpm_jax."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
logger = logging.getLogger("ddpm_jax")
assert (logger.handlers, logger.level, logger.propagate) == ([], logging.NOTSET, True)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
