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
from torch import Tensor, UntypedStorage

from .._compat.torch_names import LAZY, DisableTorchFunctionSubclass
from .._pickling import Reduced
from .._pickling.message import Message, Route, Rules
from .._pickling.namespaces import has_name, lookup
from .._pickling.pickler import Pickler, dump
from .._pickling.script import MAIN
from .._reducers import storage as storages
from .._reducers import tensor as tensors

# The classes and functions of the script that the items refer to, by their module and their name. They travel
# with the frozen data, since a process that has not run the script cannot import them.
Definitions = dict[tuple[str, str], Any]

_NO_MODULE = ""  # Stands for the module of a definition that cannot be found under its own name.


class Frozen:
    """A frozen container. An item holds no shared memory, so inside one this is stored as plain data."""

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self


def _reduce_storage(storage: UntypedStorage) -> Reduced:
    if storage.device.type == "meta":
        return storages.make_unshared, (storage.nbytes(), "meta")
    copy = storage.cpu()
    if copy.nbytes() and not copy.data_ptr():
        raise pickle.PicklingError(
            "This tensor has a size but no memory behind it. Restore its storage first."
        )
    return make_private_storage, (_bytes_at(copy.data_ptr(), copy.nbytes()), _name_of(storage.device))


def make_private_storage(data: bytes, device: Any) -> UntypedStorage:
    storage = storages.make_copy(data)
    return storage if device is None else UntypedStorage(len(data), device=_device_of(device)).copy_(storage)


# An item refers to nothing that lives in a process, just as a message to another host does not.
ROUTE = Route(remote=True, copy_storage=_reduce_storage)


class _ItemRules(Rules):
    protocol = 5
    reducers = types.MappingProxyType({UntypedStorage: _reduce_storage})

    def __init__(self) -> None:
        self.definitions: Definitions = {}

    def override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType) and obj.__module__ in MAIN:
            return self._reduce_definition(obj)
        if isinstance(obj, Tensor) and type(obj) not in copyreg.dispatch_table:
            with DisableTorchFunctionSubclass():
                return _reduce_dense(obj) if _is_dense(obj) else NotImplemented
        return obj.__reduce__() if isinstance(obj, Frozen) else NotImplemented

    def _reduce_definition(self, obj: Any) -> Any:
        if has_name(obj):
            self.definitions[obj.__module__, obj.__qualname__] = obj
        elif "<" not in obj.__qualname__:
            # Pickle cannot find it by name, yet it is not a lambda or a local definition. So it has arrived
            # in this process by value, as in a joblib task.
            self.definitions[_NO_MODULE, str(id(obj))] = obj
            return find_definition, (_NO_MODULE, str(id(obj)))
        return NotImplemented


class Encoder:
    """Appends each item to a file, as a pickle of its own."""

    def __init__(self, file: io.BytesIO) -> None:
        self._file, self._rules = file, _ItemRules()
        self.definitions = self._rules.definitions
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._message = Message(ROUTE)
        self._message.rules = self._rules
        self._pickler = Pickler(self._file, self._message)
        self._fields = len(vars(self._message))

    def encode(self, item: object) -> None:
        dump(item, self._message, self._pickler, self._file)
        if len(vars(self._message)) != self._fields:  # A reducer has left notes about this item's objects.
            self._start_afresh()
        else:
            # The memo is replaced, not cleared. clear_memo() would keep its table at the size that the
            # largest item needed, and wipe that whole table after every item.
            self._pickler.memo = {}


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


def _is_dense(tensor: Tensor) -> bool:
    cls = type(tensor)
    if tensors.reduces_itself(cls) or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or isinstance(tensor, LAZY)
    return tensor.layout == torch.strided and not special


def _reduce_dense(tensor: Tensor) -> Any:
    """Stores the tensor's own elements, where a message has the whole storage even for one row of it."""
    if type(tensor) is Tensor and not (tensor.requires_grad or vars(tensor)):
        return _reduce_elements(tensor.resolve_conj().resolve_neg())  # the quick way
    make, (_, _, *identity), *state = tensors.reduce_with_state(tensor)
    raw = tensor.detach()
    torch._C._set_conj(raw, False)
    torch._C._set_neg(raw, False)
    return make, (*_reduce_elements(raw), *identity), *state


def _reduce_elements(tensor: Tensor) -> Reduced:
    copy = tensor.to("cpu", copy=True)
    data = _bytes_at(copy.data_ptr(), copy.nbytes)
    return make_private_tensor, (data, copy.dtype, tuple(copy.shape), copy.stride(), _name_of(tensor.device))


def make_private_tensor(
    data: bytes, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], device: Any
) -> Tensor:
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor if device is None else tensor.to(_device_of(device))


def _bytes_at(address: int, length: int) -> bytes:
    return bytes((ctypes.c_char * length).from_address(address))


def _name_of(device: torch.device) -> Any:
    """Names a device so that another process finds it. The CPU is None."""
    if device.type != "cuda":
        return None if device.type == "cpu" else str(device)
    from .._cuda import gpus

    return gpus.name_of(device.index)


def _device_of(name: Any) -> torch.device:
    if isinstance(name, str):
        return torch.device(name)
    from .._cuda import gpus

    return gpus.device_of(name)
