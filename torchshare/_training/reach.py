"""Finds everything that a job can reach, whatever holds it.

The walk asks the garbage collector what each object refers to, so it needs no list of containers. Code is the
exception. Of the program's own functions, classes and modules, the walk follows what their code names, or all
of a module if the code computes a name. It does not enter the globals, classes or modules of a library, since
those lead to every object in the process.
"""

import dis
import enum
import functools
import gc
import operator
import os
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import compress
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._pickling import ATOMS
from .._pickling.namespaces import global_names, globals_of, has_name, is_module
from .._pickling.script import MAIN
from .._system import interrupts

Item = tuple[str, Any]  # a path, or one step of a path, and the object that it leads to
Namespace = dict[str, Any]
Start = tuple[str | None, str]  # a module's name and a dotted name in it, or None and the name of a root

_SOUGHT = (torch.Tensor, torch.UntypedStorage, nn.Module, Optimizer, LRScheduler, torch.Generator)
_DEFINITIONS = (types.FunctionType, type, types.ModuleType)
_DEAD_ENDS = (types.CodeType, types.FrameType, types.TracebackType, numpy.number)
_ALWAYS_LIBRARIES = ("torch", "torchshare", "numpy")
# Code that uses one of these may look up any global of its own module, or any attribute of another.
_READ_GLOBALS = frozenset({"globals", "eval", "exec"})
_READ_ATTRIBUTES = frozenset({"getattr", "vars"})
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# Objects are handled in batches by built-in functions, since a loop in Python takes seconds for a data set of
# a million records. A batch of this size stays in the processor's cache.
_BATCH = 512
_holds_objects = operator.attrgetter("dtype.hasobject")


def _count_with_one_holder() -> int:
    holder: list[Any] = [[]]
    return max(map(sys.getrefcount, gc.get_referents(holder)))


_ONE_HOLDER = _count_with_one_holder()


