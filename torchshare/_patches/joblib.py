"""Makes "torchshare" a name that joblib knows for a backend. The backend is loaded when it is first used."""

import importlib
import sys
from typing import Any

from .._compat import probes
from .installation import Action, Feature, Undo


def _make_backend(*args: Any, **kwargs: Any) -> Any:
    if not probes.works("joblib backend"):
        return sys.modules["joblib.parallel"].BACKENDS["loky"](*args, **kwargs)
    return importlib.import_module("torchshare._data.joblib_backend").Backend(*args, **kwargs)


def _register() -> Undo:
    parallel = sys.modules["joblib.parallel"]
    parallel.register_parallel_backend("torchshare", _make_backend)
    return lambda: parallel.BACKENDS.pop("torchshare", None)


FEATURES = [Feature("joblib", [Action("registering a joblib backend", _register)], when="joblib.parallel")]
