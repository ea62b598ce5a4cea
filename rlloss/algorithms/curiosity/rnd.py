"""Random network distillation."""

from typing import Self

import torch
from torch import Tensor, nn

from rlloss.algorithms.curiosity.novelty import CuriosityLoss, _through
from rlloss.batch.context import Context
from rlloss.core.loss import Routes
from rlloss.core.reduction import Masked, Reduction, Terms
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import widen
from rlloss.networks.moments import RunningMoments
from rlloss.plumbing.keys import Keys


class RNDLoss(CuriosityLoss):
    """``loss_rnd``: random network distillation, ``mean over features of (predictor(x) - target(x))^2``.

    ``x`` is ``("next", "observation")``, with ``uint8`` scaled to [0, 1]. Trains ``predictor``. The same error is
    the bonus, :meth:`reward`, and its mean over all rows is the metric ``error``.

    Args:
        predictor: Maps ``[rows, ...]`` to ``[rows, features]``. A ``TensorDictModule`` also names the entry to read.
        target: A random network with the same outputs. It is fixed from now on, and stays in evaluation mode.
        proportion: The probability that a row is learned from, drawn anew in each call.
        normalizer: Standardises ``x``, usually ``RunningMoments(shape, clip=5.0)``. A call never moves it.
        frames: How many frames are stacked, newest last, in the observation's first dimension. Only that one is used.

    >>> from tensordict import TensorDict
    >>> loss = RNDLoss(nn.Linear(3, 8), nn.Linear(3, 8))
    >>> loss.reward(TensorDict({"next": {"observation": torch.randn(5, 3)}}, [5])).shape
    torch.Size([5, 1])
    """

    predictor: nn.Module
    target: nn.Module

    def __init__(
        self,
        predictor: nn.Module,
        target: nn.Module,
        *,
        proportion: float = 0.25,
        normalizer: RunningMoments | None = None,
        frames: int = 1,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        networks = {"predictor": predictor, "target": target}
        super().__init__(
            networks, proportion=proportion, normalizer=normalizer, frames=frames, reduction=reduction, keys=keys
        )
        if set(predictor.parameters()) & set(target.parameters()):
            raise ValueError("predictor and target share parameters, so the target would not be fixed. Build two.")
        for parameter in target.parameters():
            parameter.requires_grad = False
        target.eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.target.eval()
        return self

    def novelty(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            features = stop_gradient(_through(self.target, x))
        prediction = _through(self.predictor, x)
        if prediction.shape != features.shape or features.ndim < 2:
            raise ValueError(
                f"predictor and target must both return [rows, features], and they return {list(prediction.shape)} "
                f"and {list(features.shape)}."
            )
        return (widen(prediction) - widen(features)).square().mean(-1)

    def terms(self, ctx: Context) -> Terms:
        x, mask = self.inputs(ctx)
        error = self._unflatten(ctx, self.novelty(x))
        return {"loss_rnd": Masked(error, self._learning_rows(ctx, mask)), "error": Masked(error, mask)}

    def trains(self) -> Routes:
        return {"loss_rnd": [self.predictor]}
