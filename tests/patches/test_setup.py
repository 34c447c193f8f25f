"""Importing, installing, options, and the fallback."""

import sys

import pytest

import torchshare
from tests.support import Peer, in_namespace, needs_heap, run_command, run_script
from torchshare import _config


@pytest.mark.slow
@pytest.mark.parametrize("first", ["torchshare", "torch.multiprocessing"])
def test_any_order_of_imports_and_twice(first):
    run_script(f"""
        import {first}
        import importlib, torch, torch.multiprocessing as mp, torchshare
        from concurrent.futures import ProcessPoolExecutor

        put = type(mp.Queue()).put
        importlib.reload(torchshare)
        torchshare.install()
        assert type(mp.Queue()).put is put
        with ProcessPoolExecutor(1, mp.get_context("fork")) as executor:
            assert executor.submit(torch.resolve_conj, torch.tensor(1j).conj()).result().item() == -1j
    """)


def test_the_import_loads_all_that_an_ordinary_send_needs_and_little_else():
    run_script("""
        import sys, torch
        before = set(sys.modules)
        import torchshare
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        assert added - sys.stdlib_module_names <= {"torchshare"}, added
        late = "_training", "_data", "_commands", "_diagnose.walk", "_pickling.by_value"
        assert [name for name in late if f"torchshare.{name}" in sys.modules] == []

        import multiprocessing.synchronize, numpy
        queue, model, matrix = multiprocessing.Queue(), torch.nn.Linear(2, 2), torch.eye(2).to_sparse()
        loaded = set(sys.modules)
        for item in model, matrix, numpy.ones(100_000), {"step": 1}:
            queue.put(item), queue.get(timeout=60)
        assert {name for name in set(sys.modules) - loaded if name.startswith("torchshare")} == set()
    """)


def test_uninstall_restores_everything():
    run_script("""
        import concurrent.futures.process, multiprocessing.pool, multiprocessing.popen_fork
        import sys, torch, torch.multiprocessing.queue, tqdm
        from multiprocessing.reduction import ForkingPickler

        def snapshot():
            prefixes = "multiprocessing", "concurrent", "tqdm", "torch.multi", "torch.utils.data", "torch.nn"
            modules = [module for name, module in sys.modules.items() if name.startswith(prefixes)]
            classes = [c for m in [torch, *modules] for c in vars(m).values() if isinstance(c, type)]
            tables = [*map(vars, modules + classes), ForkingPickler._extra_reducers.copy()]
            for cls in [cls for cls in tables[-1] if cls.__module__.startswith("torchshare")]:
                del tables[-1][cls]  # What torchshare has made can still be sent afterwards.
            tables.append(torch.utils.data._utils.collate.default_collate_fn_map)
            code = lambda value: callable(value) or isinstance(value, classmethod)
            return [{k: id(v) for k, v in table.items() if code(v)} for table in tables], [*sys.meta_path]

        stock = snapshot()
        import torchshare
        assert snapshot() != stock
        torchshare.uninstall()
        torchshare.uninstall()
        assert snapshot() == stock
        assert torch.ones(1).share_memory_().is_shared() and torchshare.stats().blocks == 0
    """)


@pytest.mark.slow
@needs_heap
@pytest.mark.parametrize("arrives", ["before", "after"])
def test_blocks_stay_shared_after_uninstall(arrives):
    run_script(f"""
        import pickle, torch, torch.multiprocessing as mp, torchshare
        from multiprocessing.reduction import ForkingPickler

        data, second = ForkingPickler.dumps(torch.ones(3)), ForkingPickler.dumps(torch.ones(3))
        tensor = pickle.loads(data) if {arrives == "before"} else None
        torchshare.uninstall()
        tensor = pickle.loads(data)
        address = tensor.data_ptr()
        assert tensor.is_shared() and tensor.share_memory_().data_ptr() == address
        with mp.get_context("fork").Pool(1) as pool:
            pool.apply(torch.Tensor.neg_, (tensor,))
        assert tensor.data_ptr() == address and tensor.tolist() == [-1] * 3
        spare = pickle.loads(second)
        torch.ops.inductor.resize_storage_bytes_(spare, 0)
        assert spare.untyped_storage().nbytes() == 0
        torchshare.install()
        before = torchshare.stats().blocks
        other = torch.ones(3).share_memory_()
        assert torchshare.stats().blocks == before + 1
    """)


def options():
    return _config.options.strict, _config.options.max_idle_bytes


def test_options_reach_children(method, configure):
    Peer(method).close()  # a fork server may be older than the options
    configure(strict=True, max_idle_bytes="1.5 MiB")
    with Peer(method) as child:
        assert child.call(options) == (True, 3 << 19)


