"""The command suggested at the end of a run. It runs as printed, in a POSIX shell."""

import os
import shlex
import shutil
import sys
import sysconfig

from ddpm_jax.data.config import DataConfig


def format_sample_hint(workdir: str, data: DataConfig) -> str:
    """Returns the closing line of a run in `workdir` that was trained on `data`."""
    arguments = [*_find_program(), "sample", _escape_leading_dash(workdir)]
    # `sample` downscales full-size images itself.
    condition = data.source if data.downscale else data.condition
    if condition:
        arguments += ["--condition", _escape_leading_dash(condition)]
        arguments += ["--vector", _escape_leading_dash(data.vector)] if data.vector else []
        if data.tfds_dir:  # `sample` has no flag for it.
            arguments = ["env", f"TFDS_DATA_DIR={os.path.expanduser(data.tfds_dir)}", *arguments]
    return f"Done. To sample from it: {shlex.join(arguments)}"


def _find_program() -> list[str]:
    """Returns the command that starts the CLI, even if its virtual environment is not activated."""
    if shutil.which("ddpm-jax"):
        return ["ddpm-jax"]
    script = shutil.which("ddpm-jax", path=sysconfig.get_path("scripts"))
    return [script] if script else [sys.executable, "-m", "ddpm_jax"]


def _escape_leading_dash(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
