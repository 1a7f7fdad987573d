"""PNG encoding, with an optional signature that distinguishes our files from a user's."""

import io
import zlib

from etils import epath
from PIL import Image
from PIL.PngImagePlugin import PngInfo

_SIGNATURE_KEY = "ddpm_jax"


def encode_png(image: Image.Image, signed_as: str | None = None) -> bytes:
    encoded, metadata = io.BytesIO(), PngInfo()
    if signed_as:
        metadata.add_text(_SIGNATURE_KEY, _compute_signature(image, signed_as))
    image.save(encoded, "PNG", pnginfo=metadata)
    return encoded.getvalue()


def is_signed(path: epath.Path) -> bool:
    """Returns whether this package wrote the file under its current name, with these pixels."""
    try:
        with path.open("rb") as file, Image.open(file, formats=["PNG"]) as image:
            return _SIGNATURE_KEY in image.info and image.info[
                _SIGNATURE_KEY
            ] == _compute_signature(image, path.name)
    except (OSError, Image.DecompressionBombError):
        return False


def _compute_signature(image: Image.Image, name: str) -> str:
    return f"{name} {zlib.crc32(image.tobytes()):08x}"
