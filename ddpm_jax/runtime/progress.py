"""Log messages and progress bars. Neither raises if stderr is a closed terminal or pipe."""

import logging
import sys
from typing import Any

from tqdm import tqdm

from ddpm_jax.runtime.streams import SafeStream

LOGGER_NAME = "ddpm_jax"
SECONDS_BETWEEN_LINES = 10

_STDERR: Any = SafeStream(lambda: sys.stderr, OSError)


class _LineProgressBar(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg != "" and self.n != self.initial and self.n != getattr(self, "last_n", None):
            self.last_n = self.n
            _STDERR.write(f"{self}\n")


def create_progress_bar(
    title: str, total: int, unit: str, initial: int = 0, show: bool = True
) -> Any:
    """Returns a tqdm bar on a terminal, and otherwise one that prints a line periodically.

    It is hidden if `show` is False or the package's log level is above INFO.
    """
    options: dict[str, Any] = {"desc": title, "total": total, "unit": unit, "initial": initial}
    show = show and _is_info_enabled()
    if sys.stderr.isatty() or not show:
        return tqdm(**options, dynamic_ncols=True, disable=not show, file=_STDERR)
    return _LineProgressBar(
        **options,
        bar_format="{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]",
        mininterval=SECONDS_BETWEEN_LINES,
        miniters=1,
        file=_NullStream(),
    )


def log_message(message: str) -> None:
    """Logs `message` at INFO level. Without a configured handler, writes it to stderr."""
    logger = logging.getLogger(LOGGER_NAME)
    text = message.encode(errors="backslashreplace").decode()
    path, line, function, _ = logger.findCaller(stacklevel=2)
    record = logger.makeRecord(LOGGER_NAME, logging.INFO, path, line, text, (), None, function)
    if not (_is_info_enabled() and logger.filter(record)):
        return
    handlers = _list_handlers(logger)
    if not handlers:
        tqdm.write(record.getMessage(), file=_STDERR)
    for handler in handlers:
        if handler.level <= logging.INFO:
            handler.handle(record)


def _is_info_enabled() -> bool:
    """Like `Logger.isEnabledFor(INFO)`, but the root's default level, WARNING, hides nothing."""
    logger = logging.getLogger(LOGGER_NAME)
    if logger.level == logging.NOTSET and logging.root.level == logging.WARNING:
        return not logger.disabled and logger.manager.disable < logging.INFO
    return logger.isEnabledFor(logging.INFO)


def _list_handlers(logger: logging.Logger) -> list[logging.Handler]:
    """Returns the handlers that the user has configured for `logger`'s INFO records.

    A root handler alone is not evidence of that, because absl, which Orbax uses, calls
    `logging.basicConfig()`. Plain propagation would then hide or duplicate every message.
    """
    uses_root = logging.root.level <= logging.INFO or (logger.level and not logger.handlers)
    return logger.handlers + (logging.root.handlers if logger.propagate and uses_root else [])


class _NullStream:
    """Discards the cursor movements that tqdm writes in addition to its bar."""

    def write(self, text: str) -> None:
        return

    def flush(self) -> None:
        return


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return "about a minute or less"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"
