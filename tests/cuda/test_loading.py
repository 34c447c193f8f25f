"""Batches from workers can be pinned and copied to a GPU, and `Rows` takes columns that are on one."""

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchshare

from .simulation import with_cuda_tensors

FEATURES, LABELS = torch.arange(64.0).view(16, 4).tril(), torch.arange(16)


def sparse_rows():
    import scipy.sparse

    return torchshare.Rows(scipy.sparse.csr_array(FEATURES.numpy()), numpy.asarray(LABELS))


DATASETS = {
    "a list": lambda: list(zip(FEATURES, LABELS, strict=True)),
    "a TensorDataset": lambda: TensorDataset(FEATURES, LABELS),
    "a sparse TensorDataset": lambda: TensorDataset(FEATURES.to_sparse(), LABELS),
    "dense Rows": lambda: torchshare.Rows(FEATURES, LABELS),
    "sparse Rows": sparse_rows,
}


def expect_all_rows(batches):
    features, labels = zip(*batches, strict=True)
    assert all(tensor.is_cuda for tensor in features + labels)
    assert torch.equal(torch.cat([batch.cpu().to_dense() for batch in features]), FEATURES)
    assert torch.equal(torch.cat(labels).cpu(), LABELS)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", DATASETS)
@with_cuda_tensors
def test_a_pinned_loader(dataset, workers):
    torch.ones(1, device="cuda:0")  # As in most programs, the workers are forked after CUDA has started.
    batches = list(DataLoader(DATASETS[dataset](), 4, num_workers=workers, pin_memory=True))
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)
    expect_all_rows([tensor.to("cuda:0", non_blocking=True) for tensor in batch] for batch in batches)


@with_cuda_tensors
def test_a_tensor_dataset_on_a_gpu_gives_batches_there():
    expect_all_rows(DataLoader(TensorDataset(FEATURES.cuda(), LABELS.cuda()), 4))
