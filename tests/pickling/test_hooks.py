"""Hooks arrive in order, bound to the receiver's objects, or are left out with a warning."""

import copy
import functools
import multiprocessing
import pickle
import sys
import threading
import types
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

import torchshare
from tests.reducers.channels import CHANNELS, arguments
from tests.support import Peer, needs_heap, settled
from torchshare import TorchShareError, TorchShareWarning

SCALE = 3.0


def double(grad):
    return grad * 2


def add(amount, grad):
    return grad + amount


def hooked(*hooks):
    parameter = nn.Parameter(torch.ones(1))
    for hook in hooks:
        parameter.register_hook(hook)
    return parameter


def gradient(parameter):
    parameter.grad = None
    parameter.sum().backward()
    return parameter.grad.item()


def identity_layer():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def output(layer):
    return layer(torch.ones(1)).item()


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, grad):
        return grad * self.factor

    def apply(self, grad):
        return grad * self.factor

    def __hidden(self, grad):
        return grad * self.factor

    def private_method(self):
        return self.__hidden


def local_instance():
    class Negate:
        def __call__(self, grad):
            return -grad

    return Negate()


def recursive_closure():
    def power(grad, times=3):
        return grad if times == 0 else power(grad * 2, times - 1)

    return power


def from_exec():
    namespace = {"SCALE": 9.0, "__name__": __name__}
    exec("def hook(grad): return grad * SCALE", namespace)
    return namespace["hook"]


