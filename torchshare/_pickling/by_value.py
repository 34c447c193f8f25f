"""Functions and classes that the receiver cannot import, by value.

cloudpickle does the work, with two differences. First, a function is bound to the receiver's own module
globals, not to a copy, and only the names that the receiver lacks are filled in. Second, a class of
`__main__` arrives as the receiver's own class of that name, if there is one. So does a function, if the
receiver's has the same definition.

A global that the receiver should get by importing its module is sent only as a *spare*: a copy that is made
only if the value is small, and that moves no tensor to shared memory. The spare is needed because a receiver
may have been forked before the global was defined.
"""

import importlib
import io
import math
import os
import pickle
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle
from torch import Tensor, UntypedStorage

from .._compat.layouts import buffers
from .._system import interrupts
from .._system.weak import WeakValues
from . import ATOMS, Reduced, Reducer, closures, script
from .kinds import registered
from .message import Rules, current
from .namespaces import (
    fill_global,
    global_names,
    globals_of,
    has_name,
    is_module,
    lookup,
    main_globals,
    submodules,
    was_filled,
)
from .plain import is_plain
from .trial import Trial

_COPIED = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")
_LARGEST_SPARE = 256 << 10

_reduce_class = cloudpickle.Pickler(io.BytesIO()).reducer_override
# The functions and classes that this process has made from a message, and whose state is not set yet.
_unfinished: WeakValues[Any] = WeakValues()


def is_definition(obj: object) -> bool:
    return type(obj) in (types.FunctionType, closures.CachedFunction) or issubclass(type(obj), type)


class ByValue(Rules):
    """The rules for a receiver of which nothing is known: all of the script's definitions go by value."""

    reducers: Mapping[type, Reducer] = closures.REDUCERS

    def __init__(self) -> None:
        self._namespaces: dict[int, dict[str, Any]] = {}  # for globals that are no module's, by their id
        self._stamps: dict[int, object] = {}  # those of the globals that were tried, by their id

    def sends_by_value(self, definition: Any) -> bool:
        return getattr(definition, "__module__", None) in script.MAIN or not has_name(definition)

    def receiver_lacks(self, name: str) -> bool:
        """Whether the receiver is sure to have no such name in its main module.

        What has that name must then go by value, or fail the send.
        """
        return False

    def override(self, obj: Any) -> Any:
        if not is_definition(obj):
            return NotImplemented
        if isinstance(obj, type):
            if obj.__module__ == "__main__" and has_name(obj):
                return self._reduce_main_class(obj)
            return _reduce_class(obj)
        if not self.sends_by_value(obj):
            return NotImplemented
        if type(obj) is types.FunctionType:
            return self._reduce_function(obj)
        by_name = hasattr(obj, "__qualname__") and _script_defines(obj)
        return NotImplemented if by_name else closures.reduce_cached_function(obj)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        named = lookup("__main__", function.__qualname__) is function
        top_level = _script_defines(function)
        attributes = {name: getattr(function, name) for name in _COPIED}
        if top_level and not self._is_light((attributes, function.__closure__)):
            return NotImplemented  # by name, as pickle sends it
        values, lacking = self._globals_of(function)
        stamps = {name: self._stamps.get(id(function.__globals__[name])) for name in values}
        modules = list(submodules(function.__code__, values))
        state = _FunctionState(attributes, values, stamps, lacking, modules)
        twin = (function.__qualname__, _likeness(function, top_level), top_level) if named else None
        home = self._home_of(function.__globals__)
        arguments = function.__code__, home, function.__name__, function.__closure__, twin
        return make_function, arguments, state, None, None, fill_function

    def _is_light(self, obj: object) -> bool:
        scales = _Essentials(_LARGEST_SPARE)
        return scales.failure_of(obj) is None and not scales.would_move

    def _globals_of(self, function: types.FunctionType) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the globals to send with the function, and the reason for each that cannot be sent."""
        values, lacking = {}, {}
        for name in global_names(function.__code__):
            if name in function.__globals__:
                value = function.__globals__[name]
                scales = _Essentials(
                    _LARGEST_SPARE if script.defines(function.__globals__, name) else math.inf
                )
                error = scales.failure_of(value)
                self._stamps[id(value)] = os.getpid(), id(value), scales.checksum
                if error is None and scales.would_move and not is_plain(value):
                    error = pickle.PicklingError("it holds tensors, and the receiver should have its own")
                if error is None:
                    values[name] = _Copy(value) if scales.would_move else value
                elif self._needs_global(function, name):
                    values[name] = value  # The pickler meets the error itself.
                else:
                    lacking[name] = f"{type(error).__name__}: {error}"
        return values, lacking

    def _needs_global(self, function: types.FunctionType, name: str) -> bool:
        """Whether the receiver is sure to fail in `fill_function` unless this global is sent."""
        in_main = function.__globals__.get("__name__") in script.MAIN
        return in_main and not _is_method(function) and self.receiver_lacks(name)

    def _home_of(self, namespace: dict[str, Any]) -> str | dict[str, Any]:
        """Returns the name of the module that has these globals.

        Globals that belong to no module, such as those given to `exec`, get a fresh dict instead.
        """
        if is_module(namespace):
            return namespace["__name__"]
        return self._namespaces.setdefault(id(namespace), {"__name__": namespace.get("__name__")})

    def _reduce_main_class(self, cls: type) -> Any:
        make, arguments, state, _, _, fill = _reduce_class(cls)
        may_have_it = not self.receiver_lacks(cls.__qualname__.partition(".")[0])
        if may_have_it and _Essentials().failure_of((arguments, state)) is not None:
            return NotImplemented  # by name, as pickle sends it
        return make_class, (cls.__qualname__, make, arguments), (fill, state), None, None, fill_class


class ForChild(ByValue):
    """The rules for a spawn or forkserver child, of whose main module the sender knows more.

    Only what the child could not import goes by value: a lambda, a function or class that is defined inside a
    function, and what a notebook or the `if __name__ == "__main__"` block of a script defines.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sent: list[Any] = []

    def receiver_lacks(self, name: str) -> bool:
        return script.child_lacks(name)

    def sends_by_value(self, definition: Any) -> bool:
        if type(definition) in registered:
            return False
        try:
            pickle.dumps(definition)
        except (pickle.PicklingError, AttributeError) as error:
            interrupts.reraise(error)
            return True
        return definition.__module__ in script.MAIN and self.receiver_lacks(
            definition.__qualname__.partition(".")[0]
        )

    def override(self, obj: Any) -> Any:
        if not (is_definition(obj) and self.sends_by_value(obj)):
            return NotImplemented
        self._sent.append(obj)
        return super().override(obj)

    def parts_sent(self) -> Iterator[tuple[str, Any]]:
        # A later definition may be a part of an earlier one, and then has the more exact path.
        for definition in self._sent[::-1]:
            own = getattr(definition, "__qualname__", "function")
            for name, value in vars(definition).items():
                if name != "_abc_impl":  # Cloudpickle leaves out the caches of an abstract base class.
                    yield f"{own}.{name}", value
            if type(definition) is not types.FunctionType:
                continue
            yield f"a default argument of {own}", (definition.__defaults__, definition.__kwdefaults__)
            for name, cell in zip(definition.__code__.co_freevars, definition.__closure__ or (), strict=True):
                yield f"the variable {name!r} that {own} closes over", cell
            for name in global_names(definition.__code__):
                if name in definition.__globals__ and self._needs_global(definition, name):
                    yield f"the global {name!r} that {own} uses", definition.__globals__[name]


