"""A DataLoader worker's queue of batches.

A raising `put` would kill the worker, and a raising `get` would lose the batch's index. So any failure
travels as that batch's result, as an error in the dataset does.
"""

import pickle
from collections.abc import Callable
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import get_worker_info

_BATCHES = "_torchshare_batches"


def worker_loop(stock: Callable[..., None]) -> Callable[..., None]:
    def _worker_loop(dataset_kind: Any, dataset: Any, index_queue: Any, data_queue: Any, *rest: Any) -> None:
        if hasattr(data_queue, "_writer"):
            setattr(getattr(data_queue._writer, "conn", data_queue._writer), _BATCHES, True)
        stock(dataset_kind, dataset, index_queue, data_queue, *rest)

    return _worker_loop


def carries_batches(writer: Any) -> bool:
    return hasattr(writer, _BATCHES)


def deliver_failure(error: Exception, item: Any) -> object:
    info = get_worker_info()
    where = f"in DataLoader worker process {info.id if info else 0}, while sending a batch"
    failure = ExceptionWrapper((type(error), error, error.__traceback__), where)
    if isinstance(item[1], ExceptionWrapper):  # the dataset's own error, whose class cannot be pickled
        failure.exc_type, failure.exc_msg = RuntimeError, item[1].exc_msg
    try:
        pickle.dumps(failure.exc_type)
    except Exception:
        failure.exc_type = RuntimeError
    return item[0], failure
