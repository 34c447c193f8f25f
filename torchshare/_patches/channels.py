"""The standard library's channels: pickling, starting a child, connections, queues and pools."""

from multiprocessing.connection import Connection

from .._channels import connections, loader, pickling, pools, queues, startup
from .._reducers import kinds
from . import reducers
from .installation import Feature, Patch

_REDUCTION = "multiprocessing.reduction"
_CONNECTION = "multiprocessing.connection"
_QUEUES = "multiprocessing.queues"
_POOL = "multiprocessing.pool"
_EXECUTOR = "concurrent.futures.process"
_TORCH_QUEUE = "torch.multiprocessing.queue"

FEATURES = [
    Feature(
        "pickling",
        [
            *reducers.registering(kinds.EXACT),
            Patch(_REDUCTION, "ForkingPickler.__init__", pickling.init),
            Patch(_REDUCTION, "ForkingPickler.dump", pickling.dump),
            Patch(_REDUCTION, "ForkingPickler.dumps", pickling.dumps),
            Patch(_REDUCTION, "DupFd", pickling.dup_fd),
        ],
    ),
    Feature(
        "start-up data",
        [
            Patch(_REDUCTION, "dump", startup.dump),
            Patch("multiprocessing.popen_fork", "Popen.__init__", startup.launch),
        ],
        requires=["pickling"],
    ),
    Feature(
        "connections",
        [
            reducers.for_class(Connection, connections.reduce_connection),
            Patch(_CONNECTION, "Pipe", connections.pipe),
            Patch(_CONNECTION, "Connection.send", connections.sending()),
            Patch(_CONNECTION, "Connection.recv", connections.receiving()),
            Patch(_CONNECTION, "Connection.recv_bytes", connections.receiving_bytes),
            Patch(_CONNECTION, "Connection.recv_bytes_into", connections.receiving_bytes),
            Patch(_CONNECTION, "Connection.close", connections.close),
            Patch(_CONNECTION, "Connection.__getstate__", connections.get_state, adds=True),
            Patch(_CONNECTION, "Connection.__setstate__", connections.set_state, adds=True),
            Patch(_REDUCTION, "send_handle", connections.send_handle),
        ],
        requires=["pickling"],
    ),
    Feature(
        "torch's queues",
        [
            Patch(_TORCH_QUEUE, "ConnectionWrapper.send", connections.sending("conn")),
            Patch(_TORCH_QUEUE, "ConnectionWrapper.recv", connections.receiving("conn")),
        ],
        requires=["connections"],
        when=_TORCH_QUEUE,
    ),
    Feature(
        "queues",
        [
            Patch(_QUEUES, "Queue.put", queues.put),
            Patch(_QUEUES, "Queue.get", connections.receiving("_reader")),
            Patch(_QUEUES, "Queue._feed", queues.feed),
            Patch(_QUEUES, "JoinableQueue.put", queues.put),
            Patch(_QUEUES, "JoinableQueue.get", queues.joinable_get),
            Patch(_QUEUES, "JoinableQueue.task_done", queues.task_done),
            Patch(_QUEUES, "SimpleQueue.put", connections.sending("_writer")),
            Patch(_QUEUES, "SimpleQueue.get", connections.receiving("_reader")),
        ],
        requires=["connections"],
    ),
    Feature(
        "pools",
        [
            Patch(_POOL, "Pool.apply_async", pools.applying),
            Patch(_POOL, "Pool._map_async", pools.mapping),
            Patch(_POOL, "Pool.imap", pools.mapping),
            Patch(_POOL, "Pool.imap_unordered", pools.mapping),
            Patch(_POOL, "Pool._setup_queues", pools.set_up_queues),
            Patch(_POOL, "MaybeEncodingError.__new__", pools.encoding_error),
        ],
        requires=["queues"],
        when=_POOL,
    ),
    Feature(
        "executors",
        [Patch(_EXECUTOR, "ProcessPoolExecutor.submit", pools.submit)],
        requires=["pickling"],
        when=_EXECUTOR,
    ),
    Feature(
        "loader errors",
        [Patch("torch.utils.data._utils.worker", "_worker_loop", loader.worker_loop)],
        requires=["queues"],
    ),
]
