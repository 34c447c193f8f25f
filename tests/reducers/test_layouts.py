"""Random layouts, dtypes and views arrive bit for bit, and shared."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import buffers, fingerprint

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)} - QUANTIZED, key=str
)
VALUE_DTYPES = [torch.bool, torch.uint8, torch.int64, torch.half, torch.bfloat16, torch.float, torch.cdouble]
COMPRESSED = [torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]


def dimensions(most, smallest=0):
    return st.lists(st.integers(smallest, 3), max_size=most)


def noise(draw, count):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    return torch.randint(256, (count,), dtype=torch.uint8, generator=generator)


@st.composite
def views(draw):
    """Any strides over a storage that may be longer than needed, by any number of bytes."""
    dtype, size = draw(st.sampled_from(DTYPES)), draw(dimensions(4))
    stride, offset = [draw(st.integers(0, 7)) for _ in size], draw(st.integers(0, 9))
    reach = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(size, stride, strict=True))
    storage = noise(draw, reach * dtype.itemsize + draw(st.sampled_from([0, 0, 1, 16]))).untyped_storage()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some dtypes are experimental
        tensor = torch.empty(0, dtype=dtype).set_(storage, offset, size, stride)
    return tensor.conj() if dtype.is_complex and draw(st.booleans()) else tensor


def values(draw, *size):
    return noise(draw, torch.Size(size).numel()).view(size).to(draw(st.sampled_from(VALUE_DTYPES)))


@st.composite
def coo(draw):
    size, dense, count = draw(dimensions(3, 1)), draw(dimensions(2)), draw(st.integers(0, 6))
    indices = torch.tensor(
        [[draw(st.integers(0, n - 1)) for n in size] for _ in range(count)], dtype=torch.long
    )
    indices = indices.reshape(count, len(size)).T  # not contiguous, and with duplicates
    tensor = torch.sparse_coo_tensor(
        indices, values(draw, count, *dense), size + dense, check_invariants=True
    )
    return tensor.coalesce() if draw(st.booleans()) else tensor


@st.composite
def compressed(draw):
    layout, index = draw(st.sampled_from(COMPRESSED)), draw(st.sampled_from([torch.int32, torch.int64]))
    batch, dense = draw(dimensions(2, 1)), draw(dimensions(2, 1))
    block = [draw(st.integers(1, 3)) for _ in range(2)] if layout in COMPRESSED[2:] else []
    minor = draw(st.integers(0, 4))
    lines = draw(st.lists(st.lists(st.booleans(), min_size=minor, max_size=minor), max_size=4))
    mask = torch.tensor(lines, dtype=torch.bool).reshape(len(lines), minor)
    starts, plain = torch.tensor([0, *mask.sum(1).cumsum(0)]), mask.nonzero()[:, 1]
    size = list(mask.shape if layout in (torch.sparse_csr, torch.sparse_bsr) else mask.T.shape)
    size = [n * k for n, k in zip(size, block or [1, 1], strict=True)]
    indices = [part.to(index).repeat(*batch, 1) for part in (starts, plain)]
    data = values(draw, *batch, len(plain), *block, *dense)
    return torch.sparse_compressed_tensor(*indices, data, batch + size + dense, layout=layout)


@st.composite
def tensors(draw, kinds):
    tensor = draw(kinds)
    if tensor.dtype in (torch.float, torch.cdouble):
        return draw(st.sampled_from([torch.nn.Parameter, torch.Tensor.requires_grad_, torch.Tensor.detach]))(
            tensor
        )
    return tensor


def raw(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(buffers(tensor)[-1].untyped_storage())


def look_and_invert(tensor):
    seen = fingerprint(tensor)
    raw(tensor).bitwise_not_()
    return seen, tensor.is_shared(), tensor


KINDS = pytest.mark.parametrize("kinds", [views(), coo(), compressed()], ids=["strided", "coo", "compressed"])


@KINDS
@given(data=st.data())
@settings(max_examples=200)
def test_round_trip(peer, kinds, data):
    tensor = data.draw(tensors(kinds))
    sent, before = fingerprint(tensor), raw(tensor).clone()
    seen, shared, back = peer.call(look_and_invert, tensor)
    assert seen == sent and shared
    assert torch.equal(raw(tensor), ~before)
    assert fingerprint(back) == fingerprint(tensor)


@KINDS
@given(data=st.data())
@settings(max_examples=100)
def test_share_memory_changes_nothing_else(kinds, data):
    tensor = data.draw(tensors(kinds))
    before = fingerprint(tensor)
    assert not tensor.is_shared()
    assert tensor.share_memory_() is tensor
    assert tensor.is_shared() and fingerprint(tensor) == before


@pytest.mark.parametrize("layout", [torch.sparse_coo, *COMPRESSED], ids=str)
def test_module_share_memory_reaches_sparse_parameters_buffers_and_gradients(layout):
    def matrix():
        return torch.eye(4).to_sparse(layout=layout, blocksize=(2, 2) if layout in COMPRESSED[2:] else None)

    model = torch.nn.Module()
    model.weight = weight = torch.nn.Parameter(matrix())
    model.weight.grad = matrix()
    model.register_buffer("graph", matrix())
    assert model.share_memory() is model and model.weight is weight
    for tensor in (model.weight, model.weight.grad, model.graph):
        assert tensor.is_shared() and torch.equal(tensor.detach().to_dense(), torch.eye(4))


def fill(storage):
    storage.fill_(3)
    return type(storage), storage.size()


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("count", [0, 1, 1000])
def test_bare_storages(peer, count):
    untyped = torch.zeros(count, dtype=torch.uint8).untyped_storage()
    for storage in (untyped, torch.zeros(count).storage(), torch.IntStorage(count)):
        assert peer.call(fill, storage) == (type(storage), count)
        assert storage.tolist() == [3] * count


def same_storage(*things):
    return (
        len({getattr(thing, "untyped_storage", lambda thing=thing: thing)()._cdata for thing in things}) == 1
    )


def test_one_block_is_one_storage(peer):
    base = torch.arange(12.0)
    assert peer.call(
        same_storage, base[2:], base.view(3, 4).T, base.untyped_storage(), base.view(torch.int16)
    )
    assert same_storage(base, peer.echo(base), peer.echo(base[5]))
