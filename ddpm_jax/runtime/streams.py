"""Standard streams that tolerate a closed pipe or terminal, so that a command still finishes."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TextIO


class SafeStream:
    """A proxy that redirects its stream to the null device after a write raises `ignored_error`.

    `get_stream` is called on every use, because tests and notebooks replace the standard streams.
    """

    def __init__(self, get_stream: Callable[[], TextIO], ignored_error: type[OSError]) -> None:
        self._get_stream, self._ignored_error = get_stream, ignored_error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get_stream(), name)

    def write(self, text: str) -> int:
        stream = self._get_stream()
        try:
            stream.write(text)
            stream.flush()
        except self._ignored_error:  # Python would flush the buffer again at exit.
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return len(text)

    def flush(self) -> None:
        self.write("")
