"""The program's globals, which a forked worker inherits and any other has to be sent.

A worker that is not forked imports the script and the program's modules again. That makes their globals anew,
and skips the main guard. So each global that the job uses is sent with it, and set in the worker while the
job loads. The same goes for what else an import makes: the attributes of classes, and what functions hold.

Pickling may leave out a tensor that a fork would share: its holder goes by name, has a `__getstate__`, or
cannot be pickled. If the worker has made a tensor of its own in that place, it gets the parent's memory.
"""

import contextvars
import enum
import io
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._compat.torch_names import DisableTorchFunctionSubclass
from .._pickling import ATOMS, Reduced
from .._pickling.namespaces import globals_of, has_name, is_module, main_globals
from .._pickling.script import MAIN
from .._system import interrupts
from ..errors import TorchShareError
from .reach import Reach, Start, follow, is_dunder, loaded_modules, routes_to
from .sharing import MOST_BORROWED_BYTES, checksum, parts_of

# Objects of these libraries that cannot be pickled, such as a queue or a lock, connect processes.
_CONNECTING = ("multiprocessing", "_multiprocessing", "mmap")
_SMALL = 100  # A container of up to this many plain values counts as a setting.


class Binding(NamedTuple):
    """Loading this sets `name` to `value` in the `holder`: a module's name, a class or a function."""

    holder: Any
    name: str | int  # a number is that of a variable in a function's closure
    value: Any

    def __reduce__(self) -> Reduced:
        return _bind, tuple(self)


def bindings_of(reach: Reach) -> list[Binding]:
    """What the job uses of the program's modules, classes and functions, as it is now."""
    found = []
    for namespace, used in reach.globals.values():
        # A setting may be looked up by a name that is not in the code, as with getattr(config, name).
        names = [n for n, value in namespace.items() if n in used or (n[:1] != "_" and _is_small(value))]
        if is_module(namespace):
            found += [Binding(namespace["__name__"], name, namespace[name]) for name in names]
    for cls in reach.classes:
        if has_name(cls) and not issubclass(cls, enum.Enum):
            found += [
                Binding(cls, *item) for item in vars(cls).items() if _may_differ_from_import(cls, *item)
            ]
    for named in filter(has_name, reach.functions):
        layers = _layers_of(named)
        for layer in layers:
            if reach.is_own(layer.__globals__):
                holder, held = _Layer(named, _place_of(layer)), _held_by(layer).items()
                found += [
                    Binding(holder, *item) for item in held if not any(item[1] is each for each in layers)
                ]
    return found


def _layers_of(function: Any) -> list[Any]:
    """A function, and those that it wraps."""
    layers: list[Any] = []
    while type(function) is types.FunctionType and function not in layers:
        layers.append(function)
        function = vars(function).get("__wrapped__")
    return layers


def _place_of(function: types.FunctionType) -> tuple[Any, ...]:
    return function.__code__.co_qualname, function.__code__.co_firstlineno, function.__code__.co_freevars


def _held_by(function: types.FunctionType) -> dict[str | int, Any]:
    held: dict[str | int, Any] = {
        name: value for name, value in vars(function).items() if not is_dunder(name)
    }
    held |= {name: value for name in ("__defaults__", "__kwdefaults__") if (value := getattr(function, name))}
    for number, cell in enumerate(function.__closure__ or ()):
        with interrupts.suppress(ValueError):  # the variable has no value
            held[number] = cell.cell_contents
    return held


class _Layer(NamedTuple):
    """Arrives as one of the functions under a name. The receiver may have other wrappers around it."""

    named: Any
    place: tuple[Any, ...]

    def __reduce__(self) -> Reduced:
        return _find_layer, tuple(self)


def _find_layer(named: Any, place: tuple[Any, ...]) -> Any:
    return next((layer for layer in _layers_of(named) if _place_of(layer) == place), None)


