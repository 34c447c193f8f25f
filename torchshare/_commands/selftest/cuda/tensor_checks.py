"""Checks of CUDA tensors. Each one asserts the route that its tensors take."""

import functools
import pickle
import pickletools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

import torchshare

from .... import cuda
from . import raw
from .harness import Peer, expect, expect_fork_refusal, expect_refusal, reverse_devices
from .loader_check import pinned_batches
from .routes import CudaRoute, expect_arrivals


def _ramp(*shape: int) -> torch.Tensor:
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape).to("cuda:0")


def _add(tensor: torch.Tensor, amount: float) -> None:
    tensor.detach().add_(amount)
    torch.cuda.synchronize(tensor.device)


def _both_directions(route: CudaRoute, peer: Peer) -> None:
    tensor = route(_ramp(3))
    peer.keep(tensor=tensor)
    expect("the values that arrive", peer.call(lambda kept: kept.tensor.tolist()), [0, 1, 2])
    peer.call(lambda kept: _add(kept.tensor, 10))
    expect("the receiver's write", tensor.tolist(), [10, 11, 12])
    _add(tensor, 10)
    expect("the sender's write", peer.call(lambda kept: kept.tensor.tolist()), [20, 21, 22])


def _views(route: CudaRoute, peer: Peer) -> None:
    base = _ramp(2, 3)
    base, column = route([base, base[:, 1]])
    peer.keep(base=base)
    peer.keep(column=column)
    same = peer.call(lambda kept: kept.base.untyped_storage() is kept.column.untyped_storage())
    expect("one storage", same, True)
    peer.call(lambda kept: _add(kept.column, 10))
    expect("a write through a view", base.tolist(), [[0, 11, 2], [3, 14, 5]])


def _gradient(_: object, parameter: torch.Tensor) -> tuple[type, list[float]]:
    parameter.sum().backward()
    assert parameter.grad is not None
    return type(parameter), parameter.grad.tolist()


def _hooked_parameter(route: CudaRoute, peer: Peer) -> None:
    parameter = route(torch.nn.Parameter(_ramp(2)))
    parameter.register_hook(lambda gradient: gradient * 3)
    expect("the type and the gradient", peer.call(_gradient, parameter), (torch.nn.Parameter, [3, 3]))
    expect_refusal("detach()", lambda: peer.keep(result=parameter * 2))


def _sparse(layout: torch.layout, route: CudaRoute, peer: Peer) -> None:
    tensor = route(torch.tensor([[0.0, 1], [2, 0]]).to_sparse(layout=layout).to("cuda:0"))
    peer.keep(tensor=tensor)
    peer.call(lambda kept: _add(kept.tensor.values(), 10))
    arrived = peer.call(lambda kept: (str(kept.tensor.layout), kept.tensor.cpu().to_dense().tolist()))
    expect("the layout and the values", arrived, (str(layout), [[0, 11], [12, 0]]))
    expect("the receiver's write", tensor.values().tolist(), [11, 12])


