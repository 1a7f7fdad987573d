"""`ddpm-jax`: dispatches to a command, and prints user errors without a traceback.

No module of this package imports JAX at module level, so that `--help` is fast.
"""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from absl.logging import get_absl_logger

from ddpm_jax.cli import cache, distill, edit, evaluate, export, plot, sample, train
from ddpm_jax.errors import UserError, require_choice
from ddpm_jax.runtime.progress import log_message
from ddpm_jax.runtime.streams import SafeStream
from ddpm_jax.runtime.trace_cache import enable_trace_cache

COMMANDS = {
    "train": train.main,
    "sample": sample.main,
    "distill": distill.main,
    "evaluate": evaluate.main,
    "interpolate": edit.run_interpolate,
    "inpaint": edit.run_inpaint,
    "redraw": edit.run_redraw,
    "invert": edit.run_invert,
    "plot": plot.main,
    "export": export.main,
    "cache": cache.main,
}
TRAINING_COMMANDS = ("train", "distill")
INTERRUPTED_EXIT_CODE = 130


def main(argv: Sequence[str] | None = None) -> None:
    # Any other failure, such as a full disk, loses results and must be reported.
    stdout = sys.stdout
    output: Any = stdout and SafeStream(lambda: stdout, BrokenPipeError)
    with contextlib.redirect_stdout(output):
        _run_command(*(sys.argv[1:] if argv is None else argv) or ["--help"])


def _run_command(name: str, *arguments: str) -> None:
    if name in ("-h", "--help"):
        lines = [f"  {name:<13}{command.__doc__}" for name, command in COMMANDS.items()]
        print("usage: ddpm-jax COMMAND [--help] ...\n", *lines, sep="\n")
        return
    if name not in TRAINING_COMMANDS:  # Only training preallocates GPU memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    _silence_libraries()
    if hasattr(sys.stdout, "reconfigure"):  # File names may be invalid UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        require_choice("command", name, COMMANDS)
        with enable_trace_cache():
            COMMANDS[name](list(arguments))
    except KeyboardInterrupt as interruption:
        log_message(str(interruption) or "Interrupted.")
        sys.exit(INTERRUPTED_EXIT_CODE)
    except Exception as error:
        if isinstance(error, MemoryError) or _is_out_of_device_memory(error):
            sys.exit(f"error: Out of memory. {_format_memory_hint(name)}")
        if isinstance(error, RuntimeError) and "Unable to initialize backend" in str(error):
            reason = str(error).splitlines()[0].partition(" (set JAX_PLATFORMS")[0]
            sys.exit(
                f"error: {reason:.300}\nIf another process holds the chips, as training does, put "
                "JAX_PLATFORMS=cpu before this command to run it on the CPU."
            )
        if isinstance(error, UserError | OSError):
            sys.exit(f"error: {error}")
        raise


def _silence_libraries() -> None:
    # Pillow raises above 179 million pixels, so its warning at half that size is redundant.
    warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    # When a read or write fails, Orbax raises, and also prints a traceback for every array.
    for logger in (get_absl_logger(), logging.getLogger("asyncio")):
        logger.setLevel("CRITICAL")
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    previous_hook = sys.unraisablehook
    sys.unraisablehook = lambda event: (
        "loop is closed" in str(event.exc_value) or previous_hook(event)
    )


def _is_out_of_device_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


def _format_memory_hint(command: str) -> str:
    if command in TRAINING_COMMANDS:
        import jax

        can_remat = command == "train" and jax.default_backend() != "cpu"
        remat = " or add --train.remat" if can_remat else ""
        return (
            f"Raise --train.accumulate{remat}, with no change to the result; "
            "or lower --train.batch-size or --data.image-size."
        )
    return f"Lower {'--batch-size' if command in ('sample', 'evaluate') else '--num'}."
