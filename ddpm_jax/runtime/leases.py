"""An expiring lock for outputs in a bucket, built on generation preconditions.

The holder rewrites the lock object periodically. A contender takes over only after it has seen
one generation for the whole duration, so the clocks of different machines are never compared.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from etils import epath

from ddpm_jax.errors import UserError
from ddpm_jax.runtime.paths import split_bucket_url
from ddpm_jax.runtime.progress import log_message

LEASE_SECONDS = 60.0
RENEWAL_SECONDS = 10.0
POLL_SECONDS = 1.0
REQUEST_TIMEOUT_SECONDS = 120.0

_held_leases: list["Lease"] = []


class LeaseLostError(UserError):
    """Another process has taken over the output, so this one must not write to it."""


class Lease:
    """A lease on the file or directory `output`, stored in the object `lock`."""

    def __init__(self, lock: epath.Path, output: epath.Path) -> None:
        self.output = output
        self._store, self._key = _open_store(lock)
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "id": uuid.uuid4().hex}
        self._value = json.dumps(holder | {"seconds": LEASE_SECONDS}).encode()
        self._renewed_at, self._is_lost = _read_clocks(), False
        self._mutex = threading.Lock()

    def acquire(self) -> bool:
        """Returns False if the holder is alive. Waits for the lease of a dead one to expire."""
        first = current = self._read_lock()
        if first.state == "value":
            seconds = _parse_duration(first.value)
            log_message(
                f"{self.output} is locked. Waiting up to {seconds:g} s for the lease to expire."
            )
            deadline = time.monotonic() + seconds
            while current.state == "value" and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                current = self._read_lock()
                if current.state == "value" and current.stamp.generation != first.stamp.generation:
                    return False
        self._renewed_at = _read_clocks()
        self._write_lock(self._value, current)
        # A write that is retried after a lost response fails its own precondition, so read back.
        return bool(self._read_lock().value == self._value)

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Renews the acquired lease in the background, and releases it on exit."""
        stopped = threading.Event()

        def renew_lease_periodically() -> None:
            while not stopped.wait(RENEWAL_SECONDS):
                with contextlib.suppress(
                    OSError
                ):  # `require_ownership` reports a persistent failure.
                    self._renew_lease()

        threading.Thread(target=renew_lease_periodically, name="lease", daemon=True).start()
        _held_leases.append(self)
        try:
            yield
        finally:
            _held_leases.remove(self)
            stopped.set()
            with contextlib.suppress(OSError):  # An unreleased lease expires.
                self._replace_lock_if_held(None)

    def require_ownership(self) -> None:
        """Raises `LeaseLostError`, or `OSError` if an overdue renewal fails."""
        ages = (now - then for now, then in zip(_read_clocks(), self._renewed_at, strict=True))
        if max(ages) > LEASE_SECONDS / 2:
            self._renew_lease()
        if self._is_lost:
            raise LeaseLostError(
                f"The lease on {self.output} was lost, so this job stops writing. Another job "
                f"takes over a lease that is not renewed for {LEASE_SECONDS:g} s."
            )

    def _renew_lease(self) -> None:
        with self._mutex:
            started_at = _read_clocks()
            if self._replace_lock_if_held(self._value):
                self._renewed_at = started_at
            else:
                self._is_lost = True

    def _replace_lock_if_held(self, value: bytes | None) -> bool:
        """Returns whether this process was the holder. A `value` of None deletes the object."""
        while (current := self._read_lock()).value == self._value:
            if self._write_lock(value, current):
                return True
        return False

    def _read_lock(self) -> Any:
        return self._wait_for_request(self._store.read(self._key))

    def _write_lock(self, value: bytes | None, expected: Any) -> bool:
        """Returns False if the object has changed since the read that returned `expected`."""
        write = self._store.write(self._key, value, if_equal=expected.stamp.generation)
        return bool(self._wait_for_request(write).generation)

    def _wait_for_request(self, request: Any) -> Any:
        try:
            return request.result(timeout=REQUEST_TIMEOUT_SECONDS)
        except (ValueError, TimeoutError) as error:  # TensorStore raises ValueError for I/O errors.
            request.cancel()
            raise OSError(f"The lease on {self.output} is not accessible: {error!r:.300}") from None


def require_lease(path: epath.Path) -> None:
    """Raises if `path` is in an output whose lease this process has lost. Call before a write."""
    for lease in tuple(_held_leases):
        if path.is_relative_to(lease.output):
            lease.require_ownership()


def _open_store(lock: epath.Path) -> tuple[Any, str]:
    """Returns the bucket as a TensorStore `KvStore`, and the key of `lock` in it."""
    import tensorstore

    bucket, key = split_bucket_url(lock)
    return tensorstore.KvStore.open({"driver": "gcs", "bucket": bucket}).result(), key


def _parse_duration(value: bytes) -> float:
    try:
        return float(json.loads(value)["seconds"])
    except (ValueError, KeyError):  # A run that is copied from a disk may have an empty lock file.
        return LEASE_SECONDS


def _read_clocks() -> tuple[float, float]:
    """The monotonic clock stops while a machine is suspended, and the wall clock can go back."""
    return time.monotonic(), time.time()