class _Essentials(ByValue):
    """The rules for trying a global. They pass over whatever has a way to go even if it cannot be pickled.

    That is a function's own globals, and what the receiver may have by name.
    """

    def __init__(self, room: float = math.inf) -> None:
        """A trial fails as soon as it has more bytes than `room`. That is finite for a spare."""
        super().__init__()
        self._room = room
        self.would_move = False  # Whether sending a spare would move a tensor to shared memory.
        self.checksum = 0  # It differs once the object has changed.

    def failure_of(self, obj: object) -> Exception | None:
        return Trial(current(), self, write=self._write).failure_of(obj)

    def _write(self, data: Any) -> None:
        data = pickle.PickleBuffer(data).raw()
        self._add(data.nbytes)
        self.checksum = zlib.crc32(data, self.checksum)

    def _add(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise pickle.PicklingError("it is large, and the receiver should have its own")

    def override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor | UntypedStorage):  # A trial's bytes do not say which memory this is.
            self.checksum = zlib.crc32(id(obj).to_bytes(8), self.checksum)
        if self._room <= _LARGEST_SPARE and isinstance(obj, Tensor) and obj.is_cpu and not obj.is_shared():
            self._add(sum(part.untyped_storage().nbytes() for part in buffers(obj)))
            self.would_move = True
            return int, (0 if obj.is_inference() else obj._version,)
        return super().override(obj)

    def _is_light(self, obj: object) -> bool:
        return False

    def _globals_of(self, function: types.FunctionType) -> tuple[dict[str, Any], dict[str, str]]:
        return {}, {}

    def _reduce_main_class(self, cls: type) -> Any:
        return NotImplemented


