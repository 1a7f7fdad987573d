"""Replaces a run atomically: after a kill at any point, the old or the new run is complete.

The new run is written to a hidden staging directory inside the old one. After its first checkpoint
it is marked ready, and readers use it until it has been copied over the old run.
"""

from etils import epath

from ddpm_jax.runtime.atomic_io import write_atomically
from ddpm_jax.runtime.leases import require_lease
from ddpm_jax.runtime.paths import PathLike
from ddpm_jax.storage import checkpoints
from ddpm_jax.storage.run_directory import RunDirectory


def resolve_run_directory(path: PathLike) -> RunDirectory:
    """Returns the run at `path`, or its replacement if that is ready but not yet committed."""
    run = RunDirectory(path)
    return _get_staged_run(run) if _get_ready_marker(run).exists() else run


def begin_replacement(run: RunDirectory) -> RunDirectory:
    """Returns an empty staging directory for the new run."""
    commit_or_discard_replacement(run)
    return _get_staged_run(run)


def finish_replacement(run: RunDirectory) -> None:
    write_atomically(_get_ready_marker(run), "")
    commit_or_discard_replacement(run)


def commit_or_discard_replacement(run: RunDirectory) -> None:
    """Commits a staged run that is ready, and deletes any other. The caller must hold the lock."""
    staged = _get_staged_run(run)
    if _get_ready_marker(run).exists():
        run.delete_contents()
        for file in (staged.config, staged.spec, *staged.list_log_files()):
            write_atomically(run.path / file.relative_to(staged.path), file.read_bytes())
        for source, target in zip(staged.weight_directories, run.weight_directories, strict=True):
            for step in checkpoints.list_checkpoint_steps(source):
                checkpoints.copy_checkpoint(source, target, step)
        _get_ready_marker(run).unlink()
    if staged.path.exists():
        require_lease(staged.path)
        staged.path.rmtree()


def _get_staged_run(run: RunDirectory) -> RunDirectory:
    return RunDirectory(run.path / ".replacement")


def _get_ready_marker(run: RunDirectory) -> epath.Path:
    return _get_staged_run(run).path / "ready"
