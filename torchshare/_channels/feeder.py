"""The feeder thread of a multiprocessing.Queue, which sends what `put` could not send itself."""

import errno
from multiprocessing import queues, util
from typing import Any

from .._pickling.message import Message
from . import routes, sending

REPORTS_BY_PRINTING = getattr(queues.Queue, "_on_queue_feeder_error", None)

_module: Any = queues


def feed(stock: Any) -> Any:
    def _feed(
        buffer: Any,
        notempty: Any,
        send_bytes: Any,
        writelock: Any,
        reader_close: Any,
        writer_close: Any,
        ignore_epipe: bool,
        onerror: Any,
        queue_sem: Any,
    ) -> None:
        writer: Any = getattr(send_bytes, "__self__", None)
        if writer is None or send_bytes != getattr(writer, "send_bytes", None):
            writer = _Function(send_bytes)
        route = routes.of_queue(writer, "items" if onerror is REPORTS_BY_PRINTING else "objects")
        while True:
            with notempty:
                while not buffer:
                    notempty.wait()
                item = buffer.popleft()
            if item is _module._sentinel:
                reader_close()
                writer_close()
                return
            try:
                encoded = type(item) is Message
                sending.write(
                    item if encoded else sending.encode(item, route, _module._ForkingPickler),
                    writer,
                    writelock,
                )
            except Exception as error:
                # At exit, what a daemon thread uses may be gone already.
                if util.is_exiting() or (ignore_epipe and getattr(error, "errno", 0) == errno.EPIPE):
                    return
                queue_sem.release()
                onerror(error, item)
            del item

    return staticmethod(_feed)


class _Function:
    """Stands for the connection of a queue that writes through a function of the program."""

    def __init__(self, send_bytes: Any) -> None:
        self.send_bytes = send_bytes

    def fileno(self) -> int:
        return -1
