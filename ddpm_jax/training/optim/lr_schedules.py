"""The learning rate schedule: warmup and linear decay, with a warm restart per extension."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpm_jax.config.warmup import choose_warmup_steps

FINAL_LR_FRACTION = 0.05
CYCLE_CAPACITY = 8


class WarmRestartSchedule(NamedTuple):
    """In each cycle, the learning rate rises linearly to `peak` and decays to `final * peak`.

    It is a pytree, so a compiled step that takes it as an argument serves a run of any length.
    """

    peak: Any
    final: Any
    starts: Any
    warmups: Any
    ends: Any

    def __call__(self, step: Any, /) -> Array:
        i = jnp.searchsorted(self.starts, step, side="right", method="compare_all") - 1
        start, warmup, end = (jnp.asarray(column)[i] for column in self[2:])
        warmup_fraction = jnp.minimum((step - start + 1) / jnp.maximum(warmup, 1), 1)
        decay_fraction = jnp.clip((step - start - warmup) / (end - start - warmup), 0, 1)
        return jnp.asarray(
            self.peak * warmup_fraction * (self.final + (1 - self.final) * (1 - decay_fraction))
        )


def build_warmup_decay_schedule(
    learning_rate: float,
    warmup_steps: int,
    decay_steps: int | None,
    extensions: Sequence[tuple[int, int]] = (),
) -> WarmRestartSchedule:
    """Returns the schedule. If `decay_steps` is None, it is constant after the warmup."""
    cycles = [(0, warmup_steps, decay_steps or warmup_steps + 1)]
    cycles += [(start, choose_warmup_steps(end - start), end) for start, end in extensions]
    # Repeating the last cycle changes no value, and keeps the shapes when a run is extended.
    cycles += cycles[-1:] * (-len(cycles) % CYCLE_CAPACITY)
    final = 1 if decay_steps is None else FINAL_LR_FRACTION
    return WarmRestartSchedule(
        np.float32(learning_rate), np.float32(final), *np.array(cycles, np.int32).T
    )
