"""Each test meets a failure of sending, follows the manual's remedy, and checks that the job is then done."""

import datetime
import functools
import multiprocessing
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.utils.data import DataLoader

import torchshare
from tests.support import TIMEOUT, Peer, needs_heap
from torchshare import Local, TorchShareError, TorchShareWarning

from .rows import follows

pytestmark = pytest.mark.filterwarnings("error::torchshare.TorchShareWarning")


@pytest.fixture
def peer():
    with Peer() as process:
        yield process


def gradient(parameter):
    parameter.sum().backward()
    return parameter.grad.item()


def double(tensor):
    return tensor * 2


def run_model(model):
    return model(torch.ones(1)).item()


def layer_of_weight_3():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 3)
    return layer


@follows("Call detach() first")
def test_a_loss_is_detached(peer):
    loss = torch.ones((), requires_grad=True) * 3
    with pytest.raises(RuntimeError, match=r"Call detach\(\) first"):
        peer.echo(loss)
    assert peer.call(double, loss.detach()) == peer.call(double, loss.item()) == 6


def write_log(model):
    print(model.activation(2), file=model.log.get(), flush=True)


@follows("It is at")
def test_a_file_goes_in_a_local_and_a_function_to_the_top_of_a_module(peer, tmp_path):
    model = nn.Module()
    with open(tmp_path / "log", "a") as model.log, pytest.raises(TypeError, match=r"model\.log.*Local"):
        peer.call(write_log, model)
    model.log, model.activation = Local(functools.partial(open, tmp_path / "log", "a")), lambda x: x * 2
    with pytest.raises(Exception, match=r"It is at model\.activation.*top level"):
        peer.call(write_log, model)
    model.activation = double
    peer.call(write_log, model)
    assert (tmp_path / "log").read_text() == "4\n"


def put_metrics(worker, queue):
    for step in range(10):
        queue.put((worker.rank, step))


@follows("It belongs to the fork start method")
@pytest.mark.parametrize("remedy", ["torchshare.Queue", "start_method"])
def test_a_queue_of_the_wrong_start_method_is_replaced_and_delivers_every_metric(remedy):
    def train(queue, **options):
        torchshare.hogwild(put_metrics, torch.ones(1), args=(queue,), workers=2, **options)
        return {queue.get(timeout=TIMEOUT) for _ in range(20)}

    checkpoints = threading.Timer(TIMEOUT, int)  # with another thread, hogwild does not fork
    checkpoints.start()
    try:
        with pytest.raises(RuntimeError, match=remedy) as caught:
            train(multiprocessing.get_context("fork").Queue())
        assert "Local" not in str(caught.value)
        if remedy == "start_method":
            metrics = train(multiprocessing.get_context("forkserver").Queue(), start_method="forkserver")
        else:
            metrics = train(torchshare.Queue())
    finally:
        checkpoints.cancel()
        checkpoints.join()
    assert metrics == {(rank, step) for rank in range(2) for step in range(10)}


def count_under_lock(worker, counter):
    for _ in range(100):
        with counter.get_lock():
            counter.value += 1


def test_a_lock_of_the_wrong_start_method_is_made_from_the_right_one():
    def count(context):
        counter = multiprocessing.get_context(context).Value("i")
        torchshare.hogwild(
            count_under_lock, torch.ones(1), args=(counter,), workers=2, start_method="forkserver"
        )
        return counter.value

    with pytest.raises(RuntimeError, match=r"get_context\('forkserver'\)") as caught:
        count("fork")
    assert "Local" not in str(caught.value) and count("forkserver") == 200


def put_one(queue):
    queue.put(1)


@follows("Pass it as an argument of Process")
@pytest.mark.parametrize("remedy", ["torchshare.Queue", "argument of Process"])
def test_a_queue_in_a_message(peer, remedy):
    context = multiprocessing.get_context("forkserver")
    queue = context.Queue()
    with pytest.raises(RuntimeError, match=remedy):
        peer.call(put_one, queue)
    if remedy == "torchshare.Queue":
        peer.call(put_one, queue := torchshare.Queue())
    else:
        context.Process(target=put_one, args=(queue,)).start()
    assert queue.get(timeout=TIMEOUT) == 1


