"""The C++ extension, or the reason why there is none."""

import sys
from typing import TYPE_CHECKING

__all__ = ["missing", "native"]

missing: str | None = None

if TYPE_CHECKING:
    from .. import _native as native
elif "t" in getattr(sys, "abiflags", ""):
    native = None
    missing = "this Python is free-threaded, and the heap relies on the GIL; use a standard build of Python"
else:
    try:
        import torchshare._native as native
    except ImportError as error:
        native = None
        missing = (
            f"the C++ extension is missing ({error}); install a C++17 compiler and the Python headers, "
            "then reinstall torchshare"
            if sys.platform == "linux"
            else f"the heap needs Linux, and this is {sys.platform}"
        )
