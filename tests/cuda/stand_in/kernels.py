"""Runs some of torch's CUDA operators by their CPU kernels, on the same bytes.

Any other operator that launches a kernel fails with "no kernel image is available". If a test needs one, add
its name to `_OPERATORS`. Operators that only allocate, view or copy memory stay torch's own.
"""

import ctypes
import functools
import warnings

import torch

# Each name stands for all its overloads, and for its in-place and `_foreach` forms.
_OPERATORS = """
    abs add addcdiv addcmul addmm all any arange bitwise_and cat ceil clamp clamp_max clamp_min div
    embedding_dense_backward eq equal exp fill ge gt index index_select le lerp linalg_vector_norm lt
    masked_select max mean min mm mse_loss mse_loss_backward mul ne neg normal pow reciprocal relu sqrt sub
    sum tanh threshold_backward uniform zero
""".split()  # noqa: SIM905

_CPU = torch.device("cpu")
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library = torch.library.Library("aten", "IMPL")
_bytes_at = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("standInBytes", ctypes.CDLL(None))
)


def _on_host(value):
    """`value`, with each CUDA tensor in it replaced by a CPU tensor that has the same memory."""
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    address = _bytes_at(storage.data_ptr(), storage.nbytes()) if storage.nbytes() else 0
    if address is None:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    memory = torch._C._construct_storage_from_data_pointer(address, _CPU, storage.nbytes())
    twin = torch.empty(0, dtype=value.dtype, device=_CPU)
    twin.set_(memory, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(twin, value.is_conj())
    torch._C._set_neg(twin, value.is_neg())
    return twin


def _on_device(value, device):
    if isinstance(value, list | tuple):
        return type(value)(_on_device(item, device) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _device_among(values):
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    devices = {
        item.device for item in flat if isinstance(item, torch.Tensor) and (item.is_cuda or item.dim())
    }
    if len(devices) != 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    return devices.pop()


def _run(operator, *args, **kwargs):
    device = _device_among([*args, *kwargs.values()])
    outputs = {it.name: kwargs[it.name] for it in operator._schema.arguments if it.is_out}
    # The CPU kernel gets outputs of its own, because it may have to resize them.
    scratch = {name: torch.empty(0, dtype=output.dtype, device=_CPU) for name, output in outputs.items()}
    result = operator(*_on_host(args), **{name: _on_host(value) for name, value in kwargs.items()} | scratch)
    if outputs:
        filled = [
            output.resize_(scratch[name].shape).copy_(scratch[name]) for name, output in outputs.items()
        ]
        return filled[0] if len(filled) == 1 else tuple(filled)
    if operator._schema.is_mutable:
        return args[0] if operator._schema.returns else None
    return _on_device(result, device)


def _copy(target, source, non_blocking=False):
    """Leaves to torch every copy for which it needs no kernel."""
    alike = all(
        getter(target) == getter(source)
        for getter in (torch.Tensor.size, torch.Tensor.is_conj, torch.Tensor.is_neg, lambda it: it.dtype)
    )
    if alike and target.is_contiguous() and source.is_contiguous():
        # All devices have the same `copy_`, which looks at the devices of its arguments.
        return torch.ops.aten.copy_.default.redispatch(_CPU_KEY, target, source, non_blocking)
    _on_host(target).copy_(_on_host(source))
    return target


def install():
    names = {
        form.format(name) for name in _OPERATORS for form in ("{}", "{}_", "_foreach_{}", "_foreach_{}_")
    }
    with warnings.catch_warnings(action="ignore"):  # torch warns that its kernels are being replaced
        _library.impl("copy_", _copy, "CUDA")
        for registered in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            name, _, overload = registered.removeprefix("aten::").partition(".")
            if name in names:
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                _library.impl(operator, functools.partial(_run, operator), "CUDA")
