"""Validates a mapping as a typed dataclass, with one-line error messages."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pydantic

from ddpm_jax.errors import UserError, require_choice


def parse_dataclass[T](dataclass_type: type[T], values: Mapping[str, Any]) -> T:
    untyped_class: Any = dataclass_type
    for name in values:
        require_choice("setting", name, [field.name for field in dataclasses.fields(untyped_class)])
    try:
        return pydantic.TypeAdapter(dataclass_type).validate_python(values)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        if isinstance(cause := first_error.get("ctx", {}).get("error"), UserError):
            raise cause from None
        name = ".".join(map(str, first_error["loc"][:2]))
        raise UserError(f"{name} is {first_error['input']!r:.80}. {first_error['msg']}.") from None
