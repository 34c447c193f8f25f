"""What a forked worker inherits, and any other has to be sent: torch's settings, and the program's globals.

A worker that is not forked imports the script and the program's modules again. That makes their globals anew,
and skips the main guard. So each global that the job uses is sent with it, and set in the worker while the
job loads. The same goes for what else an import makes: the attributes of classes, and what functions hold.

Pickling may leave out a tensor that a fork would share: its holder goes by name, has a `__getstate__`, or
cannot be pickled. If the worker has made a tensor of its own in that place, it gets the parent's memory.
"""

import enum
import functools
import gc
import multiprocessing
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._compat.torch_names import DisableTorchFunctionSubclass
from .._pickling import ATOMS, Reduced
from .._pickling.namespaces import globals_of, has_name, is_module, main_globals
from .._pickling.script import MAIN
from .._system import interrupts
from ..errors import TorchShareError
from .reach import Reach, Start, follow, is_dunder, loaded_modules, routes_to
from .sharing import MOST_BORROWED_BYTES, checksum, parts_of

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
# Objects of these libraries that cannot be pickled, such as a queue or a lock, connect processes.
_CONNECTING = ("multiprocessing", "_multiprocessing", "mmap")
_SMALL = 100  # A container of up to this many plain values counts as a setting.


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
    return text, sorted(tensors)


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


def calls_cached_by(function: Any) -> list[tuple[tuple[Any, ...], dict[str, Any], Any]]:
    """The arguments and the result of each call in the cache of a function from `functools.lru_cache`."""
    held, typed = gc.get_referents(function), function.cache_parameters()["typed"]
    size = function.cache_info().currsize
    tables = [
        each for each in held if type(each) is dict and each is not vars(function) and len(each) == size
    ]
    calls = []
    for key in list(tables[-1]) if tables else ():
        # A key has the positional arguments, a mark, the keywords and their values, and then any types.
        parts = key if type(key) is tuple else (key,)
        marks = [at for at, part in enumerate(parts) if type(part) is object and id(part) in map(id, held)]
        args = parts[: marks[0] if marks else len(parts) // (1 + typed)]
        count = (len(parts) - 1 - len(args) * (1 + typed)) // (2 + typed) if marks else 0
        pairs = parts[len(args) + 1 :][: 2 * count]
        kwargs = dict(zip(pairs[::2], pairs[1::2], strict=True))
        calls.append((args, kwargs, function(*args, **kwargs)))
    return calls


def reduce_with_cache(function: Any, calls: list[Any]) -> Reduced:
    """A cached function often holds the program's one instance of something, so it keeps its results."""
    results: list[Any] = []
    arguments = function.__wrapped__, function.cache_parameters(), results
    return _make_cached, arguments, (calls, results), None, None, _fill_cache


def _make_cached(inner: Any, parameters: dict[str, Any], results: list[Any]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return results.pop() if results else inner(*args, **kwargs)

    return functools.update_wrapper(functools.lru_cache(**parameters)(call), inner)


def _fill_cache(function: Any, state: tuple[list[Any], list[Any]]) -> None:
    calls, results = state
    for args, kwargs, result in calls:
        results.append(result)
        function(*args, **kwargs)
        results.clear()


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
