"""The strided tensors that hold the data of a tensor of any layout."""

import torch
from torch import Tensor

BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
COMPRESSED = (*BY_ROW, torch.sparse_csc, torch.sparse_bsc)
SPARSE = frozenset({torch.sparse_coo, *COMPRESSED})


def buffers(tensor: Tensor) -> tuple[Tensor, ...]:
    """Returns a sparse tensor's indices and then its values, which share its memory.

    For a tensor that is not sparse, returns `(tensor,)`.
    """
    layout = tensor.layout
    if layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if layout not in SPARSE:
        return (tensor,)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if layout in BY_ROW:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def values_of(tensor: Tensor) -> Tensor:
    return buffers(tensor.detach())[-1]
