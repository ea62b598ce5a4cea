"""A loss with what it needs to be trained on a tiny problem."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType
from torchrl.objectives import LossModule, SoftUpdate

from rlloss.core.loss import Loss
from rlloss.core.reduction import is_objective
from rlloss.core.update import Update
from rlloss.plumbing.entries import scratch
from rlloss.plumbing.modes import exploring
from rlloss.testing.adapters import ANY, FunctionLoss
from rlloss.testing.routes import tensors_of

UPDATES_PER_BATCH, TAU = 3, 0.3


@dataclass
class Learner:
    """A loss, and how to read what it has learned. Give ``value``, ``policy`` or both.

    Attributes:
        loss: The loss to minimise: one of ours, one of TorchRL's, or a function in :func:`as_loss`.
        value: A network that writes ``state_value``, ``state_action_value`` or ``action_value``, or a function from a
            batch to the value of each row and its action. Members and quantiles are averaged.
        policy: A network, or a function of a batch, that writes ``action``. For tokens, a model or a function from
            ``input_ids``, padded on the right, to the logits at each position.
        prepare: Called on each new batch, as a ``GAE`` is.
        on_policy: Let ``policy`` collect the batches. Otherwise their actions are uniformly random, and their
            completions are the right ones.
        temperature: The fixed weight of the entropy in the values, if there is one.
        targets: For a function, pairs of a target network and the network that it follows.
        constrained: The loss keeps the mean of ``("next", "cost")`` below the problem's ``cost_limit``.
    """

    loss: "LossModule | FunctionLoss"
    value: Callable[[TensorDictBase], Any] | None = None
    policy: Callable[[Any], Any] | None = None
    prepare: Callable[[TensorDictBase], Any] | None = None
    on_policy: bool = False
    temperature: float = 0.0
    targets: Sequence[tuple[nn.Module, nn.Module]] = ()
    constrained: bool = False

    def parameters(self) -> list[Any]:
        if isinstance(self.loss, Loss):
            return self.loss.trained_parameters()
        group = list(self.loss.trains.values()) if isinstance(self.loss, FunctionLoss) else self.loss.parameters()
        return [p for p in dict.fromkeys(tensors_of(group)) if p.requires_grad]

    def _stepper(self, optimizer: torch.optim.Optimizer) -> Callable[[TensorDictBase], Any]:
        if isinstance(self.loss, Loss):
            return Update(self.loss, optimizer, tau=TAU)
        trains = self.loss.trains if isinstance(self.loss, FunctionLoss) else {}
        has_targets = not trains and any(name.startswith("target_") for name, _ in self.loss.named_children())  # type: ignore[union-attr]
        updater = SoftUpdate(self.loss, tau=TAU) if has_targets else None

        def step(batch: TensorDictBase) -> None:
            optimizer.zero_grad()
            for name, x in self.loss(scratch(batch)).items():
                if is_objective(name) and x.requires_grad:
                    group = tensors_of(trains.get(name, trains.get(ANY, []))) if trains else self.parameters()
                    if inputs := [p for p in group if p.requires_grad]:
                        x.sum().backward(inputs=inputs, retain_graph=True)
            optimizer.step()
            if updater is not None:
                updater.step()

        return step

    def train(self, collect: Callable[[int], TensorDictBase], updates: int, lr: float) -> None:
        """Take Adam's steps, a few on each batch that ``collect`` gives for its number."""
        optimizer = torch.optim.Adam(self.parameters(), lr, betas=(0.8, 0.99), fused=True)
        step = self._stepper(optimizer)
        pairs: list[tuple[Tensor, Tensor]] = [
            pair for target, source in self.targets for pair in zip(tensors_of(target), tensors_of(source), strict=True)
        ]
        for number in range(updates):
            if number % UPDATES_PER_BATCH == 0:
                with torch.no_grad(), exploring(ExplorationType.RANDOM):
                    batch = collect(number // UPDATES_PER_BATCH)
                if self.prepare is not None:
                    self.prepare(batch)
            optimizer.param_groups[0]["lr"] = lr * min(1.0, 1.5 * (1 - number / updates))
            step(batch)
            for target, source in pairs:
                target.data.lerp_(source.detach(), TAU)
