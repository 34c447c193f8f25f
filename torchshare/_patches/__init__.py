"""What the import changes in torch, multiprocessing and other libraries.

`table.py` lists the features, the other files define them, and `installation.py` applies them. A function
that a `Patch` names takes the stock attribute and returns its replacement.
"""

import gc

from .._heap import family
from .._reducers import storage as storage_reducer
from .._sparse import steps as sparse_step
from .._system.forks import lock
from . import storage, table, tensor
from .installation import Installation

_lock = lock()
_installed: Installation | None = None
_guards: Installation | None = None


def install() -> None:
    """Change torch and multiprocessing to use torchshare. The import calls this; a repeat does nothing."""
    global _installed, _guards
    with _lock:
        if _installed is None:
            storage_reducer.on_block.clear()
            if _guards is not None:
                _guards.undo()
            _installed, _guards = Installation(table.FEATURES), None
            family.start()


def uninstall() -> None:
    """Undo `install()`. Tensors that are in the heap stay shared, and can still be sent."""
    global _installed
    with _lock:
        if _installed is not None:
            _installed.undo()
            _installed = None
            gc.collect()
            if any(heap.in_use() for heap in family.heaps()):
                _guard_blocks()
            else:
                sparse_step.unwatch_all()
                storage_reducer.on_block.append(_guard_blocks)


def _guard_blocks() -> None:
    global _guards
    with _lock:
        if _installed is None and _guards is None:
            _guards = Installation([storage.HEAP, tensor.RESIZING])
