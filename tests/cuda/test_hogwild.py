"""Hogwild's workers can use the GPU whatever has started CUDA before them, and their results are whole.

Each test is a program of its own, since a fork server and a started CUDA last as long as their process.
"""

import os
import textwrap

import pytest

from .simulation import needs_stand_in, python

pytestmark = needs_stand_in

PROGRAM = """
import ctypes, multiprocessing, multiprocessing.forkserver, torch, torchshare, torchshare.cuda

class StartsCuda(torch.optim.SGD):
    def step(self, closure=None):
        torch.cuda.is_available()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("steps", torch.zeros(())).add_(1)
        return super().step(closure)

def use_gpu(worker):
    return torch.ones(2, device="cuda:0").sum().item()

if __name__ == "__main__":
    model, named = torch.nn.Linear(1, 1), {{}}
{}
"""


def run(folder, code):
    script = folder / "program.py"
    script.write_text(PROGRAM.format(textwrap.indent(textwrap.dedent(code), "    ")))
    (folder / "starts_cuda.py").write_text("import torch\nassert torch.cuda.is_available()\n")
    result = python(script, PYTHONPATH=os.pathsep.join([str(folder), os.environ["PYTHONPATH"]]))
    assert result.returncode == 0, result.stderr
    return result.stdout


PRELOAD = "multiprocessing.set_forkserver_preload(['starts_cuda'])"
STARTS = {
    "nothing": "",
    "a question to torch": "torch.cuda.is_available()",
    "another library": "assert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0",
    "an optimizer's trial step": "named['optimizer'] = StartsCuda(model.parameters())",
    "a module that the fork server is to load": f"torch.cuda.init(); {PRELOAD}",
    "a fork server that runs already": (
        f"torch.cuda.init(); {PRELOAD}; multiprocessing.forkserver.ensure_running(); "
        "multiprocessing.set_forkserver_preload([])"
    ),
}


@pytest.mark.parametrize("start", STARTS)
def test_a_worker_can_use_the_gpu_whatever_has_started_cuda(start, tmp_path):
    code = f"{STARTS[start]}\nprint(torchshare.hogwild(use_gpu, model, workers=1, timeout=100, **named))"
    assert run(tmp_path, code) == "[2.0]\n"


def test_results_outlive_their_workers_and_can_go_into_the_next_call(tmp_path):
    code = """
        def work(worker, earlier):
            tensor = torch.nn.Parameter(earlier + 1)
            tensor.note = torch.ones(1, device="cuda:1")
            return tensor, tensor.detach()[1:], torchshare.cuda.empty(1).fill_(7), worker.model.weight

        model.cuda()
        result = [torch.zeros(2, device="cuda:0")]
        for _ in range(2):
            [result] = torchshare.hogwild(work, model, args=[result[0].detach()], workers=1, timeout=100)
        tensor, view, native, weight = result
        view.add_(1)
        print(tensor.tolist(), tensor.note.device, tensor.note.item(), native.item())
        print(weight.data_ptr() == model.weight.data_ptr())
    """
    assert run(tmp_path, code) == "[2.0, 3.0] cuda:1 1.0 7.0\nTrue\n"
