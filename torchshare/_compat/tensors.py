"""What the extension needs to know of torch's tensors. csrc/python/torch.cpp reads each of these names.

Two fields of torch's C++ objects are read directly, since asking torch for them costs as much as all the
rest of a small send. Each is found by its behaviour. If that fails, tensors take the reducers in Python.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import forward_ad

from . import probes
from .storages import swap

__all__ = ["Tensor", "forward_ad", "swap"]

from_dlpack = probes.find("torch._C", "_from_dlpack", torch.from_dlpack)
# Torch's own methods, which run no Python code. The import replaces some of those of the subclasses.
untyped_storage = Tensor.untyped_storage
data_ptr, nbytes, shared_by_torch = (
    getattr(UntypedStorage.__mro__[1], name) for name in ("data_ptr", "nbytes", "is_shared")
)

DTYPE_NAMES = {value: str(value)[6:] for value in vars(torch).values() if isinstance(value, torch.dtype)}
# For the name of a dtype: DLPack's code for its kind of number, and its width in bits.
DLPACK_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    **{"uint8": (1, 8), "bfloat16": (4, 16), "bool": (6, 8)},
}
_BY_ROW = Tensor.crow_indices, Tensor.col_indices, Tensor.values
_BY_COLUMN = Tensor.ccol_indices, Tensor.row_indices, Tensor.values
# For a sparse layout: its name, and then the methods that give its buffers.
SPARSE_LAYOUTS = {
    torch.sparse_coo: ("sparse_coo", getattr(Tensor, "_indices", None), getattr(Tensor, "_values", None)),
    torch.sparse_csr: ("sparse_csr", *_BY_ROW),
    torch.sparse_bsr: ("sparse_bsr", *_BY_ROW),
    torch.sparse_csc: ("sparse_csc", *_BY_COLUMN),
    torch.sparse_bsc: ("sparse_bsc", *_BY_COLUMN),
}

_COUNT_AFTER_VTABLE = 8
_SMALLEST_TENSOR_OBJECT = 200  # bytes


def references(obj: Tensor | UntypedStorage) -> int:
    """How many owners torch's C++ object has. The Python object is one of them."""
    return ctypes.c_uint32.from_address(obj._cdata + _COUNT_AFTER_VTABLE).value


def _sample(*, inference: bool = False) -> Tensor:
    with torch.inference_mode(inference):
        return torch.frombuffer(bytearray(8), dtype=torch.complex64)


def _find_count() -> int:
    tensor = _sample()
    storage = tensor.untyped_storage()
    alone = references(tensor), references(storage)
    view = tensor[:1]
    counts = alone, (references(tensor), references(storage)), view._base is tensor
    return _COUNT_AFTER_VTABLE if counts == ((1, 2), (2, 3), True) else -1


def _find_keys() -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Where a tensor has its dispatch keys, and which keys a plain dense or sparse CPU tensor has."""
    key: Any = torch._C.DispatchKey
    samples = [_sample(), _sample(inference=True), _sample().conj()]
    keys: Any = [torch._C._dispatch_keys(sample) for sample in samples]
    wanted = [each.raw_repr() for each in keys]
    # Making a sparse tensor would give the program torch's warnings, so those keys are derived.
    sparse = [
        each.remove(key.CPU).add(kind) for each in keys[:2] for kind in (key.SparseCPU, key.SparseCsrCPU)
    ]
    for offset in range(0, _SMALLEST_TENSOR_OBJECT, 8):
        if [ctypes.c_uint64.from_address(sample._cdata + offset).value for sample in samples] == wanted:
            return offset, tuple(wanted[:2]), tuple(each.raw_repr() for each in sparse)
    return -1, (), ()


def _probe(feature: str, find: Any, failed: Any) -> Any:
    try:
        found = find() if probes.works(feature) else failed
    except Exception:
        found = failed
    if found == failed and probes.works(feature):
        probes.report(feature, "torch's C++ objects are not as expected")
    return found


COUNT_AT: int = _probe("freeing moved buffers", _find_count, -1)
KEYS_AT, DENSE_KEYS, SPARSE_KEYS = _probe("native tensors", _find_keys, (-1, (), ()))
