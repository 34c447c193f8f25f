"""Chooses the advice for an object that cannot be sent, and adds it to the error.

Each remedy has to work for the object it names.
"""

import types

from ..errors import TorchShareError

_AT = "It is at "
_OTHER_CONTEXT = (
    "It belongs to the fork start method, and the process is started by another. Use torchshare.Queue(), "
    "which suits every start method, in place of a queue. Or make it from "
    "multiprocessing.get_context('forkserver'), and start the process from that context too: for hogwild(), "
    "pass start_method='forkserver'."
)
_ONLY_AT_START = (
    "Pass it as an argument of Process, or of a Pool's initializer. In place of a queue, use "
    "torchshare.Queue(), which can be sent in any message."
)
_COMPILED = (
    "torch.compile() returns a function that cannot be pickled. In place of "
    "model.forward = torch.compile(model.forward), call model.compile(), and call it again in the receiver. "
    "Send any other function uncompiled."
)


def remedy_for(obj: object, error: Exception, *, by_value: bool) -> str:
    """What to do about `obj`, whose pickling raised `error`.

    `by_value` says that `obj` is in a part of the message where functions and classes need no name.
    """
    if isinstance(error, TorchShareError):
        return ""  # its own text has a remedy
    if isinstance(error, RecursionError):
        return "Flatten it, or raise sys.setrecursionlimit()."
    if isinstance(obj, types.FunctionType) and hasattr(obj, "_torchdynamo_orig_callable"):
        return _COMPILED
    # The next two errors come from queues and locks. A Local is no remedy for those, since each process would
    # get a separate one.
    if "created in a fork context" in str(error):
        return _OTHER_CONTEXT
    if "inheritance" in str(error):
        return _ONLY_AT_START
    if isinstance(obj, type | types.FunctionType):
        if by_value:
            return "Make what it closes over inside it, or wrap that in torchshare.Local(factory)."
        return "Define it at the top level of a module, under its own name."
    if isinstance(obj, types.GeneratorType | types.ModuleType | types.FrameType | types.TracebackType):
        return "Leave it out in __getstate__, and make it again in the receiver."
    return "Wrap it in torchshare.Local(factory), which builds one in each process."


def add_path(error: Exception, path: str, remedy: str) -> None:
    """Says in the error's own text where it arose, and what to do."""
    text, addition = str(error), f"{_AT}{path}. {remedy}".rstrip()
    if error.args == (text,):
        error.args = (f"{sentence(text)} {addition}",)
    if addition not in str(error):
        # The error does not take its text from a single argument, so the path goes into a note.
        error.add_note(addition)


def has_path(error: Exception) -> bool:
    return any(_AT in text for text in (str(error), *getattr(error, "__notes__", ())))


def sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."
