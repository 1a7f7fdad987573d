"""The hyperparameters of the built-in networks."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ddpm_jax.errors import require, require_choice, require_count
from ddpm_jax.nn.registry import NETWORKS

DType = Literal["auto", "float32", "bfloat16", "float16"]
if TYPE_CHECKING:
    Architecture = str
else:
    Architecture = Literal[*NETWORKS]

MAX_WIDTH, MAX_LEVELS, MAX_BLOCKS, MAX_DEPTH, MAX_PATCH_SIZE = 4096, 10, 32, 128, 32


@dataclass(frozen=True)
class UNetConfig:
    """A built-in network. The defaults are the paper's CIFAR-10 U-Net, without dropout."""

    widths: tuple[int, ...] = (128, 256, 256, 256)
    """Channels at each resolution level. Each level after the first downsamples by 2."""
    blocks: int = 2
    """Residual blocks per encoder level. Each decoder level has one more."""
    attention: tuple[int, ...] = (1,)
    """Indices of the levels with self-attention. Level 0 has the full resolution."""
    up_attention: tuple[int, ...] | None = None
    """Indices of the decoder levels with self-attention. None: the same as in the encoder."""
    middle_attention: bool = True
    """Use self-attention between the two middle (bottleneck) blocks."""
    middle_norm: bool = True
    """Apply GroupNorm before the middle attention. diffusers omits it when scale_shift is set."""
    head_width: int | None = None
    """Channels per attention head. None: a single head."""
    groups: int = 32
    """Number of GroupNorm groups."""
    norm_eps: float = 1e-6
    """GroupNorm epsilon."""
    dropout: float = field(default=0.0, metadata={"on_resume": "guarded", "inherited": False})
    """Dropout rate in each residual block."""
    augment: float = field(default=0.0, metadata={"restore": "always", "component": None})
    """Probability of each non-leaking data augmentation: flips, shifts and color changes."""
    scale_shift: bool = False
    """Scale and shift the GroupNorm output by the time embedding (FiLM), as in Improved DDPM."""
    cos_first: bool = False
    """Put cosines before sines in the sinusoidal time embedding, as diffusers does."""
    frequency_shift: float = 1.0
    """The s in the time embedding's frequencies, exp(-ln 10000 · i / (half - s))."""
    centred_downsampling: bool = False
    """Pad symmetrically before a strided convolution, instead of at the right and bottom only."""
    architecture: Architecture = "unet"
    """The network, such as a U-Net or a diffusion transformer (DiT). Vectors get the MLP."""
    patch_size: int = 2
    """The side of a transformer's patches."""
    depth: int = 4
    """The number of transformer blocks. Their width is the last of widths."""

    def __post_init__(self) -> None:
        require_choice("architecture", self.architecture, NETWORKS)
        require_count("patch_size", self.patch_size, MAX_PATCH_SIZE)
        require_count("depth", self.depth, MAX_DEPTH)
        require(
            self.widths and min(self.widths) >= 4 and self.widths[0] % 2 == 0,
            f"widths is {self.widths}, but needs values of at least 4, and an even first value.",
        )
        require(
            max(self.widths) <= MAX_WIDTH and len(self.widths) <= MAX_LEVELS,
            f"widths is {self.widths!s:.80}, but allows {MAX_LEVELS} levels "
            f"of at most {MAX_WIDTH} channels.",
        )
        require_count("blocks", self.blocks, MAX_BLOCKS)
        require(0 < self.norm_eps < 1, f"norm_eps is {self.norm_eps}, but must be in (0, 1).")
        require(
            0 <= self.frequency_shift < self.widths[0] // 2,
            f"frequency_shift is {self.frequency_shift}, but must be in "
            f"[0, {self.widths[0] // 2}).",
        )
        require(0 <= self.dropout < 1, f"dropout is {self.dropout}, but must be in [0, 1).")
        require(0 <= self.augment <= 0.5, f"augment is {self.augment}, but must be in [0, 0.5].")
        levels = {*self.attention, *self.decoder_attention}
        require(
            self.is_transformer or levels <= set(range(len(self.widths))),
            f"attention names levels {sorted(levels)}, but widths {self.widths} "
            f"has levels 0 to {len(self.widths) - 1}.",
        )
        _require_divisor("groups", self.groups, self.widths)
        if self.head_width is not None and self.attention_widths:
            _require_divisor("head_width", self.head_width, self.attention_widths)
        head_width = self.head_width or self.widths[-1]
        require(
            not self.is_transformer or head_width % 2 == 0,
            f"head_width is {head_width}, but rotary position embeddings need an even value.",
        )

    @property
    def is_transformer(self) -> bool:
        return NETWORKS[self.architecture].is_transformer

    @property
    def attention_widths(self) -> tuple[int, ...]:
        if self.is_transformer:
            return self.widths[-1:]
        middle = [len(self.widths) - 1] if self.middle_attention else []
        return tuple(self.widths[i] for i in {*self.attention, *self.decoder_attention, *middle})

    @property
    def decoder_attention(self) -> tuple[int, ...]:
        return self.attention if self.up_attention is None else self.up_attention


def _require_divisor(name: str, value: int, widths: tuple[int, ...]) -> None:
    common_divisor = math.gcd(*widths)
    divisors = [n for n in range(1, common_divisor + 1) if common_divisor % n == 0]
    require(
        value in divisors, f"{name} is {value}, but must divide {widths}: use one of {divisors}."
    )
