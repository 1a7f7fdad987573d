"""`train.minutes`, on a simulated clock that only the steps advance."""

import json
import shutil
import tomllib
from types import SimpleNamespace

import pytest
from networks import POINTS, make_custom_model

import ddpm_jax as ddpm
from ddpm_jax.distillation import api
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training import loop, time_budget
from ddpm_jax.training.sharding import StepRunner

pytestmark = pytest.mark.one_device

MINUTES = 2


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, get_step_seconds=lambda now: 0.5)
    take_steps = StepRunner.__call__

    def take_timed_steps(runner, state, key, batches, lr_schedule):
        clock.now += len(batches) * clock.get_step_seconds(clock.now)
        return take_steps(runner, state, key, batches, lr_schedule)

    monkeypatch.setattr(StepRunner, "__call__", take_timed_steps)
    for module in (loop, time_budget):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def train_with_budget(workdir, minutes=MINUTES, **settings):
    settings = {"minutes": minutes, "batch_size": 32, "choose_sampler": False} | settings
    config = ddpm.load_config("small_images", train=settings)
    ddpm.train(config, workdir, model=make_custom_model("plain"), data=POINTS)
    return tomllib.loads((workdir / "config.toml").read_text())["train"]


@pytest.mark.parametrize("later_step_seconds", [0.25, 0.5, 1.0])
def test_run_meets_deadline_when_step_time_changes(later_step_seconds, clock, tmp_path):
    clock.get_step_seconds = lambda now: 0.5 if now < 40 else later_step_seconds
    stored = train_with_budget(tmp_path)
    assert clock.now == pytest.approx(60 * MINUTES, rel=0.1)
    last = ddpm.read_metrics(tmp_path)[-1]
    assert last["step"] == stored["steps"] == max(RunDirectory(tmp_path).list_steps())
    assert last["lr"] == pytest.approx(stored["lr"] / 20, rel=0.2)
    assert len(list(tmp_path.glob("samples/*.png"))) == 2


def test_step_limit_holds_when_step_time_drops(clock, tmp_path):
    clock.get_step_seconds = lambda now: 2.0 if now < 20 else 0.1
    assert train_with_budget(tmp_path, steps=100, sample_every=0)["steps"] == 100


def test_increased_minutes_include_previous_steps(clock, tmp_path):
    train_with_budget(tmp_path, sample_every=0)
    train_with_budget(tmp_path, 2 * MINUTES, sample_every=0)
    assert clock.now == pytest.approx(120 * MINUTES, rel=0.1)


@pytest.mark.parametrize(
    ("settings", "minutes"), [({}, 5), ({"minutes": 3}, 3), ({"steps": 7}, None)]
)
def test_student_budget_defaults_to_teacher_training_time(settings, minutes, trained, tmp_path):
    teacher = RunDirectory(shutil.copytree(trained, tmp_path / "teacher"))
    # At batch size 8, these steps took 100 and 200 seconds.
    rows = [{"step": 5, "images_per_second": 0.4}, {"step": 10, "images_per_second": 0.2}]
    teacher.metrics.write_text("\n".join(map(json.dumps, rows)))
    config, _ = api.plan_distillation(teacher.path, tmp_path / "student", train=settings)
    assert config.train.minutes == minutes


def test_slow_startup_leaves_quarter_of_budget(clock, tmp_path, monkeypatch):
    run_session = loop.run_session

    def run_session_late(session):
        clock.now += 60 * MINUTES
        return run_session(session)

    monkeypatch.setattr(loop, "run_session", run_session_late)
    steps = train_with_budget(tmp_path, sample_every=0)["steps"]
    assert 0.5 * steps == pytest.approx(15 * MINUTES, rel=0.15)
