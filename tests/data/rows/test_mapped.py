"""A memmap stays in its file, in every process."""

import copy
import operator
import pickle

import numpy
import pytest

from torchshare import Rows, TorchShareError

ROWS = [2, 0, -1]
VIEWS = {
    "whole": lambda array: array,
    "some rows": lambda array: array[:1:-2],
    "some columns": lambda array: array[:, ::2],
    "one column": lambda array: numpy.asarray(array)[:, 1],
    "transposed": lambda array: array.T,
}


@pytest.fixture
def path(tmp_path):
    numpy.save(tmp_path / "table.npy", numpy.arange(40, dtype="f4").reshape(8, 5))
    return tmp_path / "table.npy"


def rows_of(data):
    return data[ROWS][0].tolist()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("stored", ["<f4", ">i2"])
def test_each_process_reads_the_file(kernels, peer, path, view, stored):
    numpy.save(path, numpy.load(path).astype(stored))
    data = Rows(view(numpy.load(path, "r")))
    returned = peer.echo(data)
    numpy.load(path, "r+")[...] += 100
    truth = view(numpy.load(path))[ROWS].tolist()
    assert rows_of(data) == rows_of(returned) == rows_of(copy.deepcopy(data)) == truth
    assert peer.call(rows_of, data) == truth


def test_a_pickle_has_the_data(path):
    data = Rows(numpy.load(path, "r").T)
    saved = pickle.dumps(data)
    path.unlink()
    assert rows_of(pickle.loads(saved)) == rows_of(data)


def test_what_the_file_does_not_have_is_copied(peer, path):
    changed, replaced = numpy.load(path, "c"), numpy.load(path, "r")
    changed[0] = -1
    data = Rows(changed)
    path.unlink()
    numpy.save(path, numpy.zeros((8, 5), "f4"))
    assert peer.call(rows_of, data) == changed[ROWS].tolist()
    assert peer.call(rows_of, Rows(replaced)) == replaced[ROWS].tolist()


def test_a_file_that_has_gone_is_named(peer, path):
    data = Rows(numpy.load(path, "r"))
    path.unlink()
    with pytest.raises(TorchShareError, match=r"table\.npy.*deleted or replaced"):
        peer.call(operator.getitem, data, 0)
