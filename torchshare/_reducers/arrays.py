"""NumPy arrays."""

from typing import Any

import numpy

from .. import _message
from . import frozen


def reduce_array(array: numpy.ndarray) -> Any:
    return frozen.reduce_if_frozen(array) or array.__reduce_ex__(_message.current().table.protocol)
