import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, StepLR

import torchshare
from tests.support import needs_heap, run_script
from torchshare._commands import top

from .support import (
    WAIT_S,
    Tiny,
    assert_same_weights,
    finish,
    is_gone,
    output_of,
    program,
    run,
    source,
    wait_until,
    watched,
)


def raise_error():
    raise KeyError("no such row")


def kill_self_beside_a_child():
    if os.fork() == 0:
        threading.Event().wait()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
@pytest.mark.parametrize(
    ("fault", "text"),
    [
        (raise_error, "raised KeyError: 'no such row'.*in raise_error"),
        (kill_self_beside_a_child, "was killed by SIGKILL"),
        (lambda: os._exit(0), "exited with code 0 and no result"),
        (lambda: sys.exit(3), "raised SystemExit: 3"),
        (threading.Lock, "returned a result that cannot be sent.*lock"),
    ],
    ids=["raise", "kill", "_exit", "exit", "result"],
)
def test_one_failure_stops_the_others_and_the_model_keeps_what_was_learnt(fault, text, start_method):
    pids = torch.zeros(2, dtype=torch.int64)

    def work(worker):
        worker.model[worker.rank] = os.getpid()
        wait_until(worker.model.all)
        return fault() if worker.rank == 1 else threading.Event().wait()

    with pytest.raises(torchshare.WorkerError, match=f"(?s)worker 1 {text}"):
        torchshare.hogwild(work, pids, workers=2, start_method=start_method)
    assert pids.all() and all(map(is_gone, pids.tolist()))


def test_a_result_that_cannot_be_loaded():
    class Result:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(torchshare.WorkerError, match=r"worker 0 .*cannot be loaded.*not a number"):
        torchshare.hogwild(lambda _: Result(), Tiny(), workers=1, start_method="fork")


def test_a_time_out_stops_even_a_worker_that_ignores_sigterm():
    def work(worker):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while True:
            worker.report()

    before = multiprocessing.active_children()
    with pytest.raises(torchshare.WorkerError, match="timed out: worker 0") as caught:
        torchshare.hogwild(work, Tiny(), workers=1, timeout=0.5, start_method="fork")
    assert isinstance(caught.value, TimeoutError)
    assert set(multiprocessing.active_children()) <= set(before)


