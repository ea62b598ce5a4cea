"""What the trust-region optimisers share: the gradient, the line search and the report."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlloss._torch import foreach_copy_, foreach_sub
from rlloss.core.fault_messages import NOT_FINITE, explain
from rlloss.core.trust_region import Closure, Region
from rlloss.functional.ranks import joint_gradient, unflatten
from rlloss.plumbing.faults import BatchError, Flag, check_faults

SHRINK, ATTEMPTS, SUFFICIENT, NEGLIGIBLE = 0.8, 15, 0.1, 1e-7


class TrustRegionOptimizer(torch.optim.Optimizer):
    """An optimiser that moves all its parameters along one direction, as far as a KL bound allows."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(f"{type(self).__name__} takes one parameter group: they all share one trust region.")
        super().add_param_group(param_group)

    def _parameters(self) -> list[nn.Parameter]:
        return [p for p in self.param_groups[0]["params"] if p.requires_grad]

    def _open(self, closure: Closure | None) -> Region:
        with Flag(type(self).__name__) as flag, torch.enable_grad():
            region = closure() if callable(closure) and not isinstance(closure, nn.Module) else None
        if not isinstance(region, Region):
            raise TypeError(
                f"{type(self).__name__} differentiates the loss itself: call optimizer.step(loss.closure(batch)) with "
                "a TrustRegionLoss or a ValueLoss, and no backward(). Under a Trainer, use TrustRegionStepper."
            )
        flag.settle(region.objective.device)
        check_faults()  # The search waits for the device anyway.
        return region

    def _gradient(self, region: Region) -> Tensor:
        parameters = self._parameters()
        gradients: Sequence[Tensor | None] = ()
        if parameters and region.objective.requires_grad:
            gradients = torch.autograd.grad(region.objective, parameters, retain_graph=True, allow_unused=True)
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                f"{type(region.loss).__name__} reaches none of this {type(self).__name__}'s parameters. "
                "Build the optimiser from the network that the loss trains."
            )
        gradient = joint_gradient(gradients, parameters)
        if not (gradient.norm() + region.objective).isfinite():
            region.statistics.restore()
            raise BatchError(explain(region.loss, region.ctx.batch, [NOT_FINITE], 1))
        return gradient

    @torch.no_grad()
    def _take(self, region: Region, gradient: Tensor, step: Tensor | None, **metrics: Tensor | float) -> TensorDict:
        """Move by ``-step``, or by the largest fraction of it that passes the search. ``None`` is no step."""
        parameters, before = self._parameters(), float(region.objective)
        promised = 0.0 if step is None else float(gradient.dot(step))
        fraction, kl, gain = 0.0, 0.0, 0.0
        if self.param_groups[0]["line_search"]:
            if step is not None and promised >= NEGLIGIBLE:
                fraction, kl, gain = self._search(region, step, before, promised)
            ratio = gain / (fraction * promised) if fraction else math.nan
            metrics |= {"step_kl": kl, "actual_improvement": gain, "improvement_ratio": ratio}
        elif step is not None:
            fraction = 1.0
            _assign(parameters, foreach_sub(list(parameters), unflatten(step, parameters)))
        metrics |= {
            "loss": before,
            "gradient_norm": gradient.norm(),
            "step_norm": 0.0 if step is None else fraction * step.norm(),
            "step_fraction": fraction,
            "expected_improvement": fraction * promised,
        }
        values = torch.tensor([float(x) for x in metrics.values()], dtype=gradient.dtype, device=gradient.device)
        return TensorDict(dict(zip(metrics, values.unbind(), strict=True)))

    def _search(self, region: Region, step: Tensor, before: float, promised: float) -> tuple[float, float, float]:
        """The fraction of the step that was accepted, with the divergence and the improvement there."""
        parameters, accepted = self._parameters(), None
        start, pieces = [p.clone() for p in parameters], unflatten(step, parameters)
        try:
            for fraction in (SHRINK**attempt for attempt in range(ATTEMPTS)):
                _assign(parameters, foreach_sub(start, pieces, alpha=fraction))
                after, kl = map(float, region.measure())
                inside = -math.inf < kl <= self.param_groups[0]["max_kl"]
                if inside and SUFFICIENT * fraction * promised <= before - after < math.inf:
                    accepted = fraction, kl, before - after
                    break
        finally:
            if accepted is None:
                _assign(parameters, start)
        return accepted or (0.0, 0.0, 0.0)


def _assign(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    foreach_copy_(list(parameters), list(values))
    torch.clear_autocast_cache()  # It would go on serving the old weights.
