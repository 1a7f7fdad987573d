import errno

import chex
import numpy as np
import pytest
from etils import epath
from helpers import make_normal_array

import ddpm_jax as ddpm
from ddpm_jax.storage import checkpoints
from ddpm_jax.storage.checkpoints import CorruptCheckpointError, read_checkpoint, write_checkpoint

# After one read fails, Orbax closes its event loop while the others are still pending.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

PARTS = {
    "ema": {"layer/kernel": make_normal_array(40, 40)},
    "optimizer": {"0": make_normal_array(40, 40, seed=1), "1": np.array(3)},
}


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "RETRY_DELAYS_SECONDS", (0,))
    write_checkpoint(epath.Path(tmp_path), 1, PARTS)
    return epath.Path(tmp_path)


@pytest.mark.parametrize("name", ["a[1]", "100%41 ?#", "한글", "a/../b"])
def test_checkpoint_round_trips_with_special_characters_in_path(name, tmp_path):
    directory = epath.Path(tmp_path / name)
    write_checkpoint(directory, 1, PARTS)
    chex.assert_trees_all_equal(read_checkpoint(directory, 1), PARTS, strict=True)


def test_partial_read_ignores_corruption_in_other_items(directory, tmp_path):
    stored = PARTS["optimizer"]["0"].tobytes()
    for file in tmp_path.rglob("d/*"):
        file.write_bytes(file.read_bytes().replace(stored, bytes(len(stored))))
    chex.assert_trees_all_equal(read_checkpoint(directory, 1, ["ema"]), {"ema": PARTS["ema"]})
    with pytest.raises(CorruptCheckpointError, match="checksum"):
        read_checkpoint(directory, 1)


def test_missing_item_raises_corruption_error(directory):
    with pytest.raises(CorruptCheckpointError):
        read_checkpoint(directory, 1, ["params"])


@pytest.mark.parametrize("pattern", ["_CHECKPOINT_METADATA", "_METADATA", "*.ocdbt", "*/d/*"])
@pytest.mark.parametrize("is_deleted", [True, False])
def test_deleted_or_truncated_file_raises_corruption_error(
    pattern, is_deleted, directory, tmp_path
):
    for file in (tmp_path / "1").glob(pattern):
        if is_deleted:
            file.unlink()
        else:
            file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(CorruptCheckpointError):
        read_checkpoint(directory, 1)


@pytest.mark.parametrize("name", ["_CHECKPOINT_METADATA", "_METADATA"])
def test_unreadable_metadata_is_not_reported_as_corruption(name, directory):
    (directory / "1" / name).unlink()
    (directory / "1" / name).mkdir()  # Unlike a file mode, this also stops root.
    with pytest.raises(ddpm.UserError, match="cannot be read just now"):
        read_checkpoint(directory, 1)


def test_read_error_that_orbax_suppresses_is_retried(directory, monkeypatch):
    read_text, errors = type(directory).read_text, [OSError(errno.EIO, "I/O error")]

    def fail_once(path, *arguments, **options):
        if errors and path.name == "_CHECKPOINT_METADATA":
            raise errors.pop()
        return read_text(path, *arguments, **options)

    monkeypatch.setattr(type(directory), "read_text", fail_once)
    chex.assert_trees_all_equal(read_checkpoint(directory, 1), PARTS)
    assert not errors