def stop_self(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def stop_in_a_scheduler(worker):
    while True:
        worker.optimizer.step()


def stop_with_the_log_locked(worker):
    worker._reporter._log.locked(stop_self)


def stop_in_mid_message(worker):
    os.write(worker._reporter._connection.fileno(), b"\0\0\1\0half")
    stop_self()


@pytest.mark.parametrize("work", [stop_in_a_scheduler, stop_with_the_log_locked, stop_in_mid_message])
def test_a_time_out_holds_while_the_parent_waits_for_a_stopped_worker(work, monkeypatch):
    monkeypatch.setattr("torchshare._training.crew._GRACE_S", 0.1)
    model, parent = Tiny(), os.getpid()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = LambdaLR(optimizer, lambda _: 1 if os.getpid() == parent else stop_self())
    with pytest.raises(TimeoutError, match="timed out: worker 0"):
        watched(work, model, id, optimizer=optimizer, scheduler=scheduler, workers=1, timeout=0.3)


def test_a_time_out_ends_the_workers_while_the_monitor_is_busy():
    def work(worker):
        worker.model.fill_(os.getpid())
        threading.Event().wait()

    pid = torch.zeros((), dtype=torch.int64)
    with pytest.raises(TimeoutError):
        watched(work, pid, lambda _: wait_until(lambda: pid and is_gone(int(pid))), workers=1, timeout=1)


@pytest.mark.slow
def test_a_time_out_holds_while_the_fork_server_imports(tmp_path):
    (tmp_path / "never.py").write_text("import time\ntime.sleep(600)")
    code = """
        import multiprocessing, torch, torchshare
        multiprocessing.set_forkserver_preload(["never"])
        try:
            torchshare.hogwild(print, torch.ones(1), workers=1, timeout=0.5, start_method="forkserver")
        except TimeoutError:
            print("timed out")
    """
    assert output_of(source(code), cwd=tmp_path) == "timed out\n"


@pytest.mark.slow
def test_a_script_that_handles_sigterm_stops_cleanly_when_every_process_gets_it():
    code = """
        import os, signal, time, torch, torchshare

        def work(worker):
            while not worker.stopping:
                time.sleep(0.01)
            return worker.rank

        def watch(run):
            if not asked:
                os.killpg(os.getpid(), signal.SIGTERM)
                time.sleep(0.3)
            run.stop()

        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        for method in ("fork", "forkserver"):
            asked = []
            options = {"workers": 2, "monitor": watch, "monitor_every": 0.01, "start_method": method}
            print(torchshare.hogwild(work, torch.ones(1), **options), asked)
    """
    with program(source(code)) as process:
        assert finish(process) == "[0, 1] [True]\n" * 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_such_a_sigterm_does_no_harm_while_a_worker_is_still_starting(method):
    code = """
        import os, signal, sys, torch, torchshare

        if __name__ == "__main__":
            asked = []
            assert os.getpgrp() == os.getpid()
            signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
            print(torchshare.hogwild(lambda _: 7, torch.ones(1), workers=1, start_method=sys.argv[1]), asked)
        elif not os.path.exists("signalled"):
            open("signalled", "w").close()
            os.killpg(0, signal.SIGTERM)
    """
    assert run_script(code, method).stdout == "[7] [True]\n"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_such_a_signal_spares_the_processes_of_a_workers_loader(name):
    def work(_):
        loader = torch.utils.data.DataLoader(range(20), None, num_workers=1, multiprocessing_context="fork")
        batches = iter(loader)
        first, (child,) = next(batches), multiprocessing.active_children()
        sender = multiprocessing.get_context("fork").Process(target=os.kill, args=(child.pid, number))
        sender.start(), sender.join(WAIT_S)
        whole = [first, *batches]
        next(batches := iter(loader))
        (child,) = multiprocessing.active_children()
        os.kill(child.pid, number), child.join(WAIT_S)  # The loader's own process can still end it.
        return whole, child.is_alive()

    number = getattr(signal, name)
    before = signal.signal(number, lambda *_: None)
    try:
        assert run(work, workers=1) == [(list(range(20)), False)]
    finally:
        signal.signal(number, before)


@needs_heap
def test_what_the_workers_held_is_returned_when_the_run_ends():
    def work(_):
        global held
        held = torchshare.empty(32 << 20, dtype=torch.uint8).fill_(1)

    def resident_bytes():  # stats() would return the memory itself
        return sum(heap["resident_bytes"] for heap in top.reports(os.getpid()))

    torchshare.trim()
    before = resident_bytes()
    run(work)
    assert resident_bytes() < before + (8 << 20)


def test_sigterm_still_ends_what_a_worker_of_such_a_script_has_forked():
    def work(_):
        child = multiprocessing.get_context("fork").Process(
            target=signal.raise_signal, args=(signal.SIGTERM,)
        )
        child.start()
        child.join(WAIT_S)
        return child.exitcode

    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        assert run(work, workers=1) == [-signal.SIGTERM]
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("error", [TimeoutError, EOFError, RuntimeError, TypeError])
def test_what_a_signal_handler_raises_reaches_the_caller_while_a_message_is_read(error):
    def interrupt(*_):
        raise error("from the handler")

    def work(worker):
        os.write(worker._reporter._connection.fileno(), b"\0\0\1\0half")
        time.sleep(0.1)
        os.kill(os.getppid(), signal.SIGUSR1)
        threading.Event().wait()

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(error, match=r"^from the handler"):
            run(work, workers=1)
    finally:
        signal.signal(signal.SIGUSR1, before)


def armed_pipes():
    flags = {path.name: path.read_text() for path in Path("/proc/self/fdinfo").iterdir() if path.exists()}
    armed = [name for name, text in flags.items() if int(text.split("flags:")[1].split()[0], 8) & os.O_ASYNC]
    return [os.readlink(f"/proc/self/fd/{name}") for name in armed]


def test_each_process_that_a_worker_forks_has_a_lifeline_of_its_own_and_none_piles_up():
    """Before Linux 5.6, closing a second opening of a pipe would signal the worker."""

    def work(_):
        pipes, counts = [armed_pipes()], []
        for _ in range(4):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                pipes.append(pool.submit(armed_pipes).result())
            counts.append(len(os.listdir("/proc/self/fd")))
        return pipes, counts

    [(pipes, counts)] = run(work, workers=1)
    assert len({pipe for (pipe,) in pipes}) == 5 and counts[-1] <= counts[1]


@pytest.mark.slow
def test_it_runs_without_what_macos_and_windows_lack():
    code = """
        import multiprocessing, os, sys, torch
        sys.modules["fcntl"] = None
        for name in "lockf memfd_create pread pwrite sched_getaffinity sched_setaffinity".split():
            delattr(os, name)
        import torchshare

        def work(worker, forever):
            for _ in range(100):
                worker.optimizer.step()
                worker.report()
            while forever:
                pass

        def watch(run):
            with run.paused():
                counts.append(run.count)

        model, counts = torch.nn.Linear(1, 1), []
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        options = {"workers": 2, "optimizer": optimizer, "scheduler": scheduler, "monitor_every": 0.001}
        torchshare.hogwild(work, model, args=(False,), monitor=watch, start_method="fork", **options)
        print(counts[-1], scheduler.last_epoch, flush=True)
        options["monitor"] = lambda _: os._exit(0)
        torchshare.hogwild(work, model, args=(True,), start_method="fork", **options)
    """
    with program(source(code), {"TORCHSHARE_TRANSPORT": "torch"}) as process:
        assert finish(process) == "200 200\n"  # the output ends only once the workers have


def hold_the_gil_beside_a_child(worker):
    if (child := os.fork()) != 0:
        mapped = Path("/proc/self/maps").read_text().splitlines()
        named = [line for line in mapped if "/dev/shm/sem." in line and "(deleted)" not in line]
        os.write(1, f"{os.getpid()} {child} {len(named)}\n".encode())
    while True:
        ctypes.PyDLL(None).pause()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start_method", "ending"),
    [("fork", "Ctrl-C"), ("fork", "kill"), ("forkserver", "kill"), ("spawn", "Ctrl-C")],
)
def test_no_process_and_no_named_semaphore_outlives_the_parent(start_method, ending):
    code = f"""
        import _multiprocessing, signal, sys, torch, torchshare
        from {__name__} import hold_the_gil_beside_a_child

        _multiprocessing.SemLock = None
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            torchshare.hogwild(hold_the_gil_beside_a_child, torch.ones(1), workers=2,
                               start_method={start_method!r})
        except KeyboardInterrupt:
            print("interrupted", flush=True)
            sys.stdin.read()
    """
    with program(source(code), stdin=subprocess.PIPE) as parent:
        lines = [[int(word) for word in parent.stdout.readline().split()] for _ in range(2)]
        assert [line[2:] for line in lines] == [[0], [0]]
        pids = [pid for line in lines for pid in line[:2]]
        assert not any(map(is_gone, pids))
        if ending == "kill":
            parent.kill()
        else:
            os.killpg(parent.pid, signal.SIGINT)
            assert parent.stdout.readline() == "interrupted\n"
            assert is_gone(lines[0][0]) and is_gone(lines[1][0])
        wait_until(lambda: all(map(is_gone, pids)))
        assert "Traceback" not in parent.communicate(timeout=WAIT_S)[1]


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import torch, torchshare\n"
        "torchshare.hogwild(print, torch.ones(1), args=(bytes(1 << 22),), workers=1, start_method='spawn')"
    )
    with program([sys.executable, script]) as process:
        last_line = process.communicate(timeout=WAIT_S)[1].splitlines()[-1]
    assert "WorkerError: worker 0" in last_line and "__main__" in last_line


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"workers": 0}, ValueError, "workers=0"),
        ({"workers": 1.5}, TypeError, "workers=1.5"),
        ({"threads": -1}, ValueError, "threads=-1"),
        ({"timeout": float("nan")}, ValueError, "timeout=nan"),
        ({"seed": "1"}, TypeError, "seed='1'"),
        ({"progress": "yes"}, TypeError, "progress='yes'"),
        ({"args": torch.ones(2)}, TypeError, r"args=\(value,\)"),
        ({"initializer": 3}, TypeError, "initializer"),
        ({"start_method": "thread"}, ValueError, "start_method='thread'"),
        ({"optimizer": torch.optim.Adam}, TypeError, "must be an instance"),
        ({"optimizer": torch.optim.Adam(Tiny().parameters())}, ValueError, "another model"),
        ({"optimizer": [None]}, TypeError, "or a list of them"),
        ({"scheduler": StepLR}, TypeError, "scheduler must be an instance"),
        ({"scheduler": StepLR(torch.optim.SGD(Tiny().parameters()), 1)}, ValueError, "as optimizer="),
        ({"scheduler": ReduceLROnPlateau(torch.optim.SGD(Tiny().parameters()))}, TypeError, "in a monitor"),
        ({"monitor": lambda: None}, TypeError, "function of one argument"),
        ({"monitor_every": 0, "monitor": print}, ValueError, "monitor_every=0"),
        ({"monitor_every": 1}, ValueError, "without monitor="),
        ({"fn": nn.Identity()}, TypeError, "training function first"),
        ({"model": "model.pt"}, TypeError, "model must be a module"),
        ({"sync_every": 1}, torchshare.TorchShareError, "init_process_group"),
        ({"group": object()}, ValueError, "without sync_every"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_arguments_are_named_and_leave_the_model_as_it_was(options, error, text):
    model = Tiny()
    with pytest.raises(error, match=text):
        torchshare.hogwild(**{"fn": print, "model": model} | options)
    assert_same_weights(model, Tiny())
    assert not model.table.weight.is_shared()


def test_an_argument_that_cannot_be_sent_starts_no_worker():
    before = multiprocessing.active_children()
    with pytest.raises(TypeError, match=r"lock.*It is at hogwild\(\)\.args\[0\]"):
        torchshare.hogwild(print, Tiny(), args=(threading.Lock(),), start_method="forkserver")
    assert set(multiprocessing.active_children()) <= set(before)


def test_a_daemon_is_told_that_it_cannot_have_workers():
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(RuntimeError, match="daemonic"):
        pool.apply_async(torchshare.hogwild, (print, torch.ones(1))).get(WAIT_S)