FORMS = {
    "function": (lambda: double, 2),
    "lambda": (lambda: lambda grad: grad + 4, 5),
    "defaults": (lambda: lambda grad, a=2, *, b=5: grad * a + b, 7),
    "global": (lambda: lambda grad: double(grad) * SCALE, 6),
    "partial": (lambda: functools.partial(add, 6), 7),
    "builtin": (lambda: torch.neg, -1),
    "instance": (lambda: Scaler(4), 4),
    "method": (lambda: Scaler(5).apply, 5),
    "private method": (lambda: Scaler(6).private_method(), 6),
    "attached method": (lambda: types.MethodType(lambda self, grad: grad * self.factor, Scaler(7)), 7),
    "decorated": (lambda: torch.no_grad()(lambda grad: grad * 8), 8),
    "local class": (local_instance, -1),
    "recursive": (recursive_closure, 8),
    "exec": (from_exec, 9),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_callable_fires(peer, form):
    make, expected = FORMS[form]
    assert peer.call(gradient, hooked(make())) == expected


@pytest.mark.parametrize("channel", CHANNELS)
def test_order_is_kept_on_every_channel(channel):
    assert CHANNELS[channel](gradient, hooked(lambda g: g + 1, double, lambda g: g - 7, Scaler(3))) == -9


def relay(parameter):
    with Peer("fork") as second:
        return second.call(gradient, parameter)


def test_hooks_survive_two_hops_and_the_way_back(peer):
    parameter = hooked(*(make() for make, _ in FORMS.values()))
    expected = gradient(parameter)
    assert peer.call(relay, parameter) == expected
    assert gradient(peer.echo(peer.echo(parameter))) == expected


def test_the_sender_keeps_its_hooks(peer):
    parameter = hooked(double)
    peer.call(gradient, parameter)
    assert list(parameter._backward_hooks.values()) == [double]


def unfrozen_gradient(parameter):
    return gradient(parameter.requires_grad_())


def test_a_frozen_parameter_keeps_its_hook(peer):
    assert peer.call(unfrozen_gradient, hooked(double).requires_grad_(False)) == 2


def sparse_gradient(parameter):
    torch.sparse.sum(parameter).backward()
    return parameter.grad.to_dense().tolist()


def test_a_sparse_parameter_keeps_its_hook(peer):
    parameter = nn.Parameter(torch.eye(2).to_sparse())
    parameter.register_hook(double)
    assert peer.call(sparse_gradient, parameter) == [[2, 0], [0, 2]]


def exercise(layer, log):
    layer(torch.ones(1, requires_grad=True)).sum().backward()
    layer.load_state_dict(layer.state_dict())
    return log


def test_every_kind_of_module_hook_fires_as_in_the_sender(peer):
    layer, log = identity_layer(), []

    def record(name):
        return lambda *args: log.append((name, len(args), any(arg is layer for arg in args)))

    layer.register_forward_pre_hook(record("pre"))
    layer.register_forward_pre_hook(record("pre, kwargs, first"), with_kwargs=True, prepend=True)
    layer.register_forward_hook(record("forward"), always_call=True)
    layer.register_forward_hook(record("forward, kwargs"), with_kwargs=True)
    layer.register_full_backward_pre_hook(record("backward pre"))
    layer.register_full_backward_hook(record("backward"))
    layer.register_state_dict_pre_hook(record("state pre"))
    layer.register_state_dict_post_hook(record("state"))
    layer.register_load_state_dict_pre_hook(record("load pre"))
    layer.register_load_state_dict_post_hook(record("load"))
    layer.weight.register_hook(record("tensor"))
    layer.weight.register_post_accumulate_grad_hook(record("accumulated"))
    there = peer.call(exercise, layer, log)
    assert there == exercise(layer, log)
    assert len(there) == 12


def backward_twice(model):
    for _ in range(2):
        model(torch.ones(1)).sum().backward()


@pytest.mark.slow
def test_optimizers_in_a_closure_step_the_shared_parameters(peer):
    layer = identity_layer()
    optimizers = {p: torch.optim.SGD([p], lr=0.25) for p in layer.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    layer.weight.register_post_accumulate_grad_hook(step)
    peer.call(backward_twice, layer)
    assert layer.weight.item() == 0.5


def steps_counted(layer, optimizer):
    backward_twice(layer)
    return optimizer.state[layer.weight]["step"].item()


def test_a_closure_sees_an_optimizer_that_comes_later_in_the_message(peer):
    layer = identity_layer()
    optimizer = torch.optim.Adam(layer.parameters())
    layer.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    assert peer.call(steps_counted, layer, optimizer) == 2


def marked_gradient(parameter):
    parameter.mark = 11
    return gradient(parameter)


@pytest.mark.parametrize("weak", [False, True])
def test_a_hook_that_refers_to_its_parameter_sees_the_receivers(peer, weak):
    parameter = hooked()
    find = weakref.ref(parameter) if weak else lambda: parameter
    parameter.register_hook(lambda grad: grad * find().mark)
    assert peer.call(marked_gradient, parameter) == 11


def test_closures_still_share_a_variable(peer):
    calls = 0

    def count(grad):
        nonlocal calls
        calls += 1

    assert peer.call(gradient, hooked(count, count, lambda grad: grad * calls)) == 2
    assert calls == 0


def test_a_tensor_in_a_closure_is_shared_and_has_its_own_hooks(peer):
    counter, other = torch.zeros(()), hooked(lambda grad: grad * 5)

    def hook(grad):
        with torch.enable_grad():
            counter.add_(gradient(other))

    peer.call(gradient, hooked(hook))
    assert counter.item() == 5


def test_a_hook_among_start_arguments_may_hold_a_lock_and_a_connection():
    context = multiprocessing.get_context("forkserver")
    value, (reader, writer) = context.Value("i", 0), context.Pipe(duplex=False)

    def hook(grad):
        with value.get_lock():
            value.value += 1
        writer.send("fired")

    arguments(gradient, hooked(hook))
    assert (value.value, reader.recv()) == (1, "fired")


def test_an_unpicklable_hook_is_named_and_the_others_arrive(peer):
    lock = threading.Lock()

    def guarded(grad):
        with lock:
            return grad * 100

    with pytest.warns(TorchShareWarning, match=r"hook .*guarded on a Parameter of shape \[1\].*lock"):
        assert peer.call(gradient, hooked(double, guarded, lambda grad: grad + 1)) == 3


def test_an_unpicklable_module_hook_is_left_out(peer):
    layer, lock = identity_layer(), threading.Lock()
    layer.register_forward_hook(lambda *_: lock)
    layer.register_forward_hook(lambda module, args, out: out + 1)
    with pytest.warns(TorchShareWarning, match="on a Linear module"):
        assert peer.call(output, layer) == 2


def test_a_hook_that_is_left_out_moves_nothing(peer):
    held = torch.ones(4), threading.Lock()
    with pytest.warns(TorchShareWarning):
        peer.call(gradient, hooked(lambda grad: held))
    assert not held[0].is_shared()


def refuse_to_load(*_):
    raise ImportError("not in this process")


class Unloadable:
    def __reduce__(self):
        return refuse_to_load, ()


class Unrestorable:
    def __init__(self):
        self.part = Scaler(100)
        self.part.owner = self

    __setstate__ = refuse_to_load


def logged_gradient(parameter):
    return gradient(parameter), parameter._backward_hooks.popitem()[1].__defaults__[0]


@pytest.mark.parametrize("fault", [Unloadable, Unrestorable, lambda: {"deep": [{Unloadable()}]}])
def test_a_hook_that_fails_to_load_takes_no_other_with_it(peer, fault):
    bad, log = fault(), []
    hooks = [
        lambda grad, bad=bad, log=log: log.append("broken"),
        lambda grad, log=log: log.append("first") or grad * 2,
        lambda grad, log=log: log.append("second") or grad + 1,
    ]
    with pytest.warns(TorchShareWarning, match="not in this process") as caught:
        assert peer.call(logged_gradient, hooked(*hooks)) == (3, ["first", "second"])
    assert len(caught) == 1


def test_no_hook_gets_a_half_built_object(peer):
    bad = Unrestorable()
    with pytest.warns(TorchShareWarning) as caught:
        assert peer.call(gradient, hooked(lambda grad: bad, bad.part, lambda grad: bad, double)) == 2
    assert len(caught) == 3


def test_a_hook_from_a_module_that_the_receiver_lacks_is_left_out(peer, monkeypatch):
    module = types.ModuleType("only_in_the_sender")
    exec("def triple(grad): return grad * 3", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.warns(TorchShareWarning, match="triple.*only_in_the_sender"):
        assert peer.call(gradient, hooked(module.triple, double)) == 2


@needs_heap
def test_a_hook_that_fails_to_load_leaves_no_ticket(peer):
    before = settled().tickets
    held = Unloadable(), torch.ones(4)
    with pytest.warns(TorchShareWarning):
        peer.call(gradient, hooked(lambda grad: held))
    assert settled().tickets == before


def test_strict_mode_refuses_an_unpicklable_hook(peer, configure):
    configure(strict=True)
    lock = threading.Lock()
    with pytest.raises(TorchShareError, match=r"hook .*lambda.*strict mode"):
        peer.call(gradient, hooked(lambda grad: lock))
    assert peer.call(gradient, hooked(double)) == 2


def test_strict_mode_refuses_a_hook_that_fails_to_load(configure):
    configure(strict=True)
    bad = Unloadable()
    with Peer("fork") as strict, pytest.raises(TorchShareError, match=r"strict mode.*not in this process"):
        strict.call(gradient, hooked(lambda grad: bad))


def test_a_lambda_elsewhere_fails_as_before(peer):
    hook = lambda grad: grad  # noqa: E731
    with pytest.raises(Exception, match=r"Can't (pickle|get) local object"):
        peer.call(gradient, hooked(hook), hook)


def plus_one(module, args, out):
    return out + 1


def test_with_hooks_off_only_what_stock_torch_sends_arrives(peer, configure):
    configure(hooks=False)
    layer = identity_layer()
    layer.weight.register_hook(double)
    layer.register_forward_hook(plus_one)
    assert peer.call(gradient, layer.weight) == 1
    assert peer.call(output, layer) == 2


def test_marked_and_distributed_hooks_are_skipped_in_silence(peer):
    def owned(grad):
        return grad * 10

    owned.__module__ = "torch.distributed.fsdp"
    marked = unserializable_hook(lambda grad: grad * 100)
    assert peer.call(gradient, hooked(marked, functools.partial(marked), owned, double)) == 2


def register_another(owner):
    if isinstance(owner, nn.Module):
        owner.register_forward_hook(lambda module, args, out: out * 10)
        return output(owner)
    owner.register_hook(lambda grad: grad * 10)
    return gradient(owner)


def set_next_id(number):
    RemovableHandle.next_id = number


def test_a_new_hook_does_not_overwrite_one_that_arrived(peer):
    layer = identity_layer()
    first = layer.register_forward_hook(plus_one).id
    layer.weight.register_hook(double)
    for owner, identity in [(layer, first), (layer.weight, first + 1)]:
        peer.call(set_next_id, identity)
        assert peer.call(register_another, owner) == 20


def remove_and_run(message):
    message["handle"].remove()
    return gradient(message["parameter"])


@pytest.mark.parametrize("order", [("handle", "parameter"), ("parameter", "handle")])
def test_a_handle_removes_the_receivers_hook(peer, order):
    parameter = hooked(double)
    parts = {"parameter": parameter, "handle": parameter.register_hook(lambda grad: grad + 5)}
    assert peer.call(remove_and_run, {name: parts[name] for name in order}) == 2
    assert gradient(parameter) == 7


class Rehooking(nn.Identity):
    """Registers its hook anew whenever it is loaded."""

    def __init__(self):
        super().__init__()
        self.handle = self.register_forward_hook(plus_one)

    def __setstate__(self, state):
        super().__setstate__(state)
        self.handle.remove()
        self.handle = self.register_forward_hook(plus_one)


class Copying(nn.Sequential):
    def __setstate__(self, state):
        super().__setstate__(copy.deepcopy(state))


class Calling(nn.Sequential):
    def __setstate__(self, state):
        super().__setstate__(state)
        output(self)


def test_setstate_may_replace_or_copy_hooks(peer):
    assert peer.call(output, Rehooking()) == 2
    assert peer.call(output, Copying(identity_layer(), hooked_identity())) == 2


def hooked_identity():
    module = nn.Identity()
    module.register_forward_hook(plus_one)
    return module


class Boosted(nn.Identity):
    def __init__(self):
        super().__init__()
        self.factor = 2
        self.register_forward_hook(self.boost)

    def boost(self, module, args, out):
        return out * self.factor


class WithTarget(nn.Sequential):
    def __setstate__(self, state):
        super().__setstate__(state)
        self[0] = copy.deepcopy(self[0])
        self[0][0].factor = 3
        nn.utils.remove_spectral_norm(self[1])


def output_and_file(model):
    return abs(output(model)), b"torchshare" in pickle.dumps(model)


def test_setstate_may_use_the_hooks_that_stock_torch_sends(peer):
    assert peer.call(output, Calling(hooked_identity(), Boosted())) == 4
    model = WithTarget(nn.Sequential(Boosted(), hooked_identity()), nn.utils.spectral_norm(identity_layer()))
    assert peer.call(output_and_file, model) == (4, False)


def test_setstate_that_calls_a_closure_is_told_why_it_cannot(peer):
    layer = nn.Identity()
    layer.register_forward_hook(lambda *_: None)
    with pytest.raises(TorchShareError, match="move the call out of __setstate__"):
        peer.call(output, Calling(layer))


def test_activation_checkpointing_keeps_its_state_dict_hooks(peer):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.Sequential(checkpoint_wrapper(identity_layer()))
    assert list(peer.call(nn.Module.state_dict, model)) == ["0.weight"]


class Rebuilt(nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(plus_one)

    def __reduce__(self):
        return Rebuilt, ()


class OwnTable(nn.Module):
    def __init__(self):
        super().__init__()
        self._message_hooks = OrderedDict({RemovableHandle(self._forward_hooks).id: lambda x: x + 1})

    def forward(self, x):
        return next(iter(self._message_hooks.values()))(x)


@pytest.mark.parametrize("kind", [Rebuilt, OwnTable])
def test_hooks_of_a_module_that_is_built_anew_or_has_a_table_of_its_own(peer, kind):
    module = kind()
    module.register_forward_hook(lambda module, args, kwargs, out: out * 5, with_kwargs=True)
    assert peer.call(output, module) == output(module)


def test_check_agrees_with_a_send():
    lock = threading.Lock()
    assert torchshare.check(hooked(*(make() for make, _ in FORMS.values()))).ok
    assert "would be dropped" in str(torchshare.check(hooked(lambda grad: lock)))


def attributes_of(tensor):
    return {name: type(value).__name__ for name, value in vars(tensor).items()}, tensor.scaler.owner is tensor


def test_an_attribute_that_fails_to_load_is_left_out(peer):
    tensor = hooked()
    tensor.bad, tensor.tags, tensor.scaler = Unloadable(), ["a"], Scaler(2)
    tensor.scaler.owner = tensor
    with pytest.warns(TorchShareWarning, match="attribute 'bad' of a Parameter.*not in this process"):
        assert peer.call(attributes_of, tensor) == ({"tags": "list", "scaler": "Scaler"}, True)


class Recorder:
    pickled = 0

    def __getstate__(self):
        Recorder.pickled += 1
        return {}

    def record(self, module, args, output):
        pass


def test_hooks_of_one_object_do_not_pickle_it_once_each(peer):
    model, recorder = torch.nn.Sequential(*[torch.nn.Identity() for _ in range(50)]), Recorder()
    for layer in model:
        layer.register_forward_hook(recorder.record)
    before = Recorder.pickled
    assert peer.call(len, model) == 50
    assert Recorder.pickled - before == 2  # The first is the rehearsal.
