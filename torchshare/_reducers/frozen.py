"""Frozen NumPy arrays and their views, which cross as tickets."""

import numpy

from . import Reduced


def reduce_if_frozen(array: numpy.ndarray) -> Reduced | None:
    return None
