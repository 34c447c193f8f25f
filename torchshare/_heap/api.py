"""The public functions that concern the heap."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from .. import _config
from ..errors import TorchShareError
from . import family, kept, storages


class Stats(NamedTuple):
    """The state of the family's heap. With torch's transport every number is 0."""

    transport: str
    used_bytes: int = 0  # in blocks that a process or an unread message holds
    idle_bytes: int = 0  # free, and kept for reuse
    resident_bytes: int = 0  # the memory that the kernel charges for the heap, including its tables
    blocks: int = 0
    tickets: int = 0  # storages in unread messages
    members: int = 0
    max_bytes: int = 0
    max_idle_bytes: int = 0
    # The memory that storages had before they moved, which this process keeps because an array may still
    # point into it.
    kept_bytes: int = 0


def empty(*size: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Like `torch.empty`, but in shared memory from the start, so that sending it copies nothing."""
    model = torch.empty(*size or [()], dtype=dtype, device="meta")
    if model.is_quantized:
        raise TorchShareError(
            f"empty() cannot make a {dtype} tensor: quantize one, then call share_memory_()."
        )
    tensor = storages.empty(model.shape, model.dtype)
    return torch.empty(model.shape, dtype=dtype, device="cpu").share_memory_() if tensor is None else tensor


def stats() -> Stats:
    """Take back what dead processes and closed channels held, then report on the family's heap."""
    heap = family.home()
    kept.review()
    family.forget_abandoned()
    if heap is None:
        return Stats("torch")
    counts = {name: count for name, count in heap.stats().items() if name in Stats._fields}
    return Stats("heap", **counts, kept_bytes=kept.total())


def trim() -> None:
    """Return the idle memory of the family's heap, and of any other attached heap, to the kernel."""
    kept.review()
    family.forget_abandoned()
    for heap in family.heaps():
        heap.trim()


def configure(
    *,
    max_bytes: int | str | None = None,
    max_idle_bytes: int | str | None = None,
    check_memory: bool | None = None,
    hooks: bool | None = None,
    strict: bool | None = None,
    transport: Literal["heap", "torch"] | None = None,
) -> None:
    """Set options for this process and the children that it starts later. None leaves an option as it is.

    The two limits belong to the heap, so they bind the whole family, whichever process sets them.

    Args:
        max_bytes: the most that the family's heap may hold, such as 2**30 or "1GiB". 0 means no limit.
        max_idle_bytes: how much freed memory the family's heap keeps for reuse.
        check_memory: whether to refuse a tensor for which the machine or its cgroup has no memory left.
        hooks: whether hooks travel with tensors. False restores what torch does.
        strict: whether a hook or attribute that cannot be sent is an error instead of a warning.
        transport: "torch" shares further storages by torch's own means.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    _config.update(given)
    heap = family.home()
    for attached in family.heaps():
        attached.set_memory_check(_config.options.check_memory)
    if heap is not None and given.keys() & {"max_bytes", "max_idle_bytes"}:
        # The limits belong to the whole family. A limit that is not given keeps the heap's value, which
        # another member may have set.
        limits = heap.stats() | {name: getattr(_config.options, name) for name in given}
        heap.set_limits(limits["max_bytes"], limits["max_idle_bytes"])
