"""How one item of frozen data becomes bytes, and how those become a private copy of it again."""

import copyreg
import ctypes
import functools
import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._reducers.plain import lookup

# The classes and functions of the script that the items name, by their module and their name.
Definitions = dict[tuple[str, str], Any]

_SCRIPT = ("__main__", "__mp_main__")


class Encoder(pickle.Pickler):
    """Writes each item as a pickle of its own."""

    def __init__(self, file: io.BytesIO) -> None:
        self.dispatch_table = {**copyreg.dispatch_table, Tensor: _reduce_tensor}
        self.definitions: Definitions = {}
        super().__init__(file, 5)

    def encode(self, item: object) -> None:
        self.dump(item)
        self.memo = {}  # clear_memo() would keep the size of the largest item's table, and wipe all of it

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType) and obj.__module__ in _SCRIPT:
            self.definitions[obj.__module__, obj.__qualname__] = obj
        return NotImplemented


def decoder(definitions: Definitions) -> Callable[[memoryview], Any]:
    """The function that loads an item here. A process that has not run the script cannot find its names."""
    if all(lookup(*name) is definition for name, definition in definitions.items()):
        return pickle.loads
    return functools.partial(_decode_with, definitions)


def _decode_with(definitions: Definitions, data: memoryview) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.definitions = definitions
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    definitions: Definitions

    def find_class(self, module: str, name: str) -> Any:
        found = self.definitions.get((module, name))
        return super().find_class(module, name) if found is None else found


def _reduce_tensor(tensor: Tensor) -> Any:
    """Torch's own pickle is slow to load, and holds the whole storage even for one row of it."""
    special = tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided or not tensor.is_cpu
    if special or tensor.__dict__ or tensor._backward_hooks:
        return tensor.__reduce_ex__(5)
    copy = tensor.detach().resolve_conj().resolve_neg().clone()
    data = bytes((ctypes.c_char * copy.nbytes).from_address(copy.data_ptr()))
    return make_tensor, (data, copy.dtype, tuple(copy.shape), copy.stride(), tensor.requires_grad)


def make_tensor(
    data: bytes, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], requires_grad: bool
) -> Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu", requires_grad=requires_grad)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor
