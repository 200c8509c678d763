"""Trains a recurrent policy on rollouts that cross episodes, then deploys it as a stream.

An episode shows a cue in its first step, and ends at random. Every step pays 1 for the action that
matches the cue, so the policy must remember it.
"""

import numpy as np
import torch
from torch import nn

import recurra
import recurra.torch

CUES, HIDDEN, ENVIRONMENTS, STEPS, UPDATES = 3, 32, 16, 32, 80


class Environments:
    """`start` is true where `observation` is the first of an episode."""

    def __init__(self, seed):
        self.random, self.cue = np.random.default_rng(seed), 0
        self._advance(np.ones(ENVIRONMENTS, bool))

    def step(self, action):
        reward = (action == self.cue).astype(np.float32)
        self._advance(self.random.random(ENVIRONMENTS) < 0.1)
        return reward

    def _advance(self, done):
        self.cue = np.where(done, self.random.integers(CUES, size=ENVIRONMENTS), self.cue)
        self.observation = np.eye(CUES, dtype=np.float32)[self.cue] * done[:, None]
        self.start = done


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.head = recurra.torch.GRU(CUES, HIDDEN), nn.Linear(HIDDEN, CUES)

    def forward(self, observations, starts, state):
        features, state = self.memory(observations, state, reset=starts)
        return torch.distributions.Categorical(logits=self.head(features)), state


@torch.no_grad()
def collect(policy, world, state):
    """Acts one step at a time. Gives observations, starts, actions and rewards, and the state."""
    steps = []
    for _ in range(STEPS):
        observation, start = torch.from_numpy(world.observation), torch.from_numpy(world.start)
        choices, state = policy(observation[None], start[None], state)
        action = choices.sample()[0]
        steps.append((observation, start, action, torch.from_numpy(world.step(action.numpy()))))
    return [torch.stack(column) for column in zip(*steps, strict=True)], state


def train():
    policy, world, state = Policy(), Environments(seed=0), None
    optimiser = torch.optim.Adam(policy.parameters(), lr=0.02)
    for update in range(UPDATES + 1):
        (observations, starts, actions, rewards), next_state = collect(policy, world, state)
        choices, _ = policy(observations, starts, state)  # the whole rollout, in one call
        loss = -(choices.log_prob(actions) * (rewards - rewards.mean())).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        state = next_state
        if update % 20 == 0:
            print(f"update {update:3}  reward {rewards.mean():.2f}")
    return policy


def deploy(policy):
    """Once the weights are copied, this needs only NumPy."""
    stream = recurra.from_torch(policy.memory).stream(ENVIRONMENTS)
    weight, bias = (parameter.detach().numpy() for parameter in policy.head.parameters())
    world, rewards = Environments(seed=1), []
    for _ in range(1000):
        features = stream.step(world.observation, reset=world.start)
        rewards.append(world.step((features @ weight.T + bias).argmax(-1)))
    print(f"as a stream: reward {np.mean(rewards):.2f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    deploy(train())
