import copy
import io
import multiprocessing
import threading
import warnings
from functools import partial

import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import torchshare

from .support import START_METHODS, WAIT_S, Tiny, assert_same_weights, run, run_steps, take_turns, train

pytestmark = pytest.mark.filterwarnings("error::torchshare.TorchShareWarning")

IN_TORCH = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name not in ("Optimizer", "LBFGS")
}
VARIANTS = {
    "SGD momentum": partial(optim.SGD, momentum=0.9),
    "SGD dampening": partial(optim.SGD, momentum=0.9, dampening=0.5, weight_decay=0.1, maximize=True),
    "SGD dampening foreach": partial(optim.SGD, momentum=0.9, dampening=0.5, foreach=True),
    "SGD nesterov": partial(optim.SGD, momentum=0.9, nesterov=True),
    "Adam amsgrad": partial(optim.Adam, amsgrad=True),
    "Adam fused": partial(optim.Adam, fused=True),
    "AdamW foreach": partial(optim.AdamW, foreach=True),
    "NAdam foreach": partial(optim.NAdam, foreach=True),
    "ASGD foreach": partial(optim.ASGD, foreach=True, t0=2),
    "RMSprop centered": partial(optim.RMSprop, centered=True, momentum=0.5),
    "Adagrad sparse": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.3),
}
ALL = IN_TORCH | VARIANTS


