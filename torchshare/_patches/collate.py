"""`default_collate` for sparse samples, and for samples of different sizes.

A sparse batch is COO whatever the samples' layout. Torch's batched compressed layouts need the same number of
entries in every sample, and a layout that changed from batch to batch would be a trap.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.layouts import BY_ROW, SPARSE, buffers
from ..errors import TorchShareError
from .installation import Action, Feature, Patch, Undo

Collate = Callable[..., Any]


def collate_tensors(stock: Collate) -> Collate:
    def collate_tensor_fn(batch: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        if any(getattr(sample, "layout", None) in SPARSE for sample in batch):
            return stack(batch)
        try:
            return stock(batch, *args, **kwargs)
        except RuntimeError as error:
            if "not resizable" not in str(error):
                raise
        # The samples differ in size. A worker allocates the shared batch for the sum of all samples, and then
        # fails to resize it to fit the first, with an obscure error. Stack them as a loader without workers
        # does, which raises an error that names the sizes.
        return torch.stack(list(batch))

    return collate_tensor_fn


def _enter_in_map() -> Undo:
    """Replace the entry for Tensor in torch's map. It is changed in place, since other code refers to it."""
    functions = torch.utils.data._utils.collate.default_collate_fn_map
    stock = functions[Tensor]
    ours = functions[Tensor] = collate_tensors(stock)
    return lambda: functions.update({Tensor: stock} if functions.get(Tensor) is ours else {})


def stack(samples: Sequence[Tensor]) -> Tensor:
    for number, sample in enumerate(samples):
        if getattr(sample, "layout", None) not in SPARSE:
            raise TorchShareError(
                f"Sample {number} of this batch is not sparse, but others are. Call to_sparse() on it."
            )
        if sample.shape != samples[0].shape or sample.dense_dim() != samples[0].dense_dim():
            raise TorchShareError(
                f"Sparse samples must be of equal size to be stacked, but sample 0 is {_form(samples[0])} "
                f"and sample {number} is {_form(sample)}. Give them one size, or pass your own collate_fn."
            )
    parts = [_entries(sample) for sample in samples]
    indices, values = _join(parts)
    if all(sample.layout is torch.sparse_csr for sample in samples):
        # Torch does not check that the columns of a CSR row are sorted, and SciPy does not promise it.
        coalesced = _columns_ascend(indices)
    else:
        coalesced = all(sample.is_sparse and sample.is_coalesced() for sample in samples)
    size = len(samples), *samples[0].shape
    batch = torch.sparse_coo_tensor(indices, values, size, is_coalesced=coalesced, check_invariants=False)
    # A valid compressed sample has no duplicates, so this only sorts its entries.
    return batch if coalesced or any(sample.is_sparse for sample in samples) else batch.coalesce()


def _columns_ascend(indices: Tensor) -> bool:
    steps = indices.diff()
    return bool((steps[:-1].any(0) | (steps[-1] > 0)).all())


def _form(sample: Tensor) -> str:
    return f"{list(sample.shape)} with {sample.dense_dim()} dense dimensions"


def _join(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Join the parts' indices and values, adding a first index that is the number of the part."""
    indices = torch.cat([own for own, _ in parts], 1)
    counts = torch.tensor([own.shape[1] for own, _ in parts], device=indices.device)
    return torch.cat([torch.repeat_interleave(counts)[None], indices]), torch.cat([own for _, own in parts])


def _entries(sample: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values that the sample has as a COO tensor."""
    if sample.is_sparse:
        if sample.requires_grad:
            # Gradients flow through indices() and values(), but not through _indices() and _values().
            sample = sample.coalesce()
            return sample.indices(), sample.values()
        return sample._indices(), sample._values()
    compressed, plain, _ = buffers(sample)
    return _expand(sample.layout, compressed.long(), plain.long(), sample.values())


def _expand(layout: torch.layout, compressed: Tensor, plain: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if compressed.dim() > 1:
        return _join([_expand(layout, *parts) for parts in zip(compressed, plain, values, strict=True)])
    major = torch.repeat_interleave(compressed.diff())
    by_row = layout in BY_ROW
    rows, columns = (major, plain) if by_row else (plain, major)
    if layout in (torch.sparse_bsr, torch.sparse_bsc):
        height, width = values.shape[1:3]
        rows = rows[:, None, None] * height + torch.arange(height, device=rows.device)[:, None]
        columns = columns[:, None, None] * width + torch.arange(width, device=rows.device)
        rows, columns = (index.flatten() for index in torch.broadcast_tensors(rows, columns))
        values = values.flatten(0, 2)
    return torch.stack([rows, columns]), values


FEATURES = [
    Feature(
        "collate",
        [
            Patch("torch.utils.data._utils.collate", "collate_tensor_fn", collate_tensors),
            Action("replacing the entry for Tensor in default_collate_fn_map", _enter_in_map),
        ],
    )
]
