"""A device that torchshare does not know goes to the reducer of the library that does."""

import ctypes
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.multiprocessing import reductions

import torchshare
from torchshare import TorchShareError

from .simulation import TORCH, managed_tensor, simulated

MAIA, META, DLPACK_MAIA = 8, 14, 17  # two of c10::DeviceType, and one of DLDeviceType


def on_unknown_device():
    """A tensor on a device for which this torch has no kernels. The device borrows the guard of `meta`."""
    c10 = ctypes.CDLL(TORCH / "lib" / "libc10.so")
    guards = (ctypes.c_void_p * 15).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[MAIA] = guards[MAIA] or guards[META]
    capsule = torch.utils.dlpack.to_dlpack(torch.zeros(2))
    ctypes.c_int32.from_address(managed_tensor(capsule) + 8).value = DLPACK_MAIA
    return torch.from_dlpack(capsule)


def crossed(obj):
    return pickle.loads(ForkingPickler.dumps(obj))


def teach_torch_the_device(seen):
    """Replace `reduce_tensor` by one that copies, as a device's library might."""
    stock = reductions.reduce_tensor

    def reduce_tensor(tensor):
        if tensor.is_cpu:
            return stock(tensor)
        seen.append(tensor)
        return torch.full, (tuple(tensor.shape), 7.0)

    reductions.reduce_tensor = reduce_tensor


@pytest.mark.parametrize("registered", ["never", "before the import", "after the import"])
@simulated
def test_the_librarys_reducer_gets_the_tensor(registered):
    tensor, seen = on_unknown_device(), []
    if registered == "before the import":
        torchshare.uninstall()
    teach_torch_the_device(seen)
    if registered != "never":
        reductions.init_reductions()
    torchshare.install()
    assert crossed(tensor).tolist() == [7, 7] and len(seen) == 1 and seen[0] is tensor
    assert torchshare.check(tensor).ok


@simulated
def test_what_the_reducer_knows_nothing_of_is_added_around_it():
    teach_torch_the_device(seen := [])
    parameter = nn.Parameter(on_unknown_device())
    parameter.label = "kept"
    assert torchshare.check(parameter).ok and seen == []
    arrived = crossed(parameter)
    assert (type(arrived), arrived.requires_grad, arrived.label) == (nn.Parameter, True, "kept")
    assert arrived.tolist() == [7, 7]


@simulated
def test_a_storage_goes_to_the_librarys_reducer():
    reductions.reduce_storage = lambda storage: (str, (storage.device.type,))
    storage = on_unknown_device().untyped_storage()
    assert crossed(storage) == storage.device.type


@simulated
def test_without_such_a_reducer_the_tensor_is_refused_with_the_remedy():
    tensor = on_unknown_device()
    with pytest.raises(TorchShareError, match=r"cannot be shared between processes. Send tensor.cpu\(\)"):
        crossed(tensor)
    assert "Send tensor.cpu()" in str(torchshare.check(tensor))
