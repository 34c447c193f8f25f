"""Carries what pickling an optimizer drops: its hooks, a subclass's attributes, a scheduler's wrapper."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class Extras(NamedTuple):
    attributes: dict[str, Any]
    scheduled: bool


def extras_of(optimizer: Optimizer) -> Extras:
    # A scheduler wraps the optimizer's step. That wrapper holds a weak reference, so it cannot be sent.
    scheduled = hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched")
    if type(optimizer).__getstate__ is not Optimizer.__getstate__:
        return Extras({}, scheduled)  # the class's own __getstate__ decides what is sent
    skipped = {*optimizer.__getstate__(), *(["step"] if scheduled else [])}
    return Extras({name: value for name, value in vars(optimizer).items() if name not in skipped}, scheduled)


def restore(optimizer: Optimizer, extras: Extras) -> None:
    vars(optimizer).update(extras.attributes)
    # A learning rate that is a tensor was shared when it was sent. Each worker needs its own, or else the
    # schedulers of all workers would decay the same tensor.
    for group in optimizer.param_groups:
        group.update({name: value.clone() for name, value in group.items() if is_scalar_tensor(value)})
    hooks = [*optimizer._optimizer_step_pre_hooks, *optimizer._optimizer_step_post_hooks]
    RemovableHandle.next_id = max([RemovableHandle.next_id, *(key + 1 for key in hooks)])
    if extras.scheduled and "step" not in vars(optimizer):
        _tell_scheduler_of_steps(optimizer)


def is_scalar_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad


def _tell_scheduler_of_steps(optimizer: Any) -> None:
    def step(*args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step
