"""The options of this process, and their TORCHSHARE_* variables."""

import os
import re
from collections.abc import Callable
from typing import Any

from .errors import TorchShareError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?")
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class Options:
    transport: str = "heap"
    max_bytes: int = 0  # 0 leaves the machine's memory as the only limit
    max_idle_bytes: int = 256 << 20
    check_memory: bool = True
    hooks: bool = True
    strict: bool = False


options = Options()


def _size(text: str) -> int | None:
    match = _SIZE.fullmatch(text)
    if match is None:
        return None
    number = float(match[1]) if "." in match[1] else int(match[1])
    size = int(number * 1024 ** " kmgt".index(match[2] or " "))
    return size if size < 1 << 63 else None


def _transport(text: str) -> str | None:
    return text if text in ("heap", "torch") else None


_BYTES = _size, "a number of bytes, such as 1048576 or '512MiB'"
_FLAG = _TRUTH.get, "true or false (1 or 0)"
_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "transport": (_transport, "'heap' or 'torch'"),
    "max_bytes": _BYTES,
    "max_idle_bytes": _BYTES,
    "check_memory": _FLAG,
    "hooks": _FLAG,
    "strict": _FLAG,
}


def _variable(name: str) -> str:
    return f"TORCHSHARE_{name.upper()}"


def _parse(name: str, value: object, source: str) -> Any:
    parser, expected = _PARSERS[name]
    parsed = parser(str(value).strip().lower())
    if parsed is None:
        raise TorchShareError(f"{source}={value!r} is not valid: give {expected}.")
    return parsed


def update(changes: dict[str, Any]) -> None:
    """Set all of `changes` or none, here and in the environment that child programs inherit."""
    parsed = {name: _parse(name, value, name) for name, value in changes.items()}
    for name, value in parsed.items():
        setattr(options, name, value)
        os.environ[_variable(name)] = str(value)


def variables() -> dict[str, str]:
    """Returns the options' TORCHSHARE_* variables that are set in this process's environment."""
    return {variable: os.environ[variable] for variable in map(_variable, _PARSERS) if variable in os.environ}


def adopt(values: dict[str, str]) -> None:
    """Replace this process's options with a parent's `variables()`.

    A forkserver child inherits the server's environment, which may predate the parent's latest changes.
    """
    for variable in variables().keys() - values.keys():
        del os.environ[variable]
    os.environ.update(values)
    _read_environment()


def _read_environment() -> None:
    for name in _PARSERS:
        value = os.environ.get(_variable(name))
        setattr(options, name, _parse(name, value, _variable(name)) if value else getattr(Options, name))


_read_environment()
