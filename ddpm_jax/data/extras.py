"""Imports the libraries that only some formats need."""

import importlib
from typing import Any

from ddpm_jax.errors import UserError


def import_extra(module: str, extra: str, source: object) -> Any:
    """Returns `module`, or raises a `UserError` that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise UserError(
            f"Reading {source} needs {module}, which the extra ddpm-jax[{extra}] includes. Install "
            f"it with: pip install {module}"
        ) from None
