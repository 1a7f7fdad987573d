"""Converts SIGINT, SIGTERM and SIGHUP into a request to stop at the same step on all hosts."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

from ddpm_jax.runtime.progress import log_message


@contextlib.contextmanager
def handle_stop_signals() -> Iterator[Callable[[int], bool]]:
    """Yields `should_stop(step)`, which every host must call at every step."""
    is_multi_host = jax.process_count() > 1
    is_requested = is_acknowledged = False

    def request_stop(signal_number: int, frame: object) -> None:
        nonlocal is_requested
        is_requested = True

    def should_stop(step: int) -> bool:
        nonlocal is_acknowledged
        if is_requested and not is_acknowledged:
            is_acknowledged = True
            signal.signal(signal.SIGINT, signal.default_int_handler)
            log_message("Saving, then stopping. Ctrl-C again stops without saving.")
            if is_multi_host:
                os.kill(os.getpid(), signal.SIGTERM)
        return (
            multihost_utils.reached_preemption_sync_point(step)
            if is_multi_host
            else is_acknowledged
        )

    signal_numbers = [signal.SIGINT]
    if not is_multi_host:  # Otherwise jax.distributed handles it and notifies all hosts.
        signal_numbers.append(signal.SIGTERM)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal_numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal_numbers:
                stack.callback(
                    signal.signal, signal_number, signal.signal(signal_number, request_stop)
                )
        yield should_stop
