"""Environments that misbehave on purpose."""

import signal

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Counter(gymnasium.Env):
    """Observes its step, pays its action, and ends after five steps; ``event`` strikes at step 150 of its life."""

    observation_space = gymnasium.spaces.Dict({"step": gymnasium.spaces.Box(0, 5, (1,), np.float64)})
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    event, lived = None, 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return {"step": np.zeros(1)}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps, self.lived = self.steps + 1, self.lived + 1
        reward = float(action[0])
        if self.lived == 150:
            if self.event == "interrupt":
                signal.raise_signal(signal.SIGINT)
            elif self.event == "crash":
                raise SystemExit(137)
        if self.lived >= 150 and self.event == "nan":
            reward = np.nan
        return {"step": np.full(1, float(self.steps))}, reward, self.steps == 5, False, {}


gymnasium.register("Counter-v0", Counter)


class Quiz(gymnasium.Env):
    """One step, which pays for repeating what it shows. Where there is a mask, it forbids the last choice."""

    def __init__(self, factors=(3,), mask=None, image=None, fault=None):
        self.mask, self.image, self.fault, self.lived = mask, image, fault, 0
        spaces = gymnasium.spaces
        self.action_space = spaces.MultiDiscrete(factors) if len(factors) > 1 else spaces.Discrete(factors[0])
        self.legal = np.concatenate([np.arange(n) < n - 1 for n in factors])
        self.observation_space = spaces.Box(0, 255, image, np.uint8) if image else spaces.Box(0, 1, (1,))
        if mask == "observation":
            legal = spaces.MultiBinary(len(self.legal))
            self.observation_space = spaces.Dict(observation=self.observation_space, action_mask=legal)
        if mask == "method":
            self.action_masks = lambda: self.legal

    def _shown(self):
        shown = np.full(self.image, 255 * self.answer, np.uint8) if self.image else np.float32([self.answer])
        if self.mask == "observation":
            shown = {"observation": shown, "action_mask": self.legal}
        return shown, {"action_mask": self.legal} if self.mask == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        return self._shown()

    def step(self, action):
        assert not self.mask or np.all(action < getattr(self.action_space, "nvec", 3) - 1)
        self.lived += 1
        shown, info = self._shown()
        if self.lived == 35 and self.fault == "raises":
            raise OSError("the simulator has gone")
        if self.lived == 35 and self.fault == "observation":
            return shown * np.nan, 0.0, False, False, info
        reward = np.nan if self.lived == 35 and self.fault == "reward" else float(np.mean(action == self.answer))
        return shown, reward, True, False, info


class Dial(gymnasium.Env):
    """Pays the action that it gets, for ever."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, high=5, dtype="int64"):
        self.action_space = gymnasium.spaces.Box(-high, high, (1,), np.dtype(dtype))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), False, False, {}


def narrow_dial():
    return gymnasium.wrappers.TimeLimit(Dial(0.1, "float32"), 5)


gymnasium.register("Quiz-v0", Quiz)
gymnasium.register("Dial-v0", Dial)


class Lever(gymnasium.Env):
    """Shows a place between the bounds, from -0.6 to 0.6, and pays minus the action's distance from it. Five steps."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, low=-1.0, high=1.0):
        self.low, self.high, self.action_space = low, high, gymnasium.spaces.Box(low, high, (1,))

    def _shown(self):
        self.place = self.np_random.uniform(-0.6, 0.6, 1).astype(np.float32)
        return self.place

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._shown(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        reward = -abs(2 * (float(action[0]) - self.low) / (self.high - self.low) - 1 - float(self.place[0]))
        return self._shown(), reward, self.steps == 5, False, {}


class Echo(gymnasium.Env):
    """Has any spaces, shows random observations, pays the sum of its action, and ends after three steps."""

    def __init__(self, observations=None, actions=None):
        self.observation_space = observations or gymnasium.spaces.Box(-1, 1, (1,))
        self.action_space = actions or gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), self.steps == 3, False, {}


class TwoClues(gymnasium.Env):
    """One step, which pays for the sum of a bit in the image and twice a bit beside it."""

    observation_space, action_space = Dict(camera=Box(0, 255, (6, 6, 3), np.uint8), dial=Box(0, 1, (1,))), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(4))
        camera = np.full((6, 6, 3), 255 * (self.answer % 2), np.uint8)
        self.shown = {"camera": camera, "dial": np.float32([self.answer // 2])}
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.answer), True, False, {}


def named(monkeypatch, make):
    """What ``--env`` calls the function ``make``."""
    monkeypatch.setattr(f"{__name__}.made", make, raising=False)
    return f"{__name__}:made"


gymnasium.register("Lever-v0", Lever)
