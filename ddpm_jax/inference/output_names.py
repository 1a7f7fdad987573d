"""Names each output after its input."""

import collections
import posixpath
import re
import unicodedata
from collections.abc import Sequence

_SUFFIX = re.compile(r"(?<=[^/])(\.nii\.gz|\.[a-z][a-z0-9]{0,4})(?=(#\d+)?$)", re.IGNORECASE)


def name_outputs(input_names: Sequence[str]) -> list[str]:
    """Returns distinct relative paths without a suffix: a/b.jpg gives a/b, and c.tif#2 gives c#2.

    Inputs that would collide, also on a case-insensitive file system, keep their suffix, and then
    get a number.
    """
    names = [_to_relative_path(name) for name in input_names]
    stems = [_SUFFIX.sub("", name) for name in names]
    counts = collections.Counter(map(_fold_case, stems))
    # A directory may be named like an output file, such as a.png/.
    used = {_SUFFIX.sub("", path) for name in names for path in _list_dotted_parents(name)}
    results = []
    for name, stem in zip(names, stems, strict=True):
        candidate = base = stem if counts[_fold_case(stem)] == 1 else name
        number = 1
        while _fold_case(candidate) in used:
            number += 1
            candidate = f"{base}-{number}"
        used.add(_fold_case(candidate))
        results.append(candidate)
    return results


def _to_relative_path(name: str) -> str:
    """Keeps the name of an archive's member, such as ../a.png, inside the output directory."""
    parts = [part.lstrip(".") for part in re.split(r"[/\\]", name)]
    return "/".join(filter(None, parts)) or "_"


def _list_dotted_parents(name: str) -> list[str]:
    parent = posixpath.dirname(_fold_case(name))
    return [parent] * bool(_SUFFIX.search(parent)) + _list_dotted_parents(parent) if parent else []


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
