"""Exchanging the memory of two storages: the extension's way on older torch, held to torch's own contract."""

import sys

import pytest
import torch

from tests.support import needs_heap
from torchshare._compat import storages

pytestmark = needs_heap


def test_the_extension_never_stands_in_for_a_method_that_torch_has():
    method = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
    assert storages.swap is (method or storages.native.swap_storages)


def test_views_follow_and_each_memory_is_freed_by_its_own_deleter():
    memory = bytearray(b"\1\2\3\4")
    tensor, other = torch.zeros(4, dtype=torch.uint8), torch.frombuffer(memory, dtype=torch.uint8)
    view, references = tensor[2:], sys.getrefcount(memory)
    storages.swap(tensor.untyped_storage(), other.untyped_storage())
    assert view.tolist() == [3, 4] and not tensor.untyped_storage().resizable()
    assert other.resize_(100)[:4].tolist() == [0] * 4
    del other
    assert sys.getrefcount(memory) == references
    del tensor, view
    assert sys.getrefcount(memory) == references - 1


@pytest.mark.parametrize(
    "other", [torch.UntypedStorage(8), torch.UntypedStorage(4, device="meta"), torch.ones(1), None], ids=type
)
def test_a_storage_that_does_not_fit_is_refused(other):
    tensor = torch.ones(1)
    with pytest.raises((RuntimeError, TypeError)):
        storages.swap(tensor.untyped_storage(), other)
    assert tensor.tolist() == [1]


@pytest.mark.parametrize("move", ["swap", "share"])
def test_a_copy_on_write_twin_keeps_its_own_values(move):
    original = torch.ones(4)
    twin, other = original._lazy_clone(), torch.ones(4)
    if move == "swap":
        storages.swap(twin.untyped_storage(), other.untyped_storage())
    else:
        twin.share_memory_()
    twin.add_(1), other.add_(2), original.add_(3)
    assert [tensor.unique().tolist() for tensor in (twin, other, original)] == [[2], [3], [4]]


@pytest.mark.parametrize("shared", [False, True])
def test_the_operator_of_compiled_code_frees_and_regrows_a_storage(shared):
    tensor = torch.ones(4).share_memory_() if shared else torch.ones(4)
    array = tensor.numpy() if shared else None
    torch.ops.inductor.resize_storage_bytes_(tensor, 0)
    assert tensor.untyped_storage().nbytes() == 0
    torch.ops.inductor.resize_storage_bytes_(tensor, 16)
    assert tensor.fill_(2).tolist() == [2] * 4
    assert array is None or array.tolist() == [1] * 4