@pytest.mark.parametrize(
    "bad", [{"max_bytes": -1}, {"max_bytes": "lots"}, {"hooks": 2}, {"transport": "tcp"}]
)
def test_a_bad_option_is_named_and_changes_nothing(bad):
    before = options()
    with pytest.raises(torchshare.TorchShareError, match=f"{next(iter(bad))}=.* is not valid: give"):
        torchshare.configure(max_idle_bytes=1, **bad)
    assert options() == before


def doctor(prefix=(), **env):
    return run_command([*prefix, sys.executable, "-m", "torchshare", "doctor"], env=env, check=False)


@needs_heap
def test_doctor_shows_the_heap_and_the_variables():
    lines = doctor(TORCHSHARE_MAX_BYTES="1GiB").stdout.splitlines()
    assert lines[0] == "transport: heap" and "max_bytes: 1,024.0 MiB" in lines


def test_doctor_says_why_there_is_no_heap():
    assert doctor(TORCHSHARE_TRANSPORT="torch").stdout.startswith(
        "transport: torch\nwhy: TORCHSHARE_TRANSPORT=torch"
    )


def test_a_bad_variable_is_named():
    result = doctor(TORCHSHARE_MAX_IDLE_BYTES="plenty")
    assert result.returncode != 0 and "TORCHSHARE_MAX_IDLE_BYTES='plenty' is not valid" in result.stderr


@pytest.mark.slow
@needs_heap
@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        ("sys.modules['torchshare._native'] = None", "extension is missing"),
        ("torch.UntypedStorage._swap_data_ptr_ = lambda self, other: None", "cannot move a storage"),
    ],
)
def test_the_fallback_keeps_the_features(sabotage, reason):
    result = run_script(f"""
        import sys, torch, torch.multiprocessing as mp
        {sabotage}
        import torchshare._commands.doctor

        print(torchshare._commands.doctor.report())
        weight = torch.nn.Parameter(torch.eye(2).to_sparse())
        weight.register_hook(lambda gradient: gradient * 3)
        queue = mp.Queue()
        try:
            queue.put([{{"loss": weight * 2}}])
        except RuntimeError as error:
            print(error)
        queue.put(weight)
        arrived = queue.get(timeout=60)
        arrived.sum().backward()
        assert weight.is_shared() and arrived.grad.to_dense().trace() == 6
    """)
    assert (
        "transport: torch" in result.stdout and reason in result.stdout and "detach() first" in result.stdout
    )


def test_tensors_go_by_value_to_another_host():
    """The other host is a second address, in a network namespace that has nothing but loopback."""
    source = """
        import fcntl, socket, struct, torch, torchshare
        from multiprocessing.connection import Connection

        with socket.socket() as control:
            fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: up
            for n in (1, 2):  # SIOCSIFADDR
                address = socket.inet_aton(f"192.0.2.{n}")
                request = struct.pack("16sH2x4s16x", b"lo:%d" % n, socket.AF_INET, address)
                fcntl.ioctl(control, 0x8916, request)
        server = socket.create_server(("192.0.2.1", 0))
        client = socket.create_connection(server.getsockname(), source_address=("192.0.2.2", 0))
        near = Connection(client.detach())
        far = Connection(server.accept()[0].detach())

        base, matrix = torch.arange(6.0), torch.nn.Parameter(torch.eye(2).to_sparse_csr())
        near.send([base, base[2:], matrix])
        whole, part, parameter = far.recv()
        part.neg_()
        assert whole.tolist() == [0, 1, -2, -3, -4, -5] and base.tolist() == [0, 1, 2, 3, 4, 5]
        assert torch.equal(parameter.to_dense(), torch.eye(2)) and parameter.requires_grad
        assert not base.is_shared() and torchshare.stats().blocks == 0
    """
    run_script(source, prefix=in_namespace("--net"))


@pytest.mark.slow
def test_a_backlog_on_torchs_transport_spends_no_descriptors():
    source = """
        import concurrent.futures, multiprocessing, resource, torch, torchshare

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        fork = multiprocessing.get_context("fork")
        with concurrent.futures.ProcessPoolExecutor(1, fork) as executor:
            futures = [executor.submit(int, torch.tensor(number)) for number in range(1200)]
            assert [future.result(60) for future in futures] == list(range(1200))
        queue = fork.Queue()
        for number in range(1200):
            queue.put((torch.tensor(number), bytes(1000)))
        assert [queue.get(timeout=60)[0].item() for _ in range(1200)] == list(range(1200))
    """
    run_script(source, env={"TORCHSHARE_TRANSPORT": "torch"})
