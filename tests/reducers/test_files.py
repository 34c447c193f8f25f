"""What is saved with torchshare imported loads in a process that lacks it."""

import io
import pickle
import sys
import threading

import pytest
import torch
from torch import nn
from tqdm import tqdm

import torchshare
from tests.reducers.test_tensors import QUANTIZED, VIEWS
from tests.support import run_script

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning:torch"
)

SAVE = """
import io, pickle, sys, torch, torchshare, tqdm
from multiprocessing.reduction import ForkingPickler
from tests.reducers import test_modules, test_tensors

def hooked():
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.register_hook(lambda gradient: gradient)
    parameter.note = "kept"
    return parameter

kinds = {
    **test_tensors.VIEWS, **test_tensors.QUANTIZED,
    **{f"quantized {name}": make for name, make in test_modules.QUANTIZED.items()},
    **{k: make for k, make in test_modules.MODULES.items() if not k.startswith(("tensorly", "Param"))},
    "hooked": hooked,
    "lists": lambda: torch.nn.ParameterList([torch.ones(2)]),
    "COO Parameter": lambda: torchshare.share(torch.nn.Parameter(torch.eye(2).to_sparse())),
    "CSR Parameter": lambda: torchshare.share(torch.nn.Parameter(torch.eye(2).to_sparse_csr())),
    "optimizer": lambda: torchshare.share(torch.optim.ASGD([hooked()])),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "meta": lambda: torch.nn.Linear(2, 2, device="meta"),
    "lazy": lambda: torch.nn.LazyLinear(2),
    "storage": lambda: torchshare.empty(3).fill_(1).untyped_storage(),
    "empty": lambda: torchshare.empty(0),
    "bar": lambda: tqdm.tqdm(total=9, initial=4, file=io.StringIO()),
}
files = {}
for name, make in kinds.items():
    sent = make()
    arrived = pickle.loads(ForkingPickler.dumps(sent))
    for side, obj in ("sent", sent), ("arrived", arrived):
        for save in torch.save, pickle.dump:
            try:
                save(obj, buffer := io.BytesIO())
            except (RuntimeError, TypeError, pickle.PicklingError):
                continue
            files[name, side, save.__name__] = buffer.getvalue(), repr(obj)
saved = {name for name, *_ in files}
assert saved >= {name for name in kinds if "parametriz" not in name} - {"orthogonal"}, kinds.keys() - saved
pickle.dump(files, open(sys.argv[1], "wb"))
"""

LOAD = """
import io, pickle, sys, torch
sys.modules["torchshare"] = None
for (name, side, how), (data, text) in pickle.load(open(sys.argv[1], "rb")).items():
    if name == "storage" and how == "dump":  # torch cannot load that, whoever wrote it
        continue
    obj = pickle.loads(data) if how == "dump" else torch.load(io.BytesIO(data), weights_only=False)
    if name == "bar":
        assert (obj.n, obj.total) == (4, 9)
    elif isinstance(obj, torch.Tensor):
        assert repr(obj) == text, (name, side, how)
"""


@pytest.mark.slow
def test_every_kind_loads_without_torchshare(tmp_path):
    run_script(SAVE, tmp_path / "files")
    run_script(LOAD, tmp_path / "files")


@pytest.mark.parametrize("kind", [*VIEWS, *QUANTIZED])
def test_a_shared_tensor_is_saved_as_a_private_one_is(peer, kind):
    tensor = (VIEWS | QUANTIZED)[kind]()
    before, after = io.BytesIO(), io.BytesIO()
    torch.save(tensor, before)
    peer.echo(tensor)
    torch.save(tensor, after)
    assert before.getvalue() == after.getvalue()


@pytest.mark.parametrize(
    "make",
    [lambda: sys.__stdout__, threading.local, lambda: nn.utils.parametrizations.orthogonal(nn.Linear(2, 2))],
)
def test_what_stock_torch_refuses_to_save_stays_refused(make):
    with pytest.raises((TypeError, RuntimeError)):
        pickle.dumps(make())


def test_a_local_and_a_bar_load_again():
    with tqdm(total=3, file=io.StringIO()) as bar:
        local, twin = pickle.loads(pickle.dumps((torchshare.Local(lambda: "built"), bar)))
    assert (local.get(), twin.total) == ("built", 3)
