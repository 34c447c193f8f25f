import multiprocessing

import pytest
import torch
from torch import nn, optim

import torchshare
from tests.training.support import WAIT_S

RING = torch.eye(5).roll(1, 0)
LAYOUTS = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["COO", "CSR"])
pytestmark = pytest.mark.filterwarnings("error::torchshare.TorchShareWarning")


def graph(layout=torch.sparse_coo):
    return nn.ParameterList([nn.Parameter(RING.to_sparse(layout=layout))])


def fit(model, optimizer, steps, product=torch.sparse.mm):
    for step in steps:
        x = torch.randn(5, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (product(model[0], x) - 3 * RING @ x).square().mean().backward()
        optimizer.step()


def dense(model):
    return model[0].detach().to_dense()


def in_child(target, *args, start_method="fork"):
    process = multiprocessing.get_context(start_method).Process(target=target, args=args)
    process.start()
    process.join(WAIT_S)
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
def test_after_share_a_new_entry_is_an_error_and_changes_nothing(layout):
    model = torchshare.share(graph(layout))
    model[0].grad = torch.eye(5).to_sparse(layout=layout)
    with pytest.raises(torchshare.TorchShareError, match="sparsity pattern"):
        optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(dense(model), RING) and model[0].is_shared()


def test_after_share_memory_a_new_entry_is_a_warning_and_the_step_is_taken():
    model = graph().share_memory()
    model[0].grad = torch.eye(5).to_sparse()
    with pytest.warns(torchshare.TorchShareWarning, match="sparsity pattern"):
        optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(dense(model), RING - torch.eye(5))


def test_values_replaced_between_steps_are_noticed():
    model = graph().share_memory()
    model.load_state_dict(graph().state_dict())
    with pytest.warns(torchshare.TorchShareWarning, match="replaced outside"):
        fit_with_own_optimizer(model)


def test_an_optimizer_that_cannot_step_a_sparse_parameter_is_refused_by_name():
    with pytest.raises(torchshare.TorchShareError, match="Adam cannot step a sparse Parameter"):
        torchshare.share(optim.Adam(graph().parameters()))
