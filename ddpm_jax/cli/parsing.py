"""Parses command-line arguments into a dataclass, with one-line error messages."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tyro
from tyro import _errors as events  # Not yet public, so pyproject.toml pins tyro.

from ddpm_jax.errors import UserError, format_list, require


def parse_arguments(command: str, options: Any, arguments: Sequence[str], **settings: Any) -> Any:
    def raise_user_error(event: events.ParseErrorEvent) -> None:
        if message := _format_parse_error(event, list(_iterate_flags(options))):
            raise UserError(message)

    with events.on_parse_error(raise_user_error):
        return tyro.cli(options, prog=f"ddpm-jax {command}", args=arguments, **settings)


def reject_unused_options(options: Any, names: Iterable[str], reason: str) -> None:
    """Raises `UserError` if any of the options in `names` differs from its default."""
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    for name in names:
        require(
            getattr(options, name) == defaults[name],
            f"--{name.replace('_', '-')} has no effect {reason}. Remove it.",
        )


def _format_parse_error(event: events.ParseErrorEvent, flags: list[str]) -> str | None:
    """Returns a one-line message, or None to let tyro report the error."""
    match event:
        case (
            events.UnrecognizedArgs(tokens=[token, *_])
            | events.MissingArgs(unrecognized_tokens=[token, *_])
        ):
            unknown_flag = token.partition("=")[0]
            matches = [flag for flag in flags if flag.endswith("." + unknown_flag.lstrip("-"))]
            matches = matches or difflib.get_close_matches(unknown_flag, flags, n=1)
            hint = (
                f"did you mean {' or '.join(matches)}?" if matches else f"see {event.prog} --help."
            )
            return f"Unknown argument {token}: {hint}"
        case events.MissingArgs():
            names = [_get_argument_name(missing.arg) for missing in event.missing_arguments]
            return f"Give {format_list(names)}."
        case events.MissingSubcommand():
            return (
                f"{event.prog} takes one of: {', '.join(event.subcommand_spec.parser_from_name)}."
            )
        case events.InvalidChoice():
            choices = format_list(sorted(event.choices), 12)
            return f"{_get_argument_name(event.argument)} is {event.value!r}: use one of {choices}."
        case events.BadValue():
            quantifier = "no" if event.reason == "fixed" else "a"
            return f"{_get_argument_name(event.argument)} needs {quantifier} value."
        case events.InstantiationFailure():
            message = " ".join(event.message.split())
            return f"{_get_argument_name(event.argument)}: {message}" if event.argument else message
    return None


def _get_argument_name(argument: Any) -> str:
    return str(
        argument.field.extern_name.upper()
        if argument.is_positional()
        else argument.lowered.name_or_flags[-1]
    )


def _iterate_flags(options: Any, prefix: str = "") -> Iterator[str]:
    """Yields all flags. A nested dataclass adds a dotted prefix, unless its field is `settings`."""
    for field in dataclasses.fields(options) if dataclasses.is_dataclass(options) else ():
        field_type, name = (
            getattr(field.type, "__origin__", field.type),
            field.name.replace("_", "-"),
        )
        if dataclasses.is_dataclass(field_type):
            yield from _iterate_flags(
                field_type, prefix if name == "settings" else f"{prefix}{name}."
            )
        elif field.init:
            yield f"--{prefix}{name}"
