"""Dense columns as people have them: each gives its values by position, or an error that names the cause."""

import numpy
import pandas
import pyarrow
import pytest
import torch

from torchshare import Rows, freeze

TABLE = numpy.arange(12, dtype="f4").reshape(4, 3)
ROWS = [3, 0, -1]
WORDS = ["a\0", "", "ü\udc80", "long"]


@pytest.mark.parametrize(
    ("column", "truth"),
    [
        (TABLE, TABLE),
        (numpy.asfortranarray(TABLE), TABLE),
        (TABLE[::-1, ::2], TABLE[::-1, ::2]),
        (TABLE.astype(">f4"), TABLE),
        (TABLE.view(numpy.matrix), TABLE),
        (TABLE[:, :0], TABLE[:, :0]),
        (TABLE.astype("u2").reshape(4, 1, 3), TABLE.astype("u2").reshape(4, 1, 3)),
        (numpy.ma.masked_less(TABLE, 0), TABLE),
        (torch.tensor(TABLE.T, requires_grad=True).T * 1, TABLE),
        (torch.tensor(TABLE * 1j).conj(), TABLE * -1j),
        (TABLE.tolist(), TABLE.astype("f8")),
        (list(torch.tensor(TABLE)), TABLE),
        (range(4), numpy.arange(4)),
        (pandas.DataFrame(TABLE, index=[9, 2, 2, 0], columns=list("aab")), TABLE),
        (
            pandas.DataFrame({"a": [True, False] * 2, "b": TABLE[:, 0]}),
            numpy.c_[[True, False] * 2, TABLE[:, 0]],
        ),
        (pandas.Series(range(8))[lambda series: series % 2 == 1], numpy.array([1, 3, 5, 7])),
        (pandas.Series(list(TABLE)), TABLE),
        (pandas.Series([1, 2, 3, 4], dtype=object), numpy.arange(1, 5)),
        (pandas.Series([1, 2, 3, 4], dtype="Int16"), numpy.arange(1, 5, dtype="i2")),
        (pandas.Series([1, 2, 3, 4], dtype="int32[pyarrow]"), numpy.arange(1, 5, dtype="i4")),
        (pandas.Series([1, 2, 3, None], dtype="Float32"), numpy.array([1, 2, 3, numpy.nan], "f4")),
        (pandas.Series(["b", "a", None, "b"], dtype="category"), numpy.array([1, 0, -1, 1])),
        (pandas.Categorical([7, 5, 7, 7]), numpy.array([1, 0, 1, 1])),
        (pyarrow.chunked_array([[1, 2], [3, 4]]), numpy.arange(1, 5)),
    ],
)
def test_numbers(kernels, column, truth):
    data = Rows(column)
    numpy.testing.assert_array_equal(data[ROWS][0].numpy(), truth[ROWS], strict=True)
    numpy.testing.assert_array_equal(data[1][0].numpy(), truth[1], strict=True)


def test_a_frozen_array_and_a_dtype_that_numpy_lacks(kernels):
    small = torch.tensor(TABLE).bfloat16()
    first, second = Rows(freeze(TABLE), small)[ROWS]
    assert first.tolist() == second.tolist() == TABLE[ROWS].tolist() and second.dtype is torch.bfloat16


def test_a_sparse_frame_stays_sparse():
    (batch,) = Rows(pandas.DataFrame(TABLE).astype(pandas.SparseDtype("f4", 0)))[ROWS]
    assert batch.layout is torch.sparse_csr and batch.to_dense().tolist() == TABLE[ROWS].tolist()


@pytest.mark.parametrize(
    "column",
    [
        WORDS,
        pandas.Series(WORDS, dtype=object),
        pandas.Series(list("wxyz"), index=[3, 2, 1, 0], dtype="string"),
        numpy.array(list("wxyz")),
        [b"w", b"", b"y", b"z"],
    ],
)
def test_strings(column):
    data, truth = Rows(column), list(column)
    assert data[ROWS] == ([truth[row] for row in ROWS],) and data[2] == (truth[2],)
    assert type(data[0][0]) in (str, bytes)


@pytest.mark.parametrize(
    ("column", "error", "cause"),
    [
        (pandas.Series([1, None], dtype="Int64"), ValueError, "missing value in row 1"),
        (pandas.Series(["a", None]), ValueError, "missing value in row 1"),
        (pyarrow.array([1, None]), ValueError, "missing value in row 1"),
        ([None, 1], ValueError, "missing value in row 0"),
        (numpy.ma.masked_equal(TABLE, 7), ValueError, "missing value in row 2"),
        ([1, "a"], TypeError, "'a' in row 1"),
        (["a", 1], TypeError, "1 in row 1"),
        ([{"a": 1}], TypeError, "in row 0.*freeze"),
        ([[1, 2], [3]], ValueError, r"\(1,\) in row 1"),
        (pandas.Series(pandas.to_datetime(["2020"])), TypeError, "datetime64.*astype"),
        (numpy.zeros(2, "i4,f4"), TypeError, "which torch lacks"),
        (pandas.DataFrame({"n": [1], "name": ["a"]}), TypeError, "at 'name', has no single numbers"),
        (pandas.DataFrame({"id": [2**53 + 1], "x": [0.5]}), ValueError, "at 'id', .* would round"),
        (torch.tensor(1), TypeError, "scalar"),
        ("counts.npz", TypeError, "is a str"),
        (iter([1]), TypeError, "is a list_iterator"),
    ],
)
def test_what_does_not_fit_is_named(column, error, cause):
    with pytest.raises(error, match=f"Column 0.*{cause}"):
        Rows(column)


@pytest.mark.parametrize("make", [list, lambda ids: pandas.Series(ids, dtype=object)])
def test_ids_of_64_bits_stay_exact(make):
    ids = [5, 2**63 + 12345]
    assert Rows(make(ids))[:][0].tolist() == ids


@pytest.mark.parametrize(
    "make",
    [
        pandas.DataFrame,
        pyarrow.table,
        pyarrow.record_batch,
        lambda named: pandas.DataFrame(
            {k: pandas.arrays.SparseArray(v, fill_value=0) for k, v in named.items()}
        ),
        lambda named: [list(row) for row in zip(*named.values(), strict=True)],
    ],
)
def test_integers_beside_floats_are_never_rounded(make):
    (exact,) = Rows(make({"id": [2**53, 1], "x": [0.5, 1.0]}), layout=torch.strided)[:]
    assert exact.tolist() == [[2**53, 0.5], [1, 1]]
    with pytest.raises(ValueError, match="integers that float64 would round"):
        Rows(make({"id": [2**53 + 1, 1], "x": [0.5, 1.0]}))


def test_a_null_in_an_arrow_table_is_named():
    with pytest.raises(ValueError, match="at 'y', has a missing value in row 1"):
        Rows(pyarrow.table({"y": [1, None]}))
