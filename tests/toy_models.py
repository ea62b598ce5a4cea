"""Models whose predictions are known in closed form."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from rlloss.modules import Dynamics, Gaussian, Prediction


class Drift(Dynamics):
    """Member m moves the state by ``shifts[m]``, with the deviation ``scales[m]``, whatever the action."""

    def __init__(self, shifts, scales=1e-6, *, elites=None, state_size=None):
        shifts = torch.as_tensor(shifts, dtype=torch.float32)
        super().__init__(state_size or shifts.shape[1], 1, members=len(shifts), elites=elites)
        self.shifts, self.scales = shifts, torch.as_tensor(scales)

    def predict(self, state, action):
        return Prediction(Gaussian(state.unsqueeze(-2) + self.shifts, self.scales))


def idle_actor(key="observation"):
    return TensorDictModule(lambda x: torch.zeros_like(x[..., :1]), [key], ["action"])


def position(state, action, next_state):
    return next_state[..., 0]


def starts(*positions, repeat=1):
    return TensorDict(observation=torch.tensor(positions).repeat(repeat)[:, None], batch_size=[len(positions) * repeat])
