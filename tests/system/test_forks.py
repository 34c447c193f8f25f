"""OpenMP across forks that happen before the import, or that Python does not see."""

from tests.compat.scenarios import run_scenarios
from tests.support import needs_heap, run_script

PARALLEL = """
        import ctypes

        def parallel():
            import torch

            torch.set_num_threads(2)
            assert torch.ones(1 << 22).mul_(2).sum() == 1 << 23

        def in_fork_from_c(function):
            child = ctypes.PyDLL(None).fork()
            if child == 0:
                if sys.version_info < (3, 13):  # Later versions abort unless their hooks ran before.
                    ctypes.pythonapi.PyOS_AfterFork_Child()
                signal.alarm(60)
                function()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
"""


def test_a_child_that_imports_torchshare_can_fork_again():
    run_scenarios(f"""{PARALLEL}
        def imports_and_forks():
            import torchshare

            in_fork(int)
            in_fork_from_c(int)

        def outlives_its_parent():
            reader, writer = os.pipe()
            if os.fork() == 0:
                parent = os.getpid()
                if os.fork() == 0:
                    signal.alarm(60)
                    while os.getppid() == parent:
                        os.sched_yield()
                    imports_and_forks()
                    os.write(writer, b"done")
                os._exit(0)
            os.close(writer)
            assert os.read(reader, 4) == b"done"

        parallel()
        in_fork(imports_and_forks)
        outlives_its_parent()
    """)


@needs_heap
def test_a_worker_that_loads_torch_itself_has_the_cure_also_for_forks_from_c():
    run_scenarios(f"""{PARALLEL}
        def worker():
            import torchshare

            for fork in in_fork, in_fork_from_c:
                parallel()
                fork(parallel)

        in_fork(worker)
    """)


def test_without_the_extension_a_child_that_was_forked_from_c_can_fork_again():
    run_scenarios(f"""{PARALLEL}
        sys.modules["torchshare._native"] = None
        import torchshare

        parallel()
        in_fork(lambda: (parallel(), in_fork(parallel)))
        parallel()
        in_fork_from_c(lambda: in_fork(int))
    """)


def test_a_fork_waits_for_a_public_name_that_another_thread_is_importing():
    code = """
        import multiprocessing, sys, threading, time, torchshare

        class Slow:
            def find_spec(self, name, *_):
                if name == "torchshare._data.sequence":
                    importing.set()
                    time.sleep(0.3)

        importing = threading.Event()
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=lambda: torchshare.freeze).start()
        assert importing.wait(30)
        child = multiprocessing.get_context("fork").Process(target=lambda: print(torchshare.freeze([7])[0]))
        child.start()
        child.join()
    """
    assert run_script(code).stdout == "7\n"


@needs_heap
def test_starting_a_child_returns_what_the_c_library_has_kept():
    code = """
        import multiprocessing, psutil, torch, torchshare

        def private():
            memory = psutil.Process().memory_info()
            return memory.rss - memory.shared

        tensors = [torch.ones(1 << 14) for _ in range(1024)]
        tensors, before = tensors[::64], private()  # Those that are left lie between the free ones.
        child = multiprocessing.get_context("fork").Process(target=int)
        child.start(), child.join()
        print(before - private() > 32 << 20)
    """
    assert run_script(code).stdout == "True\n"
