"""Shares an optimizer: makes its state ahead of the first step, and sends it to other processes whole.

Most optimizers make their state at their first step, which would give each process its own. Four of torch's
start from something that only that step knows: SGD's momentum is the first gradient, undampened, ASGD and
Rprop copy the learning rate of that moment, and RMSprop has a momentum only if a scheduler has given it one
by then. Step hooks correct that, so that the result is a plain loop's.
"""

import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import ASGD, LBFGS, SGD, Optimizer, RMSprop, Rprop, SparseAdam
from torch.utils.hooks import RemovableHandle

from .._compat.layouts import values_of
from .._pickling import ATOMS, Reduced, kinds
from .._pickling import message as _message
from ..errors import TorchShareError
from . import foreign_optimizers
from .foreign_optimizers import SharedState, parameters_of, steps_as_in_torch

Group = dict[str, Any]

_MOMENTUM = "momentum_buffer"
_HOOK_TABLES = (
    "_optimizer_step_pre_hooks",
    "_optimizer_step_post_hooks",
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)

# The optimizers whose state was made ahead. The value is None if only `hogwild` has done that, in the parent.
_attached: weakref.WeakKeyDictionary[Optimizer, SharedState | None] = weakref.WeakKeyDictionary()


def why_unfit(optimizer: Optimizer) -> str | None:
    name = type(optimizer).__name__
    if isinstance(optimizer, LBFGS):
        return (
            f"{name} cannot be shared: LBFGS takes every change of the parameters for its own, so other "
            "workers' steps would corrupt its history. Use a first-order optimizer."
        )
    if steps_as_in_torch(optimizer) and not isinstance(optimizer, SGD):
        for parameter in parameters_of(optimizer):
            if parameter.requires_grad and parameter.layout != torch.strided:
                shape = tuple(parameter.shape)
                return f"{name} cannot step a sparse Parameter (shape {shape}): in torch.optim only SGD can."
    return None


def make_state(optimizer: Optimizer, whole: bool = False) -> SharedState:
    """Make the state that the optimizer lacks. With `whole`, raise unless all of its state can be shared."""
    later: dict[Any, Any] | None = {}
    missing = [parameter for _, parameter in _stateless(optimizer)]
    earlier = _attached.get(optimizer)
    if earlier is not None and earlier.serves(optimizer, missing):
        return earlier  # other processes may be using it
    if steps_as_in_torch(optimizer):
        with torch.no_grad():
            for group, parameter in _stateless(optimizer):
                _make_known(optimizer, group, parameter)
        if isinstance(optimizer, SparseAdam):
            _count_steps_in_tensors(optimizer)
    elif missing:
        later = foreign_optimizers.make_initial_state(optimizer, missing)
    if whole and later is None and len(missing) == sum(p.requires_grad for p in parameters_of(optimizer)):
        raise TorchShareError(
            f"{type(optimizer).__name__} cannot be shared yet: it has no state, and a copy of it could not "
            "be stepped to find out which it needs. Take one step with it first."
        )
    if whole and (names := foreign_optimizers.containers_among(later or {})):
        raise TorchShareError(
            f"{type(optimizer).__name__} cannot be shared, since its steps keep {', '.join(names)} in "
            "something other than a tensor or a number. Make an optimizer in each process instead."
        )
    return SharedState(optimizer, later or {})


def attach(optimizer: Optimizer, state: SharedState | None) -> None:
    """Hook this process's copy of the optimizer, unless it is hooked already."""
    _attached[optimizer] = state or _attached.get(optimizer)
    pre, _, _, loaded = tables = [getattr(optimizer, table) for table in _HOOK_TABLES]
    RemovableHandle.next_id = max([RemovableHandle.next_id, *(key + 1 for each in tables for key in each)])
    if state is not None and _after_loading not in loaded.values():
        optimizer.register_state_dict_pre_hook(_before_saving)
        optimizer.register_load_state_dict_post_hook(_after_loading)
    if any(getattr(hook, "__module__", None) == __name__ for hook in pre.values()):
        return
    if not steps_as_in_torch(optimizer):
        if state is not None:
            optimizer.register_step_pre_hook(_before_foreign_step)
            optimizer.register_step_post_hook(_after_foreign_step)
    elif isinstance(optimizer, ASGD | Rprop):
        optimizer.register_step_pre_hook(_start_from_current_rate)
    elif isinstance(optimizer, RMSprop):
        optimizer.register_step_pre_hook(_add_late_momentum)
    elif isinstance(optimizer, SGD) and any(_is_special(group) for group in optimizer.param_groups):
        momentum = _Momentum()
        optimizer.register_step_pre_hook(momentum.before)
        optimizer.register_step_post_hook(momentum.after)


