"""Corrects the first step of an optimizer whose state was made in advance, so that it is a plain loop's.

Four of torch's optimizers start from something that only the first step knows: SGD's momentum is the
first gradient, undampened, ASGD and Rprop copy the learning rate of that moment, and RMSprop has a
momentum only if a scheduler has given it one by then.
"""

from typing import Any

import torch
from torch.optim import ASGD, SGD, Optimizer, RMSprop, Rprop

from ..._compat.layouts import values_of

_MOMENTUM = "momentum_buffer"


def steps_as_in_torch(optimizer: Optimizer) -> bool:
    """Whether this is one of torch's optimizers, or a subclass that keeps its step()."""
    return type(optimizer).step.__module__.startswith("torch.optim.") and any(
        getattr(torch.optim, kind.__name__, None) is kind for kind in type(optimizer).__mro__[:-2]
    )


def unset_momentum(parameter: torch.Tensor) -> torch.Tensor:
    """A momentum of negative zeros, which mark it as unused. Adding x to -0.0 gives exactly the bits of x."""
    momentum = parameter.detach().clone()
    _real(values_of(momentum)).fill_(-0.0)
    return momentum


def attach(optimizer: Optimizer) -> None:
    """Hook this process's copy of the optimizer, if it needs it and is not hooked yet."""
    if not steps_as_in_torch(optimizer) or any(map(is_hook, optimizer._optimizer_step_pre_hooks.values())):
        return
    if isinstance(optimizer, ASGD | Rprop):
        optimizer.register_step_pre_hook(_start_from_current_rate)
    elif isinstance(optimizer, RMSprop):
        optimizer.register_step_pre_hook(_add_late_momentum)
    elif isinstance(optimizer, SGD) and any(_is_special(group) for group in optimizer.param_groups):
        momentum = _Momentum()
        optimizer.register_step_pre_hook(momentum.before)
        optimizer.register_step_post_hook(momentum.after)


def is_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == __name__


def _start_from_current_rate(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            if state and state["step"].is_cpu and state["step"].item() == 0:
                _real(state["eta" if isinstance(optimizer, ASGD) else "step_size"]).fill_(float(group["lr"]))


def _add_late_momentum(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["momentum"] > 0 else ():
            state = optimizer.state.get(parameter)
            if state and _MOMENTUM not in state:
                state[_MOMENTUM] = torch.zeros_like(parameter)


def _is_special(group: dict[str, Any]) -> bool:
    return group["momentum"] != 0 and (group["dampening"] != 0 or group["nesterov"])


class _Momentum:
    """Step hooks for SGD. They hide unused momenta and sparse gradients during a step, and put them back."""

    def __init__(self) -> None:
        self.buffers: dict[torch.Tensor, torch.Tensor] = {}
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}

    def before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self.gradients.clear()
        self.after(optimizer)  # in case the last step raised
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._prepare(optimizer)

        def then_prepare() -> Any:
            loss = closure()
            self._prepare(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": then_prepare}

    def _prepare(self, optimizer: Optimizer) -> None:
        for group in filter(_is_special, optimizer.param_groups):
            if group["nesterov"]:
                self._densify_gradients(group)
            else:
                self._hide_unset_buffers(optimizer, group)

    def after(self, optimizer: Optimizer, *_: Any) -> None:
        while self.buffers:
            parameter, shared = self.buffers.popitem()
            if (made := optimizer.state[parameter].get(_MOMENTUM)) is not None:
                shared.add_(made)
            optimizer.state[parameter][_MOMENTUM] = shared
        while self.gradients:
            parameter, parameter.grad = self.gradients.popitem()

    def _densify_gradients(self, group: dict[str, Any]) -> None:
        # Nesterov adds the momentum, which is dense so that it can be shared, to the gradient.
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse and parameter.layout == torch.strided:
                self.gradients[parameter], parameter.grad = parameter.grad, parameter.grad.to_dense()

    def _hide_unset_buffers(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        # Without a buffer, torch makes one from the gradient.
        unset = [p for p in group["params"] if _is_unset(optimizer.state.get(p, {}).get(_MOMENTUM))]
        if group["fused"] and len(unset) < sum(p.requires_grad for p in group["params"]):
            return  # the fused kernel takes all buffers or none
        for parameter in unset:
            self.buffers[parameter] = optimizer.state[parameter].pop(_MOMENTUM)


def _is_unset(momentum: torch.Tensor | None) -> bool:
    if momentum is None or (values := _real(values_of(momentum))).numel() == 0:
        return False
    first = values[(0,) * values.dim()]
    return all(part.signbit().all() and not part.any() for part in (first, values))


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
