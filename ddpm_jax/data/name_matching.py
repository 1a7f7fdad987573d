"""Matches the file names and IDs in a table to files."""

import collections
import re
from collections.abc import Sequence

from ddpm_jax.data.source_uri import strip_suffix
from ddpm_jax.diffusion.labels import normalize_unicode

_DATA_SUFFIX = re.compile(r"\.(?!\d+$)\w{2,4}$")


class NameIndex:
    """Finds names regardless of their suffix, leading directories and leading zeros."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._indices_by_stem = collections.defaultdict(list)
        for index, name in enumerate(names):
            self._indices_by_stem[_split_name(name)[-1]].append(index)

    def find_indices(self, name: str) -> list[int]:
        """Returns the indices of the names that end with `name`, or that `name` ends with."""
        parts = _split_name(name)
        indices = [
            index
            for index in self._indices_by_stem.get(parts[-1], ())
            if all(a == b for a, b in zip(parts[::-1], _split_name(self._names[index])[::-1]))  # noqa: B905
        ]
        return [index for index in indices if self._names[index] == name] or indices


def has_suffix(name: str) -> bool:
    """Returns whether `name` ends with a file suffix. The ID 1.2.840 does not."""
    return bool(_DATA_SUFFIX.search(name))


def _split_name(name: str) -> list[str]:
    """Returns the path components, without the suffix."""
    name = normalize_unicode(name.strip().replace("\\", "/"))
    name = strip_suffix(name) if has_suffix(name) else name
    *directories, stem = name.split("/")
    directories = [directory for directory in directories if directory not in ("", ".", "..")]
    return [*directories, stem.lstrip("0") or "0" if stem.isdigit() else stem]
