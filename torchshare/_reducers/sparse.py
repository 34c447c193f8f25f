"""The five sparse layouts, as their index and value buffers: never densified, never coalesced."""

import torch
from torch import Tensor

from .._layouts import COMPRESSED, buffers
from .._message import Message
from . import Reduced
from .dense import View, describe, make_dense

_COMPRESSED = {str(layout): layout for layout in COMPRESSED}
_NAMES = {layout: name for name, layout in _COMPRESSED.items()}


def reduce_sparse(tensor: Tensor, message: Message) -> Reduced:
    views = [describe(buffer, message) for buffer in buffers(tensor)]
    if tensor.is_sparse:
        return make_coo, (*views, tuple(tensor.shape), tensor.is_coalesced())
    return make_compressed, (*views, tuple(tensor.shape), _NAMES[tensor.layout])


# What arrives is what was sent, so neither function checks the indices again.


def make_coo(indices: View, values: View, size: tuple[int, ...], coalesced: bool) -> Tensor:
    data = make_dense(*values)
    return torch.sparse_coo_tensor(
        make_dense(*indices), data, size, device=data.device, is_coalesced=coalesced, check_invariants=False
    )


def make_compressed(
    compressed: View, plain: View, values: View, size: tuple[int, ...], layout: str
) -> Tensor:
    data = make_dense(*values)
    return torch.sparse_compressed_tensor(
        make_dense(*compressed),
        make_dense(*plain),
        data,
        size,
        layout=_COMPRESSED[layout],
        device=data.device,
        check_invariants=False,
    )
