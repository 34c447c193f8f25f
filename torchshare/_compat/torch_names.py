"""Private names of torch and CPython that modules need while they are imported.

Where one is missing, it has a stand-in that lets the import finish. The feature that uses it is then off.
"""

import collections
import contextlib
from typing import Any, ClassVar

from . import probes

DisableTorchFunctionSubclass: Any = probes.find(
    "torch._C", "DisableTorchFunctionSubclass", contextlib.nullcontext
)


class _NoUnpickler:
    dispatch: ClassVar[Any] = collections.defaultdict(object)


# The unpickler that is written in Python, whose opcodes can be replaced.
PythonUnpickler: Any = probes.find("pickle", "_Unpickler", _NoUnpickler)
