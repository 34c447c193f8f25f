"""Every kind of tensor that torch has arrives right, or is refused by name."""

import operator
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

import torchshare
from tests.support import fingerprint, needs_heap
from torchshare import TorchShareError, TorchShareWarning

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")


class Tagged(torch.Tensor):
    pass


class Bounded(nn.Parameter):
    def __new__(cls, data, ceiling):
        self = super().__new__(cls, data)
        self.ceiling = ceiling
        return self


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


class WithState(torch.Tensor):
    def __getstate__(self):
        return {"packed": self.note.upper()}

    def __setstate__(self, state):
        self.note = state["packed"]


class Watched(torch.Tensor):
    """Allows only what a user would call."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function in (torch.Tensor.tolist, torch.Tensor.__repr__), function
        return super().__torch_function__(function, types, args, kwargs)


class Doubled(torch.Tensor):
    """A wrapper, which has no storage of its own."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].inner)
        return function(*tree_map_only(cls, lambda tensor: tensor.inner * 2, args), **kwargs or {})

    __torch_function__ = torch._C._disabled_torch_function_impl


class OwnWay(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return torch.full, ((2,), 7.0)


def add_one(tensor):
    tensor.detach().add_(1)


def dense(tensor):
    return tensor.detach().to_dense().tolist()


def complex_matrix():
    return torch.tensor([[1 + 2j, 0], [3 - 4j, 5j]])


VIEWS = {
    "conjugate": lambda: complex_matrix().conj(),
    "adjoint": lambda: complex_matrix().mH,
    "negative": lambda: complex_matrix().conj().imag,
    "both": lambda: torch._neg_view(complex_matrix().conj()),
    "conjugate Parameter": lambda: nn.Parameter(complex_matrix().conj()),
    "COO of conjugate values": lambda: torch.sparse_coo_tensor([[0, 1]], complex_matrix()[1].conj(), (2,)),
    "COO of negative values": lambda: torch.sparse_coo_tensor(
        [[0, 1]], complex_matrix()[1].conj().imag, (2,)
    ),
    "CSR of conjugate values": lambda: torch.sparse_csr_tensor([0, 2], [0, 1], complex_matrix()[1].conj()),
    "conjugate COO": lambda: complex_matrix().to_sparse().conj(),
    "real view": lambda: torch.view_as_real(complex_matrix()),
    "channels last": lambda: torch.rand(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_lazy_view_keeps_its_meaning(peer, kind):
    tensor = VIEWS[kind]()
    expected = dense(tensor)
    assert peer.call(dense, tensor) == expected == dense(tensor)
    assert peer.call(fingerprint, tensor) == fingerprint(tensor)


def test_subclasses_keep_their_type_and_attributes(peer):
    tagged, slotted = torch.zeros(2).as_subclass(Tagged), torch.zeros(2).as_subclass(Slotted)
    stateful, plain = torch.zeros(2).as_subclass(WithState), torch.zeros(2)
    tagged.tag, slotted.unit, stateful.note, plain.me = {"a": [1]}, "m", "kept", plain
    sent = tagged, slotted, stateful, plain, Bounded(torch.zeros(2), 0.5)
    back = peer.echo(sent)
    assert list(map(type, back)) == list(map(type, sent))
    assert (back[0].tag, back[1].unit, back[2].note, back[4].ceiling) == ({"a": [1]}, "m", "KEPT", 0.5)
    assert back[3].me is back[3] and back[4].requires_grad and back[4].is_leaf
    for tensor in sent:
        peer.call(add_one, tensor)
        assert tensor.tolist() == [1, 1]


def test_a_subclass_as_a_parameter_stays_one(peer):
    back = peer.echo(nn.Parameter(torch.zeros(2).as_subclass(Tagged)))
    assert type(back) is Tagged and isinstance(back, nn.Parameter) and back.requires_grad


def test_a_subclasses_overrides_are_not_run(peer):
    assert peer.echo(torch.ones(2).as_subclass(Watched)).tolist() == [1, 1]


def test_a_tensor_in_an_attribute_is_shared(peer):
    parameter = nn.Parameter(torch.zeros(2))
    parameter.mask = torch.zeros(2)
    peer.echo(parameter).mask.add_(1)
    assert parameter.mask.tolist() == [1, 1]


def test_an_attribute_that_cannot_go_is_named_and_the_rest_arrives(peer, configure):
    tensor = torch.ones(2)
    tensor.guard, tensor.unit = threading.Lock(), "m"
    with pytest.warns(TorchShareWarning, match="attribute 'guard'"):
        assert peer.call(vars, tensor) == {"unit": "m"}
    configure(strict=True)
    with pytest.raises(TorchShareError, match="attribute 'guard'"):
        peer.echo(tensor)


def test_a_wrapper_shares_what_it_wraps(peer):
    wrapper = nn.Parameter(Doubled(torch.ones(2)))
    back = peer.echo(wrapper)
    wrapper.inner.add_(1)
    assert type(back) is Doubled and back.requires_grad and (back + 0).tolist() == [4, 4]
    other = Doubled(torch.ones(2))
    assert not other.is_shared() and other.share_memory_().is_shared() and other.inner.is_shared()


def test_a_subclass_that_reduces_itself_is_left_alone(peer):
    tensor = torch.zeros(2).as_subclass(OwnWay)
    assert peer.echo(tensor).tolist() == [7, 7] and not tensor.is_shared()


def test_identity_and_aliasing_hold_within_a_message(peer):
    weight = nn.Parameter(torch.zeros(2, 2))
    first, second, row, storage = peer.echo((weight, weight, weight.detach()[1], weight.untyped_storage()))
    row.add_(1)
    assert first is second and first.tolist() == [[0, 0], [1, 1]] and storage.data_ptr() == first.data_ptr()


def test_the_gradient_stays_behind(peer):
    parameter = nn.Parameter(torch.zeros(2))
    parameter.sum().backward()
    assert peer.echo(parameter).grad is None and parameter.grad.tolist() == [1, 1]


def quantize_by_channel(dtype, zero_points):
    scales = torch.tensor([0.1, 0.5, 0.25])
    return torch.quantize_per_channel(torch.rand(3, 4) * 3, scales, torch.tensor(zero_points), 0, dtype)


QUANTIZED = {
    **{
        str(dtype): lambda dtype=dtype: torch.quantize_per_tensor(torch.rand(3, 4), 0.1, 1, dtype)
        for dtype in (torch.quint8, torch.qint8, torch.qint32, torch.quint4x2, torch.quint2x4)
    },
    "by channel": lambda: quantize_by_channel(torch.qint8, [0, 1, 2]),
    "float zero points": lambda: quantize_by_channel(torch.quint8, [0.5, 1.0, 2.0]),
    "view": lambda: torch.quantize_per_tensor(torch.rand(3, 4), 0.1, 1, torch.quint8)[1:].T,
}


def dequantized(tensor):
    return tensor.dtype, tensor.qscheme(), tensor.stride(), tensor.dequantize().tolist()


@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized(peer, kind):
    tensor = QUANTIZED[kind]()
    assert peer.call(dequantized, tensor) == dequantized(tensor)
    assert tensor.is_shared()


def pieces(nested):
    return [piece.tolist() for piece in nested.detach().unbind()]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.transpose(1, 2)], ids=["whole", "transposed"])
def test_nested(peer, layout, view):
    nested = view(torch.nested.nested_tensor([torch.rand(2, 3), torch.rand(4, 3)], layout=layout))
    back = peer.echo(nested.detach().requires_grad_())
    assert (back.is_nested, back.layout, back.requires_grad) == (True, layout, True)
    nested.unbind()[1].fill_(5)
    assert pieces(back) == pieces(nested)


def test_masked(peer):
    masked = torch.masked.masked_tensor(torch.arange(3.0), torch.tensor([True, False, True]))
    back = peer.echo(masked)
    assert type(back) is type(masked) and back.to_tensor(-1).tolist() == [0, -1, 2]


def test_meta(peer):
    parameter = nn.Parameter(torch.empty(3, 4, dtype=torch.half, device="meta").T)
    back = peer.echo(parameter)
    assert (type(back), back.is_meta, back.dtype, back.stride()) == (nn.Parameter, True, torch.half, (1, 4))


@pytest.mark.parametrize("cls", [nn.UninitializedParameter, nn.UninitializedBuffer])
def test_uninitialized(peer, cls):
    tensor = cls(dtype=torch.float64)
    back = peer.echo(tensor)
    assert type(back) is cls
    back.materialize((2,))
    assert (back.dtype, back.requires_grad) == (torch.float64, tensor.requires_grad)


def test_a_buffer_stays_one(peer):
    module = nn.Module()
    module.count = peer.echo(nn.Buffer(torch.ones(1), persistent=False))
    assert list(module._buffers) == ["count"] and not module.state_dict()


def test_an_inference_tensor(peer):
    with torch.inference_mode():
        tensor = torch.ones(2)
    assert peer.echo(tensor).tolist() == [1, 1]


def test_a_message_loaded_in_inference_mode_can_be_trained():
    parameter = nn.Parameter(torch.ones(2))
    with torch.inference_mode():
        back = pickle.loads(ForkingPickler.dumps(parameter))
    (back * back).sum().backward()
    assert back.grad.tolist() == [2, 2]


def draw(generator):
    return torch.rand(3, generator=generator).tolist()


def test_a_generator_goes_on_where_it_was(peer):
    generator = torch.Generator().manual_seed(3)
    draw(generator)
    assert peer.call(draw, generator) == draw(generator)


def test_a_shared_file_stays_on_its_file(peer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the peer is elsewhere
    tensor = torch.from_file("data", shared=True, size=4, dtype=torch.uint8)
    peer.call(add_one, tensor[1:3])
    assert (tmp_path / "data").read_bytes() == bytes(tensor.tolist()) == bytes([0, 1, 1, 0])
    (tmp_path / "data").unlink()
    with pytest.raises(TorchShareError, match="deleted or replaced"):
        peer.echo(tensor)


@needs_heap
def test_a_private_file_is_never_written(peer, tmp_path):
    path = tmp_path / "data"
    path.write_bytes(bytes([1, 2]))
    tensor = torch.from_file(str(path), shared=False, size=2, dtype=torch.uint8)
    peer.call(add_one, tensor)
    assert (tensor.tolist(), path.read_bytes()) == ([2, 3], bytes([1, 2]))


def test_a_checkpoint_that_was_loaded_with_mmap(peer, tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.zeros(3)}, tmp_path / "saved")
    back = peer.echo(torch.load(tmp_path / "saved", mmap=True))
    assert {name: tensor.tolist() for name, tensor in back.items()} == {"a": [1, 1], "b": [0, 0, 0]}


def test_packed_sequences_and_named_results(peer):
    packed, largest = nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)]), torch.eye(2).max(0)
    back = peer.echo((packed, largest))
    assert back[0].batch_sizes.tolist() == [2, 1] and back[1].indices.tolist() == [0, 1]


