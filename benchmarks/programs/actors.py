"""Two actors play a toy game with a shared policy, and send rollouts of 8 steps to a learner."""

from typing import Any

import torch
import torch.multiprocessing as mp
from torch import nn

ACTORS, STEPS, BATCH, OBSERVATION, ACTIONS = 2, 8, 10, 32, 4


@torch.no_grad()
def act(rank: int, policy: nn.Module, rollouts: int, queue: Any, finished: Any) -> None:
    torch.manual_seed(rank)
    for _ in range(rollouts):
        steps = []
        for _ in range(STEPS):
            observation = torch.randn(OBSERVATION)
            logits = policy(observation)
            action = torch.multinomial(logits.softmax(0), 1)[0]
            steps.append((observation, logits, action, observation[action]))
        columns = map(torch.stack, zip(*steps, strict=True))
        queue.put(dict(zip(("observations", "logits", "actions", "rewards"), columns, strict=True)))
    finished.wait()  # On stock torch, a message needs its sender alive.


def learn(policy: nn.Module, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor]) -> None:
    def chance(logits: torch.Tensor) -> torch.Tensor:
        return logits.softmax(1).gather(1, batch["actions"].unsqueeze(1)).squeeze(1)

    optimizer.zero_grad()
    weights = chance(policy(batch["observations"])) / chance(batch["logits"])
    (-weights * batch["rewards"]).mean().backward()
    optimizer.step()


def main(rollouts: int) -> float:
    policy = nn.Sequential(nn.Linear(OBSERVATION, 64), nn.Tanh(), nn.Linear(64, ACTIONS)).share_memory()
    optimizer, total = torch.optim.SGD(policy.parameters(), lr=0.01), 0.0
    queue, finished = mp.Queue(2 * BATCH), mp.Event()
    actors = [mp.Process(target=act, args=(i, policy, rollouts, queue, finished)) for i in range(ACTORS)]
    for actor in actors:
        actor.start()
    for _ in range(ACTORS * rollouts // BATCH):
        received = [queue.get() for _ in range(BATCH)]
        batch = {name: torch.cat([rollout[name] for rollout in received]) for name in received[0]}
        learn(policy, optimizer, batch)
        total += batch["observations"].abs().sum().item()  # The actions depend on timing, but these do not.
    finished.set()
    for actor in actors:
        actor.join()
    return total
