"""Private names of torch that modules need while they are imported.

Where one is missing, it has a stand-in that lets the import finish. The feature that uses it is then off.
"""

import contextlib
from typing import Any

from . import probes

DisableTorchFunctionSubclass: Any = probes.find(
    "torch._C", "DisableTorchFunctionSubclass", contextlib.nullcontext
)
