"""The C++ extension. csrc/heap/layout.h explains the heap's terms and rules."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, final

from torch import Tensor, UntypedStorage, dtype

_T = TypeVar("_T")

KEEPS_NEWEST: int  # The `maxsize` of a queue that is a Latest.
MAX_MEMBERS: int
MAX_RECORDS: int
cuda: Any
# The heaps of other families that are attached here, by id. Dropping a hold may call forget_abandoned.
other_heaps: dict[int, Heap]

@final
class Hold:
    """This process's hold on a block or a channel, until it is dropped. A block's is a writable buffer."""

    @property
    def heap(self) -> Heap: ...
    @property
    def address(self) -> int: ...
    @property
    def length(self) -> int: ...
    def private_view(self, spares: list[object] | None, /) -> PrivateView:
        """A new view of a block, whose writes no other view or process sees.

        A view that was not written to leaves its mapping in `spares`, for a later block in the same place.
        """
    def alone(self) -> bool:
        """Whether nothing but this process pins the record."""
    def name(self) -> bytes:
        """A channel's name, under which tickets are posted on it."""
    def keep_unread(self) -> None:
        """Let a channel's tickets outlive it."""

@final
class PrivateView:
    """A writable buffer with the bytes of a block that no longer changes. It holds the block.

    It is mapped copy-on-write. It is a copy if the block is small, or if this process is short of mappings.
    """

    @property
    def block(self) -> Hold: ...
    @property
    def address(self) -> int: ...
    @property
    def length(self) -> int: ...

@final
class Heap:
    """This process's membership of a heap, until it and its holds are dropped."""

    @property
    def id(self) -> int: ...
    def allocate(self, length: int, source: int, /) -> Hold:
        """A new block, with `length` bytes copied from the address `source` unless that is 0."""
    def zeros(self, length: int, /) -> Hold: ...
    def gather(self, parts: list[tuple[int, int, int]], /) -> Hold:
        """A new block, with bytes copied into it for each offset, source address and length."""
    def snapshot(self, buffer: Any, /) -> Hold:
        """A new block with the bytes of a C- or Fortran-contiguous buffer. No other thread runs meanwhile."""
    def redeem_into(self, ticket: bytes, buffer: Any, /) -> bool:
        """Copy the ticket's block into a contiguous buffer of its length. False if it is of another heap."""
    def cancel_all_in(self, message: Any, /) -> None:
        """End each unread ticket of this heap that stands in the bytes of a message."""
    def redeem(self, ticket: bytes, /) -> Hold | None:
        """What the ticket pins, or None if it is of another heap."""
    def cancel(self, ticket: bytes, /) -> None: ...
    def open_channel(self, inode: int, /) -> Hold: ...
    def reserve_seat(self) -> tuple[int, bytes]:
        """A new descriptor of the heap, and the name of a channel that is open for as long as it is."""
    def reopen(self) -> int: ...
    def set_limits(self, max_bytes: int, max_idle_bytes: int, /) -> None: ...
    def stats(self) -> dict[str, int]: ...
    def trim(self) -> None: ...
    def can_punch(self) -> bool: ...
    def in_use(self) -> bool:
        """Whether this process holds any block."""
    def sweep_and_drain(self) -> None:
        """Take back what dead members held, and keep little idle until memory is wanted again."""
    def watch(self) -> None:
        """For a guest: free what the heap's family held once it has ended, without waiting for a call."""
    def set_memory_check(self, wanted: bool, /) -> None: ...
    def has_family(self) -> bool:
        """Whether a process of the heap's own family lives, other than this one."""
    def life(self) -> int:
        """The number that stands for this process in the heap. No other process ever has it."""
    def open_shelf(self) -> tuple[int, ...]:
        """The descriptors of the family's shelf (csrc/heap/shelf.h) for a child, or none. They stay ours."""
    def adopt_shelf(self, first: int, second: int, /) -> None: ...
    def shelved(self, identity: int, /) -> int | None:
        """A new descriptor of the heap with that id, if a member has forwarded one of its blocks."""

def create() -> Heap: ...
def attach(descriptor: int, guest: bool = False, /) -> Heap: ...
def inspect(
    descriptor: int, /
) -> tuple[int, int, int, list[tuple[int, int, int, int, int, int]], list[tuple[int, str, int]]]:
    """The fields of csrc/heap/inspection.h, for the heap behind a descriptor."""

def is_dumpable() -> bool: ...
def forget_abandoned(thorough: bool, /) -> None:
    """Sweep `other_heaps`, and take out those that have no family, ticket or hold left."""