class Reach:
    """The result of one walk from `roots`, which are given by name.

    The package of the root "fn" counts as the program's own even if it is installed. Without `code`, the walk
    enters no function, class or module. A `shallow` walk stops at the first tensor, module or optimizer.
    """

    def __init__(self, roots: Mapping[str, Any], code: bool = True, shallow: bool = False) -> None:
        self.functions: list[Any] = []  # those of the program, like `classes`
        self.classes: list[type] = []
        # By its id, each of the program's namespaces that the job touches, and the names that it uses there.
        self.globals: dict[int, tuple[Namespace, set[str]]] = {}
        self.kinds: set[type] = set()  # the classes of all objects met
        self._own_package = str(getattr(roots.get("fn"), "__module__", "")).partition(".")[0]
        self._code, self._shallow = code, shallow
        self._found: list[Any] = []
        self._modules: list[Namespace] = []  # the program's modules that were reached as objects
        self._words: set[str] = set()  # every name and string in the program's code so far
        self._plain: set[type] = set()
        self._special: set[type] = set()
        self._seen = {id(sys.modules), *(id(vars(each)) for each in loaded_modules())}
        self.add(*roots.values())

    def add(self, *roots: Any) -> None:
        self._walk([*roots])
        while attributes := [value for each in self._modules for value in self._use(each, self._words)]:
            self._walk(attributes)

    def of_kind(self, kind: Any) -> list[Any]:
        return [obj for obj in self._found if issubclass(type(obj), kind)]

    def is_own(self, namespace: Namespace) -> bool:
        """Whether these are the globals of a part of the program, and not of a library."""
        name, path = str(namespace.get("__name__")), namespace.get("__file__")
        package = name.partition(".")[0]
        if name in MAIN or package in _ALWAYS_LIBRARIES:
            return name in MAIN
        if not isinstance(path, str):
            return package not in sys.stdlib_module_names
        if "site-packages" in path or "dist-packages" in path:
            return package == self._own_package
        return not path.startswith(_STANDARD_LIBRARY)

    def is_own_definition(self, definition: Any) -> bool:
        module = sys.modules.get(str(getattr(definition, "__module__", None)))
        return module is None or self.is_own(vars(module))

    def _walk(self, objects: list[Any]) -> None:
        pending = [objects]
        while pending:
            batch = pending[-1][-_BATCH:]
            del pending[-1][-_BATCH:]
            if not pending[-1]:
                pending.pop()
            kinds = set(map(type, batch))
            for kind in kinds - self.kinds:
                self._classify(kind)
            if special := self._special & kinds:
                pending.append(self._enter_special(_of_kinds(batch, special, kinds)))
            if plain := self._plain & kinds:
                batch = _of_kinds(batch, plain, kinds)
                pending.append(gc.get_referents(*self._unseen_containers(batch)))

    def _classify(self, kind: type) -> None:
        self.kinds.add(kind)
        if issubclass(kind, (*_SOUGHT, *_DEFINITIONS, numpy.ndarray, weakref.ref)):
            self._special.add(kind)
        elif kind not in ATOMS and not issubclass(kind, _DEAD_ENDS):
            self._plain.add(kind)

    def _unseen_containers(self, batch: list[Any]) -> Iterable[Any]:
        # An object with one holder cannot be met twice. Not noting those saves most of the time and memory.
        counts = list(map(sys.getrefcount, batch))
        if max(counts) <= _ONE_HOLDER:
            return batch
        if min(counts) > _ONE_HOLDER:
            return self._unseen(batch)
        several = list(map(_ONE_HOLDER.__lt__, counts))
        return [*compress(batch, map(operator.not_, several)), *self._unseen([*compress(batch, several)])]

    def _unseen(self, objects: list[Any]) -> Iterable[Any]:
        by_id = dict(zip(map(id, objects), objects, strict=True))
        for key in self._seen.intersection(by_id):
            del by_id[key]
        self._seen.update(by_id)
        return by_id.values()

    def _enter_special(self, objects: list[Any]) -> list[Any]:
        objects = [obj for obj in objects if type(obj) is not numpy.ndarray or _holds_objects(obj)]
        return [inner for obj in self._unseen(objects) for inner in self._inside(obj)]

    def _inside(self, obj: Any) -> list[Any]:
        kind = type(obj)
        if issubclass(kind, _DEFINITIONS):
            return self._inside_definition(obj) if self._code else []
        inner = gc.get_referents(obj)
        if issubclass(kind, _SOUGHT):
            self._found.append(obj)
            if self._shallow:
                return []
        # The garbage collector does not see what these hold.
        if issubclass(kind, nn.Module):
            for table in ("_parameters", "_buffers"):  # a ScriptModule keeps them in C++
                inner += [tensor for _, tensor in vars(obj).get(table, {}).items()]
        elif issubclass(kind, numpy.ndarray) and obj.dtype.hasobject:
            inner += numpy.asarray(obj).ravel().tolist()
        elif issubclass(kind, weakref.ref):
            inner.append(weakref.ref.__call__(obj))
        return inner

    def _inside_definition(self, obj: Any) -> list[Any]:
        if issubclass(type(obj), types.ModuleType):
            if self.is_own(vars(obj)):
                self._modules.append(vars(obj))
            return []
        if issubclass(type(obj), type):
            if not self.is_own_definition(obj):
                return []
            self.classes.append(obj)
            return [
                type(obj),
                *obj.__bases__,
                *(value for name, value in vars(obj).items() if name != "_abc_impl"),
            ]
        # A library's function may be a decorator's wrapper, which holds the program's function in its
        # closure.
        inner = [obj.__defaults__, obj.__kwdefaults__, obj.__closure__, vars(obj)]
        if self.is_own_definition(obj):
            self.functions.append(obj)
        if self.is_own(obj.__globals__):
            inner += self._named_by(_uses_of(obj.__code__), obj.__globals__)
        return inner

    def _named_by(self, uses: "_Uses", namespace: Namespace) -> list[Any]:
        self._words |= uses.words
        named = self._use(namespace, uses.globals)
        modules = [module for name in uses.imports for module in _modules_named(name, namespace)]
        if uses.globals & _READ_GLOBALS or ("__name__" in uses.globals and "modules" in uses.words):
            named += self._use_all(namespace)
        if uses.globals & _READ_ATTRIBUTES:
            for each in [*modules, *map(namespace.get, sorted(uses.globals))]:
                if issubclass(type(each), types.ModuleType) and self.is_own(vars(each)):
                    named += self._use_all(vars(each))
        return named + modules

    def _use_all(self, namespace: Namespace) -> list[Any]:
        # IPython lists what it has added to a notebook's globals, such as the results of all cells.
        shell = namespace["get_ipython"]() if callable(namespace.get("get_ipython")) else None
        return self._use(namespace, namespace.keys() - getattr(shell, "user_ns_hidden", {}).keys())

    def _use(self, namespace: Namespace, names: Iterable[str]) -> list[Any]:
        """Note that the job uses these names, and return the values of those that are new."""
        _, used = self.globals.setdefault(id(namespace), (namespace, set()))
        new = sorted(name for name in namespace.keys() & names if name not in used and not is_dunder(name))
        used.update(new)
        return [namespace[name] for name in new]


