"""Encodes one sample as a PNG or .npy file, with a signature that marks the file as ours."""

import io
import zlib

import numpy as np
from etils import epath

from ddpm_jax.data.resizing import to_pil_image
from ddpm_jax.storage import png

_PNG_HEADER_BYTES = 33


def encode_sample(values: np.ndarray, name: str) -> bytes:
    """Returns the contents of the file `name`. A PNG takes uint8 or uint16 [height, width, c]."""
    if name.endswith(".npy"):
        stream = io.BytesIO()
        np.save(stream, values)
        return stream.getvalue() + _compute_npy_signature(stream.getvalue(), name)
    if values.dtype == np.uint8 or values.shape[-1] == 1:
        return png.encode_png(to_pil_image(values), signed_as=name)
    import imagecodecs

    # Pillow reads only the high bytes of 16-bit RGB, so they give the signature's text chunk.
    signed = png.encode_png(to_pil_image((values >> 8).astype(np.uint8)), signed_as=name)
    chunk_bytes = 12 + int.from_bytes(signed[_PNG_HEADER_BYTES : _PNG_HEADER_BYTES + 4])
    text_chunk = signed[_PNG_HEADER_BYTES : _PNG_HEADER_BYTES + chunk_bytes]
    encoded = bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    return encoded[:_PNG_HEADER_BYTES] + text_chunk + encoded[_PNG_HEADER_BYTES:]


def is_signed(path: epath.Path) -> bool:
    """Returns whether `encode_sample` produced this file, under its current name."""
    if path.suffix != ".npy" or path.is_dir():
        return png.is_signed(path)
    content, length = path.read_bytes(), len(_compute_npy_signature(b"", path.name))
    return content[-length:] == _compute_npy_signature(content[:-length], path.name)


def _compute_npy_signature(content: bytes, name: str) -> bytes:
    """Returns bytes to append after the array, where NumPy ignores them."""
    checksum = zlib.crc32(name.encode(errors="surrogateescape"), zlib.crc32(content))
    return f"ddpm_jax{checksum:08x}".encode()
