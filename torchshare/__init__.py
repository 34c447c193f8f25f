"""Tensors and models cross processes whole and fast."""

from .errors import MessageExpired, TorchShareError, TorchShareWarning, WorkerError

__all__ = ["MessageExpired", "TorchShareError", "TorchShareWarning", "WorkerError"]
