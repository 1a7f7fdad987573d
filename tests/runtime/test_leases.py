"""Leases on TensorStore's in-memory store. test_bucket.py runs them against the emulator."""

import time

import numpy as np
import pytest
import tensorstore
from etils import epath
from helpers import snapshot_files

from ddpm_jax.runtime import leases
from ddpm_jax.runtime.leases import Lease, LeaseLostError
from ddpm_jax.storage import checkpoints

PARTS = {"ema": {"kernel": np.ones(2)}}


@pytest.fixture(autouse=True)
def store(monkeypatch):
    store = tensorstore.KvStore.open("memory://").result()
    monkeypatch.setattr(leases, "_open_store", lambda lock: (store, lock.name))
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.1)
    monkeypatch.setattr(leases, "POLL_SECONDS", 0.01)
    return store


@pytest.fixture
def create_lease(tmp_path):
    return lambda: Lease(epath.Path(tmp_path / ".lock"), epath.Path(tmp_path))


def test_renewed_lease_is_not_acquired(create_lease, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 5)
    monkeypatch.setattr(leases, "RENEWAL_SECONDS", 0.02)
    holder = create_lease()
    assert holder.acquire()
    with holder.hold():
        assert not create_lease().acquire()
        holder.require_ownership()


def test_abandoned_lease_is_acquired_after_its_holders_duration(create_lease, monkeypatch):
    assert create_lease().acquire()
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0)
    start_time = time.monotonic()
    assert create_lease().acquire()
    assert time.monotonic() - start_time >= 0.1


def test_release_deletes_lock_object(create_lease, store):
    holder = create_lease()
    holder.acquire()
    with holder.hold():
        assert ".lock" in store
    assert ".lock" not in store


def test_empty_lock_file_expires(create_lease, store):
    store[".lock"] = b""
    assert create_lease().acquire()


def test_contender_with_stale_read_does_not_acquire(create_lease, monkeypatch):
    winner, loser = create_lease(), create_lease()
    write = loser._write_lock
    monkeypatch.setattr(
        loser, "_write_lock", lambda *arguments: winner.acquire() and write(*arguments)
    )
    assert not loser.acquire()
    winner.require_ownership()


def test_overdue_lease_is_kept_if_no_job_took_it(create_lease, store):
    holder = create_lease()
    holder.acquire()
    generation = store.read(".lock").result().stamp.generation
    time.sleep(0.1)
    holder.require_ownership()
    assert store.read(".lock").result().stamp.generation != generation


def test_previous_holder_does_not_release_new_lease(create_lease, store):
    holder = create_lease()
    holder.acquire()
    with holder.hold():
        assert create_lease().acquire()
    assert ".lock" in store


@pytest.mark.parametrize(
    "modify",
    [
        lambda directory: checkpoints.write_checkpoint(directory, 1, PARTS),
        lambda directory: checkpoints.prune_checkpoints(directory, []),
        lambda directory: checkpoints.copy_checkpoint(directory, directory / "copy", 1),
    ],
    ids=["write", "delete", "copy"],
)
def test_checkpoints_are_unchanged_after_takeover(modify, create_lease, tmp_path):
    checkpoints.write_checkpoint(epath.Path(tmp_path), 1, PARTS)
    before, holder = snapshot_files(tmp_path), create_lease()
    holder.acquire()
    with holder.hold(), pytest.raises(LeaseLostError):
        create_lease().acquire()
        modify(epath.Path(tmp_path))
    assert snapshot_files(tmp_path) == before
