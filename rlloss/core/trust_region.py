"""What a loss's closure gives to a trust-region optimiser."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.loss import Loss
from rlloss.core.reduction import is_objective, reduce_term, total
from rlloss.core.rollback import Statistics
from rlloss.functional.gradients import intercept_constants
from rlloss.networks.scoring import map_tensors
from rlloss.plumbing.devices import gpus_of
from rlloss.plumbing.draws import PrivateDraws
from rlloss.plumbing.freezing import keeping_statistics, walk
from rlloss.plumbing.modes import training_modes


class Region:
    """A loss around the parameters at which it is built, theta0. Calling a closure builds one.

    The network runs once, and its graph serves the gradient and the curvature. A subclass says what the network's
    output distribution is.

    Attributes:
        objective: The mean objective at theta0, with its graph.
        ctx: The batch at theta0.
        statistics: The running statistics from before, for a step that is refused.
    """

    #: What multiplies the loss's objectives.
    scale = 1.0

    def __init__(self, loss: Loss, batch: Context) -> None:
        self.loss, self.statistics = loss, Statistics(loss)
        self._networks = walk(loss)
        self._gpus = gpus_of(loss)
        draws = PrivateDraws(self._gpus)
        self._constants: list[Tensor] = []
        self.ctx, self.objective, self.now = self._evaluate(batch, self._record)
        self._draws = draws if draws.have_begun() else nullcontext()
        # A copy: the distribution may hold a parameter, which the line search overwrites in place.
        self.old = map_tensors(lambda x: x.detach().clone(), self.now)

    def output(self, ctx: Context) -> Any:
        """What stands for the network's output distribution in the two methods below."""
        raise NotImplementedError

    def divergence(self, new: Any) -> Tensor:
        """``KL(old || new)``, ``[*batch, *agents]``."""
        raise NotImplementedError

    def own_scores(self) -> list[Tensor]:
        """For each of some draws from ``old``, its log-likelihood under ``now``, ``[*batch, *agents]``."""
        raise NotImplementedError

    def kl(self) -> Tensor:
        """The mean KL divergence at theta0: zero, with a graph whose Hessian is the Fisher matrix."""
        return self.ctx.mean(self.divergence(self.now))

    @torch.no_grad()
    def measure(self) -> tuple[Tensor, Tensor]:
        """The objective and the mean KL divergence from theta0, at the parameters as they are now.

        Targets, advantages and dropout masks are those of theta0, so a zero step measures no change at all.
        """
        constants = iter(self._constants)
        with self._draws, keeping_statistics(self.loss):
            ctx, objective, new = self._evaluate(self.ctx, lambda _: next(constants))
        return objective, ctx.mean(self.divergence(new))

    def _record(self, constant: Tensor) -> Tensor:
        self._constants.append(constant)
        return constant

    def _evaluate(self, batch: Context, hold: Callable[[Tensor], Tensor]) -> tuple[Context, Tensor, Any]:
        ctx = batch.replacing({})
        with training_modes(), self._twice_differentiable():
            with intercept_constants(hold):
                terms = self.loss.terms(ctx)
            output = self.output(ctx)
        weight = self.loss.priority_weight(ctx)
        reduced = {name: reduce_term(ctx, name, term, weight) for name, term in terms.items() if is_objective(name)}
        return ctx, self.scale * total(reduced), output

    @contextmanager
    def _twice_differentiable(self) -> Iterator[None]:
        """cuDNN's recurrent kernels have no second derivative."""
        if not (self._gpus and any(isinstance(module, nn.RNNBase) for module in self._networks)):
            yield
            return
        with torch.backends.cudnn.flags(enabled=False):
            yield


Closure: TypeAlias = Callable[[], Region]
