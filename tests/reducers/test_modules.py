"""Every kind of module computes the same in the worker, and training there reaches the parent."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune

import torchshare
from tests.reducers.channels import CHANNELS

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning:torch"
)


class Lists(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = nn.ParameterList([torch.randn(4, 2), torch.randn(2, 4)])
        self.extras = nn.ParameterDict({"bias": torch.randn(4)})

    def forward(self, x):
        return x @ self.factors[0] @ self.factors[1] + self.extras["bias"]


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def linear():
    return nn.Linear(4, 4)


def tied():
    model = nn.Sequential(linear(), nn.Tanh(), linear())
    model[2].weight = model[0].weight
    return model


def twice(module):
    return nn.Sequential(module, nn.Tanh(), module)


def pruned_twice():
    return prune.random_unstructured(prune.l1_unstructured(linear(), "weight", 0.3), "weight", 0.2)


def pruned_globally():
    model = nn.Sequential(linear(), linear())
    prune.global_unstructured([(layer, "weight") for layer in model], prune.L1Unstructured, amount=0.4)
    return model


def factorized(kind):
    tltorch = pytest.importorskip("tltorch")
    return tltorch.FactorizedLinear((2, 2), (2, 2), factorization=kind, rank=2)


MODULES = {
    "ParameterList and ParameterDict": Lists,
    "tied weights": tied,
    "weight_norm": lambda: nn.utils.weight_norm(linear()),
    "spectral_norm": lambda: nn.utils.spectral_norm(linear()).eval(),
    "weight_norm of an LSTM": lambda: nn.utils.weight_norm(nn.LSTM(4, 4), "weight_hh_l0"),
    "prune": pruned_twice,
    "global prune": pruned_globally,
    "parametrize": lambda: parametrize.register_parametrization(linear(), "weight", Symmetric()),
    "parametrized weight_norm": lambda: twice(parametrizations.weight_norm(linear())),
    "parametrized spectral_norm": lambda: parametrizations.spectral_norm(linear()).eval(),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "parametrized GRU": lambda: parametrizations.weight_norm(nn.GRU(4, 4), "weight_hh_l0"),
    "LSTM": lambda: nn.LSTM(4, 4, 2),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)),
    "torch.fx": lambda: torch.fx.symbolic_trace(tied()),
    **{f"tensorly {kind}": lambda kind=kind: factorized(kind) for kind in ("cp", "tucker", "blocktt")},
}
X = torch.linspace(-1, 2, 20).sin().view(5, 4)


def output(model, x=X):
    result = model(x)
    return result[0] if isinstance(result, tuple) else result


def step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.zero_grad()
    result = output(model)
    (result - X).square().mean().backward()
    optimizer.step()
    return result.tolist()


def twins(kind):
    def build():
        torch.manual_seed(0)
        model = MODULES[kind]()
        output(model)  # leaves the non-leaf tensors that a model in use has
        return model

    return build(), build()


@pytest.mark.parametrize("kind", MODULES)
def test_a_step_in_the_worker_is_a_step_here(peer, kind):
    model, reference = twins(kind)
    assert torchshare.check(model).ok
    for _ in range(2):
        assert peer.call(step, model) == step(reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert step(model) == step(reference)


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("kind", ["weight_norm of an LSTM", "parametrized weight_norm"])
def test_on_every_channel(channel, kind):
    model, reference = twins(kind)
    assert CHANNELS[channel](evaluate, model) == evaluate(reference)


def evaluate(model, x=X):
    return output(model, x).tolist()


def test_a_parametrization_can_be_removed_in_the_receiver(peer):
    model, _ = twins("parametrize")
    back = parametrize.remove_parametrizations(peer.echo(model), "weight", leave_parametrized=False)
    assert type(back) is nn.Linear and parametrize.is_parametrized(model)


def test_a_kept_activation_is_refused_with_its_path(peer):
    model = nn.Sequential(nn.utils.weight_norm(linear()))
    model[0].last = output(model)
    with pytest.raises(torchshare.TorchShareError, match=r"detach\(\) first.*model\[0\]\.last"):
        peer.echo(model)


def test_a_lazy_module_is_initialized_in_the_receiver(peer):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    back = peer.echo(model)
    assert output(back).shape == (5, 3) and type(back[0]) is nn.Linear
    assert model[0].has_uninitialized_params()


def static(*layers):
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    prepared = quantization.prepare(model)
    prepared(X[None])
    return quantization.convert(prepared)


QUANTIZED = {
    "dynamic": lambda: quantization.quantize_dynamic(nn.Sequential(linear())),
    "dynamic half": lambda: quantization.quantize_dynamic(nn.Sequential(linear()), dtype=torch.float16),
    "dynamic LSTM": lambda: quantization.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4))),
    "static": lambda: static(nn.Conv1d(5, 3, 1), nn.ReLU(), linear()),
}


@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_modules(peer, kind):
    model = QUANTIZED[kind]()
    assert torchshare.check(model).ok
    assert peer.call(evaluate, model, X[None]) == evaluate(model, X[None])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has retired TorchScript")
def test_a_script_module_is_refused_by_name(peer):
    with pytest.raises(torchshare.TorchShareError, match="ScriptModule"):
        peer.echo(torch.jit.script(linear()))


def test_a_model_and_its_optimizer_arrive_together(peer):
    model = linear()
    optimizer = torch.optim.Adam(model.parameters())
    output(model).sum().backward()
    optimizer.step()
    model_back, optimizer_back = peer.echo((model, optimizer))
    assert optimizer_back.param_groups[0]["params"][0] is model_back.weight
    assert optimizer_back.state[model_back.weight]["step"] == 1


def test_a_deep_copy_of_a_shared_model_is_private(peer):
    model, _ = twins("tied weights")
    clone = copy.deepcopy(model.share_memory())
    before = evaluate(clone)
    peer.call(step, model)
    assert evaluate(clone) == before != evaluate(model)
