"""The standard library's channels: pickling, starting a child, connections, queues and pools."""

import sys
from multiprocessing.connection import Connection

from .._channels import connections, feeder, forking_pickler, pools, queues, startup
from .._reducers import table
from . import reducers
from .installation import Feature, Patch

_REDUCTION = "multiprocessing.reduction"
_CONNECTION = "multiprocessing.connection"
_QUEUES = "multiprocessing.queues"
_POOL = "multiprocessing.pool"
_MANAGERS = "multiprocessing.managers"
_EXECUTOR = "concurrent.futures.process"

FEATURES = [
    Feature(
        "pickling",
        [
            *reducers.registering(table.EXACT),
            Patch(_REDUCTION, "ForkingPickler.__init__", forking_pickler.init),
            Patch(_REDUCTION, "ForkingPickler.dump", forking_pickler.dump),
        ],
    ),
    Feature(
        "descriptors in trials",
        [Patch(_REDUCTION, "DupFd", forking_pickler.dup_fd)] if sys.platform != "win32" else [],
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
            Patch(_CONNECTION, "_ConnectionBase.send", connections.send),
            Patch(_CONNECTION, "_ConnectionBase.recv", connections.recv),
            Patch(_CONNECTION, "_ConnectionBase.recv_bytes", connections.receiving_bytes),
            Patch(_CONNECTION, "_ConnectionBase.recv_bytes_into", connections.receiving_bytes),
            Patch(_CONNECTION, "_ConnectionBase.close", connections.close),
            Patch(_CONNECTION, "Connection.__setstate__", connections.set_state, adds=True),
            Patch(_REDUCTION, "send_handle", connections.send_handle),
        ],
        requires=["pickling"],
    ),
    Feature(
        "queues",
        [
            Patch(_QUEUES, "Queue.put", queues.put),
            Patch(_QUEUES, "Queue.get", queues.get),
            Patch(_QUEUES, "Queue._feed", feeder.feed),
            Patch(_QUEUES, "JoinableQueue.put", queues.put),
            Patch(_QUEUES, "JoinableQueue.get", queues.joinable_get),
            Patch(_QUEUES, "JoinableQueue.task_done", queues.task_done),
            Patch(_QUEUES, "SimpleQueue.put", queues.simple_put),
            Patch(_QUEUES, "SimpleQueue.get", queues.simple_get),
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
        ],
        requires=["queues"],
        when=_POOL,
    ),
    Feature(
        "executors",
        [Patch(_EXECUTOR, "ProcessPoolExecutor.submit", pools.submit)],
        requires=["queues"],
        when=_EXECUTOR,
    ),
    Feature(
        "managers",
        [Patch(_MANAGERS, "Server.serve_client", pools.serve_client)],
        requires=["connections"],
        when=_MANAGERS,
    ),
    Feature(
        "loader errors",
        [Patch("torch.utils.data._utils.worker", "_worker_loop", pools.worker_loop)],
        requires=["queues"],
    ),
]
