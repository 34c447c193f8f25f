"""Hogwild: several processes train one model in shared memory. `launch.py` shows the whole call.

Before the start, `reach.py` finds what the job can reach, and `sharing.py` moves it to shared memory, with
the help of `optimizers.py` and `foreign_optimizers.py`. `context.py` picks the start method. `job.py` is what
the workers are given. `inheritance.py` and `settings.py` add what only a forked one would have by itself.

During the run, `crew.py` looks after the processes, and `worker.py` is the life of each. `reports.py`,
`schedule.py`, `monitor.py` and `shards.py` serve the features of those names, and `hosts.py` averages the
model with other hosts. `changes.py` brings back what a process has replaced instead of updating it, or
raises.
"""

from .context import get_context
from .launch import hogwild
from .monitor import Run
from .sharing import share
from .worker import Worker

__all__ = ["Run", "Worker", "get_context", "hogwild", "share"]