def compile_and_run(model):
    graphs = []
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    return run_model(model), len(graphs)


class Scale(nn.Module):
    def forward(self, x):
        return x * 3


@follows("torch.compile() returns a function")
def test_a_compiled_forward_becomes_a_compiled_module(peer):
    model = Scale()
    model.forward = torch.compile(model.forward, backend="eager")
    with pytest.raises(Exception, match=r"It is at model\.forward.*call model\.compile\(\)"):
        peer.call(run_model, model)
    model = Scale()
    model.compile(backend="eager")
    assert peer.call(compile_and_run, model) == (3, 1)


def hooked(hook):
    parameter = nn.Parameter(torch.ones(1))
    parameter.register_hook(hook)
    return parameter


def register_and_get_gradient(parameter):
    parameter.register_hook(double)
    return gradient(parameter)


@follows("is left out", "strict mode is on")
@pytest.mark.parametrize("strict", [False, True])
def test_a_hook_keeps_its_lock_in_a_local_or_is_registered_in_the_receiver(peer, configure, strict):
    configure(strict=strict)
    lock, local = threading.Lock(), Local(threading.Lock)
    strict_error = pytest.raises(TorchShareError, match="strict mode is on")
    with strict_error if strict else pytest.warns(TorchShareWarning, match="is left out"):
        peer.call(gradient, hooked(lambda grad: lock and grad * 2))
    assert peer.call(gradient, hooked(lambda grad: local.get() and grad * 2)) == 2
    assert peer.call(register_and_get_gradient, nn.Parameter(torch.ones(1))) == 2


@follows("uses the global")
def test_a_hooks_global_is_defined_before_the_receiver_starts_or_closed_over(peer, monkeypatch):
    script = vars(sys.modules["__main__"])
    monkeypatch.setitem(script, "CONFIG", {"factor": 2, "lock": threading.Lock()})
    hook = eval("lambda grad: grad * CONFIG['factor']", script)
    with pytest.warns(TorchShareWarning, match="uses the global 'CONFIG'"):
        peer.call(gradient, hooked(hook))
    with Peer() as later:
        assert later.call(gradient, hooked(hook)) == 2
    factor = script["CONFIG"]["factor"]
    assert peer.call(gradient, hooked(lambda grad: grad * factor)) == 2


class Plain:
    def __init__(self, local):
        self.local = local


class PicklesItself:
    __slots__ = ("get",)

    def __init__(self, local):
        self.get = lambda: local

    def __reduce__(self):
        return Plain, (self.get(),)


@follows("The content of a threading.local")
def test_a_thread_local_is_kept_in_a_plain_attribute_or_goes_through_a_simple_queue():
    local, queue, simple = threading.local(), multiprocessing.Queue(), multiprocessing.SimpleQueue()
    local.step = 7
    with pytest.raises(TorchShareError, match=r"The content of a threading\.local"):
        queue.put(PicklesItself(local))
        queue.get(timeout=TIMEOUT)
    queue.put(Plain(local))
    simple.put(PicklesItself(local))
    assert queue.get(timeout=TIMEOUT).local.step == simple.get().local.step == 7


@follows("so it cannot be shared with another process")
def test_the_plain_form_of_a_special_tensor_is_sent(peer):
    values = torch.arange(3.0)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(values, torch.ones(3))
        cases = [(dual, "unpack_dual", forward_ad.unpack_dual(dual).primal)]
        if torch.backends.mkldnn.is_available():
            cases.append((values.to_mkldnn(), "to_dense", values.to_mkldnn().to_dense()))
        for special, remedy, plain in cases:
            with pytest.raises(TorchShareError, match=f"cannot be shared with another process.*{remedy}"):
                peer.echo(special)
            assert peer.call(double, plain).tolist() == [0, 2, 4]


def run_local_model(local):
    return run_model(local.get())


@follows("A ScriptModule keeps its state")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_script_module_goes_as_the_eager_one_or_as_its_file(peer, tmp_path):
    eager, path = layer_of_weight_3(), str(tmp_path / "model.pt")
    scripted = torch.jit.trace(eager, torch.ones(1))
    scripted.save(path)
    with pytest.raises(TorchShareError, match="A ScriptModule keeps its state"):
        peer.call(run_model, scripted)
    assert peer.call(run_model, eager) == peer.call(run_local_model, Local(lambda: torch.jit.load(path))) == 3


