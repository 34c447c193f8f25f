"""A hook that a receiver registers again runs once. Every other hook runs as often as it is registered."""

import functools
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest
import torch


def double(grad):
    return grad * 2


def add_one(grad):
    return grad + 1


def scaled(factor):
    return lambda grad: grad * factor


def recording():
    calls = [None] * 3
    return lambda grad: calls.append(grad) or grad * 2


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, grad):
        return grad * self.factor

    def apply(self, grad):
        return grad * self.factor


SCALERS = {
    "closure": scaled,
    "tensor in a closure": lambda factor: scaled(torch.tensor(float(factor))),
    "dict": lambda factor: (lambda options: lambda grad: grad * options["by"])({"by": factor}),
    "list": lambda factor: (lambda factors: lambda grad: grad * factors[0])([factor]),
    "array": lambda factor: (lambda array: lambda grad: grad * array.item())(numpy.array([factor])),
    "default": lambda factor: lambda grad, by=factor: grad * by,
    "partial": lambda factor: functools.partial(torch.mul, other=factor),
    "object": Scale,
    "method": lambda factor: Scale(factor).apply,
}


def arrived(*hooks):
    parameter = torch.nn.Parameter(torch.ones(()))
    for hook in hooks:
        parameter.register_hook(hook)
    return pickle.loads(ForkingPickler.dumps(parameter))


def gradient(parameter, *hooks):
    for hook in hooks:
        parameter.register_hook(hook)
    parameter.grad = None
    parameter.backward()
    return parameter.grad.item()


@pytest.mark.parametrize("kind", SCALERS)
def test_only_the_same_hook_is_replaced(kind):
    make = SCALERS[kind]
    assert gradient(arrived(make(2)), make(2)) == 2
    assert gradient(arrived(make(2)), make(3)) == 6
    assert gradient(arrived(make(2)), make(2), make(2)) == 4
    assert gradient(arrived(make(2), make(2)), make(2), make(2)) == 4
    assert gradient(arrived(make(2), make(3)), make(3), make(2)) == 6


def counting():
    calls = 0

    def hook(grad):
        nonlocal calls
        calls += 1
        return grad * 2

    return hook


class Counting:
    def __init__(self):
        self.calls, self.sums = 0, {"all": 0}

    def __call__(self, grad):
        self.calls += 1
        self.sums["all"] += float(grad)
        return grad * 2


@pytest.mark.parametrize("make", [recording, counting, Counting, lambda: Counting().__call__])
def test_what_a_hook_has_recorded_is_no_setting(make):
    hook = make()
    hook(1)
    assert gradient(arrived(hook), make()) == 2


def test_a_lambda_that_is_written_out_again_is_the_same_hook():
    parameter = arrived(lambda grad: grad * 2)
    assert gradient(parameter, lambda grad: grad * 2) == 2
    assert gradient(arrived(lambda grad: grad * 2), lambda grad: grad * 3) == 6


def test_the_order_is_the_senders_unless_the_receiver_gives_another():
    assert gradient(arrived(double, add_one), double) == 3
    assert gradient(arrived(double, add_one), add_one, double) == 4
    assert gradient(arrived(double), add_one, double) == 4


def test_the_new_handle_removes_the_hook():
    parameter = arrived(double, add_one)
    parameter.register_hook(double).remove()
    assert gradient(parameter) == 2


def halve_in_place(parameter):
    parameter.grad /= 2


def test_a_post_accumulate_hook():
    parameter = torch.nn.Parameter(torch.ones(()))
    parameter.register_post_accumulate_grad_hook(halve_in_place)
    parameter = pickle.loads(ForkingPickler.dumps(parameter))
    parameter.register_post_accumulate_grad_hook(halve_in_place)
    assert gradient(parameter) == 0.5


def test_hooks_that_have_not_crossed_are_left_alone():
    assert gradient(torch.nn.Parameter(torch.ones(())), double, double) == 4
