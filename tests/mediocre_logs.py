"""Logs of mediocre, noisy controllers, for the offline scores: ``python -m tests.mediocre_logs ENV FILE``."""

import sys
from pathlib import Path

import gymnasium
import numpy as np


def pump(observation, noise):
    """Swings the pendulum up by its energy, and never tries to hold it there."""
    cos, _, velocity = observation
    missing_energy = 15 * (1 - cos) - velocity**2 / 2
    return 1.2 * np.tanh(velocity * missing_energy) + noise


def lean(observation, noise):
    """Pushes the cart under the pole, with no eye on the end of the rail."""
    _, angle, _, turning = observation
    return 2.0 * angle + 0.2 * turning + 0.3 * noise


CONTROLLERS = {"Pendulum-v1": pump, "InvertedPendulum-v5": lean}


def record(name, steps=30_000, seed=0):
    """The columns in the D4RL layout, and the returns of the whole episodes."""
    env, random = gymnasium.make(name), np.random.default_rng(seed)
    space, (observation, _) = env.action_space, env.reset(seed=seed)
    rows, returns = [], [0.0]
    for noise in random.standard_normal((steps, *space.shape)):
        action = CONTROLLERS[name](observation, noise).clip(space.low, space.high).astype(space.dtype)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, following, terminated, truncated))
        returns[-1] += reward
        observation = following
        if terminated or truncated:
            observation, _ = env.reset()
            returns.append(0.0)
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)), returns[:-1]


if __name__ == "__main__":
    columns, returns = record(sys.argv[1])
    Path(sys.argv[2]).parent.mkdir(parents=True, exist_ok=True)
    np.savez(sys.argv[2], **columns)
    print(f"{len(returns)} episodes, with a mean return of {np.mean(returns):.1f}")
