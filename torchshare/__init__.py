"""Tensors and models cross processes whole and fast. Importing this package is the whole set-up."""

import gc as _gc
import importlib as _importlib
import typing as _typing

import torch as _torch  # noqa: F401

# The objects that an import makes all stay alive, yet they would set off a collection. After torch's import,
# that can take longer than everything else here.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from ._heap.api import configure, empty, stats, trim
    from ._patches import install, uninstall
    from ._reducers.local import Local
    from ._system import imports as _imports
    from .errors import MessageExpired, TorchShareError, TorchShareWarning, WorkerError

    install()
finally:
    if _was_collecting:
        _gc.enable()

if _typing.TYPE_CHECKING:
    from . import cuda as cuda
    from . import distributed as distributed
    from ._channels.heap_queue import Queue
    from ._channels.latest import Latest
    from ._data.freezing import freeze
    from ._data.per_host import per_host
    from ._data.rows import Rows
    from ._diagnose.report import check
    from ._training import Run, Worker, get_context, hogwild, share

__version__ = "0.3.0"
__all__ = [
    "Latest",
    "Local",
    "MessageExpired",
    "Queue",
    "Rows",
    "Run",
    "TorchShareError",
    "TorchShareWarning",
    "Worker",
    "WorkerError",
    "check",
    "configure",
    "empty",
    "freeze",
    "get_context",
    "hogwild",
    "install",
    "per_host",
    "share",
    "stats",
    "trim",
    "uninstall",
]
# The module of each public name that is imported on first use.
_HOMES = {
    "Latest": "._channels.latest",
    "Queue": "._channels.heap_queue",
    "Rows": "._data.rows",
    "check": "._diagnose.report",
    "freeze": "._data.freezing",
    "per_host": "._data.per_host",
    **dict.fromkeys(("Run", "Worker", "get_context", "hogwild", "share"), "._training"),
}


def __getattr__(name: str) -> object:
    # These names are imported on first use, which keeps `import torchshare` fast.
    if name not in _HOMES and name not in ("cuda", "distributed"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _imports.lock:
        module = _importlib.import_module(_HOMES.get(name, f".{name}"), __name__)
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "cuda", "distributed"})
