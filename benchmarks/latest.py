"""The suite `latest`: handing new weights to readers through `Latest`, beside the usual way with a lock.

That way has a shared staging model, a lock, and a private model in each reader. It runs on stock torch.
"""

import copy
import importlib
import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from . import footprint, programs
from .cases import Case, Figures, Ratio, Settings, WrongResult
from .processes import FORK, import_torchshare, start
from .timing import time_of

READERS = 8
ACTORS, STEPS = 2, 64
PAGE_FLOATS = 1024


class Locked:
    def __init__(self, model: nn.Module) -> None:
        self._staged, self._newest = copy.deepcopy(model).share_memory(), FORK.Value("q", 0)
        self._own, self._version = None, -1

    def publish(self, model: nn.Module) -> None:
        with self._newest.get_lock():
            self._staged.load_state_dict(model.state_dict())
            self._newest.value += 1

    def get(self) -> Any:
        if self._version != self._newest.value:
            with self._newest.get_lock():
                self._own = self._own or copy.deepcopy(self._staged)
                self._own.load_state_dict(self._staged.state_dict())
                self._version = self._newest.value
        return self._own


def _latest(model: nn.Module) -> Any:
    return import_torchshare().Latest(model)


Way = Callable[[nn.Module], Any]


class _Rig:
    """A model of 1 MiB a layer, and readers that read each page of a version when they are told to."""

    def __init__(self, way: Way, layers: int, readers: int) -> None:
        self.model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(layers)))
        self.model_bytes = sum(weight.nbytes for weight in self.model.parameters())
        self.weights, self._version = way(self.model), 0
        pipes = [FORK.Pipe() for _ in range(readers)]
        self._pipes = [ours for ours, _ in pipes]
        self.pids = [os.getpid(), *(start(self._read, theirs).pid for _, theirs in pipes)]

    def _read(self, pipe: Any) -> None:
        def refresh() -> None:
            for layer in self.weights.get():
                layer.weight.detach().view(-1)[::PAGE_FLOATS].sum()

        while version := pipe.recv():
            refreshing, looking = time_of(refresh), time_of(lambda: [self.weights.get() for _ in range(1000)])
            if any(layer.weight[-1, -1] != version for layer in self.weights.get()):
                raise WrongResult("a reader has a stale or mixed version")
            pipe.send({"refresh_seconds": refreshing, "unchanged_seconds": looking / 1000})

    def publish(self) -> float:
        self._version += 1
        for layer in self.model:
            layer.weight.data[-1, -1] = self._version
        return time_of(lambda: self.weights.publish(self.model))

    def read(self) -> Figures:
        for pipe in self._pipes:
            pipe.send(self._version)
        first, *_ = (pipe.recv() for pipe in self._pipes)
        return first