class Lion(optim.Optimizer):
    """Makes its state lazily, not from zeros, and has an attribute that pickling drops."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.blend = 0.9

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.sub_(
                    self.direction(self.state[parameter], parameter.grad), alpha=self.defaults["lr"]
                )

    def direction(self, state, gradient):
        if not state:
            state["average"] = torch.full_like(gradient, 0.25)
        return state["average"].lerp_(gradient, 1 - self.blend).sign()


class CountsInPython(Lion):
    def direction(self, state, gradient):
        direction = super().direction(state, gradient)
        state["count"] = state.get("count", 0) + 1
        return direction / state["count"]


class CountsInGroup(Lion):
    def direction(self, state, gradient):
        group = self.param_groups[0]
        group["count"] = group.get("count", 0) + 1
        return super().direction(state, gradient) / group["count"]


class StartsFromGradient(Lion):
    def direction(self, state, gradient):
        return state.setdefault("average", gradient.clone()).lerp_(gradient, 0.1)


class ReplacesState(Lion):
    def direction(self, state, gradient):
        state["average"] = state.setdefault("average", torch.zeros_like(gradient)) * 0.9 + gradient
        return state["average"]


def check_against_plain_loop(make, sparse=False, start_method="fork", **tolerance):
    plain, shared = Tiny(sparse), Tiny(sparse)
    plain_optimizer, optimizer = make(plain.parameters(), lr=0.05), make(shared.parameters(), lr=0.05)
    torchshare.hogwild(
        train, shared, optimizer=optimizer, args=(range(5),), workers=1, start_method=start_method
    )
    run_steps(plain, plain_optimizer, range(5))
    assert_same_weights(shared, plain, **tolerance)
    run_steps(shared, optimizer, range(5, 9))
    run_steps(plain, plain_optimizer, range(5, 9))
    assert_same_weights(shared, plain, **tolerance)
    assert not torch.equal(shared.table.weight, Tiny().table.weight)
    return optimizer


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
@pytest.mark.parametrize("name", [*ALL, "Lion"])
def test_one_worker_and_then_the_parent_step_as_a_plain_loop_does(name, start_method):
    optimizer = check_against_plain_loop(ALL.get(name, Lion), "sparse" in name.lower(), start_method)
    assert all(value.is_shared() for state in optimizer.state.values() for value in state.values())


@pytest.mark.parametrize("options", [{}, {"dampening": 0.5}, {"nesterov": True}], ids=str)
def test_momentum_of_sparse_gradients_is_shared_and_differs_only_by_rounding(options):
    optimizer = check_against_plain_loop(partial(optim.SGD, momentum=0.9, **options), True, rtol=0, atol=1e-6)
    assert all(state["momentum_buffer"].is_shared() for state in optimizer.state.values())


class NeedsClosure(Lion):
    def step(self, closure):
        closure()
        super().step()


class KeepsHistory(Lion):
    def direction(self, state, gradient):
        state.setdefault("history", []).append(gradient.clone())
        return sum(state["history"][-2:])


class CannotBeCopied(Lion):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        self.lock = threading.Lock()


class WrapsAdam(optim.Adam):
    """Torch runs the step hooks twice for it."""

    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        super().step()


IRREGULAR = [CountsInPython, CountsInGroup, StartsFromGradient, ReplacesState, WrapsAdam]


@START_METHODS
@pytest.mark.parametrize("kind", IRREGULAR)
def test_workers_that_take_turns_share_state_that_is_no_tensor_updated_in_place(kind, start_method):
    plain, shared = Tiny(), Tiny()
    plain_optimizer, optimizer = kind(plain.parameters(), lr=0.05), kind(shared.parameters(), lr=0.05)
    for _ in range(2):
        run(take_turns, shared, optimizer=optimizer, args=(torch.zeros(()), 5), start_method=start_method)
        run_steps(shared, optimizer, [9])
        run_steps(plain, plain_optimizer, [*range(5), 9])
        assert_same_weights(shared, plain)


@pytest.mark.parametrize("kind", [KeepsHistory, CannotBeCopied])
def test_other_state_comes_back_from_one_worker_and_is_refused_for_two(kind):
    check_against_plain_loop(kind)
    model = Tiny()
    with pytest.raises(torchshare.WorkerError, match=f"each made state of their own for {kind.__name__}"):
        run(train, model, optimizer=kind(model.parameters(), 0.1), args=(range(1),))
    with pytest.raises(torchshare.TorchShareError, match=f"{kind.__name__} cannot be shared"):
        torchshare.share(kind(model.parameters(), 0.1))


def test_an_optimizer_that_needs_a_closure_is_shared():
    model = Tiny()
    optimizer = torchshare.share(NeedsClosure(model.parameters(), 0.1))
    assert optimizer.state[model.table.weight]["average"].is_shared()


@pytest.mark.parametrize("kind", [VARIANTS["SGD dampening"], optim.ASGD, *IRREGULAR[:4]])
def test_a_shared_optimizer_is_shared_in_a_process_that_it_is_sent_to(kind, peer):
    plain, shared = Tiny(), Tiny()
    optimizer = torchshare.share(kind(shared.parameters(), lr=0.05))
    peer.call(run_steps, shared, optimizer, range(3))
    run_steps(shared, optimizer, [3])
    peer.call(run_steps, shared, optimizer, [4])
    run_steps(plain, kind(plain.parameters(), lr=0.05), range(5))
    assert_same_weights(shared, plain)


@pytest.mark.parametrize("kind", [optim.Adam, CountsInPython])
@pytest.mark.parametrize("steps_saved", [0, 3])
def test_a_shared_optimizer_stays_shared_through_load_state_dict(kind, steps_saved, peer):
    plain, shared = Tiny(), Tiny()
    plain_optimizer, optimizer = kind(plain.parameters(), lr=0.05), kind(shared.parameters(), lr=0.05)
    peer.call(run_steps, shared, torchshare.share(optimizer), range(4))
    run_steps(plain, plain_optimizer, range(steps_saved))
    shared.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(copy.deepcopy(plain_optimizer.state_dict()))
    for steps in ([4], [5]):
        peer.call(run_steps, shared, optimizer, steps)
    run_steps(plain, plain_optimizer, [4, 5])
    assert_same_weights(shared, plain)
    torch.testing.assert_close(optimizer.state_dict()["state"][0], plain_optimizer.state_dict()["state"][0])


def test_lbfgs_is_refused_by_name_before_anything_is_shared():
    model = Tiny()
    with pytest.raises(torchshare.TorchShareError, match="LBFGS"):
        torchshare.hogwild(train, model, optimizer=optim.LBFGS(model.parameters()))
    assert not model.table.weight.is_shared()


@pytest.mark.parametrize("kind", [partial(optim.SGD, momentum=0.9, dampening=0.5), optim.Adam])
def test_fused_kernels_and_complex_parameters(kind):
    def trained(prepare, dtype, **options):
        parameter = torch.nn.Parameter(torch.ones(3, dtype=dtype))
        optimizer = prepare(kind([parameter], lr=0.1, **options))
        for step in range(3):
            parameter.grad = torch.full_like(parameter, step + 1)
            optimizer.step()
        return parameter

    for options in ({"dtype": torch.float32, "fused": True}, {"dtype": torch.complex64}):
        assert torch.equal(trained(torchshare.share, **options), trained(lambda plain: plain, **options))


@pytest.mark.parametrize("kind", [optim.ASGD, optim.Rprop])
def test_state_that_copies_the_learning_rate_takes_that_of_the_first_step(kind):
    def lower_rate_and_step(model, optimizer):
        optimizer.param_groups[0]["lr"] = 0.001
        run_steps(model, optimizer, range(4))

    plain, shared = Tiny(), Tiny()
    lower_rate_and_step(plain, kind(plain.parameters()))
    lower_rate_and_step(*torchshare.share((shared, kind(shared.parameters()))))
    assert_same_weights(shared, plain)


@pytest.mark.parametrize("name", [*IN_TORCH, "Lion"])
def test_sharing_takes_no_step_and_leaves_a_portable_state_dict(name):
    model, hook_calls = Tiny(), []
    optimizer = ALL.get(name, Lion)(model.parameters(), lr=0.1)
    model.table.weight.grad = gradient = torch.ones(12, 4)
    generator_state = torch.get_rng_state()
    with register_optimizer_step_pre_hook(lambda *_: hook_calls.append(1)):
        assert torchshare.share(optimizer) is optimizer
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert_same_weights(model, Tiny())
    assert model.table.weight.grad is gradient and model.late.weight.grad is None and not hook_calls
    assert all(state.get("step", 0) == 0 for state in optimizer.state.values())

    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    torch.testing.assert_close(loaded["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("kind", [optim.Adam, optim.SparseAdam])
def test_plain_processes_take_turns_on_an_optimizer_that_has_stepped_before(kind):
    plain = Tiny(sparse=kind is optim.SparseAdam)
    shared = copy.deepcopy(plain)
    run_steps(plain, kind(plain.parameters()), range(5))
    optimizer = kind(shared.parameters())
    run_steps(shared, optimizer, range(1))
    torchshare.share(optimizer)
    for steps in (range(1, 3), range(3, 5)):
        process = multiprocessing.get_context("fork").Process(
            target=run_steps, args=(shared, optimizer, steps)
        )
        process.start()
        process.join(WAIT_S)
    assert_same_weights(shared, plain)


@pytest.mark.slow
def test_step_hooks_and_a_scheduler_reach_a_worker_that_is_not_forked():
    model = Tiny()
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    calls = torchshare.share(torch.zeros(2))
    optimizer.register_step_post_hook(lambda *_: calls[0].add_(1))

    def work(worker, scheduler):
        warnings.simplefilter("error")
        worker.optimizer.register_step_post_hook(lambda *_: calls[1].add_(1))
        train(worker, range(1))
        scheduler.step()
        return worker.optimizer.param_groups[0]["lr"]

    rates = run(work, model, optimizer=optimizer, args=(scheduler,), workers=1, start_method="forkserver")
    assert rates == [0.5] and calls.tolist() == [1, 1]


def test_state_for_parameters_that_a_worker_unfreezes_comes_back_or_is_refused():
    model = Tiny().requires_grad_(False)

    def thaw_and_train(worker):
        worker.model.requires_grad_(True)
        train(worker, range(1))

    with pytest.raises(torchshare.WorkerError, match=r"Adam \(exp_avg, exp_avg_sq, step\).*unfreeze it"):
        run(thaw_and_train, model, optimizer=optim.Adam(model.parameters()))
    run(thaw_and_train, model, optimizer=(optimizer := optim.Adam(model.parameters())), workers=1)
    assert optimizer.state[model.table.weight]["step"] == 1


def cycle_with_closures(model, optimizer):
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
    for _ in range(4):
        optimizer.zero_grad()
        optimizer.step(lambda: model.table(torch.tensor([1])).square().sum().backward())
        schedule.step()


@pytest.mark.slow
@pytest.mark.parametrize("make", [optim.RMSprop, partial(optim.SGD, momentum=0.9, nesterov=True)])
def test_a_scheduler_of_the_momentum_and_steps_with_a_closure(make):
    sparse = make is not optim.RMSprop
    plain, shared = Tiny(sparse), Tiny(sparse)
    cycle_with_closures(plain, make(plain.parameters()))
    torchshare.hogwild(
        lambda w: cycle_with_closures(w.model, w.optimizer),
        shared,
        optimizer=make(shared.parameters()),
        workers=1,
    )
    assert_same_weights(shared, plain, rtol=0, atol=1e-6)
