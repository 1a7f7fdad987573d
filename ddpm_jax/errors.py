"""`UserError`, and the argument checks that raise it."""

import difflib
from collections.abc import Iterable
from numbers import Integral


class UserError(ValueError):
    """Invalid input. Commands print the message without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raises `UserError` unless `value` is in `choices`, and suggests the closest match."""
    choices = list(choices)
    if value not in choices:
        nearest = difflib.get_close_matches(str(value), choices, n=1)
        hint = (
            f"did you mean {nearest[0]!r}?"
            if nearest
            else f"use one of {format_list(choices, 12)}."
        )
        raise UserError(f"Unknown {name} {value!r}: {hint}")


def require_count(name: str, value: int, max_count: int) -> None:
    require(
        isinstance(value, Integral) and 1 <= value <= max_count,
        f"{name} is {value}, but must be an integer from 1 to {max_count:,}.",
    )


def require_seed(seed: int) -> None:
    require(0 <= seed < 2**32, f"seed is {seed}, but must be from 0 to 2³² − 1.")


def format_list(items: Iterable[object], max_count: int = 3) -> str:
    """Returns the first `max_count` items, comma-separated, and the count of the others."""
    names = [f"{item!s:.200}" for item in items]
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_shape(shape: Iterable[object]) -> str:
    """Formats (32, 48) as 32×48."""
    return "×".join(map(str, shape))
