"""Hogwild training: sharing a model and its optimizer, and running workers on them."""

from .context import get_context
from .launch import hogwild
from .sharing import share
from .worker import Worker

__all__ = ["Worker", "get_context", "hogwild", "share"]
