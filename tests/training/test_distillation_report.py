"""The scores that `ddpm-jax distill` prints."""

import pytest

from ddpm_jax.cli.distill import _format_comparison
from ddpm_jax.distillation.scored_run import Comparison
from ddpm_jax.distillation.scores import Scores


@pytest.mark.parametrize("student_kid, expects_warning", [(19.0, False), (20.0, True), (30, True)])
def test_student_is_compared_with_teacher_at_equal_nfe(student_kid, expects_warning):
    teacher, baseline = Scores(16, 10.0, 0.5, 0.5), Scores(4, 20.0, 0.5, 0.5)
    comparison = Comparison(teacher, baseline, Scores(4, student_kid, 0.5, 0.5), "9 examples")
    text = "\n".join(_format_comparison(comparison, 256))
    assert ("no better than the teacher's at 4 calls" in text) == expects_warning
