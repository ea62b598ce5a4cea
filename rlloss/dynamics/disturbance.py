"""Small, consistent changes of a model's dynamics."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlloss.dynamics.models import Dynamics, check_dynamics
from rlloss.plumbing.coefficients import check_range
from rlloss.plumbing.keys import Key


class TransitionDisturbance(nn.Module):
    """Gives each trajectory of a :class:`ModelRollout` slightly different dynamics, which a policy must all survive::

        s' <- s' + weight * std(s) * f_k(s, a)

    The ``f_k`` are random networks with tanh outputs that are never trained. A trajectory draws one ``k`` and keeps it.

    Args:
        model: The model to disturb. ``std(s)`` and the scale of the inputs come from its ``standardize``.
        networks: How many ``f_k`` there are.
        weight: The largest change, in standard deviations of the data.
        state_keys: The entries of the state to disturb; by default all.
        elements: The positions to disturb in what the model predicts; by default all.
        hidden: The width of each network's one hidden layer.
        seed: Determines the networks. Building them leaves the global random state alone.
    """

    first: Tensor
    bias: Tensor
    second: Tensor
    chosen: Tensor

    def __init__(
        self,
        model: Dynamics,
        *,
        networks: int = 100,
        weight: float = 0.05,
        state_keys: Sequence[Key] | None = None,
        elements: Sequence[int] | None = None,
        hidden: int = 16,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_dynamics(model)
        if networks < 1:
            raise ValueError(f"networks must be at least 1, not {networks}.")
        state_keys = model.state_keys if state_keys is None else state_keys
        if unknown := [key for key in state_keys if key not in model.state_keys]:
            raise ValueError(f"{unknown[0]!r} is not among the model's state keys, {model.state_keys}.")
        self.model, self.networks, self.weight = model, networks, check_range("weight", weight)
        like, generator = model.input_scale.std, torch.Generator().manual_seed(seed)
        shapes = {"first": (len(like), hidden), "bias": (1, hidden), "second": (hidden, model.predicted_size)}
        for name, shape in shapes.items():
            weights = torch.randn(networks, *shape, generator=generator, device="cpu") / math.sqrt(shape[0])
            self.register_buffer(name, weights.to(like))
        sizes = zip(model.state_keys, model.state_sizes, strict=True)
        chosen = [key in state_keys for key, size in sizes for _ in range(size)][: model.predicted_size]
        if unknown_places := set(elements or ()) - set(range(len(chosen))):
            raise ValueError(f"The model predicts {len(chosen)} elements, and there is none at {min(unknown_places)}.")
        chosen = [each and (elements is None or i in elements) for i, each in enumerate(chosen)]
        self.register_buffer("chosen", like.new_tensor(chosen))

    def draw(self, trajectories: int) -> Tensor:
        """A network's index for each trajectory."""
        return torch.randint(self.networks, (trajectories,), device=self.first.device)

    def forward(self, network: Tensor, state: Tensor, action: Tensor) -> Tensor:
        """What to add to the next state of each row, ``[rows, state_size]``."""
        scale = self.model.input_scale
        x = scale(torch.cat([state, action], -1)).unsqueeze(-2)
        x = torch.baddbmm(self.bias[network], x, self.first[network]).tanh()
        change = torch.bmm(x, self.second[network]).tanh().squeeze(-2)
        return change * (self.weight * self.chosen * self.model.predicted(scale.std[: self.model.state_size]))
