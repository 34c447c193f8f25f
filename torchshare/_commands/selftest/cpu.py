"""The checks of `python -m torchshare selftest`, each between real processes."""

import multiprocessing
import warnings
from collections.abc import Callable
from multiprocessing.pool import Pool
from typing import Any

import torch
from torch import Tensor, nn

from ..._channels.heap_queue import Queue
from ..._compat.layouts import SPARSE, buffers
from ..._heap.api import stats
from ..._training import Worker, hogwild

_TIMEOUT_S = 120


def run() -> int:
    """Print a line for each check, and return the exit status."""
    warnings.filterwarnings("ignore", message="Sparse ")
    print(f"transport: {stats().transport}")
    failures = 0
    with multiprocessing.get_context("spawn").Pool(1, warnings.filterwarnings, ("ignore", "Sparse ")) as pool:
        for name, check in _CHECKS.items():
            try:
                check(pool)
            except Exception as error:
                failures += 1
                print(f"FAILED {name}: {type(error).__name__}: {error}", flush=True)
            else:
                print(f"ok     {name}", flush=True)
    print(f"{len(_CHECKS) - failures} passed, {failures} failed")
    return 1 if failures else 0


def _expect(actual: Tensor, wanted: Tensor) -> None:
    torch.testing.assert_close(actual.detach().to_dense(), wanted)


def _double(tensor: Tensor) -> Tensor:
    buffers(tensor)[-1].mul_(2)
    return tensor + tensor if tensor.layout is torch.strided else tensor.to_dense() * 2


def _shared_both_ways(pool: Pool, tensor: Tensor) -> None:
    before = tensor.to_dense().clone()
    _expect(pool.apply_async(_double, (tensor,)).get(_TIMEOUT_S), before * 4)
    _expect(tensor, before * 2)


def _dense(pool: Pool) -> None:
    _shared_both_ways(pool, torch.arange(100_000.0).view(100, -1).T)


def _sparse(pool: Pool) -> None:
    for layout in SPARSE:
        blocks = (2, 2) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
        _shared_both_ways(pool, torch.eye(6).roll(1, 0).to_sparse(layout=layout, blocksize=blocks))


def _gradient(parameter: nn.Parameter) -> Any:
    parameter.sum().backward()
    return parameter.grad


def _hooks(pool: Pool) -> None:
    parameter = nn.Parameter(torch.zeros(3))
    parameter.register_hook(lambda gradient: gradient * 3)
    _expect(pool.apply_async(_gradient, (parameter,)).get(_TIMEOUT_S), torch.full((3,), 3.0))


def _refusal(pool: Pool) -> None:
    try:
        pool.apply_async(len, (torch.ones(2, requires_grad=True) * 2,)).get(_TIMEOUT_S)
    except RuntimeError as error:
        if "detach() first" not in str(error):
            raise
    else:
        raise AssertionError("a non-leaf tensor was sent")


def _serve(requests: Queue[Tensor], answers: Queue[Tensor]) -> None:
    while True:
        answers.put_many(request * 2 for request in requests.get_many(8))


def _queue(_: Pool) -> None:
    """Only a queue in the heap is promised to survive a killed consumer, so only there is that checked."""
    requests, answers = Queue[Tensor](2), Queue[Tensor]()
    for number in range(2 if stats().transport == "heap" else 1):
        server = multiprocessing.get_context("spawn").Process(target=_serve, args=(requests, answers))
        server.start()
        try:
            requests.put(torch.full((3,), number + 1.0), timeout=_TIMEOUT_S)
            _expect(answers.get(timeout=_TIMEOUT_S), torch.full((3,), 2 * (number + 1.0)))
        finally:
            server.kill()
            server.join()


def _train_own_row(worker: Worker) -> None:
    for _ in range(10):
        worker.optimizer.zero_grad()
        worker.model(torch.tensor([worker.rank])).sum().backward()
        worker.optimizer.step()


def _hogwild(_: Pool) -> None:
    model = nn.Embedding.from_pretrained(torch.zeros(2, 4), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    hogwild(_train_own_row, model, workers=2, optimizer=optimizer, timeout=_TIMEOUT_S, progress=False)
    _expect(model.weight, torch.full((2, 4), -5.0))


_CHECKS: dict[str, Callable[[Pool], None]] = {
    "dense tensors": _dense,
    "sparse tensors": _sparse,
    "hooks": _hooks,
    "a non-leaf tensor is refused": _refusal,
    "torchshare.Queue": _queue,
    "two Hogwild workers": _hogwild,
}
