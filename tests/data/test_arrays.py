"""freeze() of SciPy matrices, pandas frames and Arrow tables."""

import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp

from torchshare import TorchShareError, freeze

from ..support import needs_heap, settled

ROWS = 4000
MATRIX = sp.random_array((ROWS, 50), density=0.1, rng=0, format="csr")
NUMBERS = np.arange(ROWS)
FRAME = pd.DataFrame(
    {
        "number": NUMBERS / 2,
        "integer": NUMBERS,
        "text": pd.array([f"file {i}" if i % 7 else None for i in range(ROWS)], "string[pyarrow]"),
        "kind": pd.Categorical.from_codes(NUMBERS % 2, ["cat", "dog"]),
        "nullable": pd.array([i if i % 3 else None for i in range(ROWS)], "Int32"),
        "time": pd.date_range("2020", periods=ROWS, freq="h", tz="Europe/Paris"),
        "lists": pd.array([[i] for i in range(ROWS)], pd.ArrowDtype(pa.list_(pa.int64()))),
    },
    index=NUMBERS * 3 % ROWS,
)
TABLE = pa.table({"text": pa.chunked_array([["a", None] * ROWS, ["b"]]), "number": np.arange(2 * ROWS + 1)})
DATA = {
    **{form: MATRIX.asformat(form) for form in ("csr", "csc", "coo", "bsr")},
    "dia": sp.eye_array(ROWS),
    "csr_matrix": sp.csr_matrix(MATRIX),
    "frame": FRAME,
    "filtered frame": FRAME[FRAME["kind"] == "dog"].iloc[::2],
    "frame of one dtype": pd.DataFrame(np.ones((ROWS, 3))),
    "two levels": FRAME.set_index(["kind", "text"]),
    "empty frame": FRAME[:0],
    "series": FRAME["text"],
    "index": pd.Index(FRAME["text"]),
    "table": TABLE,
    "batch": TABLE.to_batches()[0][5:],
    "dictionary": TABLE["text"].dictionary_encode(),
}


def assert_same(got, original):
    assert type(got) is type(original)
    if sp.issparse(original):
        assert got.dtype == original.dtype and (got != original).nnz == 0
    else:
        assert got.equals(original)


@pytest.mark.parametrize("name", DATA)
def test_it_keeps_its_type_and_crosses_without_its_data_from_any_holder(peer, name):
    frozen = freeze(DATA[name])
    assert_same(frozen, DATA[name])
    back = peer.echo(frozen)
    assert_same(back, DATA[name])
    message = ForkingPickler.dumps(back)
    assert_same(pickle.loads(message), DATA[name])
    assert len(message) < 4000


@needs_heap
@pytest.mark.parametrize("name", ["csr", "frame", "table"])
def test_it_is_frozen_once_and_freed_with_its_last_part(name):
    before = settled().used_bytes
    frozen = freeze(DATA[name])
    used = settled().used_bytes
    again = freeze(frozen)
    assert settled().used_bytes == used > before
    del frozen, again
    assert settled().used_bytes == before


@pytest.mark.parametrize("name", ["csr", "frame", "table"])
def test_a_file_gets_the_data_itself(name):
    saved = pickle.dumps(freeze(DATA[name]))
    assert b"torchshare" not in saved
    assert_same(pickle.loads(saved), DATA[name])


def test_what_is_not_frozen_still_crosses_as_a_copy(peer):
    frozen = freeze(FRAME)
    for data in FRAME, TABLE, frozen[frozen["integer"] > 5], pd.concat([frozen, FRAME]):
        assert_same(peer.echo(data), data)


def test_a_frame_is_read_as_usual_and_the_original_stays_writable():
    original = FRAME.assign(anything=[{"i": i} for i in range(ROWS)])
    frozen = freeze(original)
    for read in (
        lambda frame: frame.groupby("kind")["number"].mean(),
        lambda frame: frame.sort_values("text"),
        lambda frame: frame.loc[[6, 3]],
        lambda frame: frame.describe(),
    ):
        assert_same(read(frozen), read(original))
    with pytest.raises(ValueError, match="read-only"):
        frozen.iloc[0, 0] = -1.0
    original.iloc[0, 0] = -1.0
    assert frozen.iloc[0, 0] == 0


def test_a_matrix_with_unsorted_and_repeated_entries_works_and_the_original_is_left_alone():
    original = sp.csr_array(([1.0, 2.0, 3.0], [2, 0, 2], [0, 3, 3]), (2, 3))
    frozen = freeze(original)
    assert frozen.max() == 4 and frozen.count_nonzero() == 2 and abs(frozen).sum() == 6
    assert original.indices.tolist() == [2, 0, 2]


def test_scipy_does_not_copy_frozen_arrays():
    data, indices, indptr = map(freeze, (MATRIX.data, MATRIX.indices, MATRIX.indptr))
    wrapped = sp.csr_array((data, indices, indptr), MATRIX.shape, copy=False)
    assert np.shares_memory(wrapped.data, data) and np.shares_memory(wrapped.indices, indices)
    frozen = freeze(MATRIX)
    assert np.shares_memory(frozen.T.data, frozen.data) and np.shares_memory(frozen.T.indices, frozen.indices)


def test_what_cannot_be_frozen_is_named():
    for form in "lil", "dok":
        with pytest.raises(TypeError, match=r"tocsr\(\)"):
            freeze(MATRIX[:2].asformat(form))
    with pytest.raises(TorchShareError, match=r"cannot pickle this Series: .*lock"):
        freeze(pd.Series([threading.Lock()]))


@needs_heap
def test_a_slice_of_an_arrow_table_takes_no_more_than_its_rows():
    numbers = np.arange(200_000)
    part = pa.table({"number": numbers, "word": numbers.astype(str)}).slice(70_000, 10)
    before = settled().used_bytes
    frozen = freeze(part)
    assert frozen.equals(part) and settled().used_bytes - before < 10_000
