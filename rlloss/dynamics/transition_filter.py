"""Tell a model's transitions from real ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlloss.dynamics.models import Dynamics, check_dynamics
from rlloss.functional.shapes import widen
from rlloss.networks.ensembles import EnsembleLinear, EnsembleMLP
from rlloss.plumbing.devices import capturing


class TransitionFilter(nn.Module):
    """The probability that a transition is real: the mean of snapshots of a discriminator taken during its training.

    Train it with :class:`~rlloss.TransitionFilterLoss`, and call :meth:`step` after each update. Calling it on
    ``(state, action, next_state)`` gives that probability, ``[*batch]``, in (0, 1). Of a window's next state, it takes
    the elements that the model predicts.

    Args:
        model: The model whose transitions it judges. Its standardisation is used for the inputs.
        hidden: The widths of the discriminator's layers.
        every: Updates between two snapshots.
        snapshots: How many are kept; a further one replaces the oldest.
    """

    updates: Tensor

    def __init__(
        self, model: Dynamics, *, hidden: Sequence[int] = (64, 64), every: int = 10, snapshots: int = 50
    ) -> None:
        super().__init__()
        check_dynamics(model)
        if every < 1 or snapshots < 1:
            raise ValueError(f"every and snapshots must be at least 1, not {every} and {snapshots}.")
        self.model, self.every = model, every
        size = model.state_size + model.action_size + model.predicted_size
        self.discriminator = EnsembleMLP(size, members=1, hidden=hidden)
        self.snapshots = EnsembleMLP(size, members=snapshots, hidden=hidden).requires_grad_(False)
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        # Reading the buffer would wait for the device. An array changes in place, so a traced update stays valid.
        self._updates = np.array(0)
        self.to(model.elites.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if prefix + "updates" in state_dict and not state_dict[prefix + "updates"].is_meta:
            self._updates = np.array(int(state_dict[prefix + "updates"]))

    def _features(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        inputs = self.model.input_scale(torch.cat([state, action], -1))
        return torch.cat([inputs, self.model.change_scale(next_state - self.model.predicted(state))], -1)

    def logit(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        """The log-odds that the discriminator in training gives a transition of being real, ``[*batch]``."""
        return widen(self.discriminator(self._features(state, action, next_state))).squeeze(-1)

    @torch.no_grad()
    def step(self) -> None:
        """Count one update of the discriminator, and keep a snapshot if one is due."""
        if capturing():
            raise RuntimeError("A CUDA graph would not count updates. Call the filter's step() outside the capture.")
        self._updates += 1
        self.updates.fill_(int(self._updates))
        if self._updates % self.every == 0:
            slot = (int(self._updates) // self.every - 1) % self.snapshots.members
            for kept, current in zip(self.snapshots.parameters(), self.discriminator.parameters(), strict=True):
                kept[slot] = current[0]

    def forward(self, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
        taken = min(int(self._updates) // self.every, self.snapshots.members)
        if not taken:
            raise RuntimeError(
                f"The TransitionFilter has no snapshot yet. Train it with TransitionFilterLoss, and call step() after "
                f"each of at least {self.every} updates."
            )
        features = self._features(state, action, next_state)
        # A few thousand rows at a time: 50 snapshots of 50 candidates would need gigabytes for a large rollout.
        scores = []
        for x in features.reshape(-1, features.shape[-1]).split(4096 if features.is_cuda else 256):
            x = x.expand(taken, -1, -1)
            for layer in self.snapshots.layers:
                linear = isinstance(layer, EnsembleLinear)
                x = torch.baddbmm(layer.bias[:taken], x, layer.weight[:taken]) if linear else layer(x)  # type: ignore[index]
            scores.append(widen(x).sigmoid().mean(0))
        return torch.cat(scores).reshape(features.shape[:-1])
