"""Makes "torchshare" a name that joblib knows for a backend. The backend is loaded when it is first used."""

import re
import sys
from typing import Any

from .._compat import probes
from .._system import imports
from ..errors import TorchShareError
from .installation import Action, Feature, Undo

_OLDEST = 1, 3  # An older joblib does not let a backend decode its results.


def _make_backend(*args: Any, **kwargs: Any) -> Any:
    version = sys.modules["joblib"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise TorchShareError(
            f"The backend 'torchshare' needs joblib {_OLDEST[0]}.{_OLDEST[1]} or later, and this is joblib "
            f"{version}. Run `pip install --upgrade joblib`."
        )
    if not probes.works("joblib backend"):
        return sys.modules["joblib.parallel"].BACKENDS["loky"](*args, **kwargs)
    with imports.lock:
        from .._data.joblib_backend import Backend
    return Backend(*args, **kwargs)


def _register() -> Undo:
    parallel = sys.modules["joblib.parallel"]
    parallel.register_parallel_backend("torchshare", _make_backend)
    return lambda: parallel.BACKENDS.pop("torchshare", None)


FEATURES = [Feature("joblib", [Action("registering a joblib backend", _register)], when="joblib.parallel")]
