"""Remedies that need programs which import torchshare for themselves. Each program is a fork of this one."""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import pickletools
import resource
import sys
import warnings
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest
import torch

FORK = multiprocessing.get_context("fork")


def import_torchshare():
    import torchshare

    return torchshare


def in_new_program(function, *args):
    process = FORK.Process(target=function, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0, function.__name__


@contextlib.contextmanager
def message_of_another_program(make=lambda: torch.ones(2)):
    """The bytes of a message whose sender lives until the block ends."""

    def send():
        import_torchshare()
        theirs.send_bytes(ForkingPickler.dumps(make()))
        theirs.recv_bytes()

    ours, theirs = FORK.Pipe()
    sender = FORK.Process(target=send, daemon=True)
    sender.start()
    theirs.close()
    yield ours.recv_bytes()
    ours.send_bytes(b"")
    sender.join()


def receive(message):
    import_torchshare()
    assert pickle.loads(message).tolist() == [1, 1]


def fail_to_receive(message, text):
    with pytest.raises(import_torchshare().TorchShareError, match=text):
        pickle.loads(message)


def the_sender_stays_alive_or_sends_an_array():
    with message_of_another_program() as message:
        in_new_program(receive, message)
    in_new_program(fail_to_receive, message, "cannot be reached")
    with message_of_another_program(lambda: torch.ones(2).numpy()) as message:
        pass
    in_new_program(receive, message)


def the_receiver_gets_the_extension():
    def without_extension():
        sys.modules["torchshare._native"] = None
        warnings.simplefilter("ignore")
        fail_to_receive(message, "which this process cannot read")
        assert import_torchshare().stats().transport == "torch"

    with message_of_another_program() as message:
        in_new_program(without_extension)
        in_new_program(receive, message)


def both_get_the_same_version():
    def with_other_version():
        ticket = max((a for _, a, _ in pickletools.genops(message) if isinstance(a, bytes)), key=len)
        newer = bytes([ticket[0] + 1]) + ticket[1:]  # a ticket begins with its version
        fail_to_receive(message.replace(ticket, newer), "Install the same version")

    with message_of_another_program() as message:
        in_new_program(with_other_version)
        in_new_program(receive, message)


@contextlib.contextmanager
def refused_under(kind, limit, text):
    usual = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, usual[1]))
    try:
        with pytest.raises(import_torchshare().TorchShareError, match=text):
            yield
    finally:
        resource.setrlimit(kind, usual)


def the_limit_of_descriptors_is_raised():
    with message_of_another_program() as message:
        import_torchshare()
        importlib.import_module("torchshare._system.handover")  # no module can be imported under the limit
        with refused_under(resource.RLIMIT_NOFILE, 0, "ulimit -n"):
            pickle.loads(message)
        receive(message)


def share_under(kind, limit, text):
    import_torchshare()
    large = torch.zeros(25 << 20)
    with refused_under(kind, limit(), text):
        large.share_memory_()
    assert large.share_memory_().is_shared()


def the_limit_of_address_space_is_raised():
    share_under(resource.RLIMIT_AS, lambda: psutil.Process().memory_info().vms + (50 << 20), "ulimit -v")


def the_limit_of_file_size_is_raised():
    share_under(resource.RLIMIT_FSIZE, lambda: 50 << 20, "ulimit -f")


def the_import_comes_after_closing_descriptors():
    def too_early():
        torchshare = import_torchshare()
        os.closerange(3, 256)
        with pytest.raises(torchshare.TorchShareError, match="has closed descriptor"):
            torch.ones(1 << 20).share_memory_()

    in_new_program(too_early)
    os.closerange(3, 256)
    import_torchshare()
    assert torch.ones(1 << 20).share_memory_().is_shared()


def the_variable_that_chose_torchs_transport_is_unset():
    def expect(transport):
        assert import_torchshare().stats().transport == transport

    os.environ["TORCHSHARE_TRANSPORT"] = "torch"
    in_new_program(expect, "torch")
    del os.environ["TORCHSHARE_TRANSPORT"]
    in_new_program(expect, "heap")


def the_version_of_torch_is_one_that_has_the_private_names():
    def report():
        return importlib.import_module("torchshare._commands.doctor").report()

    def on_an_untested_version():
        del torch._C._construct_storage_from_data_pointer
        assert "feature 'native CUDA memory' is off" in report()

    in_new_program(on_an_untested_version)
    assert "feature 'native CUDA memory' is off" not in report()


if __name__ == "__main__":
    torch.set_num_threads(1)
    assert "torchshare" not in sys.modules
    for remedy in [value for name, value in globals().items() if name.startswith(("the_", "both_"))]:
        in_new_program(remedy)
        print("followed:", remedy.__name__, flush=True)
