import itertools
import multiprocessing

import pytest
import torch
from torch import nn, optim

import torchshare
from tests.support import TIMEOUT, buffers, identity
from torchshare._sparse import steps

RING = torch.eye(5).roll(1, 0)
LAYOUTS = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["COO", "CSR"])
pytestmark = pytest.mark.filterwarnings("error::torchshare.TorchShareWarning")


def graph(layout=torch.sparse_coo):
    return nn.ParameterList([nn.Parameter(RING.to_sparse(layout=layout))])


def fit(model, optimizer, seeds, product=torch.sparse.mm):
    for step in seeds:
        x = torch.randn(5, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (product(model[0], x) - 3 * RING @ x).square().mean().backward()
        optimizer.step()


def dense(model):
    return model[0].detach().to_dense()


def in_child(target, *args, start_method="fork"):
    process = multiprocessing.get_context(start_method).Process(target=target, args=args)
    process.start()
    process.join(TIMEOUT)
    assert process.exitcode == 0


def fit_with_own_optimizer(model):
    fit(model, optim.SGD(model.parameters(), lr=0.1, momentum=0.5), range(5))


@pytest.mark.slow
@LAYOUTS
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "dampening": 0.3}], ids=str)
def test_a_worker_and_then_the_parent_step_as_a_plain_loop_does(layout, start_method, options):
    plain, shared = graph(layout), graph(layout)
    fit(plain, optim.SGD(plain.parameters(), lr=0.1, **options), range(8))
    optimizer = optim.SGD(shared.parameters(), lr=0.1, **options)

    def work(worker):
        fit(worker.model, worker.optimizer, range(5))

    torchshare.hogwild(work, shared, optimizer=optimizer, workers=1, start_method=start_method)
    fit(shared, optimizer, range(5, 8))
    assert torch.equal(dense(shared), dense(plain))
    assert shared[0].is_shared() and shared[0].layout == layout


@LAYOUTS
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_plain_share_memory_and_a_plain_optimizer(layout, start_method):
    plain, shared = graph(layout), graph(layout).share_memory()
    fit_with_own_optimizer(plain)
    in_child(fit_with_own_optimizer, shared, start_method=start_method)
    assert torch.equal(dense(shared), dense(plain))


def test_an_update_made_by_another_process_during_a_step_is_kept():
    model = graph().share_memory()
    values = model[0].detach().values()
    optimizer = optim.SGD(model.parameters(), lr=1)
    optimizer.register_step_post_hook(lambda *_: in_child(values.add_, 10))
    model[0].grad = RING.to_sparse() * 0.5
    optimizer.step()
    assert torch.equal(dense(model), RING * 10.5)


def test_duplicates_and_unsorted_indices_stay_as_they_are():
    def make():
        return nn.ParameterList([torch.sparse_coo_tensor([[3, 0, 3], [2, 4, 2]], [1.0, 2.0, 3.0], (5, 5))])

    plain, shared = make(), make().share_memory()
    fit_with_own_optimizer(plain)
    in_child(fit_with_own_optimizer, shared)
    torch.testing.assert_close(dense(shared), dense(plain))
    assert shared[0]._indices().tolist() == [[3, 0, 3], [2, 4, 2]]


def test_a_step_that_wraps_another_and_one_that_raises():
    class Halving(optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            with torch.no_grad():
                parameter.add_(parameter.detach().clone(), alpha=-0.5)

    model = graph().share_memory()
    parameter, values = model[0], model[0].detach().values()
    optim.SGD([parameter])  # only a class that has had an instance runs the hooks
    optimizer = Halving([parameter], lr=1)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    parameter.grad = RING.to_sparse() * -3
    optimizer.step()
    assert values.tolist() == [2] * 5


@pytest.mark.slow
@LAYOUTS
def test_a_dense_gradient_is_an_error_that_gives_the_remedy(layout):
    model = graph(layout)

    def work(worker):
        fit(worker.model, optim.SGD(worker.model.parameters()), range(1), product=torch.matmul)

    with pytest.raises(torchshare.WorkerError, match=r"sparsity pattern.*torch\.sparse\.mm"):
        torchshare.hogwild(work, model, workers=1)
    assert torch.equal(dense(model), RING)


@LAYOUTS
@pytest.mark.parametrize("share", [torchshare.share, nn.Module.share_memory])
def test_a_step_with_a_new_entry_is_an_error_and_changes_nothing(layout, share):
    model = share(nn.ParameterList([torch.zeros(1), *graph(layout)]))
    model[0].grad, model[1].grad = torch.ones(1), torch.eye(5).to_sparse(layout=layout)
    with pytest.raises(torchshare.TorchShareError, match="sparsity pattern"):
        optim.SGD(model.parameters(), lr=1).step()
    assert model[0] == 0 and torch.equal(model[1].detach().to_dense(), RING) and model[1].is_shared()


def holder(matrix, as_buffer):
    model = nn.Module()
    model.bias = nn.Parameter(torch.zeros(1))
    model.matrix = nn.Buffer(matrix) if as_buffer else nn.Parameter(matrix)
    return model


def load(model, matrix, **options):
    model.load_state_dict({"bias": torch.ones(1), "matrix": matrix}, **options)


def shuffled(matrix):
    """The same matrix, with each entry split in two and in another order."""
    indices, values = matrix.indices().flip(1).repeat(1, 2), matrix.values().flip(0).repeat(2) / 2
    return torch.sparse_coo_tensor(indices, values, matrix.shape)


HOLDERS = pytest.mark.parametrize("as_buffer", [False, True], ids=["Parameter", "buffer"])


@HOLDERS
@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse_coo, torch.Tensor.to_sparse_csr, torch.Tensor.to_sparse_csc]
)
def test_a_load_in_either_process_reaches_the_other(peer, as_buffer, convert):
    model = holder(convert(RING), as_buffer).share_memory()
    values = buffers(model.matrix)[-1]
    load(model, convert(RING.double() * 2) if model.matrix.is_sparse else convert(RING * 2))
    assert values.tolist() == [2] * 5
    peer.call(load, model, convert(RING * 3))
    assert values.tolist() == [3] * 5 and torch.equal(model.matrix.detach().to_dense(), RING * 3)