def origin(ticket: bytes, /) -> tuple[int, int, int, int]:
    """The ticket's heap id, and its sender's pid, descriptor of that heap, and life."""

def learn_storage_layout(sample: object, address: int, length: int, /) -> bool: ...
def swap_storages(a: object, b: object, /) -> None: ...
def scan(
    root: object, actions: Mapping[type, int], budget: int, /
) -> tuple[Sequence[Any], Sequence[Any]]: ...

# Storages and blocks: csrc/python/storages.cpp and kept.cpp. The arguments must be of the stated types.

def move(heap: Heap, storage: UntypedStorage, tensor: Tensor | None, /) -> Hold | None:
    """The storage's block, which is made if need be. None if the storage has no memory."""

def share_if_plain(heap: Heap, tensor: Tensor, /) -> bool:
    """Move a tensor that is nothing but its data. Returns whether it is such a one, and is in the heap."""

def meet_torch() -> None:
    """Read the names of _compat/tensors.py."""

def meet_storages(ordinary: UntypedStorage, fixed: UntypedStorage, /) -> bool:
    """Whether storages from torch's default allocator can move the quick way (csrc/python/torch.h)."""

def block_of(storage: UntypedStorage, /) -> Hold | None: ...
def storage_of(block: Hold, /) -> UntypedStorage: ...
def empty_tensor(heap: Heap, kind: dtype, shape: tuple[int, ...], /) -> Tensor | None:
    """A contiguous tensor over a new block. None for an unusual dtype or shape."""

def first_tensor(heap: Heap | None, view: bytes, /) -> Tensor | Hold | None:
    """The tensor, if it covers a block that has no storage yet. Else the block, or None for another heap."""

def read_view(view: bytes, /) -> tuple[bytes, tuple[int, int], tuple[int, ...], tuple[int, ...], int]:
    """The ticket, DLPack's type, the size, the stride and the offset."""

def leave_block(storage: UntypedStorage, empty: UntypedStorage, /) -> None: ...
def kept_bytes() -> int: ...
def kept_growth() -> int:
    """How far `kept_bytes()` is above the least that it has been since `restart_kept_growth()`."""

def restart_kept_growth() -> None: ...
def instances(cls: type[_T], /) -> tuple[list[_T], list[_T]]:
    """The instances whose references the garbage collector can all see, and those that have others."""

# The send path, whose protocol is in _channels/sending.py.

@final
class Pins:
    """The tickets of one message. They are cancelled if this is dropped before it is committed."""

    def __bool__(self) -> bool: ...
    def pin(self, hold: Hold, /) -> bytes: ...
    def reduce(self, tensor: Tensor, /) -> Any:
        """The pickler's reducer for an exact Tensor."""
    def dumps_plain(self, obj: object, reduce_array: Any, /) -> bytes | None:
        """The pickle of `obj`, if that is small and needs no code in Python other than `reduce_array`."""
    def holds(self) -> list[Hold]: ...
    def commit(self) -> None: ...
    def cancel(self) -> bool:
        """Returns False, and does nothing, if the message was committed."""

@final
class Reservation:
    """A slot of a multiprocessing.Queue, for one `put`."""

    def take(self, block: bool, timeout: float | None, /) -> bool: ...
    def write(self, data: bytes, pins: Pins | None, /) -> bool:
        """Write and commit the message, if the feeder is idle and that needs no wait."""
    def hand_over(self, item: object, /) -> None:
        """Give the slot and the item to the feeder."""
    def cancel(self) -> None:
        """Give the slot back, unless a message has it."""

def create_queue(heap: Heap, maxsize: int, /) -> Hold: ...
def open_queue(hold: Hold, pickler: Any, loading: Any, /) -> Any:
    """A `Transport` of _channels/heap_queue.py, or `Versions` of _channels/latest.py."""

find_or_defer: Any  # The `__missing__` of a dispatch table that has a method `find`.

def new_pins(channel: bytes | None, heap: Heap | None, rules: tuple[Any, ...] | None, /) -> Pins: ...
def new_reservation(queue: Any, tasks: Any, /) -> Reservation: ...
def write_message(connection: Any, data: bytes, pins: Pins | None, lock: Any, /) -> None:
    """Write and commit the message under the lock, which may be None."""

def read_message(
    connection: Any, lock: Any, slots: Any, timeout: float | None, channel: Hold | None, /
) -> Any:
    """Read a message's bytes under the lock, and release the semaphore `slots`. None after the time-out."""
