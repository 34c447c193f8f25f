import io
import pickle
from typing import Any

from ..._pickling import by_value
from ..._pickling.message import current
from ..._pickling.pickler import dump
from .code import ValuePickler


class ByValue:
    def __init__(self, obj: object, make_pickler: Any = None) -> None:
        self.obj, self.make_pickler = obj, make_pickler or (lambda *given: ValuePickler(*given, {}))  # type: ignore

    def __reduce__(self) -> Any:
        if current().dry:
            return list, ([self.obj],)
        file, part = io.BytesIO(), current().part(by_value.ByValue(), {})
        pickler = self.make_pickler(file, pickle.DEFAULT_PROTOCOL)
        part.table, part.trailer = pickler.dispatch_table, None
        dump(self.obj, part, pickler, file)
        if part.trailer:
            part.trailer.append_to(part, pickler, file)
        return pickle.loads, (file.getvalue(),)
