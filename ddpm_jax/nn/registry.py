"""The built-in networks. To add one, subclass `Network` in a new file and add an entry here.

The entries name their classes, so that argument parsing can list them without importing JAX.
"""

import pkgutil
from typing import TYPE_CHECKING, Any, NamedTuple

from ddpm_jax.errors import require

if TYPE_CHECKING:
    from ddpm_jax.nn.network import Network

AXIS_NAMES = (
    "features",
    "length, channels",
    "height, width, channels",
    "depth, height, width, channels",
)
TRANSFORMER_SETTINGS = ("patch_size", "depth")
UNET_SETTINGS = (
    "attention",
    "up_attention",
    "middle_attention",
    "middle_norm",
    "centred_downsampling",
)


class NetworkEntry(NamedTuple):
    class_name: str
    """As `module:Class`. The class has the network's default size, Muon mask and fine-tuning."""
    rejected_settings: tuple[str, ...]
    """The fields of `UNetConfig` that a run must not set, because they are for other networks."""
    spatial_ranks: tuple[int, ...] = (1, 2, 3)
    """The numbers of spatial axes that the network takes."""

    @property
    def is_transformer(self) -> bool:
        return "depth" not in self.rejected_settings

    def import_class(self) -> "type[Network]":
        return pkgutil.resolve_name(self.class_name)


NETWORKS = {
    "unet": NetworkEntry("ddpm_jax.nn.unet:UNet", TRANSFORMER_SETTINGS),
    "uvit": NetworkEntry("ddpm_jax.nn.uvit:UViT", UNET_SETTINGS),
    "dit": NetworkEntry("ddpm_jax.nn.dit:DiT", (*UNET_SETTINGS, "blocks")),
    "mlp": NetworkEntry("ddpm_jax.nn.mlp:MLP", TRANSFORMER_SETTINGS, spatial_ranks=(0,)),
}


def get_network_class(architecture: str, example_shape: tuple[int | None, ...]) -> "type[Network]":
    """Returns the class of `architecture`. For vectors, the default "unet" means the MLP."""
    spatial_rank = len(example_shape) - 1
    entry = NETWORKS["mlp" if (architecture, spatial_rank) == ("unet", 0) else architecture]
    shapes = " or ".join(f"({AXIS_NAMES[rank]})" for rank in entry.spatial_ranks)
    require(
        spatial_rank in entry.spatial_ranks,
        f"shape is {example_shape}, but the architecture {architecture} takes {shapes}.",
    )
    return entry.import_class()


def size_network(architecture: str, spatial_shape: tuple[int, ...], is_cpu: bool) -> dict[str, Any]:
    """Returns default values of `UNetConfig` fields, for the data's size and the hardware."""
    return NETWORKS[architecture].import_class().choose_size(spatial_shape, is_cpu)
