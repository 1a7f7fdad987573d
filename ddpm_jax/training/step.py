"""Algorithm 1: one pure training step, for any network, loss and optimizer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from ddpm_jax.data.batching import Batch
from ddpm_jax.diffusion.argument_checks import check_data
from ddpm_jax.diffusion.losses import Examples, Loss, sample_noisy_examples, squared_error
from ddpm_jax.diffusion.model import Conditioning, Model
from ddpm_jax.diffusion.pixels import as_float
from ddpm_jax.diffusion.variational_bound import mean_per_example
from ddpm_jax.errors import require
from ddpm_jax.runtime.devices import is_worth_sharding
from ddpm_jax.training.augmentation import augment_batch
from ddpm_jax.training.objective import Objective, ObjectiveState
from ddpm_jax.training.optim.loss_scale import LossScale
from ddpm_jax.training.optim.lr_logging import get_learning_rate
from ddpm_jax.training.optim.optimizers import compute_global_norm
from ddpm_jax.training.setup.network_checks import require_trainable_params
from ddpm_jax.training.step_rng import StepRandomness, apply_conditioning_dropout, apply_random_flip
from ddpm_jax.training.timestep_sampling import (
    LossHistory,
    Timesteps,
    accumulate_losses_by_timestep,
)
from ddpm_jax.tree_utils import count_params

RESERVED_METRIC_NAMES = (
    *("step", "loss", "images_per_second", "grad_norm", "lr", "skipped_steps"),
    *("validation_loss", "training_loss"),
)


class TrainState(NamedTuple):
    """Everything that a training step reads and updates."""

    step: Array
    model: Model
    ema: Any
    """The exponential moving average of `model.params`."""
    optimizer: Any
    skipped: Array
    """The number of updates skipped because the loss or the gradient was not finite."""
    history: LossHistory | None
    loss_scale: LossScale | None = None
    objective: ObjectiveState = ObjectiveState()

    @property
    def trainable_params(self) -> Any:
        """The optimizer's parameter tree. Its structure determines the checkpoint's keys."""
        auxiliary = self.objective.params
        return self.model.params if auxiliary is None else (self.model.params, auxiliary)

    def replace_trainable_params(self, params: Any) -> "TrainState":
        params, auxiliary = (params, None) if self.objective.params is None else params
        objective = self.objective._replace(params=auxiliary)
        return self._replace(model=self.model.replace(params=params), objective=objective)

    @property
    def ema_model(self) -> Model:
        return self.model.replace(params=self.ema)


class StepMetrics(NamedTuple):
    loss: Array
    grad_norm: Array
    lr: Array
    """NaN if `get_learning_rate` cannot determine it."""
    skipped: Array
    extra: dict[str, Array]
    """The batch mean of each metric that the loss returned."""


@dataclass(frozen=True)
class Recipe:
    """The pure train step: `state = recipe.init(model)`, then `recipe.step(state, key, batch)`."""

    optimizer: optax.GradientTransformation
    loss: Loss | Objective = squared_error
    timesteps: Timesteps = Timesteps()  # noqa: RUF009
    ema_decay: float = 0.9999
    label_dropout: float = 0.1
    """The probability of dropping a label, and a condition, for classifier-free guidance."""
    flip: bool = False
    """Whether images are flipped horizontally with probability 0.5."""
    augment: float = 0.0
    """The probability of each other augmentation. The network gets their labels as `augment`."""
    accumulate: int = 1
    """The number of microbatches for gradient accumulation."""
    scales_loss: bool = False
    """Whether to use dynamic loss scaling, for a network that computes in float16."""
    mesh: Mesh | None = None
    """The devices that the batch is sharded over, if there are several. It changes no result."""
    augment_start: int = 0
    """The step at which the probability starts to rise from 0. It is `augment` at twice that."""

    def init(self, model: Model, frozen_params: Any = None) -> TrainState:
        """Creates the initial state.

        Args:
            model: The model with its initial parameters.
            frozen_params: The read-only parameters of `loss`, if it is an `Objective`.

        Returns:
            A state of float32 copies, so donating it does not invalidate `model`.
        """
        require_trainable_params(model.params)

        def copy_params(params: Any) -> Any:
            return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.float32), params)

        auxiliary = self.loss.init_params(model) if isinstance(self.loss, Objective) else None
        state = TrainState(
            step=jnp.zeros((), jnp.int32),
            model=model.replace(params=copy_params(model.params)),
            ema=copy_params(model.params),
            optimizer=None,
            skipped=jnp.zeros((), jnp.int32),
            history=self.timesteps.init_history(model.schedule),
            loss_scale=LossScale.create() if self.scales_loss else None,
            objective=copy_params(ObjectiveState(auxiliary, frozen_params)),
        )
        return state._replace(optimizer=self.optimizer.init(copy_params(state.trainable_params)))

    def step(
        self,
        state: TrainState,
        key: Array,
        batch: Batch,
        axis_name: str | None = None,
    ) -> tuple[TrainState, StepMetrics]:
        """Performs one update (Ho et al. 2020, Algorithm 1).

        Args:
            state: The state from `init` or from the previous step.
            key: The PRNG key. Pass the same one at every step: `state.step` is folded into it.
            batch: Examples of shape `[batch, *model.shape]`, with their conditioning.
            axis_name: The name of the mapped axis, under `pmap`.

        Returns:
            The new state, and scalar metrics: `loss`, `grad_norm`, `lr`, `skipped`, and in the
            dict `extra` those that the loss returned.
        """
        model, x_0 = state.model, as_float(batch.images)
        check_data("The batch", x_0, model.shape)
        rng = StepRandomness.from_key(jax.random.fold_in(key, state.step), len(x_0), axis_name)
        conditioning = apply_conditioning_dropout(
            model, batch.conditioning, rng, self.label_dropout
        )
        if self.flip:
            x_0, conditioning = apply_random_flip((x_0, conditioning), rng)
        if self.augment:
            ramp = jnp.clip(state.step / self.augment_start - 1, 0, 1) if self.augment_start else 1
            probability = self.augment * ramp
            x_0, conditioning = augment_batch(x_0, conditioning, rng.augment_keys, probability)
        masked_model, x_0 = model.bind_missing(x_0)  # After the NaNs have moved with the pixels.
        if "missing" in masked_model.conditioning:
            conditioning |= {"missing": masked_model.conditioning["missing"]}

        t, weights = self.timesteps.sample_timesteps(rng, model.schedule, state.history)  # Line 3
        examples = sample_noisy_examples(model.schedule, x_0, t, rng.noise_keys)  # Line 4
        scale = state.loss_scale.factor if state.loss_scale else 1
        grads, (losses, extra) = self._compute_gradients(  # Line 5
            state, examples, conditioning, scale * weights
        )
        grads = optax.tree.scale(1 / scale, grads)

        loss, extra = jnp.mean(weights * losses), jax.tree.map(jnp.mean, extra)
        if axis_name is not None:
            loss, extra, grads = jax.lax.pmean((loss, extra, grads), axis_name)
        history = state.history
        if history is not None:
            history = history.add_losses(
                *accumulate_losses_by_timestep(t, losses, model.schedule.T, axis_name)
            )
        return self._apply_gradients(state, history, loss, extra, grads)

    def _compute_gradients(
        self, state: TrainState, examples: Examples, conditioning: Conditioning, weights: Array
    ) -> tuple[Any, tuple[Array, dict[str, Array]]]:
        """Returns the gradient of the weighted mean loss, and per-example losses and metrics."""
        batch_size = len(weights)
        require(
            batch_size % self.accumulate == 0,
            f"`accumulate` must divide the batch size {batch_size}, got {self.accumulate}.",
        )

        def compute_loss(params: Any, microbatch: tuple[Examples, Conditioning, Array]) -> Any:
            examples, conditioning, weights = microbatch
            current = state.replace_trainable_params(params)
            model = current.model.bind(**conditioning)
            if isinstance(self.loss, Objective):
                output: Any = self.loss(model, examples, current.objective)
            else:
                output = self.loss(model, examples)
            losses, extra = _unpack_loss_output(output, len(weights))
            return jnp.sum(weights * losses) / batch_size, (losses, extra)

        grad_fn: Any = jax.grad(compute_loss, has_aux=True)
        if self.accumulate > 1:
            grad_fn = _accumulate_gradients(grad_fn, self.accumulate, self.mesh)
        grads, (losses, extra) = grad_fn(state.trainable_params, (examples, conditioning, weights))
        chex.assert_equal_shape([losses, weights])
        return grads, (losses, extra)

    def _apply_gradients(
        self,
        state: TrainState,
        history: LossHistory | None,
        loss: Array,
        extra: dict[str, Array],
        grads: Any,
    ) -> tuple[TrainState, StepMetrics]:
        """Updates the state. If `loss` or `grads` is not finite, it skips and counts the update."""
        is_sharded = self.mesh and is_worth_sharding(self.mesh, count_params(state.ema))
        update = optax.with_extra_args_support(self.optimizer).update
        updates, optimizer_state = update(
            grads,
            state.optimizer,
            state.trainable_params,
            step=state.step,
            value=loss,
            mesh=self.mesh if is_sharded else None,
        )
        lr = get_learning_rate(self.optimizer, optimizer_state)
        if isinstance(self.loss, Objective):
            updates = (updates[0], self.loss.scale_updates(updates[1]))
        params = optax.apply_updates(state.trainable_params, updates)
        updated = state.replace_trainable_params(params)
        # The decay warms up, so that the initial weights do not dominate a short run's EMA.
        decay = jnp.minimum(self.ema_decay, (1 + state.step) / (10 + state.step))
        ema = optax.incremental_update(updated.model.params, state.ema, 1 - decay)
        updated = updated._replace(ema=ema, optimizer=optimizer_state, history=history)
        grad_norm = compute_global_norm(grads)
        is_finite = jnp.isfinite(grad_norm) & jnp.isfinite(loss)
        state = optax.tree.where(is_finite, updated, state)
        skipped = state.skipped + jnp.where(is_finite, 0, 1)
        state = state._replace(step=state.step + 1, skipped=skipped)
        if state.loss_scale:
            state = state._replace(loss_scale=state.loss_scale.adjust_factor(is_finite))
        return state, StepMetrics(loss, grad_norm, lr, skipped, extra)


def check_metric_names(names: Iterable[Any], source: str, used_names: Iterable[str] = ()) -> None:
    """Rejects a name from `source` that would overwrite another column of `metrics.jsonl`."""
    for name in names:
        require(
            isinstance(name, str) and name not in (*RESERVED_METRIC_NAMES, *used_names),
            f"{source} returned the metric name {name!r}. Use a string that is not already a key "
            "of metrics.jsonl.",
        )


def _unpack_loss_output(output: Any, batch_size: int) -> tuple[Array, dict[str, Array]]:
    """Returns the losses and the extra metrics, each averaged to shape `[batch_size]`."""
    losses, extra = output if isinstance(output, tuple) and len(output) == 2 else (output, {})
    require(
        isinstance(extra, Mapping) and not isinstance(losses, tuple),
        "`loss` must return `losses` or `(losses, {name: values})`, got another tuple.",
    )
    check_metric_names(extra, "`loss`")
    for name, values in {"loss": losses, **extra}.items():
        require(
            jnp.shape(values)[:1] == (batch_size,),
            f"{name!r} has shape {jnp.shape(values)}, but `loss` must return a value for each of "
            f"the {batch_size} examples.",
        )
    return mean_per_example(losses), {
        name: mean_per_example(jnp.asarray(values, jnp.float32)) for name, values in extra.items()
    }


def _accumulate_gradients(grad_fn: Any, microbatch_count: int, mesh: Mesh | None) -> Any:
    """Wraps `grad_fn` to run on microbatches. Devices all-reduce their sums once, at the end."""
    modes = optax.microbatching.AccumulationType

    def sum_microbatches(params: Any, batch: Any) -> Any:
        size = len(jax.tree.leaves(batch)[0]) // microbatch_count
        return optax.microbatch(grad_fn, 1, size, (modes.SUM, modes.CONCAT))(params, batch)

    if mesh is None:
        return sum_microbatches

    def sum_devices(params: Any, batch: Any) -> Any:
        grads, per_example = sum_microbatches(params, batch)
        return jax.lax.psum(grads, mesh.axis_names), per_example

    specs = PartitionSpec(), PartitionSpec(mesh.axis_names)
    return jax.shard_map(sum_devices, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
