"""Private names of torch and CPython that modules need while they are imported.

If a name is missing, a stand-in takes its place so that the import can finish. The feature that uses the name
is then off.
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
