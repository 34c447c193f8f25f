"""Which reducer serves which class."""

import io
import sys
import threading

import numpy
import torch
from torch.nn import Module, Parameter

from .._compat import probes
from .._compat.torch_names import LAZY, RemovableHandle, qscheme
from . import Reducer, arrays, live, local, module, quantized, storage, tensor, uninitialized
from .callables import hooks

# These are registered with ForkingPickler, in the place of torch's own.
EXACT: dict[type, Reducer] = {
    torch.Tensor: tensor.reduce_tensor,
    Parameter: tensor.reduce_tensor,
    torch.UntypedStorage: storage.reduce_storage,
    qscheme: quantized.reduce_scheme,
}

# These serve every subclass for which the user has registered nothing.
_BASES: dict[type, Reducer] = {
    **dict.fromkeys(LAZY, uninitialized.reduce_uninitialized),
    torch.Tensor: tensor.reduce_with_state,
    Module: module.reduce_module,
    RemovableHandle: hooks.reduce_handle,
    numpy.ndarray: arrays.reduce_array,
    local.Local: local.reduce_local,
    threading.local: live.reduce_thread_local,
    io.TextIOWrapper: live.reduce_stream,
}
if not probes.works("modules"):
    del _BASES[Module]
_ANY_BASE = tuple(_BASES)


def inherited(cls: type) -> Reducer | None:
    if issubclass(cls, torch.Tensor) and not tensor.is_ours(cls):
        return None
    if issubclass(cls, _ANY_BASE):
        return next(reducer for base, reducer in _BASES.items() if issubclass(cls, base))
    if cls is type(sys.stdout) or cls is type(sys.stderr):
        # A notebook or a test runner has its own class of stream.
        return live.reduce_stream
    return None
