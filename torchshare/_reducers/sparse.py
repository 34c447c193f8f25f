"""The five sparse layouts, as their index and value buffers: never densified, never coalesced."""

from typing import Any

import torch
from torch import Tensor

from .._compat.layouts import buffers
from .._compat.tensors import SPARSE_LAYOUTS
from .._pickling import Reduced
from .._pickling.message import Message
from .dense import describe, make_dense, make_plain

_LAYOUTS = {name: layout for layout, (name, *_) in SPARSE_LAYOUTS.items()}


def reduce_sparse(tensor: Tensor, message: Message) -> Reduced:
    views = tuple(describe(buffer, message) for buffer in buffers(tensor))
    coalesced = tensor.is_sparse and tensor.is_coalesced()
    return make_sparse, (SPARSE_LAYOUTS[tensor.layout][0], views, tuple(tensor.shape), coalesced)


def make_sparse(layout: str, views: tuple[Any, ...], size: tuple[int, ...], coalesced: bool) -> Tensor:
    """What arrives is what was sent, so this does not check the indices again."""
    make: Any = make_plain if type(views[0]) is bytes else lambda view: make_dense(*view)
    *indices, values = map(make, views)
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(
            indices[0], values, size, device=values.device, is_coalesced=coalesced, check_invariants=False
        )
    return torch.sparse_compressed_tensor(
        indices[0],
        indices[1],
        values,
        size,
        layout=_LAYOUTS[layout],
        device=values.device,
        check_invariants=False,
    )
