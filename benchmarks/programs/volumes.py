"""Two loader workers stack scans of different depths, in batches of 1 to 40 MiB, and the parent sums them."""

import torch
from torch.utils.data import DataLoader, Dataset

BATCH, SLICE = 4, (256, 256)  # A batch takes 1 MiB for each slice of its scans.


class Scans(Dataset):
    """The scans of one batch have the same depth, as a sampler that groups them by size would give."""

    def __init__(self, batches: int) -> None:
        self.depths = torch.randint(1, 41, (batches,), generator=torch.Generator().manual_seed(0)).tolist()

    def __len__(self) -> int:
        return BATCH * len(self.depths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((self.depths[index // BATCH], *SLICE), float(index))


def main(batches: int) -> float:
    return sum(scans.std().item() for scans in DataLoader(Scans(batches), BATCH, num_workers=2))
