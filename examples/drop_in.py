"""A plain torch.multiprocessing program, whose only change is `import torchshare`.

    python examples/drop_in.py

A producer sends sparse batches through a standard queue. With the import they cross as shared buffers.
"""

from multiprocessing.queues import JoinableQueue

import torch
import torch.multiprocessing as mp

import torchshare  # noqa: F401

BATCHES = 1000


def produce(queue: JoinableQueue) -> None:
    torch.set_num_threads(1)
    for number in range(BATCHES):
        queue.put(torch.eye(64).roll(number, 0).to_sparse())
    queue.join()


def main() -> None:
    queue = mp.JoinableQueue(maxsize=8)
    producer = mp.Process(target=produce, args=(queue,), daemon=True)
    producer.start()
    total = 0.0
    for _ in range(BATCHES):
        total += queue.get(timeout=60).sum().item()
        queue.task_done()
    producer.join()
    print(f"{BATCHES} sparse batches arrived, with a sum of {total:.0f}")


if __name__ == "__main__":
    main()
