"""A switch for a process that sends its results, whose CUDA tensors must stay valid after it has ended."""

_outliving = False


def make_sends_outlive_this_process() -> None:
    """Make each CUDA storage that this process sends later independent of it, once the message is loaded.

    A storage moves to the native route where it can. Where it cannot, the receiver copies it while it loads
    the message. Either way, this process must stay alive until the message is loaded.
    """
    global _outliving
    _outliving = True


def sends_must_outlive() -> bool:
    return _outliving
