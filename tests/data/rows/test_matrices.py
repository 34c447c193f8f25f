"""A sparse column gives the batches that its dense form gives, however it is stored."""

import tracemalloc

import numpy
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from torchshare import Rows
from torchshare._data.rows import matrices

LAYOUTS = [None, torch.sparse_coo, torch.strided]
DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint64",
    "f4",
    "f8",
    "complex64",
    "complex128",
]


@st.composite
def untidy(draw):
    """A CSR matrix with unsorted and repeated entries, explicit zeros and empty rows."""
    height, width = draw(st.integers(1, 8)), draw(st.integers(1, 6))
    entry = st.tuples(st.integers(0, width - 1), st.integers(0, 100))
    rows = [draw(st.lists(entry, max_size=7)) for _ in range(height)]
    columns, values = numpy.array([entry for row in rows for entry in row], int).reshape(-1, 2).T
    parts = values.astype(draw(st.sampled_from(DTYPES))), columns, numpy.cumsum([0, *map(len, rows)])
    matrix = draw(st.sampled_from([scipy.sparse.csr_matrix, scipy.sparse.csr_array]))(parts, (height, width))
    index = draw(st.sampled_from(["i4", "i8"]))
    matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
    return matrix


def picks(height):
    return st.lists(st.integers(-height, height - 1), max_size=12)


def dense(batch):
    """The batch as an array, once torch has checked its indices. Torch cannot do this for every dtype."""
    if batch.layout is torch.strided:
        return batch.numpy()
    if batch.is_sparse:
        parts = batch.indices(), batch.values(), batch.shape
        torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=True)
        return scipy.sparse.coo_array((parts[1].numpy(), tuple(parts[0].numpy())), batch.shape).toarray()
    parts = batch.crow_indices(), batch.col_indices(), batch.values()
    torch.sparse_csr_tensor(*parts, batch.shape, check_invariants=True)
    return scipy.sparse.csr_array(tuple(part.numpy() for part in parts[::-1]), batch.shape).toarray()


@given(untidy(), st.sampled_from(["csr", "csr", "csc", "coo", "bsr", "lil", "dok", "dia"]), st.data())
def test_batches_are_those_of_scipy(kernels, matrix, form, data):
    matrix, rows = matrix.asformat(form), data.draw(picks(matrix.shape[0]))
    truth, stored = matrix.toarray(), matrix.nnz
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrices, "_PIECE", data.draw(st.sampled_from([1, 3, 1000])))
        tables = [Rows(matrix, layout=layout) for layout in LAYOUTS]
    for table, layout in zip(tables, LAYOUTS, strict=True):
        (batch,) = table[rows]
        assert batch.layout is (layout or torch.sparse_csr)
        numpy.testing.assert_array_equal(dense(batch), truth[rows], strict=True)
    assert matrix.nnz == stored and numpy.array_equal(matrix.toarray(), truth)


@given(untidy(), st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.bool]), st.data())
def test_torch_matrices_may_be_untidy_too(matrix, dtype, data):
    coo, rows = matrix.tocoo(), data.draw(picks(matrix.shape[0]))
    values, order = torch.tensor(coo.data.real % 4).to(dtype), torch.randperm(coo.nnz)
    indices = torch.tensor(numpy.stack([coo.row, coo.col]))[:, order]
    shuffled = torch.sparse_coo_tensor(indices, values[order], coo.shape)
    csr = torch.sparse_csr_tensor(matrix.indptr, matrix.indices, values, coo.shape, check_invariants=False)
    for tensor in shuffled, csr:
        (batch,) = Rows(tensor, layout=torch.strided)[rows]
        assert batch.dtype is dtype and torch.equal(batch, shuffled.to_dense()[rows])


@pytest.mark.parametrize("layout", [torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc], ids=str)
def test_the_other_layouts_of_torch(layout):
    truth = torch.arange(24.0).reshape(4, 6) % 3
    matrix = truth.to_sparse(layout=layout, blocksize=None if layout is torch.sparse_csc else (2, 3))
    assert torch.equal(Rows(matrix.requires_grad_())[[3, 0]][0].to_dense(), truth[[3, 0]])


