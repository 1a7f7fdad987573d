"""`Model`: a network with its parameters, noise schedule and sampling settings."""

import dataclasses
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from ddpm_jax.diffusion.argument_checks import check_data, check_range
from ddpm_jax.diffusion.codec import Codec
from ddpm_jax.diffusion.condition import ConditionSpec, LabelSpec, list_condition_specs
from ddpm_jax.diffusion.config import SamplerDefaults, Target, Variance
from ddpm_jax.diffusion.missing_mask import fill_missing_values
from ddpm_jax.diffusion.normalization import Normalization, get_default_units
from ddpm_jax.diffusion.pixels import is_image_shape
from ddpm_jax.diffusion.prediction import Prediction
from ddpm_jax.diffusion.schedule import Schedule, build_unchecked_schedule
from ddpm_jax.errors import UserError, require, require_choice

Conditioning = dict[str, Any]
"""The network's keyword inputs besides x_t and t. Each array has a leading batch axis."""
OPTIONAL_KEYWORDS = ("dropout_keys", "missing")


@dataclasses.dataclass(eq=False)
class GuideParams:
    """Parameters from earlier in training, for autoguidance. They are not pytree leaves.

    They are static data of the model's tree structure. Any two compare equal, so that
    `jax.tree.map` can combine checkpoints, unless one is a constant of a traced program, which must
    not be reused.
    """

    params: Any = dataclasses.field(repr=False)
    is_traced: bool = dataclasses.field(default=False, init=False, repr=False)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, GuideParams) and not (self.is_traced or other.is_traced)
        )

    def __hash__(self) -> int:
        return 0


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A frozen pytree whose leaves are `params` and any bound `conditioning`.

    The schedule is static, so an optimizer cannot update it. `apply(params, x_t, t,
    **conditioning)` receives a batch and t of shape (batch,). It also receives `labels` if the
    model has `classes`. If it accepts them, it receives `dropout_keys` in training, and the
    boolean array `missing` if the data has missing values.
    """

    schedule: Schedule = dataclasses.field(repr=False)
    params: Any = dataclasses.field(repr=False)
    apply: Callable[..., Array] = dataclasses.field(repr=False)
    shape: tuple[int, ...]
    """The shape of one example: (height, width, channels) for images."""
    prediction: Target = "epsilon"
    variance: Variance = "small"
    """With a learned variance the network's last axis is twice the data's."""
    clip: tuple[float, float] | None = None
    """The data's range, to which samplers clip x̂₀."""
    classes: tuple[str, ...] = ()
    """The class names of a class-conditional model. Label `len(classes)` is the null class."""
    units: Normalization | None = dataclasses.field(default=None, repr=False)
    """The data's normalisation. None means 8-bit pixels for images, and no scaling otherwise."""
    condition: ConditionSpec | None = None
    """The specification of the network's `condition` input, if it has one."""
    conditioning: Conditioning = dataclasses.field(default_factory=dict, repr=False)
    """The inputs set by `bind`."""
    defaults: SamplerDefaults | None = None
    """The default sampler. None means the paper's ancestral sampler."""
    weaker: GuideParams | None = None
    """The guide parameters for autoguidance. Replacing `params` resets them to None."""
    codec: Codec | None = None
    """The autoencoder of a latent diffusion model. `shape` is then the latent's."""

    def __post_init__(self) -> None:
        require_choice("prediction", self.prediction, get_args(Target))
        require_choice("variance", self.variance, get_args(Variance))
        # Static fields must be hashable and contain no tracer.
        object.__setattr__(self, "schedule", build_unchecked_schedule(self.schedule.exact_betas))
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "classes", tuple(map(str, self.classes)))
        object.__setattr__(self, "clip", None if self.clip is None else tuple(self.clip))
        if self.weaker and any(isinstance(x, Tracer) for x in jax.tree.leaves(self.params)):
            self.weaker.is_traced = True

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """`shape` without the channels. It is empty for vectors."""
        return self.shape[:-1]

    @property
    def data_shape(self) -> tuple[int, ...]:
        """The shape of one example after `decode`."""
        return self.codec.get_data_shape(self.shape) if self.codec else self.shape

    @property
    def conditioning_specs(self) -> dict[str, LabelSpec | ConditionSpec]:
        """The spec of each of the network's conditioning inputs, by keyword."""
        labels = {"labels": LabelSpec(self.classes)} if self.classes else {}
        return {**labels, **list_condition_specs(self.condition)}

    @property
    def learns_variance(self) -> bool:
        return self.variance.startswith("learned")

    @property
    def fixed_timesteps(self) -> tuple[int, ...]:
        """The only timesteps at which a distilled model is valid. Empty for any other model."""
        return (self.defaults and self.defaults.times) or ()

    @property
    def is_image_model(self) -> bool:
        """Whether its samples are grey or RGB pixels."""
        return (
            is_image_shape(self.shape) and self.data_shape[-1] in (1, 3) and self.data_units.pixels
        )

    @property
    def pixel_range(self) -> tuple[float, float] | None:
        """Black and white in the data's own units, if the data is pixels."""
        return self.data_units.range

    @property
    def data_units(self) -> Normalization:
        """`units`, or else the default for `shape`."""
        return self.units or get_default_units(self.shape)

    def require_not_distilled(self, feature: str) -> None:
        if self.fixed_timesteps:
            raise UserError(
                f"{feature} has no meaning for a distilled model, which samples from noise in "
                f"{len(self.fixed_timesteps)} fixed step(s). Use its teacher."
            )

    def encode(self, x: Any) -> Any:
        """Maps scaled data to the space that the model diffuses.

        Args:
            x: A scaled batch, such as pixels in [−1, 1], of shape (batch, *data_shape).

        Returns:
            An array of shape (batch, *shape). Without a codec, it is `x`.
        """
        return self.codec.encode(x) if self.codec else x

    def decode(self, x: Any) -> Any:
        """Inverts `encode`.

        Args:
            x: Samples of shape (batch, *shape).

        Returns:
            Scaled data of shape (batch, *data_shape). Without a codec, it is `x`.
        """
        return self.codec.decode(x) if self.codec else x

    def to_data(self, x: Any) -> Any:
        """Decodes samples, and converts them to the data's units.

        Args:
            x: Samples of shape (batch, *shape).

        Returns:
            Values of shape (batch, *data_shape): float32, or float64 if their offset is large.
        """
        return self.data_units.to_data(self.decode(x))

    def from_data(self, values: Any) -> Any:
        """Inverts `to_data`.

        Args:
            values: Examples in the data's units, of shape (batch, *data_shape).

        Returns:
            Float32 values on the model's scale, of shape (batch, *shape).
        """
        return self.encode(self.data_units.from_data(values))

    def normalize_condition(self, values: Any) -> Any:
        """Scales a condition for `condition=`.

        Args:
            values: One condition in its own units, of shape (..., channels), or a batch of them.

        Returns:
            Float32 values of the same shape.
        """
        return self._get_condition_spec("condition").units.from_data(values)

    def normalize_vector(self, values: Any) -> Any:
        """Scales the vector that accompanies a spatial condition, for `vector=`.

        Args:
            values: Values in their own units, of shape (size,) or (batch, size).

        Returns:
            Float32 values of the same shape.
        """
        return self._get_condition_spec("vector").units.from_data(values)

    def _get_condition_spec(self, name: str) -> ConditionSpec:
        specs = list_condition_specs(self.condition)
        require(name in specs, f"This model was trained with no data.{name}. Omit `{name}`.")
        return specs[name]

    def replace(self, **changes: Any) -> "Model":
        """Copies the model.

        Args:
            **changes: New values of its fields.

        Returns:
            The copy. Changing `params` also sets `weaker` to None, unless that is given.
        """
        dropped: dict[str, Any] = {"weaker": None} if "params" in changes else {}
        return dataclasses.replace(self, **dropped | changes)

    @property
    def bare(self) -> "Model":
        """The model without `weaker` and `defaults`, which would cause needless recompilation."""
        return self.replace(weaker=None, defaults=None)

    def bind(self, **conditioning: Any) -> "Model":
        """Checks and attaches conditioning inputs, for all later calls of the network.

        Args:
            **conditioning: Inputs by keyword: one example's, or with a leading batch axis. `labels`
                may be class names, and `condition` and `vector` are scaled. None is ignored.

        Returns:
            A copy of the model, with the inputs in `conditioning`.
        """
        inputs = {name: value for name, value in conditioning.items() if value is not None}
        require(self.classes or "labels" not in inputs, "This model has no classes. Omit `labels`.")
        if "condition" in inputs:
            self._get_condition_spec("condition")
        for name, spec in self.conditioning_specs.items():
            if name in inputs:
                inputs[name] = spec.prepare_batch(inputs[name], self.data_shape)
        return self.replace(conditioning=self.conditioning | inputs) if inputs else self

    def bind_missing(self, x_0: Any) -> tuple["Model", Any]:
        """Returns the model with the NaN positions of `x_0` as `missing`, and `x_0` imputed there.

        Both are unchanged if the model's data has no missing values.
        """
        if not self.data_units.has_missing_values:
            return self, x_0
        is_missing = jnp.isnan(x_0)
        return self.bind(missing=is_missing), self.data_units.impute_values(x_0, is_missing)

    def get_missing(self, shape: tuple[int, ...]) -> Array | None:
        """Returns the bound `missing` or else the stored mask, broadcast to the batch `shape`.

        It is None if the model's data has no missing values.
        """
        if not self.data_units.has_missing_values:
            return None
        is_missing = self.conditioning.get("missing")
        if is_missing is None:
            is_missing = self.data_units.get_missing_mask(shape)
        return jnp.broadcast_to(False if is_missing is None else is_missing, shape)

    def __call__(self, x_t: Array, t: ArrayLike, labels: Any = None, **conditioning: Any) -> Array:
        """Evaluates the network.

        Args:
            x_t: The noised data, of shape (batch, *shape).
            t: The timestep in 0..T−1: a scalar, or shape (batch,).
            labels: Class names or indices: one, or shape (batch,).
            **conditioning: Other inputs, as for `bind`.

        Returns:
            The float32 output, of the shape of `x_t`. A learned variance doubles its last axis.
        """
        check_data("x_t", x_t, self.shape)
        check_range("t", t, self.schedule.T - 1)
        return compute_output(self.bare.bind(labels=labels, **conditioning), x_t, jnp.asarray(t))

    def predict(
        self, x_t: Array, t: ArrayLike, labels: Any = None, **conditioning: Any
    ) -> Prediction:
        """Evaluates the network, and converts its output to every parameterization.

        Args:
            x_t: The noised data, of shape (batch, *shape).
            t: The timestep in 0..T−1: a scalar, or shape (batch,).
            labels: Class names or indices: one, or shape (batch,).
            **conditioning: Other inputs, as for `bind`.

        Returns:
            An unclipped `Prediction`, whose `x0`, `epsilon`, `v`, `flow`, `mean` and `score` have
            the shape of `x_t`.
        """
        model = self.bare.bind(labels=labels, **conditioning)
        return _build_prediction(model, model(x_t, t), x_t, jnp.asarray(t))


