"""Warns when two ranks of DistributedDataParallel train the same shared memory.

Each rank applies the averaged gradient, so a weight that they share gets every step once for each rank. The
ranks exchange the locations of their parameters through the process group's store, because a collective would
hang if only some of them had imported torchshare.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from .._compat.torch_names import LAZY
from .._reducers import wrapper
from .._system import interrupts
from .._system.mappings import Mappings
from ..errors import TorchShareWarning
from .installation import Feature, Patch

_EXPLANATION = (
    "Every rank's optimizer steps that same memory, so the model will train wrongly. A model that is sent to "
    "a process, for instance as an argument of mp.spawn, is shared with it. Give each rank its own: call "
    "model = copy.deepcopy(model) in the rank before you wrap it, or build the model there."
)

_warned = False


def compare_ranks(stock: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, module: Module, *args: Any, **kwargs: Any) -> None:
        names: dict[str, str] = {}
        try:
            if isinstance(module, Module) and dist.is_available() and dist.is_initialized():
                names = _announce(module)
        except (OSError, RuntimeError) as error:
            # The check is skipped. If something is really wrong, torch's constructor raises a better error.
            interrupts.reraise(error)
        # The constructor runs collectives, so every rank has announced its parameters by the time it returns.
        stock(self, module, *args, **kwargs)
        if names and not _warned:
            _warn_of_others(self, names)

    return __init__


def _announce(module: Module) -> dict[str, str]:
    """Tells the other ranks where the shared parameters lie. Returns a dict from position to name."""
    names: dict[str, str] = {}
    try:
        names = _shared_positions(module)
    finally:
        # The key is written even if there is nothing to tell, since it may still describe an earlier model.
        _store().set(_key(dist.get_rank()), "\n".join(["positions", *names]))
    return names


def _shared_positions(module: Module) -> dict[str, str]:
    shared = {name: p for name, p in module.named_parameters() if _is_trained_and_shared(p)}
    if not shared:
        return {}
    mappings, host = Mappings(), Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    positions = {name: mappings.position_of(parameter.data_ptr()) for name, parameter in shared.items()}
    return {f"{host}{tuple(at)}": name for name, at in positions.items() if at is not None and at.shared}


def _is_trained_and_shared(parameter: torch.Tensor) -> bool:
    if isinstance(parameter, LAZY) or wrapper.is_wrapper(parameter) or parameter.layout is not torch.strided:
        return False
    return parameter.requires_grad and parameter.is_cpu and parameter.is_shared()


def _warn_of_others(model: Any, names: dict[str, str]) -> None:
    global _warned
    store, own = _store(), dist.get_rank()
    trained = {at: name for at, name in names.items() if name not in model.parameters_to_ignore}
    for rank in dist.get_process_group_ranks(model.process_group):
        if rank == own or not store.check([_key(rank)]):
            continue
        common = [trained[at] for at in store.get(_key(rank)).decode().splitlines() if at in trained]
        if common:
            _warned = True
            what = f"Ranks {own} and {rank} of DistributedDataParallel share the memory of {common[0]!r}"
            others = f" and {len(common) - 1} more parameter(s)" if common[1:] else ""
            warnings.warn(f"{what}{others}. {_EXPLANATION}", TorchShareWarning, stacklevel=3)
            return


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _key(rank: int) -> str:
    return f"torchshare/shared parameters/{rank}"


FEATURES = [
    Feature(
        "DDP on shared memory",
        [Patch("torch.nn.parallel.distributed", "DistributedDataParallel.__init__", compare_ranks)],
    )
]
