"""The modules that the fork server imports before it forks. They change only when `preload` is called."""

from collections.abc import Sequence

from .._compat import probes
from .installation import Action, Feature

_FEATURE = "fork server"
# The list of modules that the program had chosen before `preload` added to it. `uninstall()` restores it.
_chosen: list[str] | None = None
_applied: list[str] = []


def preload(modules: Sequence[str]) -> None:
    """Adds to the modules of a fork server that has not started yet."""
    global _chosen, _applied
    from multiprocessing import forkserver

    if not probes.works(_FEATURE):
        return
    current = _current()
    if current != _applied:
        _chosen = current
    # The default list is ["__main__"], and it is dropped: a script that uses CUDA at its top level would
    # initialise CUDA in the server.
    _applied = list(dict.fromkeys([*([] if current == ["__main__"] else current), *modules]))
    forkserver.set_forkserver_preload(_applied)


def _current() -> list[str]:
    from multiprocessing import forkserver

    return list(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]


def _restore() -> None:
    if _chosen is not None and _current() == _applied:
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(_chosen)


FEATURES = [
    Feature(
        _FEATURE,
        [Action("preloading torch in the fork server, once get_context() has chosen one", lambda: _restore)],
        when="multiprocessing.forkserver",
    )
]
