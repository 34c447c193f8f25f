"""Says where in an object a send fails."""

from .report import add_path, check
from .walk import holds_tensor

__all__ = ["add_path", "check", "holds_tensor"]
