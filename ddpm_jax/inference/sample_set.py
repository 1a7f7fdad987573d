"""`SampleSet`: the samples that one command writes, with their names and sizes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ddpm_jax.diffusion.model import Model
from ddpm_jax.inference.sampling_plan import SamplingPlan, create_sampling_bar
from ddpm_jax.runtime.fingerprints import compute_fingerprint
from ddpm_jax.sampling.registry import resolve_sampler_options
from ddpm_jax.sampling.sample import get_sample_shape
from ddpm_jax.storage.model_spec import compute_model_fingerprint


@dataclass(frozen=True)
class SampleSet:
    """A sequence of samples: for each input in turn, the members of its ensemble."""

    plans: Sequence[SamplingPlan]
    """One plan per sampling size, with one model and one set of options. `num` counts inputs."""
    names: Sequence[str] = ()
    """The path of each input's output, without a suffix. Empty: outputs are numbered."""
    sizes: np.ndarray | None = None
    """The spatial shape to which each input's samples are cropped. None: the model's."""
    ensemble_size: int | None = None
    """Samples per input. None: one, with no axis or name suffix for it."""
    x_T: np.ndarray | None = None

    def __len__(self) -> int:
        return self.input_count * self._repeats

    @property
    def input_count(self) -> int:
        return sum(plan.num for plan in self.plans)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes of an array of all samples."""
        return (self.input_count, self.ensemble_size) if self.ensemble_size else (len(self),)

    @property
    def has_one_size(self) -> bool:
        return self.sizes is None or bool((self.sizes == self.sizes[0]).all())

    @cached_property
    def decoded_model(self) -> Model:
        """The model without its codec, which describes the output of `generate_batches`."""
        model = self.plans[0].model
        get_sample_shape(model)
        return model.replace(codec=None, shape=model.data_shape)

    @property
    def labels(self) -> np.ndarray | None:
        """The class of each input."""
        if self.plans[0].labels is None:
            return None
        return np.concatenate([np.broadcast_to(plan.labels, plan.num) for plan in self.plans])

    def get_shape(self, index: int) -> tuple[int, ...]:
        shape = self.decoded_model.shape
        if self.sizes is None:
            return shape
        return (*self.sizes[index // self._repeats].tolist(), shape[-1])

    def get_name(self, index: int) -> str:
        row, member = divmod(index, self._repeats)
        name = self.names[row] if self.names else f"{row:06}"
        return f"{name}_{member:0{len(str(self._repeats - 1))}}" if self.ensemble_size else name

    def create_manifest(self) -> dict[str, Any]:
        """Returns all that determines the samples, keyed by the option that sets it."""
        plan = self.plans[0]
        conditions = [each.conditions for each in self.plans if each.conditions]
        vectors = [each.condition for each in conditions if each.condition]
        return resolve_sampler_options(plan.model, plan.options) | {
            "weights": compute_model_fingerprint(plan.model),
            "num": self.input_count,
            "samples_per_condition": self.ensemble_size,
            "seed": jax.random.key_data(plan.key).tolist(),
            "label": compute_fingerprint([self.labels]),
            "noise": compute_fingerprint([self.x_T]),
            "condition": compute_fingerprint((x.fingerprint, x.contents) for x in conditions),
            "vector": compute_fingerprint((x.fingerprint, x.contents) for x in vectors),
            "output_size": compute_fingerprint([self.sizes]),
            "tile_size": plan.tile_size,
        }

    def generate_batches(self, first: int = 0) -> Iterator[list[np.ndarray]]:
        """Yields lists of decoded samples on the model's scale, from the index `first` on."""
        plans = [plan.repeat_conditions(self._repeats) for plan in self.plans]
        offsets = itertools.accumulate((plan.num for plan in plans), initial=0)
        remaining = [
            (plan, offset, plan.build_rule())
            for plan, offset in zip(plans, offsets, strict=False)
            if offset + plan.num > first
        ]
        if not remaining:
            return
        with create_sampling_bar(remaining[0][2], len(self), first) as bar:
            for plan, offset, rule in remaining:
                for batch in plan.generate_batches(rule, first - offset, self.x_T, bar.update):
                    decoded = enumerate(np.asarray(plan.model.decode(batch)), first)
                    yield [x[*map(slice, self.get_shape(index))] for index, x in decoded]
                    first += len(batch)

    @property
    def _repeats(self) -> int:
        return self.ensemble_size or 1