def test_a_checkpoint_may_list_its_entries_in_another_way():
    model, weighted = graph().share_memory(), RING * torch.arange(1.0, 6)
    model.load_state_dict({"0": shuffled(weighted.to_sparse())})
    assert torch.equal(dense(model), weighted) and model[0].is_shared() and model[0]._nnz() == 5


@HOLDERS
@LAYOUTS
@pytest.mark.parametrize(
    "other", [torch.eye(5), torch.ones(5, 5), RING.tril()], ids=["moved", "more", "fewer"]
)
def test_a_load_of_another_pattern_is_an_error_and_changes_nothing(as_buffer, layout, other):
    model = holder(RING.to_sparse(layout=layout), as_buffer).share_memory()
    with pytest.raises(torchshare.TorchShareError, match=r"'matrix' .* sparsity pattern.* assign=True"):
        load(model, other.to_sparse(layout=layout))
    assert model.bias == 0 and torch.equal(model.matrix.detach().to_dense(), RING)
    load(model, other.to_sparse(layout=layout), assign=True)
    assert torch.equal(model.matrix.detach().to_dense(), other)


PART = (RING.tril() * 3).to_sparse()
IN_PLACE = {
    "add_": lambda t: t.add_(PART.to(t.dtype), alpha=2),
    "sub_": lambda t: t.sub_(shuffled(PART * 2).to(t.dtype)),
    "+= itself": lambda t: t.__iadd__(t),
    "mul_ by a number": lambda t: t.mul_(3),
    "mul_ by a dense mask": lambda t: t.mul_(torch.ones(5, 5, dtype=t.dtype).tril()),
    "mul_ by a sparse mask": lambda t: t.mul_(PART.to(t.dtype)),
    "copy_": lambda t: t.copy_(RING.to_sparse() * 7),
    "zero_": nn.init.zeros_,
    "foreach": lambda t: torch._foreach_mul_([t], 2),
}


def change(model, name):
    with torch.no_grad():
        IN_PLACE[name](model.matrix)


@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("dtype, as_buffer", [(torch.float32, False), (torch.int64, True)])
@pytest.mark.parametrize("form", [identity, shuffled])
def test_an_operation_in_place_reaches_the_other_process(peer, name, dtype, as_buffer, form):
    shared, plain = (holder(form((RING * 4).to_sparse()).to(dtype), as_buffer) for _ in range(2))
    peer.call(change, shared.share_memory(), name)
    change(plain, name)
    assert torch.equal(shared.matrix.detach().to_dense(), plain.matrix.detach().to_dense())


def step_through_data(model):
    model[0].data = model[0].data.add_(model[0].detach().clone(), alpha=-0.5)


@LAYOUTS
def test_a_step_through_data_reaches_the_other_process(peer, layout):
    model = graph(layout).share_memory()
    peer.call(step_through_data, model)
    assert torch.equal(dense(model), RING / 2)


@LAYOUTS
def test_an_operation_that_adds_an_entry_is_an_error_and_changes_nothing(layout):
    matrix = RING.to_sparse(layout=layout).share_memory_()
    with pytest.raises(torchshare.TorchShareError, match=r"sparsity pattern.*clone\(\)"):
        matrix.add_(torch.eye(5).to_sparse(layout=layout))
    assert torch.equal(matrix.to_dense(), RING)
    assert matrix.zero_().is_shared() and not matrix.to_dense().any()


def test_an_infinite_value_is_stored_as_it_is():
    matrix = RING.to_sparse().share_memory_()
    assert matrix.mul_(torch.inf).mul_(2).values().tolist() == [torch.inf] * 5


def outcomes():
    """What each replaced kernel does to tensors that are not shared."""
    forms = RING, RING.to_sparse(), shuffled(torch.eye(5).to_sparse()), RING.to_sparse_csr()
    forms += RING.to_sparse_bsr(1), torch.ones(5, 5).to_sparse(1), RING.long().to_sparse()
    found = []
    for tensor, other, name in itertools.product(
        forms, (*forms, 2), ("add_", "sub_", "mul_", "copy_", "zero_")
    ):
        try:
            result = getattr(tensor.clone(), name)(*[other] * (name != "zero_"))
            found.append([result._version, *(part.tolist() for part in buffers(result))])
        except (RuntimeError, TypeError) as error:
            found.append(type(error))
    return found


def outcomes_with_each_kernel():
    steps.unwatch_all()
    stock = outcomes()
    _watched = graph().share_memory()
    return stock, outcomes()


def test_other_tensors_get_what_torchs_kernels_give(peer):
    stock, ours = peer.call(outcomes_with_each_kernel)
    assert ours == stock and sum(isinstance(outcome, list) for outcome in stock) > 80


def test_an_optimizer_that_cannot_step_a_sparse_parameter_is_refused_by_name():
    with pytest.raises(torchshare.TorchShareError, match="Adam cannot step a sparse Parameter"):
        torchshare.share(optim.Adam(graph().parameters()))
