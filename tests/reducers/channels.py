"""Every way to get an object to another process. Each returns what `function(obj)` gives there."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch.multiprocessing.queue

from tests.support import TIMEOUT

FORK = multiprocessing.get_context("fork")
SERVER = multiprocessing.get_context("forkserver")


def _answer(function, receive, results):
    results.put(function(receive()))


def _in_child(context, target, args, send=lambda: None):
    results = context.Queue()
    child = context.Process(target=target, args=(*args, results), daemon=True)
    child.start()
    try:
        send()
        return results.get(timeout=TIMEOUT)
    finally:
        child.kill()
        child.join(TIMEOUT)


def _queue(make):
    def through(function, obj):
        queue = make()
        return _in_child(FORK, _answer, (function, queue.get), lambda: queue.put(obj))

    return through


def pipe(function, obj):
    reader, writer = FORK.Pipe(duplex=False)
    return _in_child(FORK, _answer, (function, reader.recv), lambda: writer.send(obj))


def _call(function, obj, results):
    results.put(function(obj))


def arguments(function, obj):
    return _in_child(SERVER, _call, (function, obj))


def pool(function, obj):
    with FORK.Pool(1) as workers:
        return workers.apply_async(function, (obj,)).get(TIMEOUT)


def pool_map(function, obj):
    with FORK.Pool(1) as workers:
        return workers.map_async(function, [obj, obj], 1).get(TIMEOUT)[1]


def executor(function, obj):
    with ProcessPoolExecutor(1, FORK) as workers:
        return workers.submit(function, obj).result(TIMEOUT)


def manager(function, obj):
    with FORK.Manager() as server:
        queue = server.Queue()
        return _in_child(FORK, _answer, (function, queue.get), lambda: queue.put(obj))


CHANNELS = {
    "Queue": _queue(FORK.Queue),
    "JoinableQueue": _queue(FORK.JoinableQueue),
    "SimpleQueue": _queue(FORK.SimpleQueue),
    "torch's Queue": _queue(lambda: torch.multiprocessing.queue.Queue(ctx=FORK)),
    "Pipe": pipe,
    "arguments": arguments,
    "Pool": pool,
    "Pool.map": pool_map,
    "executor": executor,
    "manager": manager,
}
