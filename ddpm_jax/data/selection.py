"""Selects the files of a directory that are the data, and describes the unread ones."""

import collections
import posixpath
import re
from dataclasses import replace
from typing import NamedTuple

from ddpm_jax.data.config import FileType
from ddpm_jax.data.file_listing import FileEntry, FileListing
from ddpm_jax.data.image_io import SUFFIXES
from ddpm_jax.data.metadata import METADATA_NAMES, MetadataFile, find_metadata_splits, read_metadata
from ddpm_jax.data.nifti import NIFTI_SUFFIXES
from ddpm_jax.data.source_uri import ARRAY_SUFFIXES, strip_suffix
from ddpm_jax.data.spec import DataSpec
from ddpm_jax.data.splits import (
    ALL_SPLITS,
    Splits,
    choose_split,
    describe_other_splits,
    find_held_out_directories,
    find_splits,
    get_role,
    require_no_held_out,
)
from ddpm_jax.data.tar_shards import list_shards
from ddpm_jax.errors import UserError, format_list, require

FILE_TYPES: dict[FileType, tuple[str, ...]] = {
    "image": SUFFIXES,
    "npy": (".npy",),
    "nifti": NIFTI_SUFFIXES,
    "table": (".parquet", ".arrow"),
}
_EXAMPLE_FILE_TYPES: tuple[FileType, ...] = ("image", "npy", "nifti")
"""The types that have one example per file, or per page."""
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
CSV_SUFFIXES = (".csv", ".tsv")
VARIABLE_SUFFIXES = (*ARRAY_SUFFIXES["hdf5"], *ARRAY_SUFFIXES["netcdf"])
_CONTAINER_SUFFIXES = (".zip", *(suffix for group in ARRAY_SUFFIXES.values() for suffix in group))
_FILE_TYPE_BY_SUFFIX = {suffix: name for name, group in FILE_TYPES.items() for suffix in group}
MIN_DOMINANCE_RATIO = 10
"""A file type is selected if it has this many times the examples of any other."""
_TEXT_SUFFIXES = (
    ".txt",
    ".json",
    ".jsonl",
    ".xml",
    ".md",
    ".caption",
    ".yaml",
    ".xmp",
    *CSV_SUFFIXES,
)
_IGNORED_FILE_NAME = re.compile(
    r"(readme|licen[cs]e|citation)(\.(md|txt|rst|cff|html|pdf))?|thumbs\.db|desktop\.ini|_success"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow"
)
_IMAGE_DIRECTORY = re.compile(r"(image|img)s?(?![a-z])|images(tr|ts)", re.IGNORECASE)
_MASK_DIRECTORY = re.compile(
    r"(?<![a-z])(mask|labels?(?!ed|led)|annotation|segmentation|gt|ground.?truth)", re.IGNORECASE
)


FileGroups = dict[str, list[FileEntry]]


class Selection(NamedTuple):
    file_type: FileType
    files: list[FileEntry]
    split: str | None
    splits: tuple[str, ...]
    split_depth: int | None
    """The index of the path component that names the split, if it is a directory."""
    unread: list[str]
    """Describes the files that may be data, but are not read."""
    metadata: list[MetadataFile]


def select_files(listing: FileListing, spec: DataSpec, split: str) -> Selection:
    """Returns the files of one type and of one split."""
    groups = _group_files_by_type(listing)
    file_type = _choose_file_type(listing, groups, spec)
    files = groups.pop(file_type)
    names, has_rows = [file.name for file in files], file_type not in _EXAMPLE_FILE_TYPES
    metadata = [] if has_rows else read_metadata(listing, names, spec)
    metadata_files = {table.file for table in metadata}
    others = ([file for file in group if file not in metadata_files] for group in groups.values())
    unread = [format_list(file.name for file in group) for group in others if group]

    splits = Splits({}) if split == ALL_SPLITS else _find_splits(listing, names, metadata, has_rows)
    available = tuple(sorted({splits.names[name] for name in names if name in splits.names}))
    selected_split = None
    if available:
        selected_split = _choose_split(split, available, spec)
        files, outside = _select_split(files, splits, selected_split)
        unread += describe_other_splits(selected_split, available)
        unread += [f"{format_list(outside)} (not in the split {selected_split})"] if outside else []
        require(
            file_type != "npy" or len(files) > 1 or splits.depth is not None,
            f"{files[0].path} appears to be a full split, not one example. Pass it as "
            "--data.source.",
        )
    if split != ALL_SPLITS:
        _require_no_masks_among_images(files, listing.origin)
    return Selection(file_type, files, selected_split, available, splits.depth, unread, metadata)


