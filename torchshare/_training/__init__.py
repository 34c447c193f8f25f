"""Hogwild training: sharing a model and its optimizer, and running workers on them."""

from .launch import hogwild
from .sharing.move import share
from .workers.context import get_context
from .workers.worker import Worker

__all__ = ["Worker", "get_context", "hogwild", "share"]
