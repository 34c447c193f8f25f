"""Importing on first use, and running code once another module has been imported."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Hold this around an import that may run on any thread, such as a queue's feeder. A fork waits for it, since
# the child would inherit a half-imported module, whose lock nobody would ever release.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Watcher:
    """An entry of `sys.meta_path` that calls `callback(name)` after each of `names` has been executed."""

    def __init__(self, names: set[str], callback: Callable[[str], None]) -> None:
        self._names, self._callback = names, callback

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[str], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module.__name__)
