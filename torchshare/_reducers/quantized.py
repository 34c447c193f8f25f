"""Quantized tensors: shared integers, and the parameters that give them their meaning."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat import probes
from .._compat.torch_names import reductions
from .._pickling import Reduced
from .._system import interrupts
from ..errors import TorchShareError


def reduce_quantized(tensor: Tensor) -> Reduced:
    if not probes.works("quantized tensors"):
        return reductions.reduce_tensor(tensor)
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    try:
        scheme = tensor.qscheme()
    except RuntimeError as error:  # torch.empty() gives a quantized dtype no parameters
        interrupts.reraise(error)
        return make_unscaled, (tensor.untyped_storage(), tensor.dtype, view)
    parameters: tuple[Any, ...]
    if scheme == torch.per_tensor_affine:
        parameters = scheme, tensor.q_scale(), tensor.q_zero_point()
    elif scheme in (torch.per_channel_affine, torch.per_channel_affine_float_qparams):
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        parameters = scheme, scales, zero_points, tensor.q_per_channel_axis()
    else:
        raise TorchShareError(f"A tensor quantized by {scheme} cannot be sent. Send tensor.dequantize().")
    return make_quantized, (tensor.untyped_storage(), tensor.dtype, view, parameters)


def make_quantized(storage: UntypedStorage, dtype: torch.dtype, view: Any, parameters: Any) -> Tensor:
    typed = torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    return torch._utils._rebuild_qtensor(typed, *view, parameters, False, None)  # type: ignore[call-arg]


def make_unscaled(storage: UntypedStorage, dtype: torch.dtype, view: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)


def reduce_scheme(scheme: "torch.qscheme") -> Reduced:
    """Torch pickles a scheme as a name with no module, which makes pickle search all modules for it."""
    return make_scheme, (str(scheme).removeprefix("torch."),)


def make_scheme(name: str) -> "torch.qscheme":
    return getattr(torch, name)
