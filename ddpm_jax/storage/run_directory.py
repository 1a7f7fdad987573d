"""Reads and writes a run directory, whose format is described in docs/run-format.md."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Collection
from typing import Any, Literal

import tomli_w
from etils import epath

from ddpm_jax.errors import UserError, format_list, require
from ddpm_jax.runtime import atomic_io
from ddpm_jax.runtime.leases import require_lease
from ddpm_jax.runtime.paths import (
    PathLike,
    as_path,
    detect_directory_type,
    list_visible_entries,
    read_toml,
)
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.storage import checkpoints, migrations
from ddpm_jax.storage.checkpoints import Parts
from ddpm_jax.storage.model_spec import ModelSpec

FORMAT_VERSION = 5
MAX_CHECKPOINTS = 3
_PREVIEW_PATTERN = re.compile(r"step_\d{7,}\.png")
_EVENT_FILE_PATTERN = re.compile(r"events\.out\.tfevents\.[\d.]+")

Step = int | Literal["best"] | None
Weights = dict[str, Any]
Record = dict[str, Any]
"""The content of `config.toml`. It is empty for a saved model."""


class RunDirectory:
    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.config = self.path / "config.toml"
        self.spec = self.path / "model.json"
        self.checkpoints = self.path / "checkpoints"
        self.milestones = self.path / "milestones"
        self.best = self.path / "best"
        self.weaker = self.path / "weaker"
        self.samples = self.path / "samples"
        self.tensorboard = self.path / "tensorboard"
        self.metrics = self.path / "metrics.jsonl"
        self._provisional_marker = self.path / ".provisional"
        self._corrupt_steps: set[int] = set()
        self._is_save_verified = False

    @property
    def weight_directories(self) -> tuple[epath.Path, ...]:
        return self.weaker, self.best, self.milestones, self.checkpoints

    def acquire_lock(self) -> contextlib.AbstractContextManager[None]:
        return atomic_io.acquire_lock(self.path / ".lock", self.path)

    def require_run_or_empty(self) -> None:
        """Raises unless the path is a run, an empty directory or missing."""
        require(not os.path.isfile(self.path), f"{self.path} is not a directory.")
        names = [entry.name for entry in list_visible_entries(self.path)]
        require(
            not names or detect_directory_type(self.path) == "run",
            f"{self.path} is not a run, but contains {format_list(names)}. Use a new directory.",
        )

    def read_format_version(self) -> int:
        version = read_toml(self.config).get("format_version")
        require(
            version in range(1, FORMAT_VERSION + 1),
            f"{self.path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade ddpm_jax.",
        )
        return int(version or 0)

    def read_record(self) -> Record | None:
        """Returns `config.toml` in the current format, or None if the path is not a run."""
        if detect_directory_type(self.path) != "run":
            return None
        record = {k: v for k, v in read_toml(self.config).items() if k != "format_version"}
        return migrations.upgrade_record(record, self.read_format_version())

    def read_spec(self) -> ModelSpec:
        self.read_format_version()
        require(self.spec.exists(), f"{self.path} has no model.json.")
        return ModelSpec.from_json(self.spec.read_bytes(), self.spec)

    def write_metadata(self, spec: ModelSpec, record: Record) -> None:
        """Writes `config.toml` and `model.json`."""
        text = tomli_w.dumps({"format_version": FORMAT_VERSION, **record})
        atomic_io.write_atomically(self.config, text)
        atomic_io.write_atomically(self.spec, spec.to_json())

    def read_metrics(self) -> list[dict[str, Any]]:
        lines = self.metrics.read_bytes().splitlines() if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UserError(f"{self.metrics} is corrupt ({error}). Fix or delete it.") from None

    def list_steps(self) -> list[int]:
        """Returns the steps that have stored EMA weights, in ascending order."""
        return sorted(
            {step for _, step in self._list_retained_weights() or self._list_remaining_weights()}
        )

    def list_milestone_steps(self) -> list[int]:
        return checkpoints.list_checkpoint_steps(self.milestones)

    def has_checkpoint(self) -> bool:
        return bool(checkpoints.list_checkpoint_steps(self.checkpoints))

    def contains_weights(self) -> bool:
        """Returns whether the run has any weights, readable or not."""
        return any(
            list_visible_entries(directory) for directory in self._list_protected_directories()
        )

    def require_commit_files(self) -> None:
        """Raises if the run's checkpoints are complete, but none has its commit file."""
        if not self.has_checkpoint():
            uncommitted = [
                f"checkpoints/{step}"
                for step in checkpoints.list_uncommitted_steps(self.checkpoints)
            ]
            uncommitted += [
                f"milestones/{step}" for step in checkpoints.list_uncommitted_steps(self.milestones)
            ]
            require(
                not uncommitted,
                f"{self.path} has no {checkpoints.COMMIT_FILE} in {format_list(uncommitted)}, "
                "so it may be an incomplete copy.\nCopy the entire directory again, or create "
                "those files. Nothing was changed.",
            )

    def require_resumable_run(self) -> None:
        """Rejects a run that has weights but no checkpoint, since a restart would delete them."""
        self.require_commit_files()
        if self.has_checkpoint():
            return
        remaining = [
            f"{directory.name}/{step}"
            for directory in reversed(self._list_protected_directories())
            for step in checkpoints.list_written_steps(directory)
        ]
        require(
            not remaining,
            f"{self.path} has weights in {format_list(remaining)}, but no checkpoint to "
            "resume from.\n"
            "Pass it as --train.init-from with another --workdir, or use --overwrite to delete "
            "the weights and start again.",
        )

    def save_milestone(self, step: int, parts: Parts) -> None:
        checkpoints.write_checkpoint(self.milestones, step, {"ema": parts["ema"]})

    def save_best_weights(self, step: int, ema: Weights) -> None:
        """Saves the best weights, and retains the best as of the latest checkpoint for a resume."""
        self._mark_provisional()
        checkpoints.write_checkpoint(self.best, step, {"ema": ema})
        resume_step = max(checkpoints.list_checkpoint_steps(self.checkpoints), default=0)
        earlier = [
            stored_step
            for stored_step in checkpoints.list_checkpoint_steps(self.best)
            if stored_step <= resume_step
        ]
        checkpoints.prune_checkpoints(self.best, [*earlier[-1:], step])

    def save_guide_weights(self, step: int, ema: Weights) -> None:
        """Saves autoguidance weights, and deletes those that no stored or future step needs."""
        self._mark_provisional()
        checkpoints.write_checkpoint(self.weaker, step, {"ema": ema})
        guided_steps = [*self.list_steps(), *checkpoints.list_checkpoint_steps(self.best)]
        needed_steps = {
            guide_step
            for guided_step in guided_steps
            for _, guide_step in self._list_guide_weights(guided_step)[-1:]
        }
        _retain_steps(
            self.weaker, lambda stored_step: stored_step in needed_steps or 8 * stored_step >= step
        )

    def delete_weights_after(self, step: int) -> None:
        """Deletes the best and autoguidance weights after `step`, where training resumes."""
        for directory in (self.best, self.weaker):
            _retain_steps(directory, lambda stored_step: stored_step <= step)

    def delete_best_until(self, step: int) -> None:
        """Deletes the best weights up to `step`, which were validated on different data."""
        _retain_steps(self.best, lambda stored_step: stored_step > step)

    def save_checkpoint(self, step: int, parts: Parts) -> None:
        """Saves a checkpoint, then deletes older ones. The first save is verified by reading it."""
        checkpoints.write_checkpoint(
            self.checkpoints, step, parts, verify=not self._is_save_verified
        )
        self._provisional_marker.unlink(missing_ok=True)
        self._is_save_verified = True
        self._corrupt_steps.discard(step)
        stored = checkpoints.list_checkpoint_steps(self.checkpoints)
        valid_steps = [
            stored_step for stored_step in stored if stored_step not in self._corrupt_steps
        ]
        # A corrupt checkpoint is retained until training passes its step, so it can be repaired.
        later_corrupt_steps = [
            stored_step for stored_step in self._corrupt_steps if stored_step > step
        ]
        checkpoints.prune_checkpoints(
            self.checkpoints, valid_steps[-MAX_CHECKPOINTS:] + later_corrupt_steps
        )

    def read_checkpoint(self) -> Parts:
        """Returns the latest training state that is not corrupt. See `require_resumable_run`."""
        steps = checkpoints.list_checkpoint_steps(self.checkpoints)
        _, parts = self._read_latest_checkpoint([(self.checkpoints, step) for step in steps], None)
        return migrations.upgrade_checkpoint(parts, self.read_metrics)

    def read_weights(self, step: Step) -> tuple[int, Weights]:
        """Returns the resolved step and its EMA weights. A `step` of None selects the latest."""
        best = [
            (self.best, stored_step)
            for stored_step in checkpoints.list_checkpoint_steps(self.best)[-1:]
        ]
        require(best or step != "best", f"{self.path} has no best step: it was never validated.")
        step = best[0][1] if step == "best" else step
        candidates = self._list_retained_weights()
        if is_pruned := not candidates:
            if step is None or not best:
                self.require_commit_files()
            candidates = self._list_remaining_weights()
        candidates += [] if step is None else best
        require(candidates, f"{self.path} has no checkpoint yet.")
        matches = [
            (directory, stored_step)
            for directory, stored_step in candidates
            if step in (None, stored_step)
        ]
        steps = sorted({stored_step for _, stored_step in candidates})
        require(
            matches, f"{self.path} has no step {step}. Available steps: [{format_list(steps, 30)}]."
        )
        loaded_step, parts = self._read_latest_checkpoint(matches, ["ema"])
        if is_pruned and step is None:
            log_message(
                f"{self.path} has no checkpoint or milestone, so step {loaded_step} is loaded."
            )
        return loaded_step, parts["ema"]

    def read_guide_weights(self, step: int) -> Weights | None:
        """Returns the autoguidance weights for `step`, or None if they are missing or corrupt."""
        for directory, stored_step in self._list_guide_weights(step)[-1:]:
            try:
                return checkpoints.read_checkpoint(directory, stored_step, ["ema"])["ema"]
            except checkpoints.CorruptCheckpointError as error:
                log_message(f"{error} Autoguidance is disabled.")
        return None

    def list_log_files(self) -> list[epath.Path]:
        """Returns the previews, TensorBoard event files and metrics file that training wrote."""
        files = [
            path
            for directory, pattern in (
                (self.samples, _PREVIEW_PATTERN),
                (self.tensorboard, _EVENT_FILE_PATTERN),
            )
            for path in list_visible_entries(directory)
            if pattern.fullmatch(path.name)
        ]
        return files + ([self.metrics] if self.metrics.exists() else [])

    def delete_contents(self) -> None:
        """Deletes the weights and logs that training wrote, and no other files."""
        for directory in self.weight_directories[::-1]:
            checkpoints.prune_checkpoints(directory, [])
        for file in self.list_log_files():
            require_lease(file)
            file.unlink()
        self._provisional_marker.unlink(missing_ok=True)

    def _mark_provisional(self) -> None:
        """Distinguishes a run that is killed before its first checkpoint from a pruned run."""
        if not self._list_retained_weights():
            atomic_io.write_atomically(self._provisional_marker, "")

    def _list_protected_directories(self) -> tuple[epath.Path, ...]:
        """Returns the directories whose weights a new run may replace only with `--overwrite`."""
        if self._provisional_marker.exists():
            return self.milestones, self.checkpoints
        return self.weight_directories

    def _list_remaining_weights(self) -> list[tuple[epath.Path, int]]:
        """Returns what a pruned run can load, in increasing order of preference."""
        return _list_checkpoints(*self._list_protected_directories())

    def _list_retained_weights(self) -> list[tuple[epath.Path, int]]:
        return sorted(
            _list_checkpoints(self.milestones, self.checkpoints), key=lambda pair: pair[1]
        )

    def _list_guide_weights(self, step: int) -> list[tuple[epath.Path, int]]:
        """Returns the weights from steps up to `step / 2`. The closest to `step / 4` is last."""
        stored = _list_checkpoints(self.weaker, self.milestones)
        early = [
            (directory, stored_step) for directory, stored_step in stored if 2 * stored_step <= step
        ]
        return sorted(early, key=lambda pair: -abs(math.log((4 * pair[1] + 1) / (step + 1))))

    def _read_latest_checkpoint(
        self, candidates: list[tuple[epath.Path, int]], names: Collection[str] | None
    ) -> tuple[int, Parts]:
        """Returns the last of `candidates` that is not corrupt, with its step."""
        for directory, step in reversed(candidates):
            try:
                return step, checkpoints.read_checkpoint(directory, step, names)
            except checkpoints.CorruptCheckpointError as error:
                log_message(f"{error} Skipping it.")
                self._corrupt_steps.add(step)
        raise UserError(f"No checkpoint of {self.path} could be read. Nothing was changed.")


def _list_checkpoints(*directories: epath.Path) -> list[tuple[epath.Path, int]]:
    return [
        (directory, step)
        for directory in directories
        for step in checkpoints.list_checkpoint_steps(directory)
    ]


def _retain_steps(directory: epath.Path, predicate: Callable[[int], bool]) -> None:
    """Deletes every checkpoint in `directory` except the committed steps that match."""
    steps = checkpoints.list_checkpoint_steps(directory)
    checkpoints.prune_checkpoints(directory, list(filter(predicate, steps)))
