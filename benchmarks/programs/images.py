"""Two loader workers decode and crop JPEG files, and a small CNN trains on them for one epoch."""

import io
from pathlib import Path

import numpy
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

CLASSES, STORED_SIZE, CROP_SIZE = 10, 256, 224


def write_photos(folder: Path, count: int) -> None:
    """Writes smooth random pictures, one for each class and many times over."""
    rng = numpy.random.default_rng(0)
    for label in range(CLASSES):
        coarse = Image.fromarray(rng.integers(0, 256, (32, 32, 3), numpy.uint8))
        coarse.resize((STORED_SIZE, STORED_SIZE)).save(jpeg := io.BytesIO(), "JPEG", quality=90)
        for number in range(label, count, CLASSES):
            (folder / f"{number:06}.jpg").write_bytes(jpeg.getvalue())


class Photos(Dataset):
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        left, top = torch.randint(STORED_SIZE - CROP_SIZE, (2,)).tolist()
        with Image.open(self.paths[index]) as photo:
            pixels = numpy.array(photo.crop((left, top, left + CROP_SIZE, top + CROP_SIZE)))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255, index % CLASSES


def main(folder: Path) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, CLASSES),
    )
    optimizer, total = torch.optim.SGD(model.parameters(), lr=0.1), 0.0
    for photos, labels in DataLoader(Photos(folder), 32, shuffle=True, num_workers=2):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(photos), labels)
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total
