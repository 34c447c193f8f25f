"""Two workers of a Pool prepare NumPy batches of 1.5 MiB, and the parent takes the mean of them all."""

import functools
import multiprocessing

import numpy

BATCH = 32


@functools.cache
def pictures() -> numpy.ndarray:
    return numpy.random.default_rng(0).integers(0, 256, (256, 3, 64, 64), numpy.uint8)


def prepare(seed: int) -> numpy.ndarray:
    rng = numpy.random.default_rng(seed)
    batch = pictures()[rng.integers(len(pictures()), size=BATCH), :, :, ::-1].astype(numpy.float32)
    batch *= rng.uniform(0.8, 1.2, (BATCH, 1, 1, 1)).astype(numpy.float32) / 255
    return batch


def main(batches: int) -> float:
    with multiprocessing.Pool(2) as pool:
        mean = sum(batch.mean(0) for batch in pool.imap(prepare, range(batches))) / batches
    return float(mean.sum())
