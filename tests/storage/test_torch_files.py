import contextlib
import io
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import ddpm_jax as ddpm
from ddpm_jax.interop.torch_state_dict import read_state_dict


def serialize_tensors(tensors, zipped):
    file = io.BytesIO()
    torch.save(tensors, file, _use_new_zipfile_serialization=zipped)
    return file.getvalue()


@pytest.mark.parametrize("zipped", [False, True])
def test_zip_and_legacy_formats_are_read(zipped):
    tensors = torch.nn.Linear(2, 3).half().state_dict()
    tensors |= {"view": torch.randn(4, 6)[1:].T, "count": torch.tensor(7)}
    expected = {name: tensor.numpy() for name, tensor in tensors.items()}
    np.testing.assert_equal(read_state_dict(serialize_tensors(tensors, zipped)), expected)


def test_pickled_code_is_rejected():
    with pytest.raises(ddpm.UserError, match=r"builtins\.print, which is not allowed"):
        read_state_dict(pickle.dumps(print))


def test_tensor_larger_than_storage_is_rejected():
    with pytest.raises(ddpm.UserError, match="larger than its data"):
        read_state_dict(serialize_tensors({"a": torch.ones(1).expand(10**6, 10**6)}, zipped=True))


@pytest.mark.parametrize("zipped", [False, True])
def test_corrupt_file_uses_bounded_memory(zipped):
    content, rng = (
        serialize_tensors(torch.nn.Linear(2, 3).state_dict(), zipped),
        np.random.default_rng(0),
    )
    tracemalloc.start()
    for _ in range(3000):
        corrupted = np.frombuffer(content, np.uint8).copy()
        corrupted[rng.integers(len(content), size=3)] = rng.integers(256, size=3)
        with contextlib.suppress(ddpm.UserError):
            read_state_dict(
                corrupted[: rng.choice([len(content), rng.integers(len(content))])].tobytes()
            )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22
