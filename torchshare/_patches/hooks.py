"""Patches for registering a tensor's hooks."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat.torch_names import has_torch_function_unary
from .._pickling.trailer import ARRIVED
from .installation import Feature, Patch

Method = Callable[..., Any]


def _registering(method: str, table: str) -> Patch:
    def replace(stock: Method) -> Method:
        def register(self: Tensor, hook: Any, *args: Any, **kwargs: Any) -> Any:
            handle = stock(self, hook, *args, **kwargs)
            # If the tensor overrides `__torch_function__`, the override has called this patch again.
            if not has_torch_function_unary(self) and getattr(getattr(self, table), ARRIVED, None):
                from .._reducers.repeated_hooks import replace_arrived

                replace_arrived(getattr(self, table), handle.id)
            return handle

        return register

    return Patch("torch", f"Tensor.{method}", replace)


FEATURES = [
    Feature(
        "repeated hooks",
        [
            _registering("register_hook", "_backward_hooks"),
            _registering("register_post_accumulate_grad_hook", "_post_accumulate_grad_hooks"),
        ],
    )
]