def _before_foreign_step(optimizer: Optimizer, *_: Any) -> None:
    if state := _attached.get(optimizer):
        state.before_step(optimizer)


def _after_foreign_step(optimizer: Optimizer, *_: Any) -> None:
    if state := _attached.get(optimizer):
        state.after_step(optimizer)


def _before_saving(optimizer: Optimizer) -> None:
    if state := _attached.get(optimizer):
        state.store(optimizer)
        state.load(optimizer)


def _after_loading(optimizer: Optimizer) -> None:
    if (state := _attached.get(optimizer)) and (unfit := store_replaced(optimizer, state, loaded=True)):
        raise TorchShareError(
            f"The loaded {', '.join(unfit)} does not fit the state of {type(optimizer).__name__} that other "
            "processes share. Load the checkpoint before you share the optimizer."
        )


def store_replaced(optimizer: Optimizer, state: SharedState, loaded: bool = False) -> list[str]:
    """Copy what has replaced the shared state into it. Returns the names of what does not fit."""
    # A checkpoint has no state for a parameter that had never been stepped, so that is made anew.
    if state.has_lost_all_of_a_parameter(optimizer):
        attached = _attached.pop(optimizer, None)
        make_state(optimizer)
        _attached[optimizer] = attached
    return state.store(optimizer, loaded)


def reduce_optimizer(optimizer: Optimizer, whole: bool = False) -> Any:
    """A shared optimizer arrives shared. With `whole`, it also keeps what pickling an optimizer drops.

    That is its hooks, a subclass's attributes, and the wrapper that a scheduler puts around its `step`.
    """
    reduced = optimizer.__reduce_ex__(_message.current().protocol)
    if not (whole or optimizer in _attached) or len(reduced) > 5:
        return reduced
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    # The scheduler's wrapper holds a weak reference, so it cannot be sent.
    scheduled = whole and hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched")
    dropped = {}
    if type(optimizer).__getstate__ is Optimizer.__getstate__:
        skipped = {*optimizer.__getstate__(), *(["step"] if scheduled else [])}
        dropped = {name: value for name, value in vars(optimizer).items() if name not in skipped}
        dropped = {name: value for name, value in dropped.items() if whole or type(value) in ATOMS}
    sharing: Reduced = (_attached[optimizer],) if optimizer in _attached else ()
    return make, arguments, (state, dropped, scheduled, sharing), items, pairs, _fill_optimizer


def _fill_optimizer(optimizer: Any, parts: Reduced) -> None:
    state, dropped, scheduled, sharing = parts
    if state is not None:
        optimizer.__setstate__(state)
    vars(optimizer).update(dropped)
    if scheduled and "step" not in vars(optimizer):
        _tell_scheduler_of_steps(optimizer)
    if sharing:
        attach(optimizer, *sharing)


kinds.KINDS[Optimizer] = reduce_optimizer


def _tell_scheduler_of_steps(optimizer: Any) -> None:
    def step(*args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step


def _stateless(optimizer: Optimizer) -> Iterator[tuple[Group, torch.Tensor]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if parameter.requires_grad and all(value is None for value in state.values()):
                yield group, parameter


def _make_known(optimizer: Optimizer, group: Group, parameter: torch.Tensor) -> None:
    if isinstance(optimizer, SGD):
        if group["momentum"] != 0:
            optimizer.state[parameter][_MOMENTUM] = _unset_momentum(parameter)
    elif isinstance(optimizer, SparseAdam):
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter].update(step=0, **moments)
    else:
        _init_group(optimizer, group, parameter)


def _init_group(optimizer: Any, group: Group, parameter: torch.Tensor) -> None:
    """Run the first half of a step: it makes state for what has a gradient, and fills some lists."""
    lists: list[list[Any]] = [[] for _ in inspect.signature(optimizer._init_group).parameters][1:]
    gradient, parameter.grad = parameter.grad, torch.empty_like(parameter)
    try:
        optimizer._init_group(group | {"params": [parameter]}, *lists)
    finally:
        parameter.grad = gradient


def _count_steps_in_tensors(optimizer: SparseAdam) -> None:
    # In double precision the bias correction comes out as it does from a Python int.
    for state in optimizer.state.values():
        if isinstance(state.get("step"), int):
            state["step"] = torch.tensor(state["step"], dtype=torch.float64, device="cpu")


def _unset_momentum(parameter: torch.Tensor) -> torch.Tensor:
    """A momentum of negative zeros, which mark it as unused. Adding x to -0.0 gives exactly the bits of x."""
    momentum = parameter.detach().clone()
    _real(values_of(momentum)).fill_(-0.0)
    return momentum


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