class _Copy:
    """Arrives as a copy of plain data, whose tensors are not shared."""

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __reduce__(self) -> Reduced:
        return pickle.loads, (pickle.dumps(self._obj),)


class _FunctionState(NamedTuple):
    attributes: dict[str, Any]
    values: dict[str, Any]  # the values of the globals that the function uses
    stamps: dict[str, object]  # see `fill_global`
    lacking: dict[str, str]  # the globals that could not be sent, and why
    submodules: list[str]


def _script_defines(function: Any) -> bool:
    """Whether a receiver that imports the main module gets this function under its name."""
    named = lookup("__main__", function.__qualname__) is function
    return named and script.defines(vars(sys.modules["__main__"]), function.__qualname__.partition(".")[0])


def _is_method(function: types.FunctionType) -> bool:
    *owners, _ = function.__qualname__.split(".")
    return bool(owners) and owners[-1] != "<locals>"


def _likeness(function: Any, top_level: bool) -> list[Any] | None:
    """Returns data by which to tell whether the sender and the receiver have run the same definition.

    Returns None if the function has state of its own, such as a list in its closure. With `top_level`, the
    receiver has run the definition too. Defaults and attributes that are not `ATOMS` are then treated like
    globals: the receiver's own are used, so they are not compared.
    """
    attributes = {**vars(function), **(function.__kwdefaults__ or {})}
    inner = attributes.pop("__wrapped__", None)
    values = [*(function.__defaults__ or ()), *attributes.values()]
    if top_level:
        values = [value for value in values if type(value) in ATOMS]
    elif any(type(value) not in ATOMS for value in values):
        return None
    try:
        closed = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        return None
    # A decorator such as torch.no_grad() closes over helper functions, which are harmless. Any other object
    # in the closure, such as a container, is state.
    if any(type(value) not in ATOMS and not callable(value) for value in closed):
        return None
    own = [function.__code__, values, [value for value in closed if type(value) in ATOMS]]
    if inner is None:
        return own if all(type(value) in ATOMS for value in closed) else None
    rest = _likeness(inner, top_level) if type(inner) is types.FunctionType else None
    return rest and own + rest


def make_function(
    code: types.CodeType,
    home: str | dict[str, Any],
    name: str,
    closure: Any,
    twin: tuple[str, Any, bool] | None,
) -> types.FunctionType:
    # Prefer the receiver's own function if it has the same definition. Unlike a copy, it can be pickled by
    # name again, as torch.save(model) does.
    if twin is not None and twin[1] is not None:
        own = lookup("__main__", twin[0])
        if type(own) is types.FunctionType and _likeness(own, twin[2]) == twin[1]:
            return own
    function = types.FunctionType(
        code, globals_of(home) if isinstance(home, str) else home, name, None, closure
    )
    _unfinished[id(function)] = function
    if twin is not None and twin[0].isidentifier():
        _give_name(twin[0], function)
    return function


def fill_function(function: types.FunctionType, state: _FunctionState) -> None:
    namespace = function.__globals__
    if _unfinished.pop(id(function)) is not None:
        for name, value in state.attributes.items():
            setattr(function, name, value)
    for name, value in state.values.items():
        fill_global(namespace, name, value, state.stamps[name])
    for module in state.submodules:
        with interrupts.suppress(ImportError):
            importlib.import_module(module)
    # A missing global is an error for a function, but not for a method. A method is sent with its class
    # whether or not it is needed, and may never be called.
    for name, reason in state.lacking.items():
        if name not in namespace and not _is_method(function):
            raise pickle.UnpicklingError(
                f"{function.__qualname__} uses the global {name!r}, which this process lacks and which could "
                f"not be sent ({reason}). Define it at the top level before the process starts, or wrap it "
                "in torchshare.Local(factory)"
            )


def make_class(qualname: str, make: Any, arguments: Any) -> type:
    own = lookup("__main__", qualname)
    if isinstance(own, type) and not was_filled(globals_of("__main__"), qualname, own):
        return own
    cls = make(*arguments)
    _unfinished[id(cls)] = cls
    cls.__qualname__ = qualname
    if qualname.isidentifier():
        _give_name(qualname, cls)
    return cls


def _give_name(name: str, definition: Any) -> None:
    """Put it into `__main__`, so that pickle and torch.save can find it by name in this process."""
    for namespace in main_globals():
        fill_global(namespace, name, definition)


def fill_class(cls: type, state: tuple[Any, Any]) -> None:
    if _unfinished.pop(id(cls)) is not None:
        fill, values = state
        fill(cls, values)
