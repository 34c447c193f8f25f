"""`python -m torchshare selftest --cuda`: the checks that need a real GPU.

The driver checks need only torchshare's extension and the driver. The tensor checks also need a CUDA build
of torch.
"""

import multiprocessing
import traceback
from collections.abc import Callable

from ...._cuda import driver
from ....errors import TorchShareError
from . import driver_checks, tensor_checks
from .harness import NotApplicable, Peer

_START_METHOD = "forkserver"  # It is fast, and safe after this process has started CUDA.


def run() -> int:
    """Print one line for each check. Return 0 only if the driver and tensor checks ran and none failed."""
    try:
        if not driver.devices()[0].supported:
            raise TorchShareError("cuda:0 lacks virtual memory management or the export of descriptors.")
        multiprocessing.set_forkserver_preload([__name__])
        passed = [_run(f"driver: {name}", check) for name, check in driver_checks.CHECKS.items()]
        driver.require_torch()
    except TorchShareError as error:
        print(f"FAIL  cannot go on. {error}")
        return 1
    passed += [_run(f"tensor: {name}", check) for name, check in tensor_checks.CHECKS.items()]
    return 0 if all(passed) else 1


def _run(name: str, check: Callable[[Peer], None]) -> bool:
    try:
        with Peer(_START_METHOD) as peer:
            check(peer)
    except NotApplicable as reason:
        print(f"skip  {name}: {reason}", flush=True)
    except Exception as error:
        print(f"FAIL  {name}: {error!r}", flush=True)
        traceback.print_exc()
        return False
    else:
        print(f"ok    {name}", flush=True)
    return True
