"""`ddpm-jax train`."""

import argparse
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Annotated, NamedTuple

import tyro

from ddpm_jax.cli.hints import format_sample_hint
from ddpm_jax.cli.parsing import parse_arguments
from ddpm_jax.config.loading import list_presets, load_config, merge_explicit_keys, override_config
from ddpm_jax.config.policy import POLICIES
from ddpm_jax.config.preset_selection import (
    clear_preset_shape,
    reject_inherited_overrides,
    select_preset,
)
from ddpm_jax.config.schema import Config, Provenance, flatten_config, list_sections
from ddpm_jax.data.config import DataConfig
from ddpm_jax.data.source_uri import get_source_path
from ddpm_jax.errors import UserError
from ddpm_jax.interop.hub import parse_hub_id
from ddpm_jax.runtime.distributed import Cluster, is_main_process
from ddpm_jax.runtime.jax_setup import start_jax
from ddpm_jax.runtime.paths import as_path, detect_directory_type


@dataclass(frozen=True)
class _FlagConfig(Config):
    """The settings of the training run."""

    provenance: tyro.conf.Suppress[Provenance] = field(default=Provenance(), init=False)


class _FlagDefaults(NamedTuple):
    config: str
    workdir: str
    settings: Config


@dataclass(frozen=True, kw_only=True)
class Options:
    """Trains a model, or resumes training. The defaults shown are those of the selected --config.

    `photos` and `small_images` derive theirs from the data and the hardware: see --dry-run.
    """

    config: Annotated[
        str, tyro.conf.arg(help=f"A TOML file, or a preset: {', '.join(list_presets())}.")
    ]
    workdir: str
    """The run directory for checkpoints and logs, local or gs://."""
    dry_run: bool = False
    """Print the resolved config, parameter count, FLOPs and memory use, without training."""
    allow_changes: bool = False
    """Resume even if the data, the seed or the optimizer's hyperparameters have changed."""
    overwrite: bool = False
    """Restart from step 0. The run in --workdir is deleted once the new run has a checkpoint."""
    settings: Annotated[_FlagConfig, tyro.conf.arg(name="")]
    cluster: Cluster = field(default_factory=Cluster)


def main(arguments: Sequence[str]) -> None:
    """Train a model, or resume training."""
    start_time = time.monotonic()
    name, workdir, base = _get_flag_defaults(arguments)
    sections = {section.name: getattr(base, section.name) for section in list_sections()}
    defaults = Options(config=name, workdir=workdir, settings=_FlagConfig(base.seed, **sections))
    options: Options = parse_arguments("train", Options, arguments, default=defaults)
    explicit_keys = merge_explicit_keys(base.given, _find_explicit_keys(arguments))
    config = override_config(base, flatten_config(options.settings), explicit_keys)
    reject_inherited_overrides(base, config)
    start_jax(options.cluster, join_hosts=not options.dry_run)
    if options.dry_run:
        from ddpm_jax.training.setup.dry_run import format_dry_run

        print(format_dry_run(config))
        return
    from ddpm_jax.storage.run_directory import RunDirectory
    from ddpm_jax.training.loop import run_session
    from ddpm_jax.training.setup.builders import ComponentOverrides
    from ddpm_jax.training.setup.session import open_run

    run, flags = RunDirectory(options.workdir), (options.allow_changes, options.overwrite)
    with open_run(config, run, ComponentOverrides(), *flags, start_time) as session:
        run_session(session)
    if is_main_process():
        print(format_sample_hint(options.workdir, session.config.data))


def _get_flag_defaults(arguments: Sequence[str]) -> _FlagDefaults:
    """Returns the defaults of all flags, by parsing the few flags that those depend on."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="?")
    parser.add_argument("--data.source", dest="source", nargs="?")
    parser.add_argument("--train.init-from", "--train.init_from", dest="parent", nargs="?")
    parser.add_argument("--model.widths", dest="widths", nargs="*")
    parser.add_argument("--data.file-type", "--data.file_type", dest="file_type", nargs="?")
    parser.add_argument("--data.split", dest="split", nargs="?")
    flags, _ = parser.parse_known_args(arguments)
    data = DataConfig(
        flags.source or "digits", split=flags.split or "train", file_type=flags.file_type
    )
    name = flags.config or select_preset(data)
    config, path = load_config(name), as_path(name)
    if flags.widths and all(map(str.isdecimal, flags.widths)) and not flags.parent:
        with contextlib.suppress(UserError):  # The remaining flags may make the config valid.
            widths = {"model.widths": list(map(int, flags.widths))}
            config = override_config(config, widths, config.given | widths.keys())
    has_new_source = flags.source not in (None, config.data.source)
    has_new_parent = flags.parent not in (None, config.train.init_from)
    is_run_config = path.name == "config.toml" and detect_directory_type(path.parent) == "run"
    if is_run_config and not has_new_parent:
        return _FlagDefaults(name, name.removesuffix("config.toml") or ".", config)

    workdir = f"runs/{_get_stem(name)}"
    workdir += f"-{_get_stem(flags.source)}" if has_new_source else ""
    workdir += f"-from-{_format_model_name(flags.parent)}" if has_new_parent else ""
    config = clear_preset_shape(config, data if has_new_source else None, has_new_parent)
    return _FlagDefaults(name, workdir, config)


def _get_stem(name: str) -> str:
    return PurePath(get_source_path(name) or name.removeprefix("tfds:")).stem or "here"


def _format_model_name(model: str) -> str:
    """Returns a short name that includes any Hub revision, so each gets a separate workdir."""
    hub_id = parse_hub_id(model)
    if hub_id and hub_id.revision:
        return f"{_get_stem(hub_id.repository)}@{hub_id.revision.replace('/', '-')}"
    return _get_stem(model)


def _find_explicit_keys(arguments: Sequence[str]) -> set[str]:
    """Returns the dotted names of the settings that have a flag in `arguments`."""
    flags = (argument.partition("=")[0] for argument in arguments if argument.startswith("--"))
    return {flag[2:].replace("-", "_").replace(".no_", ".") for flag in flags} & POLICIES.keys()
