"""The suite `hogwild`: `hogwild()` beside one process, a hand-written loop and DistributedDataParallel.

Each trains the same sparse embedding model. A time runs from the call to its return, so it includes starting
the workers. Only the trials of `hogwild()` import torchshare.
"""

import datetime
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from .cases import Case, Figures, Ratio, Settings, WrongResult
from .processes import import_torchshare

WORDS, WIDTH, CLASSES, WORDS_PER_TEXT, BATCH = 50_000, 32, 10, 30, 64
LEARNING_RATE = 30.0
WORKERS = 2
DDP_SHARE = 20  # DistributedDataParallel is so much slower that it takes only one in this many steps.
DDP_RETRIES = 5

ALONE, BY_HAND, OURS = "One process", "Hand-written Hogwild", "`hogwild`"
SCHEDULED_BY_HAND, WATCHED = "Hand-written, with a scheduler", "`hogwild`, watched"


class Texts(NamedTuple):
    words: torch.Tensor
    labels: torch.Tensor


def make_texts(*counts: int) -> list[Texts]:
    """Texts of words with Zipf-like frequencies. Each word votes for the classes, and the votes decide."""
    generator = torch.Generator().manual_seed(0)
    frequencies = 1 / (torch.arange(WORDS) + 50.0)
    votes = torch.randn(WORDS, CLASSES, generator=generator) * (frequencies / frequencies[0]).sqrt()[:, None]
    words = torch.multinomial(frequencies, sum(counts) * WORDS_PER_TEXT, True, generator=generator)
    parts = words.view(-1, WORDS_PER_TEXT).split(counts)
    return [Texts(part, nn.functional.embedding_bag(part, votes).argmax(1)) for part in parts]


def make_model() -> nn.Module:
    torch.manual_seed(0)
    table = nn.EmbeddingBag(WORDS, WIDTH, sparse=True)
    nn.init.normal_(table.weight, std=0.01)
    return nn.Sequential(table, nn.Linear(WIDTH, CLASSES, bias=False))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    table, head = model.parameters()
    groups = [{"params": [table]}, {"params": [head], "lr": LEARNING_RATE / 300}]
    return torch.optim.SGD(groups, lr=LEARNING_RATE)


class Task(NamedTuple):
    steps: int  # of all workers together
    train: Texts
    held_out: Texts

    def loop(self, rank: int, count: int, model: nn.Module, optimizer: Any, after_step: Any = None) -> None:
        batches = list(zip(self.train.words.split(BATCH), self.train.labels.split(BATCH), strict=True))
        for step in range(rank, self.steps, count):
            words, labels = batches[step % len(batches)]
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(words), labels)
            loss.backward()
            optimizer.step()
            if after_step:
                after_step(loss=loss)

    def work(self, worker: Any) -> None:
        self.loop(worker.rank, worker.count, worker.model, worker.optimizer, worker.report)


def _fork(train: Callable[[int], None]) -> None:
    mp.start_processes(train, nprocs=WORKERS, start_method="fork")


def alone(task: Task, model: nn.Module) -> None:
    task.loop(0, 1, model, make_optimizer(model))


def by_hand(task: Task, model: nn.Module) -> None:
    model.share_memory()
    _fork(lambda rank: task.loop(rank, WORKERS, model, make_optimizer(model)))


