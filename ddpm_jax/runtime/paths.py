"""Paths that may be local or `gs://`."""

import contextlib
import functools
import importlib.util
import os
import tomllib
from pathlib import Path
from typing import Any, Literal

from etils import epath

from ddpm_jax.errors import UserError, require

MAX_TOML_BYTES = 2**24
EXPORT_MANIFEST = "ddpm_jax.toml"

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def as_path(path: PathLike) -> epath.Path:
    # By default epath imports TensorFlow, which would allocate accelerator memory.
    os.environ.setdefault("EPATH_USE_TF", "0")
    if not is_remote(path):
        return epath.Path(to_absolute_path(path))
    get_gcs_filesystem(path)
    return epath.Path(path)


def get_gcs_filesystem(url: PathLike) -> Any:
    """Returns the fsspec file system, which retries and needs fewer requests than epath."""
    return _open_bucket(split_bucket_url(url)[0])


def split_bucket_url(url: PathLike) -> tuple[str, str]:
    """Returns the bucket name and the object name of a `gs://` URL."""
    bucket, _, name = os.fspath(url).removeprefix("gs://").partition("/")
    return bucket, name


@functools.cache
def _open_bucket(name: str) -> Any:
    require(importlib.util.find_spec("gcsfs"), 'gs:// needs gcsfs: pip install ".[gcs]"')
    import fsspec

    epath.gpath._is_tf_installed.cache_clear()  # JAX or TFDS may have filled this cache.

    # gcsfs would cache directory listings indefinitely, and miss files from other writers.
    # With `rcu_rapid_write`, its uploads to a bucket with Rapid Cache Ultra would not be atomic.
    options = {"use_listings_cache": False, "rcu_rapid_write": False}
    for protocol in ("gs", "gcs"):
        fsspec.config.conf.setdefault(protocol, {}).update(options)
    filesystem = fsspec.filesystem("gcs")
    try:
        filesystem.call("GET", "b/{}/o", name, maxResults=1)
    except FileNotFoundError:
        raise UserError(f"The bucket gs://{name} does not exist.") from None
    except Exception as error:  # gcsfs, aiohttp and google-auth raise unrelated types.
        raise UserError(f"The bucket gs://{name} cannot be read: {error!s:.300}") from None
    return filesystem


def require_atomic_uploads(url: PathLike) -> None:
    """Rejects a zonal bucket, where gcsfs replaces an object before it uploads the content."""
    bucket, _ = split_bucket_url(url)
    require(
        _get_location_type(bucket) != "zone",
        f"gs://{bucket} is a zonal (Rapid) bucket, where an interrupted upload leaves a partial "
        "file. Write to a regional or multi-region bucket instead.",
    )


@functools.cache
def _get_location_type(bucket: str) -> str | None:
    layout = _open_bucket(bucket).call("GET", "b/{}/storageLayout", bucket, json_out=True)
    return layout.get("locationType")


def to_absolute_path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def list_visible_entries(directory: epath.Path) -> list[epath.Path]:
    try:
        if is_remote(directory):  # The Cloud Console creates a placeholder object for a directory.
            prefix = os.fspath(directory).removeprefix("gs://")
            object_names = get_gcs_filesystem(directory).ls(prefix, detail=False)
            names = [name.removeprefix(prefix).strip("/") for name in object_names]
        else:
            names = os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [directory / name for name in sorted(set(names)) if name and not name.startswith(".")]


def is_within(inner: PathLike, outer: PathLike) -> bool:
    """Returns whether `inner` is `outer` or is inside it, after resolving symlinks."""
    path, other = as_path(inner), as_path(outer)
    if is_remote(path) or is_remote(other):
        return path.is_relative_to(other)
    real_path = Path(os.path.realpath(path))
    return other.exists() and any(
        p.exists() and os.path.samefile(p, other) for p in (real_path, *real_path.parents)
    )


def detect_directory_type(path: PathLike) -> Literal["run", "export", "pipeline", "other"]:
    """Classifies `path` by its marker files. A saved model counts as a "run"."""
    directory = as_path(path)
    if _has_format_version(directory / "config.toml"):
        return "run"
    if _has_format_version(directory / EXPORT_MANIFEST):
        return "export"
    markers = ("model_index.json", "scheduler_config.json", "unet/config.json", "config.json")
    return "pipeline" if any((directory / marker).exists() for marker in markers) else "other"


def _has_format_version(file: epath.Path) -> bool:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return b"format_version" in read_bytes(file)
    return False


def read_bytes(path: epath.Path) -> bytes:
    return bytes(
        get_gcs_filesystem(path).cat_file(os.fspath(path)) if is_remote(path) else path.read_bytes()
    )


def read_toml(path: epath.Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_TOML_BYTES + 1)
    require(
        len(content) <= MAX_TOML_BYTES,
        f"{path} exceeds the config size limit, {MAX_TOML_BYTES >> 20} MiB.",
    )
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