def select_members(
    listing: FileListing, shards: Selection, spec: DataSpec, split: str, member: str | None
) -> tuple[FileListing, Selection]:
    """Lists the files inside the tar archives `shards`, and selects among them."""
    suffixes = tuple(suffix for name in _EXAMPLE_FILE_TYPES for suffix in FILE_TYPES[name])
    contents = list_shards(listing, shards.files, spec, member, suffixes)
    member_spec = replace(spec, file_type=None)
    members = select_files(contents.listing, member_spec, ALL_SPLITS if shards.split else split)
    return contents.listing, members._replace(
        split=shards.split or members.split,
        splits=shards.splits or members.splits,
        unread=shards.unread + contents.unread + members.unread,
        metadata=contents.metadata or members.metadata,
    )


def _group_files_by_type(listing: FileListing) -> FileGroups:
    """Groups the candidate files by file type, or by suffix if their type is unsupported."""
    groups: FileGroups = {}
    for file in listing.files:
        name = posixpath.basename(file.name).lower()
        if file.name in listing.excluded or (name in METADATA_NAMES and len(listing.files) > 1):
            continue
        if not _IGNORED_FILE_NAME.fullmatch(name):
            suffix = name.removeprefix(strip_suffix(name))
            key = "tar" if suffix in TAR_SUFFIXES else _FILE_TYPE_BY_SUFFIX.get(suffix, suffix)
            groups.setdefault(key, []).append(file)
    # Next to any other data, these files are annotations.
    for file_type, suffixes in (("variables", VARIABLE_SUFFIXES), ("table", CSV_SUFFIXES)):
        if groups.keys() <= {*_TEXT_SUFFIXES, *suffixes} and not groups.keys().isdisjoint(suffixes):
            groups[file_type] = sorted(file for s in suffixes for file in groups.pop(s, ()))
    return groups


def _find_splits(
    listing: FileListing, names: list[str], metadata: list[MetadataFile], has_rows: bool
) -> Splits:
    splits = find_splits([*names, *listing.excluded])
    if not splits.names:
        splits = Splits(find_metadata_splits(listing, metadata))
    if not splits.names:
        require_no_held_out(names, listing.origin, check_file_names=has_rows)
    return splits


def _choose_split(requested: str, available: tuple[str, ...], spec: DataSpec) -> str:
    """Returns the split to read. A non-training source falls back to validation, then test."""
    roles = set(map(get_role, available))
    if spec.is_complete and requested not in available and get_role(requested) == "train":
        requested = next(
            (role for role in ("train", "validation", "test") if role in roles), requested
        )
    return choose_split(requested, available)


def _select_split(
    files: list[FileEntry], splits: Splits, selected_split: str
) -> tuple[list[FileEntry], list[str]]:
    """Returns the split's files, and the names of those that are in no split."""
    inside = [file for file in files if splits.names.get(file.name) == selected_split]
    outside = [file.name for file in files if file.name not in splits.names]
    if get_role(selected_split) != "train":
        return inside, outside
    # train/val/ is held out too, unless another split has that directory, which is then a class.
    held_out = find_held_out_directories(file.name for file in inside)
    for name, split in splits.names.items() if held_out else ():
        if split != selected_split:
            held_out.difference_update(name.split("/")[(splits.depth or 0) + 1 : -1])
    nested = [file.name for file in inside if held_out.intersection(file.name.split("/")[:-1])]
    excluded = set(nested) if len(nested) < len(inside) else set()
    return [file for file in inside if file.name not in excluded], outside + sorted(excluded)


