"""Hugging Face Hub ids, `user/name` or `user/name@revision`, and downloads from them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ddpm_jax.errors import UserError

_REPOSITORY_PATTERN = r"(\w[\w.-]*)/\w[\w.-]*"


class HubId(NamedTuple):
    repository: str
    revision: str | None = None
    """A branch, tag or commit hash. None: the main branch."""

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository


def is_repository_id(name: str) -> bool:
    return bool(re.fullmatch(_REPOSITORY_PATTERN, name))


def parse_hub_id(name: str) -> HubId | None:
    """Returns None unless `name` has the form of a Hub id and cannot be a local path.

    A mistyped local path, such as runs/dgits, is therefore never sent to the Hub.
    """
    match = re.fullmatch(rf"({_REPOSITORY_PATTERN})(?:@(\w\S*))?", name)
    if not match or match[2] == "runs" or Path(match[2]).exists() or ".." in name:
        return None
    return HubId(match[1], match[3])


def download_files(hub_id: HubId, patterns: Sequence[str]) -> Path:
    """Downloads the files that match `patterns` to the Hub's cache, and returns their directory."""
    from huggingface_hub import errors, snapshot_download

    repository, revision = hub_id
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except errors.GatedRepoError:
        message = (
            f"The Hugging Face repository {repository} is gated. Request access at "
            f"https://huggingface.co/{repository}, then run `hf auth login` or set HF_TOKEN."
        )
    except errors.RepositoryNotFoundError:
        message = (
            f"{repository} is neither a local path nor a public Hugging Face repository. "
            "Check the spelling. For a private repository, run `hf auth login` or set HF_TOKEN."
        )
    except errors.RevisionNotFoundError:
        message = (
            f"The Hugging Face repository {repository} has no revision {revision or 'main'!r}. "
            f"Name a branch, tag or commit hash: {repository}@REVISION."
        )
    except (OSError, errors.HFValidationError) as error:
        reason = " ".join(str(error).split())
        message = f"{hub_id} could not be downloaded from Hugging Face: {reason:.300}"
    raise UserError(message)
