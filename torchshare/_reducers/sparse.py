"""The five sparse layouts, as their index and value buffers: never densified, never coalesced."""

import torch
from torch import Tensor

from .._compat.tensors import SPARSE_LAYOUTS
from .._layouts import buffers
from .._message import Message
from . import Reduced
from .dense import View, describe, make_dense

_LAYOUTS = {name: layout for layout, (name, *_) in SPARSE_LAYOUTS.items()}


def reduce_sparse(tensor: Tensor, message: Message) -> Reduced:
    views = tuple(describe(buffer, message) for buffer in buffers(tensor))
    coalesced = tensor.is_sparse and tensor.is_coalesced()
    return make_sparse, (SPARSE_LAYOUTS[tensor.layout][0], views, tuple(tensor.shape), coalesced)


def make_sparse(layout: str, views: tuple[View, ...], size: tuple[int, ...], coalesced: bool) -> Tensor:
    """What arrives is what was sent, so this does not check the indices again."""
    first, second = make_dense(*views[0]), make_dense(*views[1])
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(
            first, second, size, device=first.device, is_coalesced=coalesced, check_invariants=False
        )
    values = make_dense(*views[2])
    return torch.sparse_compressed_tensor(
        first, second, values, size, layout=_LAYOUTS[layout], device=first.device, check_invariants=False
    )
