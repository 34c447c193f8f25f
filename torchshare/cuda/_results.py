"""The last messages of a process, whose CUDA tensors must stay valid after it has ended."""

_outliving = False


def make_sends_outlive_this_process() -> None:
    """From now on, no CUDA storage that this process sends depends on it once the message is loaded.

    A storage moves to the native route where it can. Where it cannot, the receiver copies it while it loads
    the message. Either way, this process must live until then.
    """
    global _outliving
    _outliving = True


def sends_must_outlive() -> bool:
    return _outliving
