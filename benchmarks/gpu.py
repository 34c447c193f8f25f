"""Sends CUDA tensors to another process, with stock torch and by torchshare's two routes.

    python -m benchmarks.gpu [--rounds 5] [--sends 40] [--megabytes 16]

It needs a GPU, or the stand-in of `make test-cuda-build`. On the stand-in it shows only what the host does.

"Send" is the CPU time of the thread that calls `Connection.send`, and "receive" that of the one in `recv`.
"Round trip" is the time from the send until the receiver has read one element and answered. Making the
payload, which for the native route includes moving it, is not timed. Each contender has two processes of its
own, so stock torch never meets torchshare, and the contenders take turns.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.multiprocessing
from torch import nn

STOCK, IPC, NATIVE = CONTENDERS = "stock torch", "torchshare, torch's IPC", "torchshare, native"
WARM_UP = 3
SPAWN = multiprocessing.get_context("spawn")


class Sample(NamedTuple):
    send_s: float
    receive_s: float
    round_trip_s: float


Rounds = list[Sample]  # the medians of each round


class Case(NamedTuple):
    make: Callable[[float, int], Any]  # takes the value of the payload's last element, and a size in MiB
    repeated: bool = False  # one payload, which the receiver keeps between sends


def tensor(value: float, megabytes: int) -> torch.Tensor:
    return torch.full((megabytes << 18,), value, device="cuda:0")


def model(value: float, _: int) -> nn.Module:
    layers = nn.Sequential(*(nn.Linear(64, 64, device="meta") for _ in range(250))).to_empty(device="cuda:0")
    nn.init.constant_(layers[-1].bias, value)
    return layers


CASES = {"first send": Case(tensor), "repeated send": Case(tensor, True), "500 parameters": Case(model)}


def last_element(payload: Any) -> float:
    return (payload[-1].bias if isinstance(payload, nn.Module) else payload)[-1].item()


def set_up(contender: str) -> Callable[[Any], Any]:
    """Return what the contender does to a payload before it is sent."""
    if contender == STOCK:
        assert "torchshare" not in sys.modules
        return lambda payload: payload
    share = importlib.import_module("torchshare.cuda").share
    return share if contender == NATIVE else lambda payload: payload


def finish_releases(contender: str) -> None:
    """Keep the release of one payload from being charged to the send of the next."""
    if contender == NATIVE:
        importlib.import_module("torchshare._cuda.driver").native().wait_for_releases()


def receive(contender: str, pipe: Connection) -> None:
    set_up(contender)
    kept = []
    while pipe.poll(None):
        start = time.thread_time()
        message = pipe.recv()
        receive_s = time.thread_time() - start
        if message is None:
            return
        payload, keep = message
        pipe.send((last_element(payload), receive_s))
        kept[:] = [payload] if keep else []
        del message, payload
        finish_releases(contender)
        pipe.send(None)


def send(contender: str, pipe: Connection, name: str, sends: int, megabytes: int) -> Sample:
    prepare, case = set_up(contender), CASES[name]
    samples = []
    payload, value = None, 0.0
    for number in range(WARM_UP + sends):
        if payload is None:
            value = float(number)
            payload = prepare(case.make(value, megabytes))
            torch.cuda.synchronize()
        start, cpu_start = time.perf_counter(), time.thread_time()
        pipe.send((payload, case.repeated))
        send_s = time.thread_time() - cpu_start
        answer, receive_s = pipe.recv()
        samples.append(Sample(send_s, receive_s, time.perf_counter() - start))
        if answer != value:
            raise RuntimeError(f"{name}: sent {value}, and {answer} arrived")
        pipe.recv()
        if not case.repeated:
            payload = None
            finish_releases(contender)
    pipe.send(None)
    return medians(samples[WARM_UP:])


def medians(samples: list[Sample]) -> Sample:
    return Sample(*map(statistics.median, zip(*samples, strict=True)))


def measure(rounds: int, sends: int, megabytes: int) -> dict[str, dict[str, Rounds]]:
    """Return the samples by case and by contender."""
    samples: dict[str, dict[str, Rounds]] = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        sides = {it: [stack.enter_context(ProcessPoolExecutor(1, SPAWN)) for _ in "sr"] for it in CONTENDERS}
        for name in [*CASES] * rounds:
            for contender, (sender, receiver) in sides.items():
                near, far = SPAWN.Pipe()
                with near, far:
                    received = receiver.submit(receive, contender, far)
                    sent = sender.submit(send, contender, near, name, sends, megabytes)
                    wait([sent, received], return_when=FIRST_EXCEPTION)
                # If one side has failed, the other has now found the pipe closed.
                sample = sent.result()
                received.result()
                samples[name][contender].append(sample)
                print(f"{contender}, {name}: {sample.round_trip_s * 1e6:,.0f} µs", flush=True)
    return samples


def cell(ours: tuple[float, ...], stock: tuple[float, ...]) -> str:
    ratios = [mine / theirs for mine, theirs in zip(ours, stock, strict=True)]
    against = f", {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{statistics.median(ours) * 1e6:,.0f} µs{against if ours != stock else ''}"


def report(samples: dict[str, dict[str, Rounds]]) -> None:
    print("\nMedians, with the time as a multiple of stock torch's and its range over the rounds.\n")
    print("| Case | Contender | Send | Receive | Round trip |\n|---|---|--:|--:|--:|")
    for name, by_contender in samples.items():
        for contender, rounds in by_contender.items():
            cells = map(cell, zip(*rounds, strict=True), zip(*by_contender[STOCK], strict=True))
            print(f"| {name} | {contender} | {' | '.join(cells)} |")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--sends", type=positive, default=40, help="for each case in each round")
    parser.add_argument("--megabytes", type=positive, default=16, help="the size of a single tensor")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU and a CUDA build of torch.")
    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}, CUDA {torch.version.cuda}\n")
    report(measure(options.rounds, options.sends, options.megabytes))


if __name__ == "__main__":
    main()
