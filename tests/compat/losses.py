"""Takes a name away from torch or the standard library, and then imports torchshare for the first time."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import pickle
import types

import torch

IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

torch.set_num_threads(1)
# Doctor imports these, and each fork would do so again.
for library in (
    "concurrent.futures.process",
    "importlib.metadata",
    "joblib",
    "multiprocessing.managers",
    "multiprocessing.pool",
    "tqdm",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(library)


class Absent:
    """Hides an attribute that a class inherits, or that cannot be deleted."""

    def __get__(self, instance, owner=None):
        raise AttributeError


def locate(module, attribute):
    *path, name = attribute.split(".")
    return functools.reduce(getattr, path, importlib.import_module(module)), name


def applies(module, attribute, way):
    """Whether this torch has the name, in a form that can be changed."""
    try:
        owner, name = locate(module, attribute)
    except ImportError:
        return False
    if way == "rename":
        return True
    return hasattr(owner, name) and (not isinstance(owner, type) or not owner.__flags__ & IMMUTABLE)


def rename(cls, name):
    def renamed(items):
        return tuple(f"{name}_2" if type(item) is str and item == name else item for item in items)

    for base in cls.__mro__:
        for method in (
            inspect.unwrap(value) for value in vars(base).values() if type(value) is types.FunctionType
        ):
            if code := getattr(method, "__code__", None):
                method.__code__ = code.replace(
                    co_names=renamed(code.co_names), co_consts=renamed(code.co_consts)
                )


def lose(owner, name, way):
    if name == "_from_dlpack":  # The public function calls it, and would outlive it.
        torch.from_dlpack = getattr(owner, name)
    if way == "rename":
        rename(owner, name)
    elif way == "remove" and isinstance(owner, type):
        setattr(owner, name, Absent())
    elif way == "remove":
        delattr(owner, name)
    elif way == "add a parameter":
        setattr(owner, name, lambda *arguments, needed: None)
    else:
        setattr(owner, name, lambda: None)


def can_send():
    """Whether a module and a tensor cross a pipe, and the tensor arrives as the same memory."""
    with contextlib.suppress(Exception):
        reader, writer = multiprocessing.Pipe()
        tensor = torch.zeros(2)
        writer.send([tensor, torch.nn.Linear(1, 1)])
        reader.recv()[0].add_(1)
        return tensor.tolist() == [1, 1] and pickle.loads(pickle.dumps(tensor)).tolist() == [1, 1]
    return False


def suffer(module, attribute, way, features):
    owner, name = locate(module, attribute)
    lose(owner, name, way)
    lost = inspect.getattr_static(owner, name, None)
    # A function that has dropped its parameters no longer does its job, for stock torch either.
    stock_can_send = way != "drop the parameters" and can_send()

    from torchshare._commands import doctor
    from torchshare._compat import probes
    from torchshare._patches import table

    report, off = doctor.report(), probes.failures()
    for feature in features:
        assert f"feature {feature!r} is off" in report, report
    assert not features or name in report, report
    # Any other feature that is off names this loss too, or requires one that does.
    assert all(name in reason or "requires" in reason for reason in off.values()), off
    assert inspect.getattr_static(owner, name, None) is lost
    in_force = {
        str(change) for feature in table.FEATURES if feature.name not in off for change in feature.changes
    }
    for feature in (feature for feature in table.FEATURES if feature.name in off):
        for patch in (change for change in feature.changes if hasattr(change, "attribute")):
            now = inspect.getattr_static(*locate(patch.module, patch.attribute), None)
            home = getattr(getattr(now, "__func__", now), "__globals__", {}).get("__name__", "")
            assert str(patch) in in_force or not home.startswith("torchshare"), f"{patch} is still patched"
    assert not stock_can_send or can_send()
