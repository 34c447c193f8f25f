"""share(): moves tensors, modules and optimizers to shared memory, in place."""

import warnings
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from ... import cuda
from ..._compat import probes
from ..._compat.layouts import values_of
from ..._compat.torch_names import LAZY
from ..._cuda import driver as _driver
from ..._sparse import steps as sparse_step
from ...errors import TorchShareError, TorchShareWarning
from . import first_step, optimizer_state
from .contents import Contents, contents_of, items_of, parameters_of

T = TypeVar("T")


def share(obj: T) -> T:
    """Move a tensor, a module, an optimizer or a container of them to shared memory, and return it.

    An optimizer's parameters are shared with it. State that it would make at its first step is made
    now, and no step is taken. State that cannot be shared is named in a warning. Gradients stay private.
    """
    require_supported_torch()
    if items_of(obj) is None and not isinstance(obj, torch.Tensor | nn.Module | Optimizer):
        raise TypeError(
            f"share() takes a tensor, a module, an optimizer or a container, not {type(obj).__name__}."
        )
    share_contents(contents_of(obj, type(obj).__name__))
    return obj


def require_supported_torch() -> None:
    if reason := probes.why_not("hogwild"):
        raise TorchShareError(
            f"hogwild and share do not work on this version of torch: {reason}. Install a version that "
            "torchshare supports."
        )


def share_contents(contents: Contents) -> set[str]:
    """Share all of `contents`. Return the names of the optimizer state that a warning has called private."""
    named = contents.tensors
    for optimizer in contents.optimizers:
        optimizer_state.refuse_unfit(optimizer)
    stepped = [parameter for optimizer in contents.optimizers for parameter in parameters_of(optimizer)]
    for path, tensor in [*named.items(), *(("An optimizer's parameter", p) for p in stepped)]:
        _refuse_without_data(path, tensor)

    private = set()
    state = []
    for optimizer in contents.optimizers:
        names = optimizer_state.make(optimizer)
        if names:
            warnings.warn(optimizer_state.describe_private(optimizer, names), TorchShareWarning, stacklevel=3)
        private |= names
        state += optimizer_state.tensors(optimizer)
    tensors = list({id(tensor): tensor for tensor in (*named.values(), *stepped, *state)}.values())
    _move(tensors, contents.modules)
    prepare_steps(tensors, contents.optimizers)
    return private


def prepare_steps(tensors: Iterable[torch.Tensor], optimizers: Iterable[Optimizer]) -> None:
    """Set up what this process needs to step shared tensors correctly."""
    for tensor in tensors:
        if tensor.layout != torch.strided and tensor.requires_grad:
            sparse_step.insist(tensor)
    for optimizer in optimizers:
        first_step.attach(optimizer)


def _refuse_without_data(path: str, tensor: torch.Tensor) -> None:
    if isinstance(tensor, LAZY):
        raise TorchShareError(f"{path} has no shape yet, so it cannot be shared: run one forward pass first.")
    if not tensor.is_cpu and not tensor.is_cuda:
        raise TorchShareError(
            f"{path} is on the {tensor.device.type} device, whose memory cannot be shared: "
            "move it to the CPU or to CUDA first."
        )


def _move(tensors: list[torch.Tensor], modules: list[nn.Module]) -> None:
    # Module.share_memory() would share the gradients too, and forked workers would then add into one.
    gradients = [(t, t.grad) for t in tensors if t.is_leaf and t.grad is not None]
    for tensor, _ in gradients:
        tensor.grad = None
    try:
        for tensor in tensors:
            tensor.share_memory_()
        for module in modules:
            module.share_memory()  # reaches what a module shares beyond parameters and buffers
        # This comes last, since an RNN's share_memory() packs its weights into torch's allocator again.
        cuda.share([tensor for tensor in tensors if tensor.is_cuda and _driver.supports(tensor.device)])
    finally:
        for tensor, gradient in gradients:
            was_shared = gradient.is_cpu and values_of(gradient).is_shared()
            tensor.grad = gradient.clone() if was_shared else gradient
