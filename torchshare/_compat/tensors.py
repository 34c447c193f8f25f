"""What the extension needs to know of torch's tensors. csrc/python/torch.cpp reads each of these names.

Some fields of torch's C++ objects are read directly, since asking torch for them costs as much as all the
rest of a small send. They are never written. Each is found by comparing samples with what torch says about
them. If that fails, tensors take the reducers in Python.
"""

import ctypes
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import forward_ad

from .._system import interrupts
from .._system.extension import native
from . import probes
from .storages import revive, swap

__all__ = ["Tensor", "forward_ad", "revive", "swap"]

from_dlpack = probes.find("torch._C", "_from_dlpack", torch.from_dlpack)
# Torch's own methods, which run no Python code. The import replaces some of those of the subclasses.
untyped_storage = Tensor.untyped_storage
data_ptr, nbytes, shared_by_torch, resizable = (
    getattr(UntypedStorage.__mro__[1], name) for name in ("data_ptr", "nbytes", "is_shared", "resizable")
)

DTYPE_NAMES = {value: str(value)[6:] for value in vars(torch).values() if isinstance(value, torch.dtype)}
# For a dtype: DLPack's code for its kind of number, and its width in bits.
DLPACK_TYPES = {
    dtype: (code, 8 * dtype.itemsize)
    for code, dtypes in {
        0: (torch.int8, torch.int16, torch.int32, torch.int64),
        1: (torch.uint8,),
        2: (torch.float16, torch.float32, torch.float64),
        4: (torch.bfloat16,),
        5: (torch.complex64, torch.complex128),
        6: (torch.bool,),
    }.items()
    for dtype in dtypes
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
_INLINE_DIMENSIONS = 5
_LAST_FIELD = 192  # A search ends here, which is near the end of a tensor's C++ object.


def references(obj: Tensor | UntypedStorage) -> int:
    """How many owners torch's C++ object has. The Python object is one of them."""
    return ctypes.c_uint32.from_address(obj._cdata + _COUNT_AFTER_VTABLE).value


def _sample(*, inference: bool = False) -> Tensor:
    with torch.inference_mode(inference):
        return torch.frombuffer(bytearray(8 * 64), dtype=torch.complex64)


def _find_count() -> int:
    tensor = _sample()
    storage = tensor.untyped_storage()
    alone = references(tensor), references(storage)
    view = tensor[:1]
    counts = alone, (references(tensor), references(storage)), view._base is tensor
    return _COUNT_AFTER_VTABLE if counts == ((1, 2), (2, 3), True) else -1


class Offsets(NamedTuple):
    """Where the extension finds each field."""

    tensor: int  # In a Python tensor: the address of its C++ object.
    storage: int  # The same in a Python storage.
    data: int  # In a storage's C++ object: the address of its memory. The rest are in a tensor's.
    keys: int
    autograd: int  # The address of its autograd state, which is 0 until the tensor has any.
    dimensions: int  # Their number. The sizes follow it, and then the strides.
    offset: int


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _where(expected: Iterable[tuple[int, int]], end: int = _LAST_FIELD) -> int:
    """The first offset from each of the addresses at which its value stands."""
    pairs = list(expected)
    return next(at for at in range(0, end, 8) if all(_word(start + at) == value for start, value in pairs))


def _find_offsets() -> Offsets:
    forms = [((2, 3), (7, 1), 11), ((3, 1, 2, 1, 2), (4, 9, 2, 6, 1), 13)]
    views = [_sample().as_strided(*form) for form in forms]
    storages = [view.untyped_storage() for view in views]
    kinds = [_sample(), _sample(inference=True), _sample().conj()]
    shapes = [
        (view._cdata + 8 * place, value)
        for view, (sizes, strides, _) in zip(views, forms, strict=True)
        for place, value in [
            (0, len(sizes)),
            *enumerate(sizes, 1),
            *enumerate(strides, 1 + _INLINE_DIMENSIONS),
        ]
    ]
    return Offsets(
        tensor=_where(((id(view), view._cdata) for view in views), torch._C.TensorBase.__basicsize__),
        storage=_where(
            ((id(each), each._cdata) for each in storages), UntypedStorage.__mro__[1].__basicsize__
        ),
        data=_where(((each._cdata, each.data_ptr()) for each in storages), 32),
        keys=_where((kind._cdata, torch._C._dispatch_keys(kind).raw_repr()) for kind in kinds),
        autograd=_find_autograd(),
        dimensions=_where(shapes, _LAST_FIELD - 16 * _INLINE_DIMENSIONS),
        offset=_where((view._cdata, int(view.storage_offset())) for view in views),
    )


def _find_autograd() -> int:
    """The one field that a gradient, and each kind of hook, changes from 0."""
    samples = [_sample() for _ in range(3)]
    was_zero = [at for at in range(16, 128, 8) if not any(_word(each._cdata + at) for each in samples)]
    samples[0].requires_grad = True
    samples[1]._backward_hooks = OrderedDict()
    samples[2]._post_accumulate_grad_hooks = OrderedDict()
    [at] = [at for at in was_zero if all(_word(each._cdata + at) for each in samples)]
    return at


def _find_plain() -> tuple[Offsets, tuple[int, ...], tuple[int, ...]]:
    """The offsets, and the dispatch keys of a plain dense tensor and of a plain sparse one on the CPU."""
    key: Any = torch._C.DispatchKey
    dense: Any = [torch._C._dispatch_keys(_sample(inference=mode)) for mode in (False, True)]
    # Making a sparse tensor would give the program torch's warnings, so those keys are derived.
    sparse = [keys.remove(key.CPU).add(kind) for keys in dense for kind in (key.SparseCPU, key.SparseCsrCPU)]
    return (
        _find_offsets(),
        tuple(keys.raw_repr() for keys in dense),
        tuple(keys.raw_repr() for keys in sparse),
    )


def _probe(feature: str, find: Any, failed: Any) -> Any:
    try:
        with torch.inference_mode(False):
            found = find() if probes.works(feature) else failed
    except Exception as error:
        interrupts.reraise(error)
        found = failed
    if found == failed and probes.works(feature):
        probes.report(feature, "torch's C++ objects are not as expected")
    return found


COUNT_AT: int = _probe("freeing moved buffers", _find_count, -1)
OFFSETS, DENSE_KEYS, SPARSE_KEYS = _probe("native tensors", _find_plain, ((), (), ()))

if native is not None:
    native.meet_torch()  # A first send may come at exit, when this module can no longer be imported.
