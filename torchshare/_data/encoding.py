"""Pickling a message whose bytes something other than a connection of `multiprocessing` will carry."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING

from .._heap import family
from .._message import Route, Undo, thread

if TYPE_CHECKING:
    from .._native import Hold


def encode_for(route: Route, obj: object) -> bytes:
    """The message for `obj`. If it is never loaded, its tensors are freed when the route's channel closes."""
    outer, thread.route = thread.route, route
    try:
        return bytes(ForkingPickler.dumps(obj))
    finally:
        thread.route = outer


def encode_and_hold(obj: object) -> tuple[bytes, list[Hold]]:
    """The message for `obj`, and the blocks that it names. It pins nothing, and loads while they are held."""
    thread.undo = None
    data = bytes(ForkingPickler.dumps(obj))
    undo: Undo = thread.undo or []
    return data, [family.redeem(arguments[0]) for _, arguments in undo if arguments]
