"""Sends CUDA tensors to another process, with stock torch and by torchshare's two routes. It needs a GPU.

    python -m benchmarks.gpu [--rounds 5] [--sends 40] [--megabytes 16]

A send is timed from `Connection.send` until the receiver has read one element and answered. Making the
payload, which for the native route includes moving it, is timed apart. Each contender runs in processes of
its own, so stock torch never meets torchshare, and the contenders take turns.
"""

import argparse
import importlib
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import torch.multiprocessing

STOCK, IPC, NATIVE = CONTENDERS = "stock torch", "torchshare, torch's IPC", "torchshare, native"
WARM_UP = 3
SPAWN = multiprocessing.get_context("spawn")


class Sample(NamedTuple):
    make_s: float
    send_s: float


Samples = dict[str, dict[str, list[list[Sample]]]]  # by case, by contender and by round


class Case(NamedTuple):
    name: str
    make: Callable[[float], Any]  # a payload whose elements all have the given value
    repeated: bool = False  # one payload, which the receiver keeps between sends


def cases(megabytes: int) -> list[Case]:
    def tensor(value: float) -> torch.Tensor:
        return torch.full((megabytes << 18,), value, device="cuda:0")

    def model(value: float) -> torch.nn.Module:
        return torch.nn.ParameterList(torch.full((64, 64), value, device="cuda:0") for _ in range(500))

    return [Case("first send", tensor), Case("repeated send", tensor, True), Case("500 parameters", model)]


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
        importlib.import_module("torchshare.cuda._driver").native().wait_for_releases()


def receive(contender: str, pipe: Connection) -> None:
    set_up(contender)
    kept = []
    while message := pipe.recv():
        payload, keep = message
        value = payload[-1].flatten()[0].item()
        kept[:] = [payload] if keep else []
        pipe.send(value)
        del message, payload
        finish_releases(contender)
        pipe.send(None)


def time_case(case: Case, contender: str, pipe: Connection, sends: int) -> list[Sample]:
    prepare = set_up(contender)
    samples = []
    payload, value = None, 0.0
    for number in range(WARM_UP + sends):
        start = time.perf_counter()
        if payload is None:
            value = float(number)
            payload = prepare(case.make(value))
            torch.cuda.synchronize()
        made = time.perf_counter()
        pipe.send((payload, case.repeated))
        answer = pipe.recv()
        samples.append(Sample(made - start, time.perf_counter() - made))
        if answer != value:
            raise RuntimeError(f"{case.name}: sent {value}, and {answer} arrived")
        pipe.recv()
        if not case.repeated:
            payload = None
            finish_releases(contender)
    return samples[WARM_UP:]


def measure(contender: str, sends: int, megabytes: int) -> dict[str, list[Sample]]:
    set_up(contender)
    pipe, theirs = SPAWN.Pipe()
    receiver = SPAWN.Process(target=receive, args=(contender, theirs), daemon=True)
    receiver.start()
    theirs.close()
    samples = {case.name: time_case(case, contender, pipe, sends) for case in cases(megabytes)}
    pipe.send(None)
    receiver.join()
    return samples


def median_send(rounds: list[list[Sample]]) -> float:
    return statistics.median(sample.send_s for taken in rounds for sample in taken)


def report(samples: Samples) -> None:
    print("\n| Case | Contender | Send (µs, median) | Speed against stock (range) | Making it (µs) |")
    print("|---|---|--:|--:|--:|")
    for case, by_contender in samples.items():
        stock = by_contender[STOCK]
        for contender, rounds in by_contender.items():
            send = median_send(rounds)
            make = statistics.median(sample.make_s for taken in rounds for sample in taken)
            ratios = [
                median_send([theirs]) / median_send([ours])
                for theirs, ours in zip(stock, rounds, strict=True)
            ]
            speed = f"{median_send(stock) / send:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {case} | {contender} | {send * 1e6:,.0f} | {speed} | {make * 1e6:,.0f} |")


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
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for contender in CONTENDERS * options.rounds:
        with ProcessPoolExecutor(1, SPAWN) as sender:
            measured = sender.submit(measure, contender, options.sends, options.megabytes).result()
        for case, taken in measured.items():
            samples[case][contender].append(taken)
            print(f"{contender}, {case}: {median_send([taken]) * 1e6:,.0f} µs", flush=True)
    report(samples)


if __name__ == "__main__":
    main()