_DATA_FIELDS = ["params", "conditioning"]
jax.tree_util.register_dataclass(
    Model,
    data_fields=_DATA_FIELDS,
    meta_fields=[
        field.name for field in dataclasses.fields(Model) if field.name not in _DATA_FIELDS
    ],
)


@jax.jit
def compute_output(model: Model, x_t: Array, t: Array) -> Array:
    """The compiled body of `model(x_t, t)`. An invalid t or label gives NaN."""
    t = _broadcast_batch_axis("t", t, len(x_t))
    valid, conditioning = model.schedule.contains_timestep(t), dict(model.conditioning)
    if model.classes:
        labels = _broadcast_batch_axis(
            "labels", conditioning.get("labels", model.num_classes), len(x_t)
        )
        valid &= (labels >= 0) & (labels <= model.num_classes)
        conditioning["labels"] = labels
    output = _apply_network(model, t, *prepare_network_inputs(model, x_t, conditioning))
    expected = (*x_t.shape[:-1], x_t.shape[-1] * (1 + model.learns_variance))
    actual = getattr(output, "shape", f"a {type(output).__name__}")
    require(actual == expected, f"The network returned {actual}, not one array of {expected}.")
    valid = jnp.expand_dims(valid, range(1, output.ndim))
    return jnp.where(valid, output.astype(jnp.float32), jnp.nan)


