"""Finds a source's training, validation and test splits by their names."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ddpm_jax.data.source_uri import strip_suffix
from ddpm_jax.errors import format_list, require, require_choice

ALL_SPLITS = "all"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
_GENERIC_TEMPLATE = re.compile(r"(\*|set|split|data|images?|imgs?|[\W_])+")
_SHARD = re.compile(r"(.+?)-\d{5}(-of-\d{5})?.*\.(parquet|arrow)")
_TAR_SHARD = re.compile(r"(.+?)[-_]?\d+(-of-\d+)?\.(tar|tgz|tar\.gz)")
_WORD = re.compile(r"[A-Z]?[a-z]+?(?=(?:set|data|images)?(?![a-z]))|[A-Z]+(?![a-z])")


class SplitName(NamedTuple):
    role: str
    """train, validation or test."""
    word: str
    template: str
    """The name without its split word and digits. It is equal for `trainA` and `testA`."""


class Splits(NamedTuple):
    """The split of each path. Paths that belong to no split are absent."""

    names: Mapping[str, str]
    depth: int | None = None
    """The index of the path component that names the split, if it is a directory."""


def parse_split_name(name: str) -> SplitName | None:
    for match in _WORD.finditer(name.lower() if name.isupper() else name):
        if role := SPLIT_NAMES.get(match[0].lower()):
            template = f"{name[: match.start()]}*{name[match.end() :]}".lower()
            return SplitName(role, match[0], re.sub(r"\d", "", template))
    return None


def get_role(name: str) -> str:
    parsed = parse_split_name(name)
    return parsed.role if parsed else name


def find_path_role(path: str) -> str | None:
    """Returns the role of the first component of `path` that names a split."""
    return next((split.role for split in map(parse_split_name, path.split("/")) if split), None)


def choose_split(requested: str, splits: Collection[str]) -> str:
    """Returns the name in `splits` that matches `requested`, exactly or by role."""
    if requested in splits:
        return requested
    role = SPLIT_NAMES.get(requested.lower(), requested)
    candidates = sorted(name for name in splits if get_role(name) == role)
    candidates = [name for name in candidates if name.lower() in SPLIT_NAMES] or candidates
    if role != "train":
        require_choice("split", role, sorted({*splits, *map(get_role, splits)}))
    require(
        len(candidates) == 1,
        f"The source has the splits {format_list(sorted(splits), 12)}, of which {len(candidates)} "
        f"are {role} splits. Choose one with --data.split, or use --data.split {ALL_SPLITS}.",
    )
    return candidates[0]


def find_counterpart(split: str | None, role: str, splits: Collection[str]) -> str | None:
    """Returns the other split that has `role`: `testB` for `trainB`, if there are several."""
    candidates = sorted(name for name in splits if name != split and get_role(name) == role)
    template = _get_template(split or "")
    return max(candidates, key=lambda name: _get_template(name) == template, default=None)


def find_splits(paths: Collection[str]) -> Splits:
    """Returns the splits named by directories at any depth, or else by file names."""
    directories = {path: posixpath.dirname(path) for path in paths}
    components = {
        directory: directory.split("/") for directory in set(directories.values()) if directory
    }
    fallback = Splits({})
    for depth in range(max(map(len, components.values()), default=0)):
        names = {
            directory: parts[depth] for directory, parts in components.items() if depth < len(parts)
        }
        unique_names = set(names.values())
        has_splits = bool(select_split_names(unique_names))
        is_train_only = [SPLIT_NAMES.get(name.lower()) for name in unique_names] == ["train"]
        if has_splits or is_train_only:
            fallback = Splits({p: names[d] for p, d in directories.items() if d in names}, depth)
        if has_splits:
            return fallback
    return _find_file_name_splits(paths) or fallback


def _find_file_name_splits(paths: Collection[str]) -> Splits | None:
    names = {path: posixpath.basename(path) for path in paths}
    if not any("train" in name.lower() for name in names.values()):
        return None
    matches = {p: _SHARD.fullmatch(name) or _TAR_SHARD.fullmatch(name) for p, name in names.items()}
    shards = {path: match[1] for path, match in matches.items() if match}
    if "train" in map(get_role, shards.values()):
        return Splits(shards)
    stems = {path: strip_suffix(name) for path, name in names.items()}
    split_names = select_split_names(set(stems.values()))
    splits = {path: split_names[stem].word for path, stem in stems.items() if stem in split_names}
    return Splits(splits) if 2 * len(splits) > len(paths) else None


def select_split_names(names: Collection[str]) -> dict[str, SplitName]:
    """Returns the `names` that are splits. `train` next to `ship`, or `test_tube`, is a class."""
    parsed = {name: split for name in names if (split := parse_split_name(name))}
    training = {split.template for split in parsed.values() if split.role == "train"}
    held_out = {split.template for split in parsed.values() if split.role != "train"}
    is_majority = training and held_out and 2 * len(parsed) > len(names)
    return parsed if training & held_out or is_majority else {}


def are_split_values(column: str, values: Collection[str]) -> bool:
    """Returns whether a column's distinct `values` are split names."""
    is_named = column.strip().lower() in ("split", "partition") and 1 < len(values) <= 10
    return is_named or bool(select_split_names(values))


def find_held_out_directories(paths: Iterable[str]) -> set[str]:
    """Returns the directory names that denote validation or test data."""
    names = {
        name for directory in set(map(posixpath.dirname, paths)) for name in directory.split("/")
    }
    if "invalid" in map(str.lower, names):
        names = {name for name in names if name.lower() != "valid"}
    return set(filter(_is_held_out_name, names))


def require_no_held_out(paths: Collection[str], origin: str, check_file_names: bool) -> None:
    """Rejects a source that mixes held-out files with others, and has no training split."""
    directories = find_held_out_directories(paths)

    def is_held_out(path: str) -> bool:
        *parents, name = path.split("/")
        words = re.split(r"[-_.]", name) if check_file_names else []
        return not directories.isdisjoint(parents) or any(map(_is_held_out_name, words))

    held_out = list(filter(is_held_out, paths))
    require(
        len(held_out) in (0, len(paths)),
        f"{origin} has no training split, but has held-out files: {format_list(held_out, 1)}. "
        f"Move the other files into train/, or train on all files with --data.split {ALL_SPLITS}.",
    )


def describe_other_splits(chosen: str, splits: Iterable[str]) -> list[str]:
    """Returns a description of the splits that training, validation and evaluation do not read."""
    others = [
        name for name in splits if name != chosen and get_role(name) not in ("validation", "test")
    ]
    return [f"the splits {format_list(others, 8)}"] if others else []


def _is_held_out_name(name: str) -> bool:
    parsed = parse_split_name(name)
    return bool(parsed and parsed.role != "train" and _GENERIC_TEMPLATE.fullmatch(parsed.template))


def _get_template(name: str) -> str | None:
    parsed = parse_split_name(name)
    return parsed and parsed.template
