"""Every method of a tensor or storage in native memory does what it does on ordinary memory, or raises."""

import copy
import inspect
import io
import warnings

import pytest
import torch

import torchshare
from torchshare import cuda

from .simulation import peer, with_cuda_tensors


def ordinary():
    return torch.arange(4.0).view(2, 2).to("cuda:0")


def allocated():
    return cuda.empty(2, 2).copy_(ordinary())


def moved():
    return cuda.share(ordinary())


PARTS = {
    "tensor": lambda tensor: tensor,
    "untyped storage": lambda tensor: tensor.untyped_storage(),
    "slice of a storage": lambda tensor: tensor.untyped_storage()[4:12],
    "typed storage": lambda tensor: tensor.storage(),
}
# The results of these are addresses, random or uninitialised numbers, or facts about the kind of memory.
INCOMPARABLE = (
    "ptr",
    "cdata",
    "weak_ref",
    "hash",
    "empty",
    "resizable",
    "normal_",
    "uniform_",
    "new",
    "resize",
    "version",
)
# These remake the object, or crash torch on ordinary CUDA memory too when called as they are here.
LEFT_OUT = {"__class__", "__init__", "_set_cdata", "__delitem__", "_set_from_file", "_write_file"}
LEFT_OUT |= {"byteswap", "_byteswap"}


def arguments(make):
    return [(), (0,), (1,), (16,), (64,), (0, 1), ("cpu",), (torch.float64,), (make(),)]


def outcome(make, name, choice):
    """What a method returns and leaves in its object, or None if it raises."""
    obj = make()
    try:
        member = getattr(obj, name)
        result = member(*arguments(make)[choice]) if callable(member) else member
        return contents(result), contents(obj)
    except Exception:
        return None


def contents(value):
    if isinstance(value, torch.Tensor):
        return str(value.detach().cpu())
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        return value.device, str(value.cpu().tolist())
    return value if isinstance(value, bool | int | str) else type(value)


def members(cls):
    of_the_class = staticmethod, classmethod, type(vars(dict)["fromkeys"])
    names = [name for name in dir(cls) if not isinstance(inspect.getattr_static(cls, name), of_the_class)]
    return [name for name in names if name not in LEFT_OUT]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("native", [allocated, moved])
@with_cuda_tensors
def test_every_method_works_or_raises(native, part):
    """This must hold without the patches too. If the process crashes, its output names the method."""
    warnings.simplefilter("ignore")
    torchshare.uninstall()
    keeps_an_allocation = native()
    makers = (lambda: PARTS[part](ordinary())), (lambda: PARTS[part](native()))
    worked = set()
    for name in members(type(makers[0]())):
        print(name, flush=True)
        for choice in range(len(arguments(int))):
            expected = outcome(makers[0], name, choice)
            if expected is not None and (found := outcome(makers[1], name, choice)) is not None:
                assert found == expected or any(word in name for word in INCOMPARABLE), (name, choice)
                worked.add(name)
    assert {"clone", "copy_", "cpu", "fill_", "share_memory_", "tolist"} <= worked
    assert "new" in worked or part == "typed storage"
    del keeps_an_allocation


@pytest.mark.parametrize("make", [ordinary, allocated])
@with_cuda_tensors
def test_new_works_on_a_storage_that_has_arrived(make):
    with peer() as receiver:
        new = receiver.call(lambda _, it: str(it.untyped_storage().new().resize_(8).device), make())
        assert new == "cuda:0"


@with_cuda_tensors
def test_native_memory_is_copied_and_saved_like_any_other():
    tensor, file = allocated(), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for twin in torch.load(file), copy.deepcopy(tensor):
        assert twin.is_cuda and twin.add_(1).tolist() == [[1, 2], [3, 4]]
    assert tensor.tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("make", [ordinary, allocated, moved])
@with_cuda_tensors
def test_byteswap_does_not_touch_the_memory_from_the_host(make):
    storage = make().untyped_storage()
    expected = storage.cpu()
    for each in storage, expected:
        each.byteswap(torch.int32)
    assert storage.cpu().tolist() == expected.tolist() != make().untyped_storage().cpu().tolist()