def costs(way: Way, layers: int, versions: int) -> Figures:
    rig = _Rig(way, layers, readers=1)
    rounds = [{"publish_seconds": rig.publish(), **rig.read()} for _ in range(versions)][versions // 6 :]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def memory(way: Way, layers: int) -> Figures:
    """The most that the publisher and its readers hold beside the publisher's model, if they keep up."""
    if way is _latest:
        import_torchshare()
    around = footprint.forked_from()
    before = footprint.memory_of(around)
    rig, peak = _Rig(way, layers, READERS), 0
    for step in [rig.publish, rig.read] * 4:
        step()
        peak = max(peak, footprint.memory_of([*around, *rig.pids[1:]]))
    return {"held_bytes": peak - before - rig.model_bytes, "model_bytes": rig.model_bytes}


def growth(layers: int, versions: int) -> Figures:
    torchshare = import_torchshare()
    rig, sizes = _Rig(_latest, layers, READERS), []
    for version in range(1, versions + 1):
        rig.publish()
        rig.read()
        if version in (10, versions):
            heap = torchshare.stats()
            sizes.append(heap.used_bytes + heap.idle_bytes)
    return {"early_bytes": sizes[0], "late_bytes": sizes[-1]}


@torch.no_grad()
def _play(weights: Any, queue: Any, seed: int, rollouts: int, finished: Any) -> None:
    game = importlib.import_module("gymnasium").make("CartPole-v1")
    torch.manual_seed(seed)
    seen, _ = game.reset(seed=seed)
    for _ in range(rollouts):
        states, actions, falls = torch.empty(STEPS, 4), torch.empty(STEPS, 1).long(), torch.empty(STEPS)
        for step in range(STEPS):
            states[step] = torch.from_numpy(seen)
            actions[step] = torch.multinomial(weights.get()(states[step]).softmax(0), 1)
            seen, _, fell, cut_off, _ = game.step(actions[step].item())
            falls[step] = fell
            if fell or cut_off:
                seen, _ = game.reset()
        queue.put((states, actions, falls))
    finished.wait()  # On stock torch, a message needs its sender alive.


def cartpole(way: Way, rollouts: int) -> float:
    """Actors play with the newest policy, which the learner publishes after each rollout."""
    model = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2))
    optimizer, weights, finished = torch.optim.Adam(model.parameters(), 3e-4), way(model), FORK.Event()
    queue = FORK.Queue(ACTORS) if way is Locked else import_torchshare().Queue(ACTORS)
    actors = [start(_play, weights, queue, seed, rollouts, finished) for seed in range(ACTORS)]
    discounts, steps = (0.9 ** (torch.arange(STEPS) - torch.arange(STEPS)[:, None])).triu(), 0
    for _ in range(ACTORS * rollouts):
        states, actions, falls = queue.get()
        blame = discounts @ falls
        optimizer.zero_grad()
        (model(states).log_softmax(1).gather(1, actions)[:, 0] * (blame - blame.mean())).mean().backward()
        optimizer.step()
        weights.publish(model)
        steps += len(states)
    finished.set()
    for actor in actors:
        actor.join()
    return steps


def cases(settings: Settings) -> list[Case]:
    importlib.import_module("gymnasium")
    importlib.import_module("torch._dynamo")  # The first optimizer would import it, which takes a second.
    layers, versions, rollouts = (2, 6, 3) if settings.quick else (100, 36, 200)
    ways = {"lock": Locked, "torchshare": _latest}
    goals = {
        "publish": ("publishing", 1),
        "refresh": ("getting a new version and reading each page", 3),
        "unchanged": ("finding no new version", 2),
    }
    return [
        Case(
            "costs",
            "New weights of 100 MiB",
            {peer: partial(costs, way, layers, versions) for peer, way in ways.items()},
            [
                Ratio(f"gain in {title}", ["lock"], "torchshare", f"{step}_seconds", at_least=least)
                for step, (title, least) in goals.items()
            ],
        ),
        Case(
            "readers",
            "Eight readers of 100 MiB",
            {peer: partial(memory, way, layers) for peer, way in ways.items()},
            [
                Ratio("copies held with a lock", ["lock"], "lock", "held_bytes", "model_bytes"),
                Ratio(
                    "copies held with `Latest`",
                    ["torchshare"],
                    "torchshare",
                    "held_bytes",
                    "model_bytes",
                    at_most=3,
                ),
            ],
            once=True,
        ),
        Case(
            "versions",
            "1,000 versions of 10 MiB for eight readers",
            {"torchshare": partial(growth, *((1, 12) if settings.quick else (10, 1000)))},
            [
                Ratio(
                    "heap, over that after 10",
                    ["torchshare"],
                    "torchshare",
                    "late_bytes",
                    "early_bytes",
                    None,
                    1,
                )
            ],
            once=True,
        ),
        Case(
            "cartpole",
            "Actors and a learner on CartPole: a lock, then `Latest`",
            {
                "stock": partial(programs.measure, partial(cartpole, Locked, rollouts), False),
                "torchshare": partial(programs.measure, partial(cartpole, _latest, rollouts), True),
            },
            programs.RATIOS,
        ),
    ]