def inside_vmap(send):
    torch.vmap(send)(torch.ones(2, 2))


def inside_grad(send):
    torch.func.grad(send)(torch.ones(()))


def fake(send):
    with torch._subclasses.FakeTensorMode():
        tensor = torch.ones(2)
    send(tensor)


def dual(send):
    with forward_ad.dual_level():
        send(forward_ad.make_dual(torch.ones(2), torch.ones(2)))


def named(send):
    if not hasattr(torch.Tensor, "names"):
        pytest.skip("this torch has no named tensors")
    send(torch.ones(2).refine_names("row"))


def mkldnn(send):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no mkldnn")
    send(torch.ones(2).to_mkldnn())


def freed(send):
    tensor = torch.ones(2)
    tensor.untyped_storage().resize_(0)
    send(tensor)


REFUSED = {
    inside_vmap: "torch.func",
    inside_grad: "torch.func",
    fake: "FakeTensor",
    dual: "dual tensor",
    named: "named tensor",
    mkldnn: "mkldnn",
    freed: "resized to nothing",
    lambda send: send(torch._efficientzerotensor(2)): "ZeroTensor",
    lambda send: send(nn.Parameter(torch.ones(2)).as_subclass(Tagged)): "detach",
}


@pytest.mark.parametrize("attempt", REFUSED, ids=REFUSED.values())
def test_what_has_no_memory_to_share_is_refused_by_name(peer, attempt):
    with pytest.raises(TorchShareError, match=REFUSED[attempt]):
        attempt(peer.echo)
    assert peer.echo(1) == 1