def _of_kinds(batch: list[Any], wanted: set[type], present: set[type]) -> list[Any]:
    return batch if wanted == present else list(compress(batch, map(wanted.__contains__, map(type, batch))))


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def loaded_modules() -> list[types.ModuleType]:
    """The modules in `sys.modules`, but for those that would be executed by a look at them."""
    modules = list(sys.modules.values())
    eager = types.ModuleType.__getattribute__
    return [m for m in modules if issubclass(type(m), types.ModuleType) and type(m).__getattribute__ is eager]


class _Uses(NamedTuple):
    globals: frozenset[str]
    imports: frozenset[str]
    words: frozenset[str]


@functools.lru_cache(4096)
def _uses_of(code: types.CodeType) -> _Uses:
    imports = {step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"}
    words = {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            imports |= _uses_of(inner).imports
            words |= _uses_of(inner).words
    return _Uses(frozenset(global_names(code)), frozenset(imports), frozenset(words))


def _modules_named(name: str, namespace: Namespace) -> list[Any]:
    """The modules that an import of `name` inside a function may mean, be it absolute or relative."""
    packages = str(namespace.get("__package__") or "").split(".")
    candidates = (".".join(filter(None, [*packages[:depth], name])) for depth in range(len(packages) + 1))
    return [sys.modules[each] for each in candidates if each in sys.modules]


def walk(roots: Iterable[Item], within: Callable[[str, Any], Iterable[Item]]) -> Iterator[Item]:
    """Yield each object that the roots lead to, once, with the shortest path to it.

    `within(path, obj)` gives the objects to visit from `obj`, each with its whole path. This is far slower
    than `Reach`, and is for small things.
    """
    pending = deque(roots)
    seen: dict[int, Any] = {}  # it keeps the objects alive, so that no id is used twice
    while pending:
        path, obj = pending.popleft()
        if type(obj) not in ATOMS and id(obj) not in seen:
            seen[id(obj)] = obj
            yield path, obj
            pending += within(path, obj)


def path_to(target: Any, roots: Mapping[str, Any]) -> str:
    """How the program would name an object that the roots reach, for an error message."""
    for (_, name), steps, _ in routes_to([target], roots, Reach(roots)):
        return (name + "".join(steps)).rpartition("<locals>.")[2]  # a closure's variable goes by its name
    return f"a {type(target).__name__}"


def routes_to(
    targets: list[Any], roots: Mapping[str, Any], reach: Reach
) -> Iterator[tuple[Start, tuple[str, ...], Any]]:
    """Yield each target with a short route to it: where that starts, and its steps.

    This is far slower than `Reach`. So large containers come last, and the search ends with the last target.
    """
    starts: list[tuple[Start, Any]] = [((None, name), root) for name, root in roots.items()]
    starts += [((cls.__module__, cls.__qualname__), cls) for cls in reach.classes if has_name(cls)]
    for namespace, used in reach.globals.values():
        module = namespace["__name__"] if is_module(namespace) else None
        starts += [((module, name), namespace[name]) for name in sorted(used)]
    soon: deque[tuple[Start, tuple[str, ...], Any]] = deque((start, (), obj) for start, obj in starts)
    large: deque[tuple[Start, tuple[str, ...], Any]] = deque()
    wanted, own_classes = set(map(id, targets)), set(map(id, reach.classes))
    seen: dict[int, Any] = {id(sys.modules): None} | {id(vars(each)): None for each in loaded_modules()}
    while wanted and (soon or large):
        is_due = not soon
        start, steps, obj = route = (soon or large).popleft()
        kind = type(obj)
        if id(obj) in seen or (issubclass(kind, type) and id(obj) not in own_classes):
            continue
        if kind in (list, tuple, dict, set, deque) and len(obj) > _BATCH and not is_due:
            large.append(route)
            continue
        seen[id(obj)] = obj  # this keeps the object alive, so that no id is used twice
        if id(obj) in wanted:
            wanted.remove(id(obj))
            yield route
        soon += ((start, (*steps, step), each) for step, each in _steps_from(obj) if type(each) not in ATOMS)


def follow(routes: Iterable[tuple[Start, tuple[str, ...]]], roots: Mapping[str, Any]) -> Iterator[Any | None]:
    """Yield what each of another process's routes leads to in this one, or None if it leads nowhere."""
    known: dict[int, tuple[Any, dict[str, Any]]] = {}
    for (module, name), steps in routes:
        first, *rest = name.split(".")
        obj = (roots if module is None else globals_of(module)).get(first)
        for step in (*(f".{each}" for each in rest), *steps):
            if id(obj) not in known:
                known[id(obj)] = obj, dict(_steps_from(obj))
            obj = known[id(obj)][1].get(step) if step else None
        yield obj


def _steps_from(obj: Any) -> Iterator[Item]:
    """What `obj` holds. The step is empty where it has no name that would be the same in another process."""
    kind = type(obj)
    if issubclass(kind, (types.ModuleType, *_DEAD_ENDS)):
        return
    if issubclass(kind, dict):
        for key, item in dict.items(obj):
            yield f"[{key!r}]" if type(key) in ATOMS or isinstance(key, enum.Enum) else "", item
    elif issubclass(kind, (list, tuple, deque)):
        yield from ((f"[{index}]", item) for index, item in enumerate(obj))
    if kind in (dict, list, tuple):
        return
    yield from ((f".{name}", value) for name, value in _attributes_of(obj).items())
    if not issubclass(kind, _DEFINITIONS):
        yield from (("", inner) for inner in gc.get_referents(obj))


def _attributes_of(obj: Any) -> dict[str, Any]:
    """Reads only what is stored, since a property could run any code."""
    kind: Any = type(obj)
    if kind is types.FunctionType:
        cells = zip(obj.__code__.co_freevars, map(gc.get_referents, obj.__closure__ or ()), strict=True)
        variables = {f"<locals>.{name}": held[0] for name, held in cells if held}
        return {
            **vars(obj),
            **variables,
            "__defaults__": obj.__defaults__,
            "__kwdefaults__": obj.__kwdefaults__,
        }
    attributes = dict(getattr(obj, "__dict__", {})) if kind.__dictoffset__ else {}
    for table in ("_parameters", "_buffers", "_modules") if issubclass(kind, nn.Module) else ():
        attributes.update(attributes.pop(table, {}).items())
    for name, slot in () if issubclass(kind, type) else _slots_of(kind):
        with interrupts.suppress(AttributeError):  # the slot is empty
            attributes[name] = slot.__get__(obj)
    return attributes


@functools.lru_cache(1024)
def _slots_of(kind: Any) -> list[tuple[str, Any]]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [item for item in members if type(item[1]) is types.MemberDescriptorType]
