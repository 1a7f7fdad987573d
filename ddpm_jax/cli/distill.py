"""`ddpm-jax distill`."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from ddpm_jax.cli.hints import format_sample_hint
from ddpm_jax.cli.parsing import parse_arguments
from ddpm_jax.cli.reference_data import DataOptions
from ddpm_jax.errors import require, require_count
from ddpm_jax.evaluation.config import Dinov2Name
from ddpm_jax.runtime import distributed
from ddpm_jax.runtime.jax_setup import start_jax

if TYPE_CHECKING:
    from ddpm_jax.distillation.scored_run import Comparison


@dataclass(frozen=True)
class TrainOptions:
    """Training options, as for `train`. None: derived from the teacher."""

    steps: int | None = None
    """Training steps. None: as many as fit in the teacher's training time."""
    minutes: float | None = None
    """The time budget of the command, including evaluation."""
    batch_size: int | None = None
    accumulate: int | None = None
    """Gradient accumulation: the number of microbatches per step."""
    lr: float | None = None
    """The learning rate."""
    sample_every: int | None = None
    checkpoint_every: int | None = None


@dataclass(frozen=True, kw_only=True)
class Options:
    """Distills MODEL into a few-step student, and scores both models."""

    model: Positional[str]
    """The teacher: a run directory, a diffusers directory or a Hugging Face id. It is read-only."""
    workdir: str
    """The student's run directory, local or gs://. The same command resumes it."""
    calls: Literal[1, 2, 4, 8] = 4
    """The student's network evaluations (NFE) per sample."""
    step: int | Literal["best"] | None = None
    """The step of the teacher's checkpoint. None: the latest."""
    guidance: float | None = None
    """The classifier-free guidance (CFG) scale to distill into the student."""
    autoguidance: float | None = None
    """The autoguidance scale to distill. None: the teacher's default, unless --guidance is set."""
    seed: int = 0
    """The random seed of the data order and the noise."""
    data: DataOptions = field(default_factory=DataOptions)
    train: TrainOptions = field(default_factory=TrainOptions)
    num: int = 256
    """Samples per model for evaluation. 0 disables evaluation."""
    features: Literal[Dinov2Name, "pixels"] | None = None
    """The feature extractor. None: dinov2 (downloaded) for images of at least 16×16, else
    pixels."""
    allow_changes: bool = False
    """Resume even if the data, the seed or the learning rate has changed."""
    overwrite: bool = False
    """Restart. The run in --workdir is deleted once the new run has a checkpoint."""
    cluster: distributed.Cluster = field(default_factory=distributed.Cluster)


def main(arguments: Sequence[str]) -> None:
    """Distill a model into a few-step student."""
    start_time = time.monotonic()
    options: Options = parse_arguments("distill", Options, arguments)
    require(
        options.num == 0 or options.num >= 2, f"--num must be 0 or at least 2, got {options.num}."
    )
    require_count("num", options.num or 1, 10**6)
    start_jax(options.cluster)
    from ddpm_jax.distillation.scored_run import distill_and_score

    settings = asdict(options)
    del settings["cluster"]
    settings["train"] = {name: v for name, v in settings["train"].items() if v is not None}
    data, comparison = distill_and_score(settings.pop("model"), start_time=start_time, **settings)
    if distributed.is_main_process():
        lines = _format_comparison(comparison, options.num) if comparison else []
        print(*lines, format_sample_hint(options.workdir, data), sep="\n")


def _format_comparison(comparison: "Comparison", num: int) -> list[str]:
    row = "{:8}{:6}{:10.3g}{:11.2f}{:8.2f}"
    lines = [
        f"{num:,} samples against {comparison.reference}:",
        f"{'':8}{'calls':>6}{'KID':>10}{'precision':>11}{'recall':>8}",
        row.format("teacher", *comparison.teacher),
        row.format("teacher", *comparison.baseline),
        row.format("student", *comparison.student),
        "These scores compare the two models, and are not comparable with published values.",
    ]
    if comparison.student.kid >= comparison.baseline.kid:
        lines.append(
            f"The student's KID is no better than the teacher's at {comparison.baseline.nfe} "
            "calls. Sample from the teacher, or distill with more --calls or --train.minutes."
        )
    return lines