def test_check_moves_nothing():
    tensors = [QUANTIZED["by channel"](), Doubled(torch.ones(2)), torch.eye(2).to_sparse()]
    assert torchshare.check(tensors).ok
    assert not any(tensor.is_shared() for tensor in tensors)


def test_a_parameters_class_that_has_no_name_goes_by_value(peer):
    class Local(torch.nn.Parameter):
        def twice(self):
            return self.item() * 2

    sent = [Local(torch.ones(1)), Local(torch.ones(1))]
    assert peer.call(operator.methodcaller("twice"), sent[0]) == 2
    assert [type(each) for each in peer.echo(sent)] == [Local, Local]


def test_a_parameter_whose_class_cannot_be_had_arrives_as_a_plain_one(peer, monkeypatch):
    cls = type("OnlyHere", (torch.nn.Parameter,), {"__module__": __name__})
    monkeypatch.setitem(globals(), "OnlyHere", cls)
    with pytest.warns(torchshare.TorchShareWarning, match="class OnlyHere of a Parameter is left out"):
        assert type(peer.echo(cls(torch.ones(1)))) is torch.nn.Parameter


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
@pytest.mark.parametrize("dtype", [torch.float32, None])
def test_the_dtype_of_the_gradient_is_kept(peer, dtype):
    parameter = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    parameter.grad_dtype = dtype
    assert peer.echo(parameter).grad_dtype is dtype


@pytest.mark.skipif(hasattr(torch.Tensor, "names"), reason="this torch has named tensors")
def test_an_attribute_may_be_called_names(peer):
    tensor = torch.ones(1)
    tensor.names = ["a"]
    assert peer.echo(tensor).names == ["a"]
