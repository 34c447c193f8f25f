"""What `python -m torchshare doctor` prints."""

import contextlib
import importlib
import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from .. import __version__
from .._compat import probes
from .._config import options
from .._heap import api, family
from .._patches import table
from .._reducers import storage
from .._system.extension import native


def report() -> str:
    return "\n".join(f"{name}: {value}" for name, value in _facts())


def _facts() -> Iterator[tuple[str, object]]:
    stats = api.stats()
    yield "transport", stats.transport
    if reason := family.why_no_heap():
        yield "why", reason
    yield "torchshare", __version__
    yield "torch", torch.__version__
    yield from ((name, _version(name)) for name in ("numpy", "cloudpickle"))
    yield "python", platform.python_version()
    yield "system", platform.platform()
    yield "options", f"hooks={options.hooks} strict={options.strict}"
    yield from _features()
    yield from _process_limits()

    heap = family.home()
    if heap is not None:
        yield "max_bytes", _bytes(stats.max_bytes) if stats.max_bytes else "the machine's memory"
        yield "max_idle_bytes", _bytes(stats.max_idle_bytes)
        yield "heap limits", f"{native.MAX_MEMBERS:,} processes, {native.MAX_RECORDS:,} records"
        yield "hole punching", "yes" if heap.can_punch() else "no: freed memory is reused, but never returned"
        use = f"{_bytes(stats.used_bytes)} in {stats.blocks} blocks, {_bytes(stats.idle_bytes)} idle"
        yield "heap use", f"{use}, {stats.tickets} tickets, {stats.members} member(s)"


def _features() -> Iterator[tuple[str, object]]:
    """Names each feature that has fallen back to stock behaviour, with the reason."""
    for feature in table.FEATURES:
        with contextlib.suppress(ImportError):  # A feature is probed when its module is imported.
            importlib.import_module(feature.when)
    off = probes.failures()
    yield "features", f"{len(off)} fall back to stock behaviour" if off else "all work"
    yield from ((f"feature {name!r} is off", reason) for name, reason in off.items())
    if "pickling" not in off and storage.goes_elsewhere():
        yield "reducers", "the one for storages is replaced or removed, so tensors go as on stock torch"


def _process_limits() -> Iterator[tuple[str, object]]:
    try:
        import resource
    except ImportError:  # Windows
        return
    for name, kind, show in (
        ("open files", resource.RLIMIT_NOFILE, str),
        ("address space", resource.RLIMIT_AS, _bytes),
        ("file size", resource.RLIMIT_FSIZE, _bytes),
    ):
        limit = resource.getrlimit(kind)[0]
        yield f"limit on {name}", "none" if limit == resource.RLIM_INFINITY else show(limit)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "missing"


def _bytes(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"
