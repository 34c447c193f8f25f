"""An actor plays with a shared policy, and a learner improves it from what arrives on a queue.

    python examples/actor_learner.py

The game: the actor sees four numbers, and is rewarded for pointing at the largest.
"""

from multiprocessing.synchronize import Event
from typing import NamedTuple

import torch
from torch import nn
from torch.distributions import Categorical

import torchshare

CHOICES = 4
ROLLOUTS = 300
GAMES_PER_ROLLOUT = 256


class Rollout(NamedTuple):
    observations: torch.Tensor
    actions: torch.Tensor
    log_probs: torch.Tensor
    rewards: torch.Tensor


@torch.no_grad()
def play(policy: nn.Module) -> Rollout:
    observations = torch.randn(GAMES_PER_ROLLOUT, CHOICES)
    choice = Categorical(logits=policy(observations))
    actions = choice.sample()
    rewards = (actions == observations.argmax(1)).float()
    return Rollout(observations, actions, choice.log_prob(actions), rewards)


def act(policy: nn.Module, queue: torchshare.Queue[Rollout], finished: Event) -> None:
    torch.set_num_threads(1)
    for _ in range(ROLLOUTS):
        queue.put(play(policy))  # the learner's updates are already in `policy`
    # Without a heap, torch's transport needs the sender alive until its tensors have been received.
    finished.wait()


def learn(policy: nn.Module, optimizer: torch.optim.Optimizer, rollout: Rollout) -> None:
    log_probs = Categorical(logits=policy(rollout.observations)).log_prob(rollout.actions)
    # The rollout was played a few updates ago, so its games are weighted by how likely they are under the
    # current policy.
    weights = (log_probs - rollout.log_probs).exp().clamp(max=2)
    optimizer.zero_grad()
    (-weights * (rollout.rewards - rollout.rewards.mean())).mean().backward()
    optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    policy = torchshare.share(nn.Linear(CHOICES, CHOICES))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.05)
    context = torchshare.get_context()
    queue, finished = torchshare.Queue[Rollout](maxsize=2), context.Event()
    actor = context.Process(target=act, args=(policy, queue, finished), daemon=True)
    actor.start()
    rewards = []
    for _ in range(ROLLOUTS):
        rollout = queue.get(timeout=60)
        learn(policy, optimizer, rollout)
        rewards.append(rollout.rewards.mean().item())
    finished.set()
    actor.join()
    print(f"the actor's reward: {rewards[0]:.2f} at first, {rewards[-1]:.2f} at last")


if __name__ == "__main__":
    main()