def _as_floats(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, device=storage.device).set_(storage, 0, (storage.nbytes() // 4,), (1,))


def _bare_storage(route: CudaRoute, peer: Peer) -> None:
    tensor = route(_ramp(2))
    peer.call(lambda _, storage: _add(_as_floats(storage), 10), tensor.untyped_storage())
    expect("a write through the storage", tensor.tolist(), [10, 11])
    nothing = route(_ramp(0))
    expect("an empty tensor", peer.call(lambda _, it: (str(it.device), it.numel()), nothing), ("cuda:0", 0))


def _back_to_sender(route: CudaRoute, _: Peer) -> None:
    ours, theirs = torch.multiprocessing.Pipe()
    with ours, theirs:
        tensor = route(_ramp(2))
        ours.send(tensor)
        expect("one storage", theirs.recv().untyped_storage() is tensor.untyped_storage(), True)
        ours.send(route(_ramp(2)))
        _add(_ramp(2), 10)  # If the dropped tensor's memory was freed, this reuses and overwrites it.
        expect("a tensor that its sender dropped", theirs.recv().tolist(), [0, 1])


def _reordered_devices(route: CudaRoute, peer: Peer) -> None:
    ordinal = reverse_devices(peer)
    found = peer.call(
        lambda _, it: (it.device.index, it.tolist(), it[::2].to("cuda:0").tolist()), route(_ramp(3))
    )
    expect("the device, the values and a copy to another GPU", found, (ordinal, [0, 1, 2], [0, 2]))


def _on_route(check: Callable[[CudaRoute, Peer], None], route: CudaRoute, peer: Peer) -> None:
    check(route, peer)
    peer.call(expect_arrivals, route)


def _torchs_pickle(peer: Peer) -> None:
    tensor = CudaRoute.IPC(_ramp(3))
    message = bytes(ForkingPickler.dumps(tensor))
    words = [word for _, word, _ in pickletools.genops(message) if isinstance(word, str)]
    expect("the function that loads it", words[:2], [reductions.__name__, "rebuild_cuda_tensor"])
    expect("names of torchshare", [word for word in words if word.startswith("torchshare")], [])
    peer.call(lambda kept, message: setattr(kept, "tensor", pickle.loads(message)), message)
    expect("the values", peer.call(lambda kept: kept.tensor.tolist()), [0, 1, 2])
    peer.call(expect_arrivals, CudaRoute.IPC)


def _not_cut_off(peer: Peer) -> None:
    # Both tensors lie in one segment of torch's allocator, so torch's cache notes only the one sent last.
    tensors = [_ramp(2), _ramp(2)]
    for name, tensor in zip(("first", "second"), tensors, strict=True):
        rebuild, arguments = reductions.reduce_tensor(tensor)
        peer.call(lambda kept, name, f, a: setattr(kept, name, f(*a)), name, rebuild, arguments)
    expect_refusal("Share it before sending", lambda: cuda.share(tensors[0]))
    _add(CudaRoute.IPC(tensors[0]), 10)
    expect("the sender's write", peer.call(lambda kept: kept.first.tolist()), [10, 11])
    expect("check() on what arrived", peer.call(lambda kept: torchshare.check(kept.first).ok), False)
    peer.call(expect_arrivals, CudaRoute.IPC)


def _outlives_sender(peer: Peer) -> None:
    made, moved = peer.call(lambda _: (cuda.empty(2).fill_(7), cuda.share(_ramp(2))))
    peer.kill()
    _add(made, 1)
    expect("the values after the sender's end", (made.tolist(), moved.tolist()), ([8, 8], [0, 1]))
    for tensor in made, moved:
        CudaRoute.NATIVE.expect_memory(tensor, arrived=True)


def _pending_write(peer: Peer) -> None:
    tensor = cuda.empty(4, dtype=torch.uint8, device=0).zero_()
    CudaRoute.NATIVE.expect_memory(tensor)
    # Send the tensor once first, so that the peer's next answer takes less time than the delay.
    peer.call(lambda _, tensor: tensor.tolist(), tensor)
    raw.fill_later(0, tensor.data_ptr(), 7, 4)
    expect("the values", peer.call(lambda _, tensor: tensor.tolist(), tensor), [7] * 4)


def _train_own_row(worker: Any) -> list[torch.Tensor]:
    weight = worker.model.weight
    for _ in range(5):
        weight.grad = None
        weight[worker.rank].sum().backward()
        # Only this row is written, so no update is lost to a race and the result is exact.
        weight.detach()[worker.rank].sub_(weight.grad[worker.rank])
    row = weight.detach()[worker.rank] * 2
    # Both results are from torch's allocator, and must stay valid after this worker has ended.
    return [row, row.cpu()[None].to_sparse_csr().to(row.device)]


def _hogwild(_: Peer) -> None:
    model = torch.nn.Embedding.from_pretrained(_ramp(2, 2), freeze=False)
    results = torchshare.hogwild(_train_own_row, model, workers=2, timeout=120)
    expect("the weights", model.weight.tolist(), [[-5, -4], [-3, -2]])
    CudaRoute.NATIVE.expect_memory(model.weight)
    values = [[row.tolist(), sparse.values().tolist()] for row, sparse in results]
    expect("the dense and the CSR results", values, [[[-10, -8]] * 2, [[-6, -4]] * 2])


_ON_EACH_ROUTE: dict[str, Callable[[CudaRoute, Peer], None]] = {
    "values and writes in both directions": _both_directions,
    "views": _views,
    "a Parameter with a hook": _hooked_parameter,
    "sparse COO": functools.partial(_sparse, torch.sparse_coo),
    "sparse CSR": functools.partial(_sparse, torch.sparse_csr),
    "bare and empty storages": _bare_storage,
    "a message back to its sender": _back_to_sender,
    "reordered devices": _reordered_devices,
    "fork after CUDA": lambda route, _: expect_fork_refusal(route(_ramp(2))),
}
CHECKS: dict[str, Callable[[Peer], None]] = {
    **{
        f"{name} ({route.value})": functools.partial(_on_route, check, route)
        for name, check in _ON_EACH_ROUTE.items()
        for route in CudaRoute
    },
    "torch's own pickle from a bare ForkingPickler": _torchs_pickle,
    "share after a direct reduce_tensor": _not_cut_off,
    "use after the sender exits": _outlives_sender,
    "a write pending on a side stream": _pending_write,
    "two Hogwild workers": _hogwild,
    "pin_memory=True on batches in the heap": pinned_batches,
}
