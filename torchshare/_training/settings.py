"""The parent's settings, which a forked worker inherits and any other has to be sent.

They are torch's switches and precisions, its hooks for all modules and optimizers, and the environment.
"""

import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.hooks import RemovableHandle

from .._pickling import Reduced
from .._system import interrupts

# Torch's switches. For each, torch._C has `_get_name` and `_set_name`, unless this version lacks the switch.
_SWITCHES = (
    "float32_matmul_precision",
    "cudnn_allow_tf32",
    "onednn_allow_tf32",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
    "cpu_allow_fp16_reduced_precision_reduction",
    "math_sdp_allow_fp16_bf16_reduction",
    "cudnn_enabled",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "mkldnn_enabled",
    "mkldnn_deterministic",
    "nnpack_enabled",
    "deterministic_fill_uninitialized_memory",
    "qengine",
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
# The settings behind `fp32_precision`. Each comes after those that it follows by default.
_PRECISIONS = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]
_HAVE_GLOBAL_HOOKS = ("torch.nn.modules.module", "torch.optim.optimizer")


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[..., Any]  # a value that is a tuple gives its arguments


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0


def _set_determinism(enabled: bool, warn_only: bool) -> None:
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


_entered: list[Any] = []  # torch leaves inference mode as soon as its context manager is dropped


def _enter_inference_mode(enabled: bool) -> None:
    _entered.append(torch.inference_mode(enabled))
    _entered[-1].__enter__()


def _switches() -> Iterator[tuple[str, _Switch]]:
    """Yields each of the settings, in the order in which they must be set."""
    native, partial = torch._C, functools.partial
    yield "dtype", _Switch(torch.get_default_dtype, torch.set_default_dtype)
    yield "device", _Switch(torch.get_default_device, torch.set_default_device)
    yield "inference", _Switch(torch.is_inference_mode_enabled, _enter_inference_mode)
    yield "grad", _Switch(torch.is_grad_enabled, torch.set_grad_enabled)
    yield (
        "anomaly",
        _Switch(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            torch.set_anomaly_enabled,
        ),
    )
    yield (
        "determinism",
        _Switch(
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            _set_determinism,
        ),
    )
    yield "denormals", _Switch(_flushes_denormals, torch.set_flush_denormal)
    yield (
        "strategy",
        _Switch(torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy),
    )
    yield (
        "fast attention",
        _Switch(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    )
    invariants: Any = torch.sparse.check_sparse_tensor_invariants
    yield (
        "invariants",
        _Switch(invariants.is_enabled, lambda on: invariants.enable() if on else invariants.disable()),
    )
    for name in ("enabled", "strategy"):
        einsum = torch.backends.opt_einsum
        yield f"einsum {name}", _Switch(partial(getattr, einsum, name), partial(setattr, einsum, name))
    distribution = torch.distributions.Distribution
    yield "validation", _Switch(lambda: distribution._validate_args, distribution.set_default_validate_args)
    yield "numpy errors", _Switch(numpy.geterr, lambda modes: numpy.seterr(**modes))
    yield "recursion", _Switch(sys.getrecursionlimit, sys.setrecursionlimit)
    yield "autocast cache", _Switch(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled)
    for device in ("cpu", "cuda"):
        yield (
            f"{device} autocast dtype",
            _Switch(partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)),
        )
        yield (
            f"{device} autocast",
            _Switch(partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)),
        )
    names = [(f"_get_{name}", f"_set_{name}") for name in _SWITCHES]
    names += [(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in _ATTENTION_KERNELS]
    for read, write in names:
        if hasattr(native, read) and hasattr(native, write):
            yield read, _Switch(getattr(native, read), getattr(native, write))
    for key in _PRECISIONS if hasattr(native, "_get_fp32_precision_getter") else ():
        yield (
            ".".join(key),
            _Switch(
                partial(native._get_fp32_precision_getter, *key),
                partial(native._set_fp32_precision_setter, *key),
            ),
        )


def _read(switch: _Switch) -> Any:
    with interrupts.suppress(RuntimeError):  # torch has two ways to set TF32, and refuses to read a mixture
        return switch.read()
    return None


class TorchSettings(NamedTuple):
    """The parent's process-wide and thread-wide state."""

    switches: dict[str, Any]
    affinity: set[int] | None
    default_start_method: str | None
    gpu: int  # the index of the current CUDA device

    @classmethod
    def of_this_process(cls, on_gpu: bool) -> "TorchSettings":
        return cls(
            switches={name: _read(switch) for name, switch in _switches()},
            affinity=os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
            default_start_method=multiprocessing.get_start_method(allow_none=True),
            gpu=torch.cuda.current_device() if on_gpu or torch.cuda.is_initialized() else 0,
        )

    def adopt(self, forked: bool) -> None:
        # A DataLoader in the worker then starts its processes as it would in the parent.
        multiprocessing.set_start_method(self.default_start_method, force=True)
        if forked:
            return
        if self.affinity is not None:
            os.sched_setaffinity(0, self.affinity)
        if self.gpu != 0:
            torch.cuda.set_device(self.gpu)
        for name, switch in _switches():
            if (value := self.switches[name]) is not None and value != _read(switch):
                switch.write(*(value if type(value) is tuple else [value]))


class GlobalHooks(NamedTuple):
    """Torch's tables of hooks for all modules and all optimizers. Loading this replaces the worker's."""

    tables: dict[tuple[str, str], Any]  # by the module and the name there

    @classmethod
    def of_this_process(cls) -> "GlobalHooks":
        tables = {}
        for module in _HAVE_GLOBAL_HOOKS:
            for name, value in vars(sys.modules[module]).items():
                if name.startswith("_global_") and isinstance(value, dict):
                    tables[module, name] = {key: hook for key, hook in value.items() if not _is_ours(hook)}
                elif name.startswith("_global_") and isinstance(value, bool):
                    tables[module, name] = value  # type: ignore[assignment]
        return cls(tables)

    def __reduce__(self) -> Reduced:
        return _adopt_hooks, (self.tables,)


def _is_ours(hook: Any) -> bool:
    """Each process registers torchshare's hooks for itself."""
    return str(getattr(hook, "__module__", "")).startswith("torchshare.")


def _adopt_hooks(tables: dict[tuple[str, str], Any]) -> None:
    # The hooks get new keys, which must differ from those of the hooks that this process registers.
    keys: dict[int, int] = {}
    for (module, name), value in tables.items():
        if isinstance(value, bool):
            setattr(sys.modules[module], name, value)
            continue
        table = getattr(sys.modules[module], name)
        for key in [key for key, hook in table.items() if not _is_ours(hook)]:
            del table[key]
        for key, hook in value.items():
            table[keys.setdefault(key, RemovableHandle(table).id)] = hook


def adopt_environment(variables: Mapping[str, str]) -> None:
    """A fork server has the environment of its own start, which may be long ago."""
    for name in os.environ.keys() | variables.keys():
        if name.startswith("TORCHSHARE_"):  # these describe this process, and have been set up for it already
            continue
        if name in variables:
            os.environ[name] = variables[name]
        else:
            del os.environ[name]
