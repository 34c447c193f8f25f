"""How one item of frozen data is turned into bytes, and how the bytes are loaded as a private copy."""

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

from .._compat.torch_names import LAZY, DisableTorchFunctionSubclass
from .._reducers import Reduced, attributes
from .._reducers import tensor as tensors
from .._reducers.plain import has_name, lookup

# The classes and functions of the script that the items refer to, by their module and their name. They travel
# with the frozen data, since a process that has not run the script cannot import them.
Definitions = dict[tuple[str, str], Any]

_SCRIPT = ("__main__", "__mp_main__")
_NO_MODULE = ""  # Stands for the module of a definition that cannot be found under its own name.


class Encoder(pickle.Pickler):
    """Writes each item as a pickle of its own."""

    def __init__(self, file: io.BytesIO) -> None:
        self.definitions: Definitions = {}
        super().__init__(file, 5)

    def encode(self, item: object) -> None:
        self.dump(item)
        # The memo is replaced, not cleared. clear_memo() would keep its table at the size that the largest
        # item needed, and wipe that whole table after every item.
        self.memo = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType) and obj.__module__ in _SCRIPT:
            return self._reduce_definition(obj)
        if isinstance(obj, Tensor) and type(obj) not in copyreg.dispatch_table:
            with DisableTorchFunctionSubclass():
                return _reduce_tensor(obj)
        return NotImplemented

    def _reduce_definition(self, obj: Any) -> Any:
        if has_name(obj):
            self.definitions[obj.__module__, obj.__qualname__] = obj
        elif "<" not in obj.__qualname__:
            # Pickle cannot find it by name, yet it is not a lambda or a local definition. So it has arrived
            # in this process by value, as in a joblib task.
            self.definitions[_NO_MODULE, str(id(obj))] = obj
            return find_definition, (_NO_MODULE, str(id(obj)))
        return NotImplemented


def find_definition(module: str, name: str) -> Any:
    """A placeholder that an item's pickle names. `_Unpickler` replaces it by a look-up in `definitions`."""
    raise pickle.UnpicklingError("This item can be loaded only by the frozen data that it belongs to.")


def decoder(definitions: Definitions) -> Callable[[memoryview], Any]:
    """Returns the function that loads an item: `pickle.loads`, if that would find all the definitions."""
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
        if (module, name) == (__name__, find_definition.__name__):
            definitions = self.definitions
            return lambda *key: definitions[key]
        found = self.definitions.get((module, name))
        return super().find_class(module, name) if found is None else found


def _reduce_tensor(tensor: Tensor) -> Any:
    """Reduce a dense CPU tensor to the bytes of its own elements. Other kinds are left to pickle.

    Torch's own pickle is slow to load, and holds the whole storage even if the tensor is one row of it.
    """
    tensors.refuse_non_leaf(tensor)
    cls = type(tensor)
    if tensors.reduces_itself(cls) or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return NotImplemented
    special = tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided or not tensor.is_cpu
    if special or tensor._backward_hooks or isinstance(tensor, LAZY):
        return NotImplemented
    state = tensor.__getstate__()
    if cls is Tensor and not state:
        return _reduce_data(tensor, tensor.requires_grad)
    arguments = *_reduce_data(tensor, False), cls, tensor.requires_grad, False, False, ()
    return tensors.make_tensor, arguments, state, None, None, attributes.set_state


def _reduce_data(tensor: Tensor, requires_grad: bool) -> Reduced:
    copy = tensor.detach().resolve_conj().resolve_neg().clone()
    data = bytes((ctypes.c_char * copy.nbytes).from_address(copy.data_ptr()))
    return make_private_tensor, (data, copy.dtype, tuple(copy.shape), copy.stride(), requires_grad)


def make_private_tensor(
    data: bytes, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], requires_grad: bool
) -> Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu", requires_grad=requires_grad)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor
