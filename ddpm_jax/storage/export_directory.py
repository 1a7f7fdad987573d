"""Reads and writes the ddpm-jax export format, which is described in docs/sharing.md.

An export may have been downloaded, so it is untrusted: no path in it is ever opened.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import safetensors.numpy
import tomli_w
from etils import epath

from ddpm_jax.config.redaction import redact_record
from ddpm_jax.diffusion.model import Model
from ddpm_jax.errors import UserError, require
from ddpm_jax.interop.diffusers.autoencoder_files import BUNDLED_DIRECTORY
from ddpm_jax.interop.diffusers.config_parsing import CONFIG_FILES
from ddpm_jax.interop.diffusers.weight_files import WEIGHTS_FILE
from ddpm_jax.interop.hub import HubId, download_files
from ddpm_jax.interop.model_card import SAMPLE_GRID
from ddpm_jax.runtime import atomic_io
from ddpm_jax.runtime.paths import (
    EXPORT_MANIFEST,
    PathLike,
    as_path,
    detect_directory_type,
    list_visible_entries,
    read_bytes,
    read_toml,
)
from ddpm_jax.storage.model_spec import ModelSpec, build_portable_spec
from ddpm_jax.storage.png import is_signed
from ddpm_jax.storage.run_directory import FORMAT_VERSION, Record, RunDirectory, Step, Weights
from ddpm_jax.storage.spec_validation import validate_downloaded_spec

SPEC, WEIGHTS, GUIDE_WEIGHTS = "model.json", "model.safetensors", "guide.safetensors"
STAGING_DIRECTORY = ".replacement"
_AUTOENCODER_FILES = (f"{BUNDLED_DIRECTORY}/config.json", f"{BUNDLED_DIRECTORY}/{WEIGHTS_FILE}")
_MODEL_FILES = (SPEC, WEIGHTS, GUIDE_WEIGHTS, *_AUTOENCODER_FILES)
_FILES = (EXPORT_MANIFEST, *_MODEL_FILES, SAMPLE_GRID)


class ExportDirectory(RunDirectory):
    """An export, read as a run that has the weights of one step and no data source."""

    def __init__(self, path: PathLike) -> None:
        staging = as_path(path) / STAGING_DIRECTORY
        super().__init__(staging if (staging / EXPORT_MANIFEST).exists() else path)
        self.config, self.weaker = self.path / EXPORT_MANIFEST, self.path / GUIDE_WEIGHTS

    def read_record(self) -> Record:
        self.read_format_version()
        return redact_record(self._manifest)

    def read_spec(self) -> ModelSpec:
        spec = super().read_spec()
        validate_downloaded_spec(spec, self.spec)
        return spec

    def owns_file(self, path: epath.Path) -> bool:
        """Returns whether `export` wrote the file, which has one of an export's names."""
        name = path.relative_to(self.path).as_posix()
        if name == SAMPLE_GRID:
            return is_signed(path)
        return name in (EXPORT_MANIFEST, SPEC, *self._checksums)

    def read_metrics(self) -> list[dict[str, Any]]:
        return []

    def list_steps(self) -> list[int]:
        step = self._manifest.get("step")
        require(
            isinstance(step, int) and step >= 0,
            f"{self.config} is corrupt: step is {step!r:.40}, not a non-negative integer.",
        )
        return [int(step or 0)]

    def read_weights(self, step: Step) -> tuple[int, Weights]:
        (stored_step,) = self.list_steps()
        require(
            step in (None, stored_step),
            f"{self.path} is an export, with the weights of one step. Omit step, got {step!r}.",
        )
        return stored_step, self._read_tensors(WEIGHTS)

    def read_guide_weights(self, step: int) -> Weights | None:
        return self._read_tensors(GUIDE_WEIGHTS) if GUIDE_WEIGHTS in self._checksums else None

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        return read_toml(self.config)

    @property
    def _checksums(self) -> dict[str, Any]:
        checksums = self._manifest.get("sha256")
        return checksums if isinstance(checksums, dict) else {}

    def _read_tensors(self, name: str) -> Weights:
        path, hint = self.path / name, "Download or export the model again."
        require(path.exists(), f"{path} is missing. {hint}")
        content = read_bytes(path)
        require(
            hashlib.sha256(content).hexdigest() == self._checksums.get(name),
            f"{path} does not have the SHA-256 that {EXPORT_MANIFEST} gives. {hint}",
        )
        try:
            return dict(safetensors.numpy.load(content))
        except (safetensors.SafetensorError, KeyError) as error:  # KeyError: an unknown dtype
            raise UserError(f"{path} cannot be read: {error!s:.200}") from None


def download_export(hub_id: HubId, with_weights: bool = True) -> ExportDirectory | None:
    """Downloads the export in a Hub repository, or returns None if it contains none."""
    # A pipeline's configs are needed next, and the Hub client warns if no file matches.
    directory = as_path(download_files(hub_id, [EXPORT_MANIFEST, *CONFIG_FILES]))
    if detect_directory_type(directory) != "export":
        return None
    ExportDirectory(directory).read_format_version()
    commit = hub_id._replace(revision=directory.name)  # The branch may move between requests.
    return ExportDirectory(download_files(commit, _MODEL_FILES if with_weights else [SPEC]))


def encode_export(
    model: Model, weights: Weights, guide_weights: Weights | None, record: Record, step: int
) -> dict[str, bytes]:
    """Returns the content of each file that `ExportDirectory` reads, by name."""
    spec, files = build_portable_spec(model)
    files[WEIGHTS] = safetensors.numpy.save(weights)
    files |= {GUIDE_WEIGHTS: safetensors.numpy.save(guide_weights)} if guide_weights else {}
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = {"format_version": FORMAT_VERSION, "step": step, "sha256": checksums}
    text = tomli_w.dumps(manifest | redact_record(record))
    return files | {SPEC: spec.to_json(), EXPORT_MANIFEST: text.encode()}


@contextlib.contextmanager
def reserve_export(path: PathLike, overwrite: bool) -> Iterator[epath.Path]:
    """Checks and locks the output directory. Call it before the computation, to fail early."""
    directory = as_path(path)
    require(not directory.exists() or directory.is_dir(), f"{directory} is not a directory.")
    staging = directory / STAGING_DIRECTORY
    for subdirectory in (staging, staging / BUNDLED_DIRECTORY, directory / BUNDLED_DIRECTORY):
        require(not os.path.islink(subdirectory), f"{subdirectory} is a symbolic link. Remove it.")
    with atomic_io.acquire_sibling_lock(directory):
        if detect_directory_type(directory) == "export":
            require(
                overwrite, f"{directory} already contains an export. Use --overwrite to replace it."
            )
            _finish_interrupted_export(directory)
            existing = [directory / name for name in _FILES if (directory / name).exists()]
            atomic_io.require_owned_files(existing, ExportDirectory(directory).owns_file)
        else:
            atomic_io.require_owned_files(list_visible_entries(directory), lambda entry: False)
        yield directory


def publish_export(directory: epath.Path, files: dict[str, bytes]) -> None:
    """Replaces the export. After a kill at any point, the old or the new one is complete.

    An object store cannot rename a directory, and the user's other files must stay. The files are
    therefore staged first. The staged manifest marks them complete, and readers then use them.
    """
    _write_files(directory / STAGING_DIRECTORY, {}, _FILES)
    _write_files(directory / STAGING_DIRECTORY, files, _FILES[::-1])
    _commit_files(directory, files)


def _finish_interrupted_export(directory: epath.Path) -> None:
    staging = directory / STAGING_DIRECTORY
    if (staging / EXPORT_MANIFEST).exists():
        names = [name for name in _FILES if (staging / name).exists()]
        _commit_files(directory, {name: read_bytes(staging / name) for name in names})


def _commit_files(directory: epath.Path, files: dict[str, bytes]) -> None:
    _write_files(directory, files, _FILES)
    _write_files(directory / STAGING_DIRECTORY, {}, _FILES)
    atomic_io.delete_owned_files(directory / STAGING_DIRECTORY, [])


def _write_files(directory: epath.Path, files: dict[str, bytes], names: tuple[str, ...]) -> None:
    """Writes each of `names` in order, or deletes it if it is not in `files`."""
    for name in names:
        if name in files:
            atomic_io.write_atomically(directory / name, files[name])
        else:
            (directory / name).unlink(missing_ok=True)
    atomic_io.delete_owned_files(directory / BUNDLED_DIRECTORY, [])
