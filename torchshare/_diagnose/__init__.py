"""Says where in an object a send fails."""

from .report import add_path, check

__all__ = ["add_path", "check"]
