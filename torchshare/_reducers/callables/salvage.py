"""Loading a series of pickles with one memo, of which some may fail.

The pickles share objects, so a failed one has to be read to its end: later ones refer to what it defines.
An object that cannot be built is marked as spoiled, and so is everything that holds it. The rest can be used.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ..._compat.torch_names import PythonUnpickler
from ..._system import interrupts
from .. import ATOMS

_TO_MARK = None
# The opcodes that combine objects, and how many they take from the stack.
_MAKERS = {
    pickle.TUPLE1: 1,
    pickle.TUPLE2: 2,
    pickle.TUPLE3: 3,
    pickle.TUPLE: _TO_MARK,
    pickle.FROZENSET: _TO_MARK,
    pickle.STACK_GLOBAL: 2,
    pickle.REDUCE: 2,
    pickle.NEWOBJ: 2,
    pickle.NEWOBJ_EX: 3,
}
# The opcodes that put objects into the one below them on the stack, and how many they take.
_FILLERS = {
    pickle.APPEND: 1,
    pickle.APPENDS: _TO_MARK,
    pickle.SETITEM: 2,
    pickle.SETITEMS: _TO_MARK,
    pickle.ADDITEMS: _TO_MARK,
    pickle.BUILD: 1,
}

# This is the unpickler that is written in Python, because its opcodes can be replaced.
_Unpickler: Any = PythonUnpickler


def _guarded(opcode: bytes) -> Callable[["Loader"], None]:
    stock, fills = _Unpickler.dispatch[opcode[0]], opcode in _FILLERS
    count = (_FILLERS if fills else _MAKERS)[opcode]

    def step(self: "Loader") -> None:
        marks = len(self.metastack)
        below = self.metastack[-1] if count is _TO_MARK else self.stack
        height = len(below) - (count or 0)
        self.operands = self.stack[:] if count is _TO_MARK else below[height:]
        error = self.failure_in([*self.operands, below[height - 1]] if fills else self.operands)
        try:
            if error is None:
                stock(self)
                return self.link(self.operands, self.stack[-1])
        except Exception as failure:
            interrupts.reraise(failure)
            error = failure.with_traceback(None)
        if count is _TO_MARK and len(self.metastack) == marks:
            self.pop_mark()
        self.stack[height:] = [] if fills else [object()]
        return self.spoil(self.stack[-1], error)

    return step


def _pop(self: "Loader") -> None:
    """Handles POP, with which pickle drops the result of a state setter.

    The setter has just filled the object below its result on the stack. So that object is spoiled if the
    setter failed, and otherwise it holds the setter's arguments.
    """
    arguments, result = self.operands, self.stack[-1:]
    _Unpickler.load_pop(self)
    if self.stack and (error := self.failure_in(result)) is not None:
        self.spoil(self.stack[-1], error)
    elif self.stack:
        self.link(arguments, self.stack[-1])


class Loader(_Unpickler):
    dispatch: ClassVar = {
        **_Unpickler.dispatch,
        **{opcode[0]: _guarded(opcode) for opcode in (*_MAKERS, *_FILLERS)},
        pickle.POP[0]: _pop,
    }

    def __init__(self, data: bytes, borrowed: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.persistent_load = borrowed.__getitem__
        self.operands: list[Any] = []  # the objects that the last opcode took from the stack
        # Both dicts are keyed by id. They keep their objects alive, so that no id is reused.
        self._spoiled: dict[int, tuple[Any, Exception]] = {}
        self._holders: defaultdict[int, list[tuple[Any, Any]]] = defaultdict(list)

    def failure_in(self, objects: Sequence[Any]) -> Exception | None:
        return next((self._spoiled[id(obj)][1] for obj in objects if id(obj) in self._spoiled), None)

    def link(self, parts: Sequence[Any], holder: object) -> None:
        # Record who holds each part. In a cycle, the holder can be complete before one of its parts is. If
        # that part fails later, the holder must be spoiled too.
        for part in parts:
            if type(part) not in ATOMS:
                self._holders[id(part)].append((part, holder))

    def spoil(self, obj: object, error: Any) -> None:
        pending = [obj]
        for obj in pending:
            if id(obj) not in self._spoiled and type(obj) not in ATOMS:
                self._spoiled[id(obj)] = obj, error
                pending += [holder for _, holder in self._holders.pop(id(obj), ())]
