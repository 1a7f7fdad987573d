"""Reads the arrays of a `torch.save`d state dict, without PyTorch and without executing code.

The pickle is never passed to an unpickler. This module interprets a small set of opcodes, resolves
globals from an allowlist, and rejects an array that is larger than its stored bytes.
"""

import io
import math
import pickletools
import zipfile
import zlib
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ddpm_jax.errors import UserError, require

MAX_OPCODES = 2_000_000
_STORAGE_DTYPES = {
    "torch.DoubleStorage": np.dtype("<f8"),
    "torch.FloatStorage": np.dtype("<f4"),
    "torch.HalfStorage": np.dtype("<f2"),
    "torch.BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "torch.LongStorage": np.dtype("<i8"),
}
_CONSTRUCTORS: dict[str, Any] = {
    "collections.OrderedDict": dict,
    "torch._utils._rebuild_tensor_v2": lambda *fields: _Tensor(*fields[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"SHORT_BINSTRING", "BINSTRING"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class _Global(NamedTuple):
    text: str


class _Tensor(NamedTuple):
    storage: tuple[Any, ...]
    """The persistent ID: ("storage", storage class, key of its bytes, ...)."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_state_dict(content: bytes) -> dict[str, np.ndarray]:
    read = _read_zip if content.startswith(b"PK") else _read_stream
    try:
        tensors, storages = read(io.BytesIO(content))
        arrays = {name: _create_array(tensor, storages) for name, tensor in tensors.items()}
    except UserError:
        raise
    except (
        *(ValueError, TypeError, LookupError, AttributeError, OverflowError, EOFError, OSError),
        *(zipfile.BadZipFile, zlib.error, RuntimeError),
    ) as error:
        raise UserError(f"The file is not a PyTorch state dict ({error!s:.100}).") from None
    require(
        sum(array.nbytes for array in arrays.values()) <= 4 * len(content),
        f"The tensors need more than 4 times the file's size of {len(content)} bytes.",
    )
    return arrays


def _read_zip(file: io.BytesIO) -> tuple[Any, dict[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        unpacked_bytes = sum(entry.file_size for entry in archive.infolist())
        require(
            unpacked_bytes <= 4 * len(file.getbuffer()),
            f"The archive unpacks to {unpacked_bytes} bytes, more than 4 times its size.",
        )
        entries = {name.rpartition("/")[2]: archive.read(name) for name in archive.namelist()}
    return _interpret_pickle(io.BytesIO(entries["data.pkl"])), entries


def _read_stream(file: io.BytesIO) -> tuple[Any, dict[str, bytes]]:
    """Reads the format before PyTorch 1.6: five pickles, then length-prefixed storages."""
    *_, tensors, keys = (_interpret_pickle(file) for _ in range(5))
    sizes = {
        _check_key(tensor.storage[2]): _get_dtype(tensor).itemsize for tensor in tensors.values()
    }
    return tensors, {
        key: file.read(int.from_bytes(file.read(8), "little") * sizes[key])
        for key in map(_check_key, keys)
    }


def _interpret_pickle(file: io.BytesIO) -> Any:
    """Interprets the next pickle in `file`, and returns its value."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_items(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        items, stack[start:] = stack[start:], []
        return items

    for index, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        require(index < MAX_OPCODES, f"The pickle has more than {MAX_OPCODES:,} opcodes.")
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "BINPERSID":  # A persistent ID stays on the stack.
                pass
            case name if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if opcode.name == "EMPTY_DICT" else [])
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument or 0])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = pop_items(int(opcode.name[5:]) if opcode.name[5:] else None)
                stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                items = pop_items(1 if opcode.name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop_items(2 if opcode.name == "SETITEM" else None)
                stack[-1].update(zip(map(_check_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                text = ".".join(argument.split() if argument else pop_items(2))
                require(
                    text in _CONSTRUCTORS or text in _STORAGE_DTYPES,
                    f"The pickle references {text:.100}, which is not allowed.",
                )
                stack.append(_Global(text))
            case "REDUCE":
                function, arguments = pop_items(2)
                stack.append(_CONSTRUCTORS[function.text](*arguments[:8]))
            case "BUILD":  # A state dict's version metadata
                stack.pop()
            case _:
                raise ValueError(f"unsupported opcode {opcode.name}")
    return stack.pop()


def _check_key(key: Any) -> str:
    """Rejects a key that is not a string, because hashing it could take unbounded time."""
    require(isinstance(key, str), f"Keys must be strings, got {type(key).__name__}.")
    return str(key)


def _get_dtype(tensor: _Tensor) -> np.dtype:
    return _STORAGE_DTYPES[tensor.storage[1].text]


def _create_array(tensor: _Tensor, storages: dict[str, bytes]) -> np.ndarray:
    dtype, content = _get_dtype(tensor), storages[_check_key(tensor.storage[2])]
    values = (tensor.offset, *tensor.shape, *tensor.strides)
    require(
        len(tensor.shape) == len(tensor.strides) <= 8
        and all(type(value) is int and 0 <= value < 2**40 for value in values),
        "A tensor has an invalid shape, strides or offset.",
    )
    last_index = tensor.offset + sum(
        (n - 1) * s for n, s in zip(tensor.shape, tensor.strides, strict=True)
    )
    require(
        max(last_index + 1, math.prod(tensor.shape)) * dtype.itemsize <= len(content),
        f"A tensor of shape {tensor.shape} is larger than its data of {len(content)} bytes.",
    )
    strides = [dtype.itemsize * stride for stride in tensor.strides]
    return np.ndarray(tensor.shape, dtype, content, dtype.itemsize * tensor.offset, strides)
