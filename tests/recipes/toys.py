"""Environments that misbehave on purpose."""

import signal

import gymnasium
import numpy as np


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
