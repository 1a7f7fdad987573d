"""Converts TIFF samples to greyscale, RGB or bands, by their photometric interpretation."""

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffPage

from ddpm_jax.data.color_profiles import convert_lab_to_srgb, convert_pixels_to_srgb
from ddpm_jax.data.raster import Page, Raster, quantize, rescale_depth, unpremultiply_alpha
from ddpm_jax.data.resizing import LUMA
from ddpm_jax.errors import require

_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_COLOR_SPACES = {
    PHOTOMETRIC.MINISWHITE: ("inverted", 1),
    PHOTOMETRIC.MINISBLACK: ("grey", 1),
    PHOTOMETRIC.CFA: ("grey", 1),
    PHOTOMETRIC.LINEAR_RAW: ("grey", 1),
    PHOTOMETRIC.PALETTE: ("palette", 1),
    PHOTOMETRIC.RGB: ("rgb", 3),
    PHOTOMETRIC.YCBCR: ("ycbcr", 3),
    PHOTOMETRIC.CIELAB: ("cielab", 3),
    PHOTOMETRIC.ICCLAB: ("icclab", 3),
    PHOTOMETRIC.SEPARATED: ("cmyk", 4),
}


class SampleFormat:
    """The tags of a TIFF page that define its samples. Conversion does not access the file."""

    def __init__(self, page: TiffPage) -> None:
        name = getattr(page.photometric, "name", page.photometric)
        require(
            page.photometric in _COLOR_SPACES,
            f"its photometric interpretation {name} is not supported. Convert it to RGB.",
        )
        self.color_space, self.color_count = _COLOR_SPACES[PHOTOMETRIC(page.photometric)]
        # tifffile reports MinIsWhite if the tag is missing. InkSet 2 means inks other than CMYK.
        if (
            "PhotometricInterpretation" not in page.tags
            or page.tags.valueof("InkSet") == 2
            or page.samplesperpixel < self.color_count
        ):
            self.color_space, self.color_count = "grey", 1
        is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG and not page.extrasamples
        if (
            self.color_space == "ycbcr"
            and page.compression in _JPEG_COMPRESSIONS
            and is_interleaved
        ):
            self.color_space = "rgb"  # The JPEG decoder converts it.

        first_extra = page.samplesperpixel - len(page.extrasamples)
        alphas = [
            (index, kind == EXTRASAMPLE.ASSOCALPHA)
            for index, kind in enumerate(page.extrasamples, first_extra)
            if kind != EXTRASAMPLE.UNSPECIFIED and index >= self.color_count
        ]
        self.alpha_index = alphas[0][0] if alphas else None
        self.is_premultiplied = bool(alphas and alphas[0][1])
        # tifffile expands packed RGB 565, whose depth is a tuple, to 8 bits.
        self.bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
        self.colormap = page.colormap if self.color_space == "palette" else None
        self.icc_profile = page.iccprofile if self.color_count > 1 or self.is_palette else None
        self.luma = _parse_rationals(page.tags.valueof("YCbCrCoefficients"))
        self.reference_levels = _parse_rationals(page.tags.valueof("ReferenceBlackWhite"))
        converted_count = 3 if self.is_palette else min(self.color_count, 3)
        self.channel_count = page.samplesperpixel - self.color_count + converted_count
        """After conversion, including alpha."""

    @property
    def is_palette(self) -> bool:
        return self.color_space == "palette"

    def convert(self, samples: np.ndarray, page: Page, *, apply_profile: bool) -> Raster:
        """Converts HWC `samples` to the dtype and bit depth of `page`, with alpha last."""
        white_level = page.white_level
        samples = samples.astype(page.dtype, copy=False)
        if self.bits < 8 and samples.dtype == np.uint8 and not self.is_palette:
            samples = rescale_depth(samples, 2**self.bits - 1, white_level)
        if self.alpha_index is not None:
            alpha = samples[..., self.alpha_index]
            samples = np.dstack([np.delete(samples, self.alpha_index, -1), alpha])
        if self.is_premultiplied:
            samples = unpremultiply_alpha(samples, white_level)
        color, extra = samples[..., : self.color_count], samples[..., self.color_count :]
        color = self._convert_color(color, white_level)
        if apply_profile and not self.color_space.endswith("lab"):
            color = convert_pixels_to_srgb(color, self.icc_profile, white_level)
        if color.shape[-1] == 4:  # CMYK without a profile
            transmittance = 1 - color / white_level
            rgb = transmittance[..., :3] * transmittance[..., 3:] * white_level
            color = quantize(rgb, color.dtype, white_level)
        pixels = np.dstack([color, extra]) if extra.size else color
        return Raster(pixels, has_alpha=self.alpha_index is not None)

    def _convert_color(self, color: np.ndarray, white_level: int) -> np.ndarray:
        match self.color_space:
            case "inverted":
                require(
                    color.dtype.kind != "f" or not (color.min() < 0 or color.max() > 1),
                    "it is MinIsWhite with floats outside [0, 1], so its black level is unknown. "
                    "Save it as MinIsBlack.",
                )
                return ~color if color.dtype.kind == "i" else white_level - color
            case "palette":
                require(self.colormap is not None, "it is a palette image without a ColorMap tag.")
                colormap = np.asarray(self.colormap).T
                # Some writers store 8-bit entries, although the standard specifies 16 bits.
                colormap = colormap * 257 if colormap.max() < 256 else colormap
                colormap = (colormap >> (16 - white_level.bit_length())).astype(color.dtype)
                return np.asarray(colormap[color[..., 0]])
            case "ycbcr":
                rgb = self._convert_ycbcr(color, white_level)
            case "cielab" | "icclab":
                rgb = convert_lab_to_srgb(self._decode_lab(color))
            case _:
                return color
        return quantize(rgb * white_level, color.dtype, white_level)

    def _convert_ycbcr(self, color: np.ndarray, white_level: int) -> np.ndarray:
        """Returns RGB from 0 to 1, by section 21 of TIFF 6.0."""
        midpoint = 0.5 if color.dtype.kind == "f" else (white_level + 1) / 2
        levels = self.reference_levels
        # Writers store the 8-bit default at any depth.
        if levels is None or levels.tolist() == [0, 255, 128, 255, 128, 255]:
            levels = np.array([0, white_level, midpoint, white_level, midpoint, white_level])
        chroma_scale = 1 - midpoint / white_level
        values = (color - levels[::2]) / (levels[1::2] - levels[::2])
        y, cb, cr = np.moveaxis(values * (1, chroma_scale, chroma_scale), -1, 0)
        luma_red, luma_green, luma_blue = LUMA if self.luma is None else self.luma
        red, blue = y + cr * (2 - 2 * luma_red), y + cb * (2 - 2 * luma_blue)
        return np.dstack([red, (y - luma_red * red - luma_blue * blue) / luma_green, blue])

    def _decode_lab(self, color: np.ndarray) -> np.ndarray:
        """Returns L* from 0 to 100, and a* and b* from -128 to 128."""
        if color.dtype.kind == "f":
            return color.astype(np.float64)
        level_count = 2**self.bits
        codes = color.astype(np.float64) % level_count
        chroma = codes[..., 1:] * (256 / level_count)
        if self.color_space == "cielab":  # Two's complement, where ICCLab has an offset of 128
            chroma = (chroma + 128) % 256
        return np.dstack([codes[..., 0] * (100 / (level_count - 1)), chroma - 128])


def _parse_rationals(values: tuple[int, ...] | None) -> np.ndarray | None:
    return None if values is None else np.divide(values[::2], values[1::2])
