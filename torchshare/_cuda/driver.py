"""The state of CUDA in this process, its devices, and access to the extension's CUDA functions."""

import ctypes
import os
import uuid
from typing import NamedTuple, Protocol

import torch

from .._compat import probes
from .._compat.cuda import is_in_bad_fork
from .._system import forks, interrupts
from .._system.extension import missing
from .._system.extension import native as compiled
from ..errors import TorchShareError

DeviceLike = torch.device | str | int | None
Mapped = tuple[object, bytes, int, int, int]  # handle, id, device, address, size


class Native(Protocol):
    """The functions of csrc/python/cuda.cpp.

    A handle keeps its allocation mapped. A failure raises TorchShareError.
    """

    def forked(self) -> bool: ...
    def devices(self) -> list[tuple[bytes, bool]]: ...
    def synchronize(self, device: int, /) -> None: ...
    def wait_for_releases(self) -> None: ...
    def create(self, id: bytes, device: int, size: int, /) -> Mapped: ...
    def attach(self, id: bytes, device: int, size: int, descriptor: int, /) -> Mapped: ...
    def find(self, id: bytes, /) -> Mapped | None: ...
    def containing(self, address: int, /) -> Mapped | None: ...
    def descriptor(self, handle: object, /) -> int: ...
    def dlpack(self, handle: object, offset: int, size: int, /) -> object: ...


class Device(NamedTuple):
    uuid: str
    supported: bool


extension: Native | None = getattr(compiled, "cuda", None)


def native() -> Native:
    if extension is None:
        raise TorchShareError(missing)
    return extension


def _note_fork() -> None:
    global _forked
    _forked = is_in_bad_fork() or (extension is not None and extension.forked())


_forked = False  # Whether this process was forked after torch or torchshare had initialised CUDA.
_note_fork()
forks.in_child(_note_fork)


def refuse_if_forked(action: str) -> None:
    if _forked:
        raise TorchShareError(
            f"Cannot {action}: this process was forked after CUDA was initialised, and CUDA does not survive "
            "a fork. Start it from torchshare.get_context(), or with the 'forkserver' or 'spawn' method."
        )


def started() -> bool:
    """Whether anything has initialised CUDA in this process, or in one that it was forked from."""
    if _forked or torch.cuda.is_initialized():
        return True
    # torch.cuda.is_available() and other libraries start the driver without torch taking note.
    with interrupts.suppress(OSError, AttributeError):  # not loaded, or not Linux
        library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
    return False


def devices() -> list[Device]:
    """The visible GPUs, by ordinal. This starts the driver."""
    refuse_if_forked("use GPU memory")
    try:
        found = native().devices()
    except TorchShareError as error:
        raise TorchShareError(f"CUDA is unavailable: {error}.") from None
    return [Device(str(uuid.UUID(bytes=raw)), supported) for raw, supported in found]


def require_torch() -> None:
    if torch.version.cuda is None:
        raise TorchShareError(
            f"CUDA is unavailable: this build of torch ({torch.__version__}) was made without it."
        )
    if reason := probes.why_not("native CUDA memory"):
        raise TorchShareError(f"torchshare.cuda is unavailable on this torch: {reason}.")


def require(device: DeviceLike) -> int:
    """Return the ordinal of `device`, which must be a GPU that can share memory."""
    named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    if named.type != "cuda":
        raise TorchShareError(f"{named} is not a CUDA device. For shared CPU memory use torchshare.empty.")
    require_torch()
    visible = devices()
    ordinal = torch.cuda.current_device() if named.index is None else named.index
    if ordinal >= len(visible):
        raise TorchShareError(f"There is no cuda:{ordinal}: this process sees {len(visible)} GPU(s).")
    if not visible[ordinal].supported:
        raise TorchShareError(
            f"cuda:{ordinal} cannot share memory through torchshare.cuda: its driver lacks virtual memory "
            "management or the export of descriptors. Ordinary tensors on it can still be sent, and live as "
            "long as their sender."
        )
    return ordinal


def ordinal_of(wanted: str, visible: list[str]) -> int:
    """Return this process's ordinal for the GPU with the UUID `wanted`, given the UUIDs that it sees."""
    if wanted not in visible:
        raise TorchShareError(
            f"Cannot receive a CUDA tensor: it is on GPU-{wanted}, which this process does not see. Add that "
            "GPU to CUDA_VISIBLE_DEVICES, or send tensor.cpu()."
        )
    return visible.index(wanted)


def supports(device: DeviceLike) -> bool:
    """Whether the native route works on `device`."""
    try:
        require(device)
    except TorchShareError:
        return False
    return True
