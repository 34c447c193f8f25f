"""Private and undocumented names of torch and CPython that modules need while they are imported.

If a name is missing, a stand-in takes its place so that the import can finish. names.py lists each name, with
the feature that is off without it.
"""

import contextlib
from typing import Any

from torch.nn import UninitializedBuffer, UninitializedParameter

from . import probes


class _Missing:
    """Stands in for a class. Nothing is an instance of it."""


reductions: Any = probes.find("torch.multiprocessing", "reductions")
# These two are what the module held when torchshare was imported, so they never lead back to our reducers.
reduce_tensor: Any = getattr(reductions, "reduce_tensor", None)
reduce_storage: Any = getattr(reductions, "reduce_storage", None)

TypedStorage: Any = probes.find("torch", "TypedStorage", _Missing)
qscheme: Any = probes.find("torch", "qscheme", _Missing)
RemovableHandle: Any = probes.find("torch.utils.hooks", "RemovableHandle", _Missing)
SpectralNorm: Any = probes.find("torch.nn.utils.spectral_norm", "SpectralNorm", _Missing)
WeightNorm: Any = probes.find("torch.nn.utils.weight_norm", "WeightNorm", _Missing)

has_torch_function_unary: Any = probes.find("torch.overrides", "has_torch_function_unary")

# The classes of a lazy module's parameters and buffers before its first forward.
_mixin = probes.find("torch.nn.parameter", "UninitializedTensorMixin")
LAZY: tuple[type, ...] = (_mixin,) if _mixin else (UninitializedParameter, UninitializedBuffer)

DisableTorchFunctionSubclass: Any = probes.find(
    "torch._C", "DisableTorchFunctionSubclass", contextlib.nullcontext
)
