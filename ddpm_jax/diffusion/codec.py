"""`Codec`: the map between scaled data and the space in which a model diffuses."""

import abc
from typing import Any


class Codec(abc.ABC):
    """An encoder and a decoder, such as the autoencoder of a latent diffusion model.

    It is a static field of `Model`, so it must be hashable, and no optimizer sees its weights.
    `encode` and `decode` take a batch, work under `jit`, and bound their own memory outside it.
    """

    @abc.abstractmethod
    def encode(self, x: Any) -> Any:
        """Maps scaled data [batch, *data_shape] to the diffusion space [batch, *shape]."""

    @abc.abstractmethod
    def decode(self, z: Any) -> Any:
        """Maps [batch, *shape] to scaled data [batch, *data_shape]."""

    @abc.abstractmethod
    def get_data_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns the shape of a decoded example."""

    @abc.abstractmethod
    def get_encoded_shape(self, data_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns the shape of an encoded example."""
