"""The simulator is as strict as cuda.h, and torchshare's declarations match that header."""

import contextlib
import ctypes
import os
import shutil
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pytest

from tests.support import ROOT
from torchshare._commands.selftest.cuda import raw
from torchshare._commands.selftest.cuda.harness import Peer

from .simulation import SOURCES, compile_cpp, driver, held, in_child, simulated

STEP = 2 << 20
DESCRIPTOR = 1


def check_api(sources):
    return compile_cpp("-fsyntax-only", "-I", sources, SOURCES / "check_api.cpp")


def test_declarations_match_the_headers():
    result = check_api(ROOT / "torchshare" / "csrc")
    assert result.returncode == 0, result.stderr


def test_wrong_declarations_are_caught(tmp_path):
    api = shutil.copytree(ROOT / "torchshare" / "csrc" / "cuda", tmp_path / "cuda") / "api.h"
    text = api.read_text().replace('cuCtxPushCurrent, "_v2"', 'cuCtxPushCurrent, ""')
    api.write_text(text.replace('cuMemUnmap, "", (Address, std::size_t)', 'cuMemUnmap, "", (Address, int)'))
    failures = [line for line in check_api(tmp_path).stderr.splitlines() if "error:" in line]
    assert len(failures) == 2 and "cuCtxPushCurrent" in failures[0] and "cuMemUnmap" in failures[1]


def call(name, *arguments):
    raw.call(name, *(c_uint64(value) if isinstance(value, int) else value for value in arguments))


def create(size=STEP, handle_type=DESCRIPTOR):
    handle = c_uint64()
    call("cuMemCreate", byref(handle), size, (c_int * 8)(1, handle_type, 1, 0), 0)
    return handle.value


def reserve(size=STEP):
    address = c_uint64()
    call("cuMemAddressReserve", byref(address), size, 0, 0, 0)
    return address.value


def mapped(handle=None, size=STEP, reserved=None):
    address = reserve(reserved or size)
    call("cuMemMap", address, size, 0, create(size) if handle is None else handle, 0)
    return address


def grant(address, size=STEP):
    call("cuMemSetAccess", address, size, (c_int * 3)(1, 0, 3), 1)
    return address


def export(handle, flags=0):
    descriptor = c_int()
    call("cuMemExportToShareableHandle", byref(descriptor), handle, DESCRIPTOR, flags)
    return descriptor.value


def imported(descriptor):
    handle = c_uint64()
    call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), DESCRIPTOR)
    return handle.value


def unmap_under_pending_work():
    address = grant(mapped())
    raw.fill_later(0, address, 1, 1)
    call("cuMemUnmap", address, STEP)


def release_twice():
    handle = create()
    call("cuMemRelease", handle)
    call("cuMemRelease", handle)


BROKEN_RULES = [
    ("cuMemCreate", lambda: create(STEP + 4096)),
    ("cuMemAddressReserve", lambda: reserve(4096)),
    ("cuMemMap", lambda: call("cuMemMap", reserve(2 * STEP) + 4096, STEP, 0, create(), 0)),
    ("cuMemMap", lambda: call("cuMemMap", STEP, STEP, 0, create(), 0)),
    ("cuMemMap", lambda: call("cuMemMap", mapped(), STEP, 0, create(), 0)),
    ("cuMemcpyHtoD", lambda: call("cuMemcpyHtoD_v2", mapped(), b"x", c_size_t(1))),
    ("cuMemSetAccess", lambda: grant(mapped(reserved=2 * STEP), 2 * STEP)),
    ("cuMemUnmap", lambda: call("cuMemUnmap", mapped(size=2 * STEP), STEP)),
    ("cuMemUnmap", unmap_under_pending_work),
    ("cuMemAddressFree", lambda: call("cuMemAddressFree", reserve(2 * STEP), STEP)),
    ("cuMemAddressFree", lambda: call("cuMemAddressFree", mapped(), STEP)),
    ("cuMemExportToShareableHandle", lambda: export(create(), flags=1)),
    ("cuMemExportToShareableHandle", lambda: export(create(handle_type=0))),
    ("cuMemExportToShareableHandle", lambda: export(imported(export(create())))),
    ("cuMemRelease", release_twice),
]


@pytest.mark.parametrize(("name", "break_rule"), BROKEN_RULES)
@simulated
def test_a_broken_rule_fails_the_call(name, break_rule):
    with raw.context_of(0), pytest.raises(RuntimeError, match=name):
        break_rule()
    assert driver().simulatorMisuses().decode().startswith(name)
    driver().simulatorForget()


@simulated
def test_memory_lasts_while_anything_refers_to_it():
    with raw.context_of(0):
        handle = create()
        address, descriptor = grant(mapped(handle)), export(handle)
        ctypes.memmove(address, b"kept", 4)
        call("cuMemUnmap", address, STEP)
        call("cuMemRelease", handle)
        first, second = imported(descriptor), imported(descriptor)
        os.close(descriptor)
        call("cuMemRelease", first)
        address = grant(mapped(second))
        call("cuMemRelease", second)
    assert ctypes.string_at(address, 4) == b"kept"
    assert held() == {"mappings": 1, "reservations": 2}


@simulated
def test_calls_fail_before_init_and_after_a_fork():
    assert driver().cuDeviceGetCount(byref(c_int())) == 3
    assert driver().cuInit(0) == driver().cuDeviceGetCount(byref(c_int())) == 0
    with Peer("fork") as child:
        assert child.call(lambda _: (driver().cuInit(0), driver().cuDeviceGetCount(byref(c_int())))) == (3, 3)


def test_leaks_are_reported_at_exit(capfd):
    def leak():
        with raw.context_of(0):
            mapped()
        ctypes.CDLL(None).exit(0)

    with contextlib.suppress(AssertionError):  # In a fork, the exit handlers of other libraries may crash.
        in_child(leak)
    assert "leaked 1 handles, 1 mappings and 1 reservations" in capfd.readouterr().err
