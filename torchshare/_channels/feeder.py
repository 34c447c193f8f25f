"""The feeder thread of a multiprocessing.Queue, which sends what `put` could not send itself."""

import errno
from multiprocessing import queues, util
from typing import Any

from .._pickling.message import Message, Route
from . import replaced, routes, sending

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
        is_own = writer is not None and send_bytes == getattr(writer, "send_bytes", None)
        cargo = "items" if onerror is REPORTS_BY_PRINTING else "objects"
        route = routes.of_queue(writer, cargo) if is_own else Route(cargo=cargo)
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
                if is_own:
                    sending.write(_message_for(item, route), writer, writelock)
                else:
                    sending.write_by(send_bytes, _message_for(item, route), writelock)
            except Exception as error:
                # At exit, what a daemon thread uses may be gone already.
                if util.is_exiting() or (ignore_epipe and getattr(error, "errno", 0) == errno.EPIPE):
                    return
                queue_sem.release()
                onerror(error, item)
            del item

    return staticmethod(_feed)


def _message_for(item: Any, route: Route) -> Message:
    if replaced.pickling():
        message = Message(route)
        message.data = bytes(sending.in_the_programs_way(route, _module._ForkingPickler.dumps, item))
        return message
    return item if type(item) is Message else sending.encode(item, route)
