"""`model.json`: everything that defines a `Model` except its parameters and custom code."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import pydantic
from etils import epath

from ddpm_jax.diffusion.class_codec import ClassCodec
from ddpm_jax.diffusion.condition import ConditionSpec
from ddpm_jax.diffusion.config import SamplerDefaults, Target, Variance
from ddpm_jax.diffusion.latent_codec import AutoencoderSpec, LatentCodec
from ddpm_jax.diffusion.model import Model
from ddpm_jax.diffusion.model_factory import find_network, get_network, unet_model
from ddpm_jax.diffusion.normalization import Normalization
from ddpm_jax.diffusion.schedule import build_unchecked_schedule
from ddpm_jax.errors import UserError, format_list, require
from ddpm_jax.interop.diffusers.autoencoder_files import (
    BUNDLED_DIRECTORY,
    require_same_autoencoder,
    restore_autoencoder,
    serialize_autoencoder,
)
from ddpm_jax.nn.config import DType, UNetConfig
from ddpm_jax.runtime.fingerprints import compute_fingerprint


@dataclass(frozen=True)
class ModelSpec:
    unet: UNetConfig | None
    """None for a custom network, whose code is not stored."""
    shape: tuple[int | None, ...]
    prediction: Target
    variance: Variance
    clip: tuple[float, float] | None
    classes: tuple[str, ...]
    betas: tuple[float, ...]
    units: Normalization | None = None
    condition: ConditionSpec | None = None
    defaults: SamplerDefaults | None = None
    autoencoder: AutoencoderSpec | None = None
    decoded_shape: tuple[int | None, ...] | None = None
    """The model's `data_shape`, if it has a codec. A custom codec's code is not stored."""
    class_codec: ClassCodec | None = None

    @property
    def data_shape(self) -> tuple[int | None, ...]:
        return self.decoded_shape or self.shape

    @classmethod
    def from_model(cls, model: Model) -> "ModelSpec":
        return cls(
            network.config if (network := find_network(model)) else None,
            model.shape,
            model.prediction,
            model.variance,
            model.clip,
            model.classes,
            tuple(model.schedule.exact_betas.tolist()),
            model.units,
            model.condition,
            model.defaults,
            model.codec.spec if isinstance(model.codec, LatentCodec) else None,
            model.data_shape if model.codec else None,
            model.codec if isinstance(model.codec, ClassCodec) else None,
        )

    @classmethod
    def from_json(cls, text: bytes, origin: object) -> "ModelSpec":
        try:
            return _ADAPTER.validate_json(text)
        except pydantic.ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"]))
            raise UserError(f"{origin} is corrupt: {location} {first_error['msg']}.") from None

    def to_json(self) -> bytes:
        return _ADAPTER.dump_json(self, indent=1)

    def create_built_in_model(self, dtype: DType, directory: epath.Path | None = None) -> Model:
        """Returns the model with `params=None`. `directory` is the one that has `model.json`."""
        require(
            self.autoencoder or self.class_codec or not self.decoded_shape,
            "The model has a custom codec, whose code is not stored.\n"
            "Load it in Python, with the Model that was trained: ddpm.load(path, like=model).",
        )
        codec = self.autoencoder and restore_autoencoder(self.autoencoder, dtype, directory)
        return self.create_model_without_codec(dtype).replace(codec=codec or self.class_codec)

    def create_model_without_codec(self, dtype: DType) -> Model:
        """Like `create_built_in_model`, but reads no autoencoder."""
        assert self.unet is not None
        schedule, data_fields = build_unchecked_schedule(self.betas), self._get_data_fields()
        process: Any = {"prediction": self.prediction, "variance": self.variance}
        return unet_model(
            None,
            schedule,
            self.shape,
            self.unet,
            classes=self.classes,
            dtype=dtype,
            **process,
            **data_fields,
        ).replace(defaults=self.defaults)

    def apply_stored_fields(
        self, model: Model, error_prefix: str, directory: epath.Path | None = None
    ) -> Model:
        """Returns `model` with the stored data-dependent fields and sampler defaults.

        Raises if its shape, classes or diffusion process differ from the stored ones.
        """
        actual = ModelSpec.from_model(model)
        mismatches = [
            f"its {name} is {getattr(actual, name)!s:.60}, not {getattr(self, name)!s:.60}"
            for name in ("shape", "prediction", "variance", "classes")
            if getattr(actual, name) != getattr(self, name)
        ]
        mismatches += ["its schedule has other β"] if actual.betas != self.betas else []
        if self.autoencoder and actual.autoencoder:
            require_same_autoencoder(self.autoencoder, actual.autoencoder)
        elif self.autoencoder:
            actual = replace(actual, decoded_shape=self.decoded_shape)
        if actual.decoded_shape != self.decoded_shape:
            mismatches += [f"its data_shape is {actual.data_shape}, not {self.data_shape}"]
        require(not mismatches, f"{error_prefix}: {format_list(mismatches)}.")
        if self.autoencoder and isinstance(model.codec, LatentCodec):
            model = model.replace(codec=replace(model.codec, spec=self.autoencoder))
        elif self.autoencoder:
            model = model.replace(codec=restore_autoencoder(self.autoencoder, "auto", directory))
        return model.replace(**self._get_data_fields(), defaults=self.defaults)

    def _get_data_fields(self) -> dict[str, Any]:
        return {"clip": self.clip, "units": self.units, "condition": self.condition}


_ADAPTER = pydantic.TypeAdapter(ModelSpec)


def build_portable_spec(model: Model) -> tuple[ModelSpec, dict[str, bytes]]:
    """Returns a spec with no local path, and the files to store beside it, by relative path."""
    spec, codec = ModelSpec.from_model(model), model.codec
    if not isinstance(codec, LatentCodec) or codec.spec.revision:
        return spec, {}
    files = {f"{BUNDLED_DIRECTORY}/{n}": data for n, data in serialize_autoencoder(codec).items()}
    return replace(spec, autoencoder=replace(codec.spec, source="")), files


def compute_model_fingerprint(model: Model) -> str:
    """Returns a hash of everything that affects the samples of a model with a built-in network."""
    spec, dtype = ModelSpec.from_model(model).to_json(), get_network(model).dtype
    weights = jax.tree.leaves([model.params, model.weaker and model.weaker.params])
    return compute_fingerprint([spec, dtype, *weights])
