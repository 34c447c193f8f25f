"""Names: what goes by its name, which globals a function uses, and where they go in the receiver."""

import dis
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

MAIN = ("__main__", "__mp_main__")
_GLOBAL_ACCESS = {dis.opmap[name] for name in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")}
# The globals that messages have filled in. It maps (id of the namespace, name) to the id of the value, and to
# the sender's stamp for it.
_filled: dict[tuple[int, str], tuple[int, object]] = {}
_stand_ins: dict[str, dict[str, Any]] = {}  # globals for modules that cannot be imported here


def has_name(definition: Any) -> bool:
    """Whether pickle would find a function or a class under its own name."""
    return lookup(definition.__module__, getattr(definition, "__qualname__", "")) is definition


def lookup(module: str, qualname: str) -> Any:
    """Returns the object of that name, or None if there is none or its module is not imported."""
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def is_module(namespace: dict[str, Any]) -> bool:
    name = namespace.get("__name__", "")
    own = getattr(sys.modules.get(name), "__dict__", None)
    return name == "__mp_main__" or namespace is own or namespace is _stand_ins.get(name)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def global_names(code: types.CodeType) -> dict[str, None]:
    steps = (step for inner in _codes(code) for step in dis.get_instructions(inner))
    return dict.fromkeys(step.argval for step in steps if step.opcode in _GLOBAL_ACCESS)


def submodules(code: types.CodeType, values: dict[str, Any]) -> Iterator[str]:
    """Yields the submodules that `code` may use through a package in `values`.

    Code that says `a.b` has only `a` among its globals, but the receiver must import `a.b` as well.
    """
    names = {name for inner in _codes(code) for name in inner.co_names}
    pending = [value.__name__ for value in values.values() if isinstance(value, types.ModuleType)]
    while pending:
        package = pending.pop()
        found = [f"{package}.{name}" for name in names if f"{package}.{name}" in sys.modules]
        pending += found
        yield from found


def globals_of(name: str) -> dict[str, Any]:
    if name in MAIN:
        # In a spawned child, `__main__` holds a copy of the script's globals. The script's functions still
        # use the original dict, so that is the one to find.
        main = vars(sys.modules["__main__"])
        for value in list(main.values()):
            if type(value) is types.FunctionType and value.__globals__.get("__name__") == "__mp_main__":
                return value.__globals__
        return main
    try:
        return vars(importlib.import_module(name))
    except ImportError:
        return _stand_ins.setdefault(name, {"__name__": name})


def main_globals() -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the globals that the script's functions use, and the globals in which pickle looks names up.

    In a spawned child, these are two different dicts.
    """
    return globals_of("__main__"), vars(sys.modules["__main__"])


def fill_global(namespace: dict[str, Any], name: str, value: Any, stamp: object = None) -> None:
    """The receiver's own value is never replaced.

    One that an earlier message filled in is replaced if the sender's has changed since, which `stamp` tells.
    Otherwise it stays, with whatever the receiver has done to it.
    """
    if name in namespace:
        identity, earlier = _filled.get((id(namespace), name), (None, None))
        if identity != id(namespace[name]) or (stamp is not None and stamp == earlier):
            return
    namespace[name] = value
    if is_module(namespace):
        _filled[id(namespace), name] = id(value), stamp


def was_filled(namespace: dict[str, Any], name: str, value: object) -> bool:
    """Whether an earlier message put `value` there."""
    return _filled.get((id(namespace), name), (None,))[0] == id(value)