def _require_no_masks_among_images(files: list[FileEntry], origin: str) -> None:
    siblings = collections.defaultdict(set)
    for directory in {posixpath.dirname(file.name) for file in files}:
        parts = directory.split("/")
        for depth, name in enumerate(parts):
            siblings[tuple(parts[:depth])].add(name)
    for names in siblings.values():
        masks = sorted(filter(_MASK_DIRECTORY.search, names))
        images = sorted(filter(_IMAGE_DIRECTORY.search, names.difference(masks)))
        require(
            not (masks and images),
            f"The directories {format_list(images + masks)} of {origin} look like pairs, not "
            "classes. Pass one as --data.source and one as --data.condition, or use --data.split "
            f"{ALL_SPLITS}.",
        )


def _choose_file_type(listing: FileListing, groups: FileGroups, spec: DataSpec) -> FileType:
    counts = {name: len(groups[name]) for name in FILE_TYPES if name in groups}
    if "tar" in groups and (spec.file_type == "tar" or _are_shards(groups, spec)):
        return "tar"
    if "variables" in groups:
        return "variables"
    if spec.file_type and not spec.is_complete:
        require(
            spec.file_type in counts,
            f"data.file_type is {spec.file_type}, but {listing.origin} has no such files.",
        )
        return spec.file_type
    if "table" in counts and len(counts) > 1:
        from ddpm_jax.data.tables import Table

        table = Table(listing, groups["table"])
        file_count = max(count for name, count in counts.items() if name != "table")
        counts["table"] = table.count_rows()
        if not table.image_columns and counts["table"] <= 2 * file_count:
            del counts["table"]  # A sidecar, with about one row for each file
    _require_supported_format(listing, groups, max(counts.values(), default=0))
    first, *others = sorted(counts, key=counts.__getitem__, reverse=True)
    if not others or counts[first] >= MIN_DOMINANCE_RATIO * counts[others[0]]:
        return first
    if spec.file_type in counts:
        return spec.file_type
    descriptions = [f"{n:,} {name} examples ({groups[name][0].name})" for name, n in counts.items()]
    raise UserError(
        f"{listing.origin} has {' and '.join(descriptions)}. Select one with --data.file-type "
        f"{' or '.join(counts)}."
    )


def _are_shards(groups: FileGroups, spec: DataSpec) -> bool:
    """Returns whether the tar archives are the data, rather than copies of extracted files."""
    stems = {strip_suffix(file.name) for file in groups["tar"]}  # img2dataset adds a table to each.
    files = (file for name in FILE_TYPES for file in groups.get(name, ()))
    other_count = sum(strip_suffix(file.name) not in stems for file in files)
    return spec.file_type not in groups and other_count < len(stems)


def _require_supported_format(listing: FileListing, groups: FileGroups, example_count: int) -> None:
    """Rejects a source that is empty, or that consists mostly of files of an unsupported format."""
    hint = f"Supported: {' '.join([*_FILE_TYPE_BY_SUFFIX, *CSV_SUFFIXES, *TAR_SUFFIXES])}"
    ignored = (*FILE_TYPES, "tar", *(_TEXT_SUFFIXES if example_count else ()))
    unsupported = [suffix for suffix in groups if suffix not in ignored]
    suffix = max(unsupported, key=lambda suffix: len(groups[suffix]), default=None)
    if suffix is not None and len(groups[suffix]) >= MIN_DOMINANCE_RATIO * example_count:
        hint = (
            f"Pass one {suffix} file as --data.source." if suffix in _CONTAINER_SUFFIXES else hint
        )
        names = format_list(file.name for file in groups[suffix])
        raise UserError(f"{listing.origin}: the format of {names} is not supported here. {hint}")
    require(example_count, f"{listing.origin} contains no images or other data. {hint}")
