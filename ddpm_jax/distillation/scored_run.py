"""Distills a model, and scores the teacher and the student on the same data."""

import time
from typing import Any, NamedTuple

import jax

from ddpm_jax.data.config import DataConfig
from ddpm_jax.distillation.api import plan_distillation
from ddpm_jax.distillation.scores import (
    FALLBACK_SAMPLER,
    ModelScorer,
    Scores,
    load_comparison_features,
)
from ddpm_jax.runtime import distributed
from ddpm_jax.storage.model_io import load
from ddpm_jax.storage.run_directory import RunDirectory
from ddpm_jax.training.loop import run_session
from ddpm_jax.training.setup.session import open_run

STUDENT_SCORING_FRACTION = 0.3
"""Time reserved to score the student, relative to scoring the teacher and the reference data."""


class Comparison(NamedTuple):
    teacher: Scores
    baseline: Scores
    """The teacher's sampler at the student's timesteps, without autoguidance."""
    student: Scores
    reference: str
    """Describes the real examples and the features."""


def distill_and_score(
    teacher_path: str,
    workdir: str,
    calls: int,
    *,
    num: int,
    features: str | None,
    allow_changes: bool,
    overwrite: bool,
    start_time: float,
    **settings: Any,
) -> tuple[DataConfig, Comparison | None]:
    """Returns the run's data settings, and the scores of `num` samples unless `num` is 0.

    `settings` are those of `distill`, and must include `step`, `seed` and both guidance weights.
    """
    with distributed.propagate_errors():
        teacher = load(teacher_path, step=settings["step"])
        extractor = load_comparison_features(features, teacher) if num else None
    config, overrides = plan_distillation(teacher_path, workdir, calls, **settings)
    run = RunDirectory(workdir)
    with open_run(config, run, overrides, allow_changes, overwrite, start_time) as session:
        if extractor is None:
            run_session(session)
            return session.config.data, None
        # The teacher is scored first, so that the time budget accounts for the scores.
        scoring_start = time.monotonic()
        data = session.source_validation or session.source_dataset
        scorer = ModelScorer(data, extractor, jax.random.key(settings["seed"]), num)
        weights = {name: settings[name] for name in ("guidance", "autoguidance")}
        teacher_scores = scorer.score_model(teacher, **weights)
        baseline_scores = scorer.score_model(
            teacher,
            sampler=(teacher.defaults or FALLBACK_SAMPLER).sampler,
            grid=session.model.fixed_timesteps,
            guidance=settings["guidance"],
        )
        if session.budget:
            session.budget.deadline -= STUDENT_SCORING_FRACTION * (time.monotonic() - scoring_start)
        student = run_session(session)
    split = "validation" if session.validation else "training"
    reference = f"{scorer.real.num:,} {split} examples, by {extractor.name}"
    comparison = Comparison(teacher_scores, baseline_scores, scorer.score_model(student), reference)
    return session.config.data, comparison
