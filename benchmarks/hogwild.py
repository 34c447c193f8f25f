"""Measure hogwild() beside one process, a hand-written Hogwild loop and DistributedDataParallel.

    python benchmarks/hogwild.py [--quick] [--workers N] [--out FOLDER] [--only PART]

Each trains the same sparse embedding model on the same number of batches, with one thread a process.
Times run from the call to its return, so they include starting the processes. The trainers take turns,
and each figure is the median of the rounds; DistributedDataParallel has one.

The part `watched` measures what watching a run costs. There hogwild() has a scheduler, a report at every
step and a monitor that pauses the workers each second, and the hand-written loop steps its own scheduler.
It also measures the scheduler's CPU time for each step with 1 to 8 workers, whose steps do nothing else.

A missed target is only reported.
"""

import argparse
import datetime
import json
import os
import platform
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import torchshare

WORDS, WIDTH, CLASSES, WORDS_PER_TEXT, BATCH = 50_000, 32, 10, 30, 64
LEARNING_RATE = 30.0
CHECKPOINTS = 12
DDP_RETRIES = 5
OURS, BY_HAND, ALONE = "torchshare.hogwild", "hand-written Hogwild", "one process"
WATCHED, SCHEDULED_BY_HAND = "torchshare.hogwild, watched", "hand-written Hogwild with a scheduler"
PARTS = ("training", "start", "watched")


class Data(NamedTuple):
    words: torch.Tensor
    labels: torch.Tensor


def make_data(*sizes: int) -> list[Data]:
    """Texts of words with Zipf-like frequencies. Each word votes for the classes, and the votes decide."""
    generator = torch.Generator().manual_seed(0)
    frequencies = 1 / (torch.arange(WORDS) + 50.0)
    votes = torch.randn(WORDS, CLASSES, generator=generator) * (frequencies / frequencies[0]).sqrt()[:, None]
    parts = []
    for size in sizes:
        words = torch.multinomial(frequencies, size * WORDS_PER_TEXT, True, generator=generator).view(
            size, -1
        )
        parts.append(Data(words, nn.functional.embedding_bag(words, votes).argmax(1)))
    return parts


def make_model() -> nn.Module:
    torch.manual_seed(0)
    table = nn.EmbeddingBag(WORDS, WIDTH, sparse=True)
    nn.init.normal_(table.weight, std=0.01)
    return nn.Sequential(table, nn.Linear(WIDTH, CLASSES, bias=False))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    table, head = model.parameters()
    groups = [{"params": [table]}, {"params": [head], "lr": LEARNING_RATE / 300}]
    return torch.optim.SGD(groups, lr=LEARNING_RATE)


class Task:
    """The batches to train on, and shared room for the weights at each checkpoint, to be scored later."""

    def __init__(self, steps: int, held_out: int) -> None:
        self.steps = steps
        self.train, self.held_out = make_data(min(steps, 4000) * BATCH, held_out)
        self.times = torch.zeros(CHECKPOINTS, dtype=torch.float64).share_memory_()
        self.weights = [torch.zeros(CHECKPOINTS, *p.shape).share_memory_() for p in make_model().parameters()]

    def loop(self, rank: int, count: int, model: nn.Module, optimizer: Any, after_step: Any = None) -> None:
        batches = list(zip(self.train.words.split(BATCH), self.train.labels.split(BATCH), strict=True))
        steps = self.steps // count
        marks = {steps * (index + 1) // CHECKPOINTS - 1: index for index in range(CHECKPOINTS)}
        for step in range(steps):
            words, labels = batches[(step * count + rank) % len(batches)]
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(words), labels)
            loss.backward()
            optimizer.step()
            if after_step:
                after_step(loss=loss)
            if rank == 0 and step in marks:
                self.times[marks[step]] = time.monotonic()
                for saved, parameter in zip(self.weights, model.parameters(), strict=True):
                    saved[marks[step]] = parameter.detach()

    def accuracy(self, checkpoint: int) -> float:
        table, head = (saved[checkpoint] for saved in self.weights)
        scores = nn.functional.embedding_bag(self.held_out.words, table) @ head.T
        return (scores.argmax(1) == self.held_out.labels).float().mean().item()


def alone(task: Task, model: nn.Module, _: int) -> None:
    task.loop(0, 1, model, make_optimizer(model))


def by_hand(task: Task, model: nn.Module, workers: int) -> None:
    model.share_memory()
    fork(lambda rank: task.loop(rank, workers, model, make_optimizer(model)), workers)


def with_hogwild(task: Task, model: nn.Module, workers: int) -> None:
    def train(worker: torchshare.Worker) -> None:
        task.loop(worker.rank, worker.count, worker.model, worker.optimizer, worker.report)

    torchshare.hogwild(
        train, model, optimizer=make_optimizer(model), workers=workers, threads=1, progress=False
    )


