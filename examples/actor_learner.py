"""Actors play CartPole, and a learner improves their policy by PPO. It needs `pip install gymnasium`.

    python examples/actor_learner.py

Weights go to the actors through a `Latest`, and rollouts come back through a `Queue`. Half-way, the learner
kills an actor to show that nothing waits for it, and starts another.
"""

import statistics
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import gymnasium
import torch
from torch import nn

import torchshare

ACTORS = 2
STEPS_PER_ROLLOUT = 256
ROLLOUTS_PER_UPDATE = 4
UPDATES = 30
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.9, 0.2


class Rollout(NamedTuple):
    states: torch.Tensor
    actions: torch.Tensor
    log_probs: torch.Tensor  # of the actions, under the version that chose them
    next_states: torch.Tensor
    fell: torch.Tensor
    ended: torch.Tensor  # The pole fell, or the episode reached its limit.


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs))


@torch.no_grad()
def act(policy: torchshare.Latest[nn.Module], rollouts: torchshare.Queue[Rollout], seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    game = gymnasium.make("CartPole-v1")
    state = torch.from_numpy(game.reset(seed=seed)[0])
    while True:
        steps = []
        for _ in range(STEPS_PER_ROLLOUT):
            chances = policy.get()(state).softmax(0)  # always one whole version, and the newest
            action = torch.multinomial(chances, 1)[0]
            seen, _, fell, cut_off, _ = game.step(action.item())
            next_state, flags = torch.from_numpy(seen), torch.tensor([fell, fell or cut_off])
            steps.append((state, action, chances[action].log(), next_state, *flags))
            state = torch.from_numpy(game.reset()[0]) if fell or cut_off else next_state
        rollouts.put(Rollout(*map(torch.stack, zip(*steps, strict=True))))


@torch.no_grad()
def advantages_of(rollout: Rollout, critic: nn.Module) -> torch.Tensor:
    """How much better each step turned out than the critic expected. Each step is rewarded with 1."""
    later = critic(rollout.next_states)[:, 0] * ~rollout.fell
    surprises = (1 - DISCOUNT) + DISCOUNT * later - critic(rollout.states)[:, 0]
    advantages, total = [], 0.0
    for surprise, ended in zip(surprises.flip(0).tolist(), rollout.ended.flip(0).tolist(), strict=True):
        total = surprise + (0 if ended else DISCOUNT * TRACE_DECAY * total)
        advantages.append(total)
    return torch.tensor(advantages[::-1])


def learn(
    model: nn.Module, critic: nn.Module, optimizer: torch.optim.Optimizer, batch: list[Rollout]
) -> None:
    advantages = torch.cat([advantages_of(rollout, critic) for rollout in batch])
    steps = Rollout(*map(torch.cat, zip(*batch, strict=True)))
    targets = advantages + critic(steps.states)[:, 0].detach()
    advantages = (advantages - advantages.mean()) / advantages.std()
    for _ in range(10):
        # The steps were played by older versions, so each is weighted by how likely it is now.
        log_probs = model(steps.states).log_softmax(1).gather(1, steps.actions[:, None])[:, 0]
        weights = (log_probs - steps.log_probs).exp()
        gain = torch.min(weights * advantages, weights.clamp(1 - CLIP, 1 + CLIP) * advantages)
        optimizer.zero_grad()
        ((critic(steps.states)[:, 0] - targets).square().mean() - gain.mean()).backward()
        optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*model.parameters(), *critic.parameters()], lr=0.005)
    policy, rollouts = torchshare.Latest(model), torchshare.Queue[Rollout](maxsize=ACTORS)

    def start_actor(seed: int) -> BaseProcess:
        actor = torchshare.get_context().Process(target=act, args=(policy, rollouts, seed), daemon=True)
        actor.start()
        return actor

    actors, falls = [start_actor(seed) for seed in range(ACTORS)], []
    for update in range(UPDATES):
        batch = [rollouts.get(timeout=60) for _ in range(ROLLOUTS_PER_UPDATE)]
        learn(model, critic, optimizer, batch)
        policy.publish(model)
        falls.append(sum(rollout.fell.sum().item() for rollout in batch))
        if update == UPDATES // 2:
            actors[0].kill()
        for place, actor in enumerate(actors):
            if not actor.is_alive():
                print("an actor has died, and another takes its place")
                actors[place] = start_actor(seed=ACTORS * (update + 1) + place)
    steps = STEPS_PER_ROLLOUT * ROLLOUTS_PER_UPDATE
    first, last = (steps / max(statistics.mean(counts), 1) for counts in (falls[:1], falls[-5:]))
    print(f"steps until the pole falls: {first:.0f} at first, {last:.0f} at last")


if __name__ == "__main__":
    main()
