"""Hogwild training: sharing a model and its optimizers, and running workers on them.

`launch.py` holds `hogwild()`, which uses the three folders in turn: `sharing` puts the model in shared
memory, `workers` runs the processes of this host, and `hosts` averages the model with other hosts.
"""

from .launch import hogwild
from .sharing.move import share
from .workers.context import get_context
from .workers.monitor import Run
from .workers.worker import Worker

__all__ = ["Run", "Worker", "get_context", "hogwild", "share"]
