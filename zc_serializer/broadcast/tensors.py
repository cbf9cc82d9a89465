"""Pickles a torch tensor's storage as a buffer that can be mapped. torch's own hook copies it.

Everything else about a tensor is left to torch's hooks. Importing this does not import torch.
"""

import ctypes
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def storage_class() -> type | None:
    """What tensors wrap their storage in for pickle, if the job has imported torch."""
    return getattr(sys.modules.get("torch.storage"), "TypedStorage", None)


def weights_only(is_mapped: Callable[[int], bool]) -> dict[type, Callable[[Any], Any]]:
    """A dispatch table that offers only the storages of Parameters, if the job has imported torch.

    A mapped storage cannot grow, and a task may well resize any other tensor of its closure.
    """
    if not (storages := storage_class()):
        return {}
    weights: set[int] = set()

    def parameter(value: Any) -> Any:
        with suppress(RuntimeError, AttributeError):  # it is sparse, or torch is before 2.0
            weights.add(value.untyped_storage().data_ptr())
        return value.__reduce_ex__(5)

    def storage(value: Any) -> Any:
        untyped = getattr(value, "_untyped_storage", None)
        is_weight = untyped is not None and untyped.data_ptr() in weights
        return reduce_storage(lambda size: is_weight and is_mapped(size), value)

    return {sys.modules["torch"].nn.Parameter: parameter, storages: storage}


def reduce_storage(is_mapped: Callable[[int], bool], storage: Any) -> Any:
    """`is_mapped` takes a size in bytes."""
    untyped = getattr(storage, "_untyped_storage", None)  # from torch 2.0
    if untyped is None or untyped.device.type != "cpu" or not is_mapped(untyped.nbytes()):
        return storage.__reduce_ex__(5)
    # Tensor.numpy() would need NumPy, and would stop the driver's tensor from being resized.
    memory: Any = (ctypes.c_ubyte * untyped.nbytes()).from_address(untyped.data_ptr())
    memory.owner = untyped
    return _storage, (pickle.PickleBuffer(memory), storage.dtype)


def _storage(buffer: memoryview | bytearray, dtype: Any) -> Any:
    torch = sys.modules["torch"]  # `dtype` has imported it
    untyped = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    if not isinstance(buffer, memoryview):  # not mapped, so it may as well be torch's own memory
        untyped = untyped.clone()
    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
