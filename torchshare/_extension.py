"""The C++ extension, or the reason why there is none."""

import sys
from typing import TYPE_CHECKING

__all__ = ["missing", "native"]

missing: str | None = None

if TYPE_CHECKING:
    from . import _native as native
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