def scheduled_by_hand(task: Task, model: nn.Module) -> None:
    def train(rank: int) -> None:
        optimizer = make_optimizer(model)
        scheduler = CosineAnnealingLR(optimizer, task.steps // WORKERS)
        task.loop(rank, WORKERS, model, optimizer, lambda loss: scheduler.step())

    model.share_memory()
    _fork(train)


def _hogwild(train: Callable[[Any], Any], model: Any, workers: int = WORKERS, **options: Any) -> list[Any]:
    options = {"threads": 1, "progress": False, "start_method": "fork", **options}
    return import_torchshare().hogwild(train, model, workers=workers, **options)


def with_hogwild(task: Task, model: nn.Module) -> None:
    _hogwild(task.work, model, optimizer=make_optimizer(model))


def watched(task: Task, model: nn.Module) -> None:
    """The run has a scheduler, a report at every step, and a monitor that pauses the workers each second."""

    def watch(run: Any) -> None:
        with run.paused():
            log.append((run.count, scheduler.last_epoch, run.metrics))

    log: list[Any] = []
    optimizer = make_optimizer(model)
    scheduler = CosineAnnealingLR(optimizer, task.steps)
    _hogwild(task.work, model, optimizer=optimizer, scheduler=scheduler, monitor=watch, monitor_every=1.0)
    if log[-1][:2] != (task.steps, task.steps):
        raise WrongResult(f"after {task.steps} steps, the monitor and the scheduler stand at {log[-1][:2]}")


def with_ddp(task: Task, model: nn.Module) -> None:
    def train(rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        time_out = datetime.timedelta(seconds=30)
        dist.init_process_group("gloo", f"file://{folder}/store", time_out, world_size=WORKERS, rank=rank)
        task.loop(rank, WORKERS, nn.parallel.DistributedDataParallel(model), make_optimizer(model))
        dist.barrier()
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        _fork(train)


def _speed(trainer: Callable[[Task, nn.Module], None], task: Task, model: nn.Module) -> Figures:
    began = time.perf_counter()
    trainer(task, model)
    return {"seconds": (time.perf_counter() - began) / task.steps}


def train_and_score(trainer: Callable[[Task, nn.Module], None], task: Task) -> Figures:
    """The time for each step, and the accuracy on held-out texts."""
    if trainer in (with_hogwild, watched):
        import_torchshare().hogwild  # noqa: B018  This loads the code before the timing starts.
    figures = _speed(trainer, task, model := make_model())
    correct = model(task.held_out.words).argmax(1) == task.held_out.labels
    return figures | {"accuracy_share": correct.float().mean().item()}


def ddp_speed(task: Task) -> Figures:
    """Torch 2.13's DDP on gloo crashes now and then on sparse gradients, so a crashed run is repeated."""
    run = partial(_speed, with_ddp, task._replace(steps=task.steps // DDP_SHARE), make_model())
    for _ in range(DDP_RETRIES):
        try:
            return run()
        except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
            print(f"DistributedDataParallel failed, and runs again: {error}", file=sys.stderr)
    return run()


class IdleOptimizer(torch.optim.SGD):
    def step(self, closure: Any = None) -> None:
        pass


def scheduler_cost(workers: int, steps: int) -> Figures:
    """The CPU time that `scheduler=` adds to each step of a worker."""

    def train(worker: Any) -> float:
        began = time.process_time()
        for _ in range(steps // workers):
            worker.optimizer.step()
        return time.process_time() - began

    def cost(scheduled: bool) -> float:
        model = torch.zeros(1, requires_grad=True)
        optimizer = IdleOptimizer([model], lr=0.1)
        scheduler = CosineAnnealingLR(optimizer, steps) if scheduled else None
        return sum(_hogwild(train, model, workers, optimizer=optimizer, scheduler=scheduler))

    return {"seconds": (cost(scheduled=True) - cost(scheduled=False)) / steps}


def clock(_: object) -> float:
    return time.monotonic()


def start_time(method: str, seconds: float) -> Figures:
    """The time from a call of `hogwild` until the last worker is in its function, from the second call on."""
    model = import_torchshare().share(make_model())

    def once(start_method: str) -> float:
        began = time.monotonic()
        return max(_hogwild(clock, model, start_method=start_method)) - began

    once("fork" if method == "spawn" else method)  # Spawn keeps nothing from one call to the next.
    times, end = [], time.monotonic() + seconds
    while not times or time.monotonic() < end:
        times.append(once(method))
    return {"seconds": statistics.median(times)}


def cases(settings: Settings) -> list[Case]:
    steps, held_out = (400, 2000) if settings.quick else (3200, 20_000)
    task = Task(steps, *make_texts(steps * BATCH, held_out))
    make_optimizer(make_model())  # The first optimizer imports much of torch.
    trainers = {
        ALONE: alone,
        BY_HAND: by_hand,
        OURS: with_hogwild,
        SCHEDULED_BY_HAND: scheduled_by_hand,
        WATCHED: watched,
    }
    trials = {name: partial(train_and_score, trainer, task) for name, trainer in trainers.items()}
    methods = ("fork", "forkserver", "spawn")
    return [
        Case(
            "training",
            "Training",
            trials | {"`DistributedDataParallel` on gloo": partial(ddp_speed, task)},
            [
                Ratio("speed against one process", [ALONE], OURS),
                Ratio("speed against the hand-written loop", [BY_HAND], OURS, at_least=0.95),
                Ratio(
                    "speed when watched, against the loop with a scheduler",
                    [SCHEDULED_BY_HAND],
                    WATCHED,
                    at_least=0.9,
                ),
                Ratio("accuracy against one process", [OURS], ALONE, "accuracy_share", at_least=0.99),
            ],
        ),
        Case(
            "scheduler",
            "`scheduler=`",
            {f"{workers} workers": partial(scheduler_cost, workers, 10 * steps) for workers in (2, 8)},
            [
                Ratio(
                    "CPU time for a step with 8 workers, over that with 2",
                    ["8 workers"],
                    "2 workers",
                    at_most=1.1,
                )
            ],
        ),
        Case(
            "start",
            "Starting the workers",
            {method: partial(start_time, method, settings.seconds) for method in methods},
            once=True,  # It is slow, because spawn and the fork server import torch.
        ),
    ]
