"""Private names of torch that modules need while they are imported.

Where one is missing, it has a stand-in that lets the import finish. The feature that uses it is then off.
"""

import contextlib
import types
from typing import Any

from . import probes

_NO_KEYS = types.SimpleNamespace(raw_repr=int)

DisableTorchFunctionSubclass: Any = probes.find(
    "torch._C", "DisableTorchFunctionSubclass", contextlib.nullcontext
)
dispatch_keys: Any = probes.find("torch._C", "_dispatch_keys", lambda tensor: _NO_KEYS)
