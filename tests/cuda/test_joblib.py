"""What the joblib backend returns belongs to the caller, wherever the task's CUDA memory came from."""

from .simulation import needs_stand_in, python

PROGRAM = """
import os, select, signal, joblib, torch, torchshare, torchshare.cuda

def task(given):
    made = torch.nn.Parameter(given + 1)
    made.note = torch.ones(1, device="cuda:1")
    sparse = torch.eye(2).to_sparse_csr().to("cuda:0")
    return os.getpid(), (given, made, made.detach()[1:], sparse, torchshare.cuda.empty(1).fill_(7))

def call(given):
    [result] = joblib.Parallel(2, backend="torchshare")([joblib.delayed(task)(given)])
    return result

_, (_, made, *_) = call(torch.zeros(2, device="cuda:0"))
worker, (given, made, view, sparse, native) = call(made.detach())
ended = os.pidfd_open(worker)
os.kill(worker, signal.SIGKILL)
select.select([ended], [], [], 60)
view.add_(1)
print(given.tolist(), made.tolist(), made.note.device, made.note.item(), end=' ')
print(sparse.values().tolist(), native.item())
print(torchshare.check([given, made, sparse, native]).ok)
"""


@needs_stand_in
def test_a_result_outlives_its_worker_and_can_go_into_the_next_call():
    result = python("-c", PROGRAM)
    assert result.stdout == "[1.0, 1.0] [2.0, 3.0] cuda:1 1.0 [1.0, 1.0] 7.0\nTrue\n", result.stderr
