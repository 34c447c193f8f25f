"""A DataLoader reads a million records, from a frozen list and from a plain one. Prints the workers' memory.

python examples/million_records.py [RECORDS]
"""

import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch.utils.data import DataLoader, Dataset

import torchshare


def read_records(count: int) -> Iterator[dict]:
    """Stands for reading a file of annotations."""
    for i in range(count):
        yield {"file": f"photos/{i:09d}.jpg", "label": i % 1000, "box": [i + 0.5, i + 1.5, i + 9.5, i + 8.5]}


class Annotations(Dataset):
    def __init__(self, records: Sequence[dict]) -> None:
        self.records = records

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[float, int]:
        record = self.records[index]
        left, top, right, bottom = record["box"]
        return (right - left) * (bottom - top), record["label"]


def private_mib(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) >> 10


def run_epoch(title: str, records: Sequence[dict]) -> None:
    loader = DataLoader(Annotations(records), batch_size=1000, num_workers=2, persistent_workers=True)
    seen = sum(len(labels) for _, labels in loader)
    memory = " and ".join(str(private_mib(worker.pid)) for worker in multiprocessing.active_children())
    print(f"{title}: after {seen:,} records, the workers have {memory} MiB of their own")


def main() -> None:
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    run_epoch("with freeze", torchshare.freeze(read_records(count)))
    run_epoch("with a list", list(read_records(count)))


if __name__ == "__main__":
    main()