def prepare_network_inputs(
    model: Model, x_t: Array, conditioning: Conditioning
) -> tuple[Array, Conditioning]:
    """Broadcasts the conditions to the batch, and adds `missing`."""
    inputs = dict(conditioning)
    for name, spec in list_condition_specs(model.condition).items():
        require(name in inputs, f"This model needs a {name}: pass {name}=.")
        values = spec.expand_channels(inputs[name])
        require(
            len(values) in (1, len(x_t)),
            f"{name} has batch size {len(values)}, but it must be 1 or {len(x_t)}.",
        )
        inputs[name] = jnp.broadcast_to(values, (len(x_t), *values.shape[1:]))
    if (is_missing := model.get_missing(x_t.shape)) is not None:
        inputs["missing"] = is_missing
        if model.data_units.imputer is None:
            x_t = fill_missing_values(x_t, is_missing)
    return x_t, inputs


def _apply_network(model: Model, t: Array, x_t: Array, conditioning: Conditioning) -> Array:
    """Calls the network, and retries without each optional keyword that it rejects.

    The signature of a wrapper such as Linen's `apply` does not show which keywords it accepts.
    """
    try:
        return model.apply(model.params, x_t, t, **conditioning)
    except TypeError as error:
        rejected = {k for k in OPTIONAL_KEYWORDS if f"keyword argument '{k}'" in str(error)}
        if not rejected & conditioning.keys():
            raise
    accepted = {name: value for name, value in conditioning.items() if name not in rejected}
    return _apply_network(model, t, x_t, accepted)


@jax.jit
def _build_prediction(model: Model, output: Array, x_t: Array, t: Array) -> Prediction:
    value, variance_output = jnp.split(output, 2, -1) if model.learns_variance else (output, None)
    prediction = Prediction.of(model.prediction, value, model.schedule.at(t, x_t), x_t)
    if (is_missing := model.get_missing(x_t.shape)) is not None:
        # No loss trains the output at a missing position. Imputation is linear, so imputing x̂₀
        # gives the posterior mean of the imputed x₀.
        imputed = prediction.with_x0(model.data_units.impute_values(prediction.x0, is_missing))
        epsilon = jnp.where(is_missing, imputed.epsilon, prediction.epsilon)
        prediction = dataclasses.replace(imputed, epsilon=epsilon)
    return dataclasses.replace(prediction, variance_output=variance_output)


def _broadcast_batch_axis(name: str, values: ArrayLike, batch_size: int) -> Array:
    require(
        jnp.shape(values) in ((), (1,), (batch_size,)),
        f"{name} has shape {jnp.shape(values)}, but must be a scalar or of shape ({batch_size},).",
    )
    return jnp.broadcast_to(values, (batch_size,))