def _is_small(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        items = value.values() if type(value) is dict else value
        return len(value) <= _SMALL and all(type(item) in ATOMS for item in items)
    return type(value) in ATOMS and sys.getsizeof(value) <= 100 * _SMALL


def _may_differ_from_import(cls: type, name: str, value: Any) -> bool:
    """Whether the attribute is data, or a method that the class statement has not defined as it is now."""
    function: Any = value.fget if type(value) is property else value
    function = function.__func__ if type(value) in (classmethod, staticmethod) else function
    if type(function) is types.FunctionType:
        # A method that has its own name is sent as a function, unless a wrapper hides it from that name.
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        hides_data = not has_name(function) and not all(map(_is_small, defaults))
        is_generated = (
            is_dunder(name) and function.__code__.co_filename[:1] == "<" and "lambda" not in function.__name__
        )
        is_moved = function.__qualname__ != f"{cls.__qualname__}.{name}" or cls.__module__ in MAIN
        return (
            (hides_data or is_moved) and not is_generated and function.__module__ in (cls.__module__, *MAIN)
        )
    return not (is_dunder(name) or name == "_abc_impl" or hasattr(type(value), "__get__"))


def library_globals(reach: Reach, values: list[Any]) -> dict[int, tuple[str, str]]:
    """Those of `values` that are globals of a library, each by its id, with the module and the name there.

    The worker must use its own of these. A copy of `os.environ` or of a sentinel would not be the real one.
    """
    wanted = {
        id(value)
        for value in values
        if type(value) not in (*ATOMS, list, tuple, dict, set)
        and not (
            callable(value)
            or isinstance(value, types.ModuleType | Tensor)
            or reach.is_own_definition(type(value))
        )
    }
    found: dict[int, tuple[str, str]] = {}
    for namespace in map(vars, loaded_modules() if wanted else ()):
        if not wanted.isdisjoint(map(id, list(namespace.values()))) and not reach.is_own(namespace):
            names = {
                id(v): n
                for n, v in namespace.items()
                if id(v) in wanted and n not in ("_", "last_value", "last_exc")
            }
            found |= {key: (namespace["__name__"], name) for key, name in names.items() if key not in found}
    return found


class _Unsent(NamedTuple):
    """Stands for a value that cannot be pickled. The worker keeps its own, if that is like the parent's."""

    reason: str
    likeness: Any  # None if no value of the worker's can take its place
    parts: dict[Any, Any]  # what is set inside the worker's own


def sendable(value: Any, failure_of: Callable[[Any], Exception | None], reach: Reach, depth: int = 8) -> Any:
    """Returns `value`, or what stands for it if it cannot be pickled."""
    if type(value) in ATOMS or (error := failure_of(value)) is None:
        return value
    reason = f"{type(error).__name__}: {error}"
    is_holder = isinstance(value, dict | list | tuple) or type(value).__name__.endswith("Namespace")
    if depth and (is_holder or reach.is_own_definition(type(value))) and (parts := _parts(value)) is not None:
        sent = {key: sendable(part, failure_of, reach, depth - 1) for key, part in parts.items()}
        if all(type(key) in ATOMS for key in sent) and _Unsent in map(type, sent.values()):
            return _Unsent(reason, type(value).__qualname__, sent)
    return _Unsent(reason, _likeness(value), {})


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else getattr(value, "__dict__", None)


def _likeness(value: Any) -> Any:
    """Returns data by which to tell whether two processes have made the same value."""
    inside = Reach({"": value}, code=False)
    if any(str(kind.__module__).partition(".")[0] in _CONNECTING for kind in inside.kinds):
        return None
    if getattr(value, "gi_suspended", False):  # a generator that the parent has begun to use
        return None
    # The values of most tensors need not be equal, since `adopt_tensors` replaces them.
    tensors = [
        repr((each.shape, each.dtype) if _is_light(each) else checksum(each))
        for each in inside.of_kind(Tensor)
        if parts_of(each)
    ]
    text = re.sub(r"0x[0-9a-fA-F]+|__mp_main__|__main__|(fd|owner|count)=\d+|(un)?locked", "", repr(value))
    with interrupts.suppress(Exception):  # such as tell() on a text file whose lines have been iterated
        return text, sorted(tensors), _state_of(value)
    return None


def _state_of(value: Any) -> Any:
    """What using an object changes, and its `repr` does not show."""
    if isinstance(value, io.IOBase):  # where a file is written to does not depend on who has opened it
        return value.tell() if not value.closed and value.readable() and value.seekable() else None
    if isinstance(value, contextvars.ContextVar):
        return repr(value.get(None))
    if type(value) is getattr(sys.modules.get("sqlite3"), "Connection", None):  # one in memory has no file
        return None if value.execute("pragma database_list").fetchone()[2] else value.total_changes
    attributes = getattr(value, "__dict__", {}).items()
    return {name: len(each) for name, each in attributes if type(each) in (list, set, dict, deque)}


def _resolve(sent: Any, own: Any, path: str) -> Any:
    if type(sent) is not _Unsent:
        return sent
    if not sent.parts:
        is_alike = sent.likeness is not None and sent.likeness == _likeness(own)
        return own if is_alike else _Missing(path, sent.reason)
    if type(own).__qualname__ != sent.likeness or (parts := _parts(own)) is None:
        return _Missing(path, sent.reason)
    is_container = isinstance(own, dict | list | tuple)
    steps = {key: f"{path}[{key!r}]" if is_container else f"{path}.{key}" for key in sent.parts}
    values = {key: _resolve(part, parts.get(key), steps[key]) for key, part in sent.parts.items()}
    if isinstance(own, tuple):
        return tuple.__new__(type(own), values.values())
    if isinstance(own, list):
        own[:] = values.values()
    else:
        parts.clear()
        parts.update(values)
    return own


def _bind(holder: Any, name: Any, value: Any) -> None:
    if holder is None:
        return
    if isinstance(holder, str):
        namespaces = main_globals() if holder in MAIN else [globals_of(holder)]
        value = _resolve(value, namespaces[0].get(name), f"the global {name}")
        for namespace in namespaces:
            namespace[name] = value
    elif isinstance(name, int):
        cell = holder.__closure__[name]
        own = cell.cell_contents if type(value) is _Unsent else None
        cell.cell_contents = _resolve(value, own, holder.__code__.co_freevars[name])
    else:
        own = vars(holder).get(name) if isinstance(holder, type) else getattr(holder, name, None)
        if (value := _resolve(value, own, f"{holder.__qualname__}.{name}")) is not own:
            (type.__setattr__ if isinstance(holder, type) else setattr)(holder, name, value)


class LeftOut(NamedTuple):
    """A tensor that the job reaches, and that its pickle lacks."""

    position: int  # in Watched.tensors
    start: Start
    steps: tuple[str, ...]
    data: Tensor | None  # None if it stays where it is


def left_out(tensors: dict[int, Tensor], roots: Mapping[str, Any], reach: Reach) -> list[LeftOut]:
    """`tensors` are given by their positions."""
    positions = {id(each): at for at, each in tensors.items() if parts_of(each) and each.is_leaf}
    routes = routes_to([tensors[at] for at in positions.values()], roots, reach) if positions else ()
    with DisableTorchFunctionSubclass():
        return [
            LeftOut(positions[id(each)], start, steps, each.detach() if _can_go_alone(each) else None)
            for start, steps, each in list(routes)
            if all(steps)
        ]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _is_light(tensor: Tensor) -> bool:
    return _is_dense(tensor) and tensor.untyped_storage().nbytes() <= MOST_BORROWED_BYTES


def _can_go_alone(tensor: Tensor) -> bool:
    """A data set may leave out a large mapped file, in order to map it again in the worker."""
    return _is_light(tensor) or (
        _is_dense(tensor) and (tensor.untyped_storage().resizable() or tensor.is_shared())
    )


def adopt_tensors(missing: list[LeftOut], roots: Mapping[str, Any], tensors: list[Any]) -> list[Tensor]:
    """Give the parent's memory to this worker's tensors in those places, and add them to `tensors`.

    Returns those that remain the worker's own.
    """
    arrived, private = set(map(id, tensors)), []
    for each, own in zip(missing, follow([(m.start, m.steps) for m in missing], roots), strict=True):
        if not isinstance(own, Tensor) or id(own) in arrived or not parts_of(own):
            continue
        data = each.data
        if data is not None and _is_dense(own) and (own.dtype, own.device) == (data.dtype, data.device):
            own.data = data
            tensors[each.position] = own
        elif not (parts_of(own)[-1].is_cpu and parts_of(own)[-1].is_shared()):
            private.append(own)
    return private


class _Missing:
    """Takes the place of a value that could not be sent. It raises only when the job uses it."""

    _text: str

    def __init__(self, path: str, reason: str) -> None:
        vars(self)["_text"] = (
            f"This worker was not forked, and {path} could not be sent to it ({reason}). Make it inside the "
            "training function, or wrap it in torchshare.Local(factory). Make a queue or a lock with "
            "torchshare.Queue() or torchshare.get_context()."
        )

    def _raise(self, *_: object, **__: object) -> NoReturn:
        raise TorchShareError(self._text)

    def __getattr__(self, name: str) -> NoReturn:
        if is_dunder(name):
            raise AttributeError(name)
        self._raise()

    __call__ = __bool__ = __len__ = __iter__ = __next__ = __contains__ = __enter__ = __exit__ = _raise
    __getitem__ = __setitem__ = __setattr__ = __eq__ = __str__ = __reduce_ex__ = _raise
    __hash__ = object.__hash__