def test_torch_sparse():
    truth = torch.arange(12.0).reshape(3, 4) % 3
    matrix = pytest.importorskip("torch_sparse").SparseTensor.from_dense(truth)
    assert torch.equal(Rows(matrix)[[2, 0]][0].to_dense(), truth[[2, 0]])
    assert torch.equal(Rows(matrix.set_value(None))[[1]][0].to_dense(), (truth[[1]] != 0).float())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_samples_stack_to_the_batch(layout):
    data = Rows(scipy.sparse.random(9, 5, 0.3, random_state=0), layout=layout)
    assert data[-1][0].shape == (5,)
    assert torch.equal(default_collate(list(data))[0].to_dense(), data[:][0].to_dense())


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 1 << 62)])
def test_shapes_at_the_edges(kernels, shape):
    for layout in LAYOUTS[:2]:
        assert Rows(scipy.sparse.csr_array(shape), layout=layout)[:1][0].shape == (min(1, shape[0]), shape[1])


def test_a_very_wide_matrix_is_sorted():
    matrix = scipy.sparse.csr_array(([1.0, 2, 3], [1 << 61, 5, 1 << 61], [0, 0, 0, 3]), (3, 1 << 62))
    (row,) = Rows(matrix)[2]
    assert (row.indices().tolist(), row.values().tolist()) == ([[5, 1 << 61]], [2, 4])


@pytest.mark.parametrize("dtype", ["i1", "f4", "complex128"])
def test_a_dense_batch_too_large_for_the_cache(kernels, dtype):
    width = (1 << 20) // numpy.dtype(dtype).itemsize + 1
    columns = [[0, width - 1], [2047, 2048], *numpy.random.default_rng(0).integers(width, size=(7, 2))]
    matrix = scipy.sparse.csr_array(
        (numpy.arange(1, 19).astype(dtype), numpy.ravel(columns), range(0, 19, 2))
    )
    rows = [*range(9), 0]
    assert numpy.array_equal(Rows(matrix, layout=torch.strided)[rows][0].numpy(), matrix[rows].toarray())


def test_building_takes_little_more_than_the_copy():
    columns = numpy.tile(numpy.arange(100, dtype="i4")[::-1], 40_000)
    matrix = scipy.sparse.csr_array((columns.astype("f4"), columns, numpy.arange(40_001, dtype="i4") * 100))
    tracemalloc.start()
    try:
        Rows(matrix)
        assert 8 * matrix.nnz < tracemalloc.get_traced_memory()[1] < 1.3 * 8 * matrix.nnz
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("form", "part", "value", "cause"),
    [
        ("csr", "indices", [0, 1, 3], "the index 3 in a dimension of size 3"),
        ("csr", "indices", [0, -1, 2], "the index -1"),
        ("csr", "indices", [0.0, 1.0, 2.0], "not a flat array of integers"),
        ("csr", "indptr", [0, 2, 1, 3], "do not ascend"),
        ("csr", "indptr", [1, 1, 2, 3], "do not ascend from 0"),
        ("csr", "indptr", [0, 1, 2, 1 << 30], "end at 1073741824"),
        ("csr", "indptr", [0, 1, 3], "needs 4 integer offsets"),
        ("csr", "data", [1.0], "3 indices and 1 values"),
        ("csr", "data", [[1.0, 2.0]] * 3, "values have 2 dimensions"),
        ("csc", "indices", [0, 1, 1 << 30], "the index 1073741824"),
        ("bsr", "indptr", [0, 1, 2, 1 << 30], "end at"),
        ("coo", "row", [0, 1, 1 << 30], "the index 1073741824"),
        ("coo", "data", [1.0], "3 column indices and 1 values"),
        ("dia", "offsets", [0, 1], "2 offsets for 1 diagonals"),
        ("lil", "rows", numpy.fromiter([[0], [1, 2], [2]], object), "another number of columns"),
        ("lil", "rows", numpy.fromiter([[0], [1], [7]], object), "the index 7"),
    ],
)
def test_damage_is_named(form, part, value, cause):
    matrix = scipy.sparse.csr_matrix(numpy.eye(3)).asformat(form)
    setattr(matrix, part, numpy.asarray(value))
    with pytest.raises(ValueError, match=f"Column 'x' is a damaged sparse matrix: .*{cause}"):
        Rows({"x": matrix})


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo], ids=str)
def test_damage_in_a_tensor_is_named(layout):
    matrix = torch.eye(3).to_sparse(layout=layout)
    indices = {torch.sparse_csr: "col_indices", torch.sparse_csc: "row_indices"}.get(layout, "_indices")
    getattr(matrix, indices)()[..., -1] = 1 << 30
    with pytest.raises(ValueError, match="the index 1073741824"):
        Rows(matrix)


@pytest.mark.parametrize("tensor", [torch.ones(2, 2, 2).to_sparse(), torch.ones(2, 2).to_sparse(1)])
def test_only_matrices_may_be_sparse(tensor):
    with pytest.raises(TypeError, match="two dimensions, both sparse"):
        Rows(tensor)