def scheduled_by_hand(task: Task, model: nn.Module, workers: int) -> None:
    def train(rank: int) -> None:
        optimizer = make_optimizer(model)
        scheduler = CosineAnnealingLR(optimizer, task.steps // workers)
        task.loop(rank, workers, model, optimizer, lambda loss: scheduler.step())

    model.share_memory()
    fork(train, workers)


def watched(task: Task, model: nn.Module, workers: int) -> None:
    def train(worker: torchshare.Worker) -> None:
        task.loop(worker.rank, worker.count, worker.model, worker.optimizer, worker.report)

    def watch(run: Any) -> None:
        with run.paused():
            log.append((run.count, scheduler.last_epoch, run.metrics))

    log: list[Any] = []
    optimizer = make_optimizer(model)
    scheduler = CosineAnnealingLR(optimizer, task.steps)
    options = {"optimizer": optimizer, "scheduler": scheduler, "monitor": watch, "monitor_every": 1.0}
    torchshare.hogwild(train, model, workers=workers, threads=1, progress=False, **options)
    assert log[-1][:2] == (task.steps // workers * workers,) * 2


def with_ddp(task: Task, model: nn.Module, workers: int) -> None:
    def train(rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            "gloo",
            f"file://{folder}/store",
            timeout=datetime.timedelta(seconds=30),
            rank=rank,
            world_size=workers,
        )
        optimizer = make_optimizer(model)
        for group in optimizer.param_groups:
            group["lr"] *= workers  # gradients are averaged, so a batch then counts as much as elsewhere
        task.loop(rank, workers, nn.parallel.DistributedDataParallel(model), optimizer)
        dist.barrier()
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        fork(train, workers)


def fork(train: Callable[[int], None], workers: int) -> None:
    mp.start_processes(train, nprocs=workers, start_method="fork")


TRAINERS = {ALONE: alone, BY_HAND: by_hand, OURS: with_hogwild, "DistributedDataParallel (gloo)": with_ddp}


class Trial(NamedTuple):
    seconds: float
    curve: list[tuple[float, float]]  # seconds, held-out accuracy


def run_once(trainer: Callable[..., None], task: Task, workers: int) -> Trial:
    model = make_model()
    began = time.monotonic()
    trainer(task, model, workers)
    seconds = time.monotonic() - began
    return Trial(
        seconds, [(at - began, task.accuracy(index)) for index, at in enumerate(task.times.tolist())]
    )


def run_until_whole(trainer: Callable[..., None], task: Task, workers: int) -> Trial:
    """Torch 2.13's DDP on gloo crashes now and then on sparse gradients, with or without torchshare."""
    for _ in range(DDP_RETRIES if trainer is with_ddp else 0):
        try:
            return run_once(trainer, task, workers)
        except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
            print(f"DistributedDataParallel failed, and runs again: {error}", file=sys.stderr)
    return run_once(trainer, task, workers)


def measure_training(trainers: dict[str, Any], task: Task, workers: int, rounds: int) -> dict[str, Any]:
    runs: dict[str, list[Trial]] = {name: [] for name in trainers}
    make_optimizer(make_model())  # the first one imports much of torch
    for turn in range(rounds):
        for name in reversed(trainers) if turn % 2 else trainers:
            if trainers[name] is not with_ddp or turn == 0:  # it takes longer than all the others' rounds
                runs[name].append(run_until_whole(trainers[name], task, workers))
    return {
        name: {
            "steps_per_second": task.steps / statistics.median(run.seconds for run in own),
            "accuracy": statistics.median(run.curve[-1][1] for run in own),
            "seconds": [run.seconds for run in own],
            "curve": sorted(own)[len(own) // 2].curve,
        }
        for name, own in runs.items()
    }


class IdleOptimizer(torch.optim.SGD):
    def step(self, closure: Any = None) -> None:
        pass


def scheduler_cost(workers: int, steps: int) -> float:
    """The microseconds of CPU time, in all processes together, that scheduler= adds to each step."""

    def train(worker: torchshare.Worker) -> None:
        for _ in range(steps // workers):
            worker.optimizer.step()

    def cpu_seconds() -> float:
        return sum(
            sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )

    def once(scheduled: bool) -> float:
        model = torch.zeros(1, requires_grad=True)
        optimizer = IdleOptimizer([model], lr=0.1)
        scheduler = CosineAnnealingLR(optimizer, steps) if scheduled else None
        began = cpu_seconds()
        torchshare.hogwild(
            train,
            model,
            optimizer=optimizer,
            scheduler=scheduler,
            workers=workers,
            threads=1,
            start_method="fork",
        )
        return cpu_seconds() - began

    return (once(True) - once(False)) / steps * 1e6


def clock(_: torchshare.Worker) -> float:
    return time.monotonic()


def measure_start(workers: int, calls: int) -> dict[str, float]:
    """Seconds from the call until the last worker is in its function, from the second call on."""
    model = torchshare.share(make_model())

    def once(method: str) -> float:
        began = time.monotonic()
        return max(torchshare.hogwild(clock, model, workers=workers, start_method=method)) - began

    for method in ("fork", "forkserver"):
        once(method)
    methods = ("fork", "forkserver", "spawn")
    return {method: statistics.median(once(method) for _ in range(calls)) for method in methods}


def rate_ratios(runs: dict[str, Any], ours: str, theirs: str) -> list[float]:
    """Our rate relative to theirs, in each round."""
    return [b / a for a, b in zip(runs[ours]["seconds"], runs[theirs]["seconds"], strict=True)]


def judge(results: dict[str, Any]) -> list[dict[str, Any]]:
    targets = []
    if training := results.get("training"):
        speed = training[OURS]["steps_per_second"] / training[BY_HAND]["steps_per_second"]
        points = 100 * (training[OURS]["accuracy"] - training[ALONE]["accuracy"])
        targets += [
            ("steps a second, relative to the hand-written loop", speed, 0.95),
            ("points of accuracy, relative to one process", points, -1),
        ]
    if start := results.get("start_seconds"):
        targets += [
            ("start under fork, times faster than spawn", start["spawn"] / start["fork"], 10),
            ("start under forkserver, times faster than spawn", start["spawn"] / start["forkserver"], 10),
        ]
    if "watched" in results:
        ratios = rate_ratios(results["watched"], WATCHED, SCHEDULED_BY_HAND)
        what = f"watched, relative to the hand-written loop (rounds: {min(ratios):.2f} to {max(ratios):.2f})"
        cost = {
            workers: statistics.median(each) for workers, each in results["scheduler_microseconds"].items()
        }
        targets += [
            (what, statistics.median(ratios), 0.9),
            ("the scheduler's cost with 2 workers, relative to that with 8", cost[2] / cost[8], 0.9),
        ]
    return [
        {"what": what, "value": value, "at_least": least, "met": value >= least}
        for what, value, least in targets
    ]


def show(results: dict[str, Any]) -> None:
    for part in ("training", "watched"):
        if runs := results.get(part):
            first, base = next(iter(runs.items()))
            print(f"\n| Trainer | Steps a second | Against {first} | Held-out accuracy |\n|---|--:|--:|--:|")
            for name, run in runs.items():
                rate = run["steps_per_second"]
                ratio = rate / base["steps_per_second"]
                print(f"| {name} | {rate:,.0f} | {ratio:.2f}x | {run['accuracy']:.1%} |")
    if costs := results.get("scheduler_microseconds"):
        print("\n| Workers | CPU time of the scheduler for each step | Range |\n|--:|--:|--:|")
        for workers, each in costs.items():
            print(f"| {workers} | {statistics.median(each):.1f} µs | {min(each):.1f} to {max(each):.1f} |")
    if start := results.get("start_seconds"):
        print("\n| Start method | Until all workers run |\n|---|--:|")
        for method, seconds in start.items():
            print(f"| {method} | {seconds * 1000:,.0f} ms |")
    print()
    for target in results["targets"]:
        verdict = "met" if target["met"] else "MISSED"
        print(f"{verdict}: {target['what']}: {target['value']:.2f} (at least {target['at_least']})")


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # here, since workers that are not forked import this file

    figure = Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "seconds", "ylabel": "held-out accuracy"})
    colours = ("#8b929b", "#e69f00", "#1467d2", "#009e73")
    for (name, run), colour in zip(results["training"].items(), colours, strict=True):
        axes.plot(*zip(*run["curve"], strict=True), ".-", color=colour, label=name)
    axes.set_title(f"A sparse embedding model, {results['workers']} workers", fontweight="bold")
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a smoke test, whose figures mean little")
    parser.add_argument("--workers", type=int, default=2, help="default: 2")
    parser.add_argument("--out", type=Path, default=Path("results"), help="default: results")
    parser.add_argument("--only", choices=PARTS, help="default: all parts")
    args = parser.parse_args()
    if args.workers < 1:
        parser.error("--workers must be 1 or more")
    args.out.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)
    task = Task(steps=1200, held_out=2000) if args.quick else Task(steps=12_000, held_out=40_000)
    parts, rounds = [args.only] if args.only else PARTS, 1 if args.quick else 5
    results: dict[str, Any] = {
        "machine": {"cpus": len(os.sched_getaffinity(0)), "platform": platform.platform()},
        "torch": torch.__version__,
        "workers": args.workers,
        "steps": task.steps,
        "baseline": task.held_out.labels.bincount().max().item() / len(task.held_out.labels),
    }
    if "training" in parts:
        results["training"] = measure_training(TRAINERS, task, args.workers, rounds)
    if "watched" in parts:
        trainers = {SCHEDULED_BY_HAND: scheduled_by_hand, WATCHED: watched}
        results["watched"] = measure_training(trainers, task, args.workers, 1 if args.quick else 7)
        results["scheduler_microseconds"] = {
            workers: [scheduler_cost(workers, task.steps) for _ in range(rounds)] for workers in (1, 2, 4, 8)
        }
    if "start" in parts:
        results["start_seconds"] = measure_start(args.workers, calls=rounds)
    results["targets"] = judge(results)
    (args.out / "hogwild.json").write_text(json.dumps(results, indent=1) + "\n")
    if "training" in parts:  # last, since matplotlib may start a thread, which rules out fork
        plot(results, args.out / "hogwild.png")
    show(results)


if __name__ == "__main__":
    main()
