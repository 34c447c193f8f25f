"""Which reducer serves which class. To support another kind of object, add its reducer here."""

import threading

import numpy
import torch
from torch.nn import Module, Parameter

from .._compat import probes
from .._compat.torch_names import LAZY, RemovableHandle, qscheme
from .._pickling import Reducer
from .._pickling.kinds import KINDS
from . import arrays, hooks, live, local, module, quantized, storage, tensor, uninitialized

# These are registered with ForkingPickler, in the place of torch's own.
EXACT: dict[type, Reducer] = {
    torch.Tensor: tensor.reduce_tensor,
    Parameter: tensor.reduce_tensor,
    torch.UntypedStorage: storage.reduce_storage,
    qscheme: quantized.reduce_scheme,
}

# These serve every subclass for which the program has registered nothing.
KINDS.update(
    {
        **dict.fromkeys(LAZY, uninitialized.reduce_uninitialized),
        torch.Tensor: tensor.reduce_subclass,
        Module: module.reduce_module,
        RemovableHandle: hooks.reduce_handle,
        numpy.ndarray: arrays.reduce_array,
        local.Local: local.reduce_local,
        threading.local: live.reduce_thread_local,
        live.Stream: live.reduce_stream,
    }
)
if not probes.works("modules"):
    del KINDS[Module]
