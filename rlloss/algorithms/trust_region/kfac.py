"""Kronecker-factored approximate curvature, which makes ACKTR."""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlloss.algorithms.trust_region.kfac_layers import LayerSamples, block_parameters, recording, supported_layers
from rlloss.algorithms.trust_region.line_search import TrustRegionOptimizer
from rlloss.core.trust_region import Closure, Region
from rlloss.functional.ranks import reduce_ranks, unflatten
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import count, select
from rlloss.plumbing.coefficients import check_count, check_positive, check_range


class KFAC(TrustRegionOptimizer):
    """The natural gradient with each layer's Fisher block taken as ``G kron A``, clipped to a KL bound::

        Delta = (G + sqrt(damping) / k * I)^-1 grad (A + sqrt(damping) * k * I)^-1
        step = min(lr, sqrt(2 * max_kl / grad.Delta)) * Delta

    ``A`` is the second moment of the layer's inputs. ``G`` is that of the gradients, at the layer's output, of the
    log-likelihood of the network's own samples. ``k`` is the square root of the ratio of their mean eigenvalues.

    Linear layers and ungrouped convolutions are preconditioned. Any other parameter, such as a free log standard
    deviation, takes its plain gradient as ``Delta``. The network carries hooks only while :meth:`step` runs it.

    Args:
        module: The actor or the critic.
        max_kl: The bound on a step's KL divergence as the factors predict it, and as the line search measures it.
        damping: Added to the curvature.
        decay: The weight of the old factors in their running average. Small batches need more, such as 0.99.
        eigen: EKFAC: keep the factors' eigenvectors, and measure the curvature along them from per-sample gradients.
        line_search: Check and shorten the step as :class:`TRPO` does.
        lr: The largest multiple of ``Delta`` that a step may be.
        refresh_interval: The steps between two inversions, or decompositions, of the factors.

    >>> import rlloss
    >>> actor = rlloss.modules.CategoricalActor(nn.Linear(3, 2))
    >>> with torch.no_grad():
    ...     batch = actor(TensorDict(observation=torch.randn(64, 3), advantage=torch.randn(64), batch_size=[64]))
    >>> metrics = KFAC(actor, line_search=True).step(rlloss.TrustRegionLoss(actor).closure(batch))
    >>> bool(0 < metrics["step_kl"] <= 0.01)
    True
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        max_kl: float = 0.01,
        damping: float = 1e-3,
        decay: float = 0.05,
        eigen: bool = False,
        line_search: bool = False,
        lr: float = 1.0,
        refresh_interval: int = 1,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"KFAC needs the network itself, to find its layers, not a {type(module).__name__}.")
        defaults = {
            "max_kl": check_positive("max_kl", max_kl),
            "damping": check_positive("damping", damping),
            "decay": check_range("decay", decay, 0, 1),
            "eigen": eigen,
            "line_search": line_search,
            "lr": check_positive("lr", lr),
            "refresh_interval": check_count("refresh_interval", refresh_interval),
        }
        super().__init__(module.parameters(), defaults)
        self.module = module

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "module": self.module}

    def step(self, closure: Closure | None = None) -> TensorDict:  # type: ignore[override]
        """Take one step on ``loss.closure(batch)``, and return its metrics. ``.grad`` is neither read nor written."""
        options, layers = self.param_groups[0], supported_layers(self.module)
        with recording(layers) as calls:
            region = self._open(closure)
        gradient = self._gradient(region)
        with torch.autocast(gradient.device.type, enabled=False):
            direction = self._precondition(gradient, self._observe(region, layers, calls, gradient))
        curvature = float(gradient.dot(direction))
        if not 0 < curvature < math.inf:
            return self._take(region, gradient, None, step_size=0.0)
        size = min(options["lr"], math.sqrt(2 * options["max_kl"] / curvature))
        return self._take(region, gradient, size * direction, step_size=size)

    def _observe(
        self, region: Region, layers: dict[str, nn.Module], calls: dict[str, list[Any]], gradient: Tensor
    ) -> list[nn.Module]:
        """Merge this batch into the state of each layer that it ran through, and return those that have a state."""
        outputs, ctx = [output for recorded in calls.values() for _, output in recorded], region.ctx
        if outputs and gradient.isfinite().all():  # One NaN would stay in the running factors for good.
            with torch.enable_grad():
                scores = region.own_scores()
                # The sum, not the mean: each row's error is then the gradient of its own log-likelihood.
                sums = [select(score, ctx.mask_for(score)).sum() for score in scores]
            draws = [torch.autograd.grad(x, outputs, retain_graph=True, allow_unused=True) for x in sums]
            errors = dict(zip(outputs, zip(*draws, strict=True), strict=True))
            total = count(scores[0], ctx.mask_for(scores[0]))
            for name, recorded in calls.items():
                used = [(x, errors[output]) for x, output in recorded if errors[output][0] is not None]
                if used and total > 0:
                    inputs, at_outputs = zip(*used, strict=True)
                    self._merge(LayerSamples(name, layers[name], inputs, at_outputs, ctx.shape, ctx.mask), total)
        return [layer for layer in layers.values() if self.state.get(block_parameters(layer)[0])]

    def _merge(self, samples: LayerSamples, total: Tensor) -> None:
        options, state = self.param_groups[0], self.state[samples.layer.weight]

        def average(name: str, batch: Tensor, restart: bool = False) -> Tensor:
            fresh = restart or name not in state
            state[name] = batch if fresh else batch.lerp(state[name].to(batch.dtype), options["decay"])
            return state[name]

        a = average("A", reduce_ranks(samples.input_products()) / reduce_ranks(samples.rows()))
        g = average("G", reduce_ranks(samples.error_products()) / total)
        steps = state.get("step", 0)
        refresh = steps % options["refresh_interval"] == 0 or ("U_A" if options["eigen"] else "A_inverse") not in state
        state["step"] = steps + 1
        if options["eigen"]:
            if refresh:
                state["U_A"], state["U_G"] = _eigenvectors(a), _eigenvectors(g)
            squares = samples.squared_gradients(widen(state["U_A"]), widen(state["U_G"]))
            average("S", reduce_ranks(squares) / total, restart=refresh)
        elif refresh:
            mean_a, mean_g = a.diagonal().mean(), g.diagonal().mean()
            k = torch.where((mean_a > 0) & (mean_g > 0), (mean_a / mean_g).sqrt(), 1.0)
            root = math.sqrt(options["damping"])
            state["A_inverse"], state["G_inverse"] = _damped_inverse(a, root * k), _damped_inverse(g, root / k)

    def _precondition(self, gradient: Tensor, layers: list[nn.Module]) -> Tensor:
        options, parameters = self.param_groups[0], self._parameters()
        direction = gradient.clone()
        pieces: dict[Tensor, Tensor] = dict(zip(parameters, unflatten(direction, parameters), strict=True))
        for layer in layers:
            own = block_parameters(layer)
            columns = [pieces[p].view(len(p), -1) for p in own]
            matrix = torch.cat(columns, 1)
            state = {name: x.to(matrix.dtype) for name, x in self.state[own[0]].items() if name != "step"}
            if options["eigen"]:
                u_g, u_a = state["U_G"], state["U_A"]
                delta = u_g @ (u_g.T @ matrix @ u_a / (state["S"] + options["damping"])) @ u_a.T
            else:
                delta = state["G_inverse"] @ matrix @ state["A_inverse"]
            for column, value in zip(columns, delta.split([x.shape[1] for x in columns], 1), strict=True):
                column.copy_(value)
        return direction


def _precise(x: Tensor) -> Tensor:
    """The factors are often nearly singular, and then float32 solvers lose them."""
    return x if x.is_mps else x.double()


def _damped_inverse(factor: Tensor, damping: Tensor) -> Tensor:
    damped = _precise(factor).clone()
    damped.diagonal().add_(damping)
    return torch.linalg.inv_ex(damped).inverse.to(factor.dtype)


def _eigenvectors(factor: Tensor) -> Tensor:
    return torch.linalg.eigh(_precise(factor)).eigenvectors.to(factor.dtype)
