"""Class names and labels. A label is an index into the list of class names."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ddpm_jax.diffusion.argument_checks import check_range, is_concrete
from ddpm_jax.errors import require, require_choice


def to_labels(values: Any, classes: Sequence[str]) -> Any:
    """Converts class names or indices to int32 labels. `len(classes)` is the null class."""
    if not is_concrete(values):
        return values
    values = np.asarray(values)
    if values.dtype.kind in "UO":
        indices = {normalize_unicode(name): index for index, name in enumerate(classes)}
        names = [normalize_unicode(str(name)) for name in values.flat]
        for name in sorted(set(names) - set(indices)):
            require_choice("label", name, indices)
        return np.array([indices[name] for name in names], np.int32).reshape(values.shape)
    require(
        values.dtype.kind in "iub", f"labels must be integers or class names, got {values.dtype}."
    )
    check_range("labels", values, len(classes))
    return values.astype(np.int32)


def sort_class_names(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the unique names: numeric ones by value, then the others alphabetically."""
    return tuple(sorted(set(names), key=lambda name: (_parse_number(name), name)))


def is_number(name: str) -> bool:
    return _parse_number(name) < math.inf


def normalize_unicode(name: str) -> str:
    """Returns the NFC form of `name`. macOS file names are in NFD."""
    return unicodedata.normalize("NFC", name)


def _parse_number(name: str) -> float:
    return float(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else math.inf
