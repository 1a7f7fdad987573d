"""The default length of a learning rate warmup."""

MAX_WARMUP_STEPS = 500


def choose_warmup_steps(steps: int) -> int:
    return min(steps // 25, MAX_WARMUP_STEPS)
