"""Pickling a message that will not travel through a connection of `multiprocessing`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._channels import sending
from .._message import BARE, Route

if TYPE_CHECKING:
    from .._native import Hold


def encode_for(route: Route, obj: object) -> bytes:
    """The message for `obj`. If it is never loaded, its tensors are freed when the route's channel closes."""
    message = sending.encode(obj, route)
    message.commit()
    return message.data


def encode_and_hold(obj: object) -> tuple[bytes, list[Hold]]:
    """Returns the message for `obj` and holds on its blocks. It can be loaded only while they are held."""
    message = sending.encode(obj, BARE)
    holds = message.pins.holds() if message.pins else []
    if message.pins:
        message.pins.cancel()
    return message.data, holds
