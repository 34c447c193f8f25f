"""The C++ extension. csrc/heap/layout.h explains the heap's terms and rules."""

from collections.abc import Mapping, Sequence
from typing import Any, final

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
    def alone(self) -> bool:
        """Whether nothing but this process pins the record."""
    def name(self) -> bytes:
        """A channel's name, under which tickets are posted on it."""
    def keep_unread(self) -> None:
        """Let a channel's tickets outlive it."""

@final
class Heap:
    """This process's membership of a heap, until it and its holds are dropped."""

    @property
    def id(self) -> int: ...
    def allocate(self, length: int, source: int, /) -> Hold:
        """A new block, with `length` bytes copied from the address `source` unless that is 0."""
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
    def sweep(self) -> None:
        """Take back what dead members held."""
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
def is_dumpable() -> bool: ...
def forget_abandoned(thorough: bool, /) -> None:
    """Sweep `other_heaps`, and take out those that have no family, ticket or hold left."""

def origin(ticket: bytes, /) -> tuple[int, int, int, int]:
    """The ticket's heap id, and its sender's pid, descriptor of that heap, and life."""

def learn_storage_layout(sample: object, address: int, length: int, /) -> bool: ...
def swap_storages(a: object, b: object, /) -> None: ...
def scan(
    root: object, actions: Mapping[type, int], budget: int, /
) -> tuple[Sequence[Any], Sequence[Any], bool] | None: ...
