from ..hooks import name_of, travels  # noqa: F401


def warn_if_arrived(*_: object) -> None:
    pass