@follows("resized to nothing")
def test_a_freed_storage_is_restored(peer):
    tensor = torch.ones(2)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(TorchShareError, match="resized to nothing"):
        peer.echo(tensor)
    tensor.untyped_storage().resize_(8)
    assert peer.call(double, tensor.fill_(1)).tolist() == [2, 2]


@pytest.mark.slow
@follows("Sparse samples must be of equal size")
def test_sparse_samples_get_one_shape_or_a_collate_function():
    def traces(samples, **options):
        (batch,) = DataLoader(samples, 2, num_workers=1, multiprocessing_context="fork", **options)
        return [sample.to_dense().trace().item() for sample in batch]

    samples = [torch.eye(2).to_sparse(), torch.eye(3).to_sparse()]
    with pytest.raises(TorchShareError, match="Sparse samples must be of equal size"):
        traces(samples)
    padded = [torch.sparse_coo_tensor(sample.indices(), sample.values(), (3, 3)) for sample in samples]
    assert traces(padded) == traces(samples, collate_fn=list) == [2, 3]


class Propagate(nn.Module):
    def __init__(self, form):
        super().__init__()
        matrix = torch.eye(2).to_sparse()
        self.gain = nn.Parameter(torch.ones(2))
        self.values = nn.Parameter(matrix.values()) if form == "dense values" else None
        self.matrix = nn.Parameter(matrix) if form in ("parameter", "ignored") else nn.Buffer(matrix)
        self._ddp_params_and_buffers_to_ignore = ["matrix"] if form == "ignored" else []

    def forward(self, x):
        matrix = self.matrix
        if self.values is not None:
            matrix = torch.sparse_coo_tensor(matrix.indices(), self.values, matrix.shape)
        return torch.sparse.mm(matrix, x[:, None])[:, 0] * self.gain


def ddp_gradient(form):
    model = nn.parallel.DistributedDataParallel(Propagate(form))
    model(torch.tensor([2.0, 3.0])).sum().backward()
    return model.module.gain.grad.tolist()


@follows("cannot average the gradient of the sparse Parameter")
def test_a_sparse_parameter_is_taken_out_of_ddps_way(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with Peer() as rank:
        timeout = datetime.timedelta(seconds=TIMEOUT)
        rank.call(dist.init_process_group, "gloo", f"file://{tmp_path}/store", timeout, 1, 0)
        with pytest.raises(TorchShareError, match="cannot average the gradient"):
            rank.call(ddp_gradient, "parameter")
        assert [rank.call(ddp_gradient, form) for form in ("buffer", "dense values", "ignored")] == [
            [2, 3]
        ] * 3


@follows("would change its sparsity pattern")
def test_a_gradient_stays_within_the_pattern_or_the_tensor_is_cloned():
    weight, x = nn.Parameter(torch.eye(2).to_sparse()).share_memory_(), torch.ones(2, 1)
    optimizer = torch.optim.SGD([weight], lr=0.5)
    (weight @ x).sum().backward()
    with pytest.raises(TorchShareError, match="would change its sparsity pattern"):
        optimizer.step()
    optimizer.zero_grad()
    torch.sparse.mm(weight, x).sum().backward()
    optimizer.step()
    assert weight.is_shared() and weight.to_dense().tolist() == [[0.5, 0], [0, 0.5]]
    assert weight.detach().clone().add_(torch.ones(2, 2).to_sparse()).to_dense().sum() == 5


def share_by_torch(tensor):
    tensor.untyped_storage()._share_fd_cpu_()
    return tensor.tolist()


@follows("would copy this storage out")
@needs_heap
def test_torchs_private_sharing_gets_a_clone_or_torchs_transport(peer, configure):
    tensor = torch.ones(2)
    with pytest.raises(TorchShareError, match="would copy this storage out"):
        peer.call(share_by_torch, tensor)
    assert share_by_torch(tensor.clone()) == [1, 1]
    configure(transport="torch")
    assert peer.call(share_by_torch, torch.ones(2)) == [1, 1]
