"""Pickling a message that will not travel through a connection of `multiprocessing`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._channels import sending
from .._pickling.message import BARE, Route

if TYPE_CHECKING:
    from .._native import Hold


def encode_for(route: Route, obj: object) -> bytes:
    """Pickle `obj` for `route`. If the bytes are never loaded, their tensors are freed with the channel."""
    message = sending.encode(obj, route)
    message.commit()
    return message.data


def encode_and_hold(obj: object) -> tuple[bytes, list[Hold]]:
    """Returns the pickle of `obj`, and a hold on each block that it refers to.

    The pickle pins nothing itself, so it can be loaded only while those blocks are held.
    """
    message = sending.encode(obj, BARE)
    holds = message.pins.holds() if message.pins else []
    if message.pins:
        message.pins.cancel()
    return message.data, holds
