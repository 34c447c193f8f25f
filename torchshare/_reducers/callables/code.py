from typing import Any

from ..._pickling import by_value
from ..._pickling.message import Message, current
from ..._pickling.pickler import Pickler
from ..._pickling.trial import Trial


class ValuePickler(Pickler):
    def __init__(self, file: Any, protocol: int, known: Any) -> None:
        super().__init__(file, Message().part(by_value.ByValue(), {}))

    def rehearse(self, obj: object) -> Exception | None:
        return Trial(current(), by_value.ByValue()).failure_of(obj)
