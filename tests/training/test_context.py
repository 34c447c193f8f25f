import _thread
import multiprocessing
import threading

import pytest
import torch

import torchshare

from .support import WAIT_S, output_of, source


@pytest.mark.slow
def test_fork_is_picked_only_while_it_is_safe():
    code = """
        import multiprocessing, sys, threading, torch, torch.distributed as dist, torchshare, tqdm

        def show(stage):
            print(stage, torchshare.get_context().get_start_method())

        torch.set_num_threads(2)
        (torch.ones(500, 500, requires_grad=True) @ torch.ones(500, 500)).sum().backward()
        list(tqdm.tqdm(range(2)))
        queue = multiprocessing.get_context("fork").Queue()
        queue.put(1)
        show("after-training")

        release = threading.Event()
        thread = threading.Thread(target=release.wait)
        thread.start()
        show("thread")
        release.set()
        thread.join()
        show("thread-ended")

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        show("process-group")
        dist.destroy_process_group()

        print(torchshare.hogwild(lambda _: "torch._dynamo" in sys.modules, torch.ones(1), workers=1,
                                 start_method="forkserver"))
    """
    assert output_of(source(code), env={"GLOO_SOCKET_IFNAME": "lo"}).split("\n") == [
        "after-training fork",
        "thread forkserver",
        "thread-ended fork",
        "process-group forkserver",
        "[True]",
        "",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("pass", "forkserver"),
        ("forkserver.ensure_running()", "spawn"),
        ("forkserver.set_forkserver_preload(['json'])", "spawn"),
    ],
)
def test_with_a_gpu_build_only_a_fork_server_that_has_run_none_of_the_programs_code_is_used(before, expected):
    code = f"""
        import threading, torch, torchshare
        from multiprocessing import forkserver

        threading.Thread(target=threading.Event().wait, daemon=True).start()
        torch.version.cuda = "12.0"
        {before}
        print(*(torchshare.get_context().get_start_method() for _ in range(2)))
    """
    assert output_of(source(code)) == f"{expected} {expected}\n"


def start_methods_around(change):
    """In a forked child, which has one thread whatever this process has."""
    if torch.version.cuda:
        pytest.skip("with a CUDA build, an earlier test's optimizer step has ruled out fork already")

    def work(_):
        before = torchshare.get_context().get_start_method()
        change()
        return before, torchshare.get_context().get_start_method()

    return torchshare.hogwild(work, torch.ones(1), workers=1, start_method="fork")[0]


def test_a_started_gpu_rules_out_fork():
    before, after = start_methods_around(lambda: setattr(torch.cuda, "_initialized", True))
    assert before == "fork" != after


def test_a_thread_of_a_native_library_rules_out_fork():
    def start_thread():
        named = threading.Event()

        def run():
            with open("/proc/thread-self/comm", "w") as name:
                name.write("pt_autograd_0")
            named.set()
            threading.Event().wait()

        _thread.start_new_thread(run, ())
        named.wait()

    assert start_methods_around(start_thread) == ("fork", "forkserver")


def test_a_plain_child_forked_after_a_parallel_operation_keeps_its_threads():
    def double(data):
        data.mul_(torch.get_num_threads())

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        data = torch.ones(400_000).share_memory_().add_(2)
        child = multiprocessing.get_context("fork").Process(target=double, args=(data,), daemon=True)
        child.start()
        child.join(WAIT_S)
        assert child.exitcode == 0 and data.eq(6).all()
    finally:
        torch.set_num_threads(before)
