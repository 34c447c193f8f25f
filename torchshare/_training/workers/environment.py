"""Sets a worker's process up, to the same effect under every start method."""

import contextlib
import multiprocessing
import os
import random
import sys
from operator import attrgetter
from typing import Any, NamedTuple

import numpy
import torch

from ..._compat import probes

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Torch's process-wide switches, as attributes of torch.backends.
_SWITCHES = ("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32", "mkldnn.enabled")


class Environment(NamedTuple):
    """The parent's process-wide state. A forked child inherits it, but a fork server's may be outdated."""

    environment: dict[str, str]
    affinity: set[int] | None
    default_start_method: str | None
    dtype: torch.dtype
    grad_enabled: bool
    deterministic: bool
    deterministic_warn_only: bool
    anomaly_detection: bool
    switches: dict[str, Any]
    gpu: int  # the index of the current CUDA device

    @classmethod
    def of_this_process(cls, on_gpu: bool) -> "Environment":
        return cls(
            environment=dict(os.environ),
            affinity=os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
            default_start_method=multiprocessing.get_start_method(allow_none=True),
            dtype=torch.get_default_dtype(),
            grad_enabled=torch.is_grad_enabled(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            deterministic_warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            anomaly_detection=torch.is_anomaly_enabled(),
            switches=_read_switches(),
            gpu=torch.cuda.current_device() if on_gpu else 0,
        )

    def adopt(self) -> None:
        # Torchshare's own variables describe this process, and have been set up for it already.
        for name in os.environ.keys() | self.environment.keys():
            if name.startswith("TORCHSHARE_"):
                continue
            if name in self.environment:
                os.environ[name] = self.environment[name]
            else:
                del os.environ[name]
        if self.affinity is not None:
            os.sched_setaffinity(0, self.affinity)
        # A DataLoader in the worker then starts its processes as it would in the parent.
        multiprocessing.set_start_method(self.default_start_method, force=True)
        torch.set_default_dtype(self.dtype)
        torch.set_grad_enabled(self.grad_enabled)
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic_warn_only)
        torch.set_anomaly_enabled(self.anomaly_detection)
        _set_switches(self.switches)
        if self.gpu != 0:
            torch.cuda.set_device(self.gpu)
        # A forked worker inherits the pid of its parent's fork server, but cannot wait for that process.
        # Forgetting the pid makes the worker start a server of its own when it needs one.
        server = sys.modules.get("multiprocessing.forkserver")
        if server and probes.works("restarting the fork server"):
            server._forkserver._forkserver_pid = None


def _read_switches() -> dict[str, Any]:
    switches = {}
    for name in (*_SWITCHES, "matmul"):
        with contextlib.suppress(RuntimeError):  # torch has two ways to set TF32, and refuses a mixture
            switches[name] = (
                torch.get_float32_matmul_precision() if name == "matmul" else attrgetter(name)(torch.backends)
            )
    return switches


def _set_switches(switches: dict[str, Any]) -> None:
    for name, value in switches.items() - _read_switches().items():
        if name == "matmul":
            torch.set_float32_matmul_precision(value)
        else:
            backend, attribute = name.split(".")
            setattr(getattr(torch.backends, backend), attribute, value)


def limit_threads(threads: int) -> None:
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    torch.set_num_threads(threads)
    try:
        import threadpoolctl
    except ImportError:
        return
    # NumPy's BLAS read the variables when it was loaded, so setting them now does not limit it.
    threadpoolctl.threadpool_limits(threads, user_api="blas")


def seed_generators(seed: int, host: int, rank: int) -> None:
    # Each generator gets a seed of its own. All are Mersenne Twisters, so one seed could give equal numbers.
    sequence = numpy.random.SeedSequence(seed % (1 << 64), spawn_key=(host, rank))
    for_torch, for_numpy, for_random = sequence.generate_state(3).tolist()
    torch.manual_seed(for_torch)
    numpy.random.seed(for_numpy)
    random.seed(for_random)
