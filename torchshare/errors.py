"""The errors and the warning that torchshare raises."""

__all__ = ["MessageExpired", "TorchShareError", "TorchShareWarning", "WorkerError"]


class TorchShareError(RuntimeError):
    """Something cannot be sent, received or shared. The text gives the cause and the remedy."""


class MessageExpired(TorchShareError):
    """A message names shared memory that no longer exists."""


class WorkerError(TorchShareError):
    """A worker of `hogwild`, or a rank of `per_host`, raised or was killed."""


class TorchShareWarning(UserWarning):
    """Something was left out of a message, or is no longer shared."""
