"""Trust region policy optimisation."""

import math
from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import ParamsT

from rlloss.algorithms.trust_region.line_search import TrustRegionOptimizer
from rlloss.core.trust_region import Closure, Region
from rlloss.functional.ranks import joint_gradient, unflatten
from rlloss.plumbing.coefficients import check_count, check_positive, check_range

Product = Callable[[Tensor], Tensor]


def fisher_product(region: Region, parameters: Sequence[Tensor], damping: float) -> Product:
    """The function ``v -> F v + damping * v``, with F the Hessian of the mean KL divergence at theta0."""
    with torch.enable_grad():
        slopes = torch.autograd.grad(region.kl(), parameters, create_graph=True, allow_unused=True)
    used = [i for i, slope in enumerate(slopes) if slope is not None and slope.requires_grad]

    def product(vector: Tensor) -> Tensor:
        pieces = unflatten(vector, parameters)
        rows = torch.autograd.grad(
            [slopes[i] for i in used], parameters, [pieces[i] for i in used], retain_graph=True, allow_unused=True
        )
        return joint_gradient(rows, parameters).add_(vector, alpha=damping)

    return product


def conjugate_gradient(product: Product, b: Tensor, iterations: int) -> tuple[Tensor, Tensor, int]:
    """Approach the solution of ``product(x) = b`` from zero. Returns ``x``, ``b - product(x)`` and the steps taken."""
    x, residual, direction = torch.zeros_like(b), b, b
    squared = float(b.dot(b))
    for done in range(iterations):
        if not 1e-10 <= squared < math.inf:
            return x, residual, done
        image = product(direction)
        curvature = float(direction.dot(image))
        if not 0 < curvature < math.inf:
            return x, residual, done
        length = squared / curvature
        x, residual = x + length * direction, residual - length * image
        squared, previous = float(residual.dot(residual)), squared
        direction = residual + squared / previous * direction
    return x, residual, iterations


class TRPO(TrustRegionOptimizer):
    """The natural gradient by conjugate gradient, scaled to a KL bound, with a backtracking line search::

        x = (F + damping * I)^-1 g        step = sqrt(2 * max_kl / x.(F + damping * I)x) * x

    The search takes the first of ``0.8^k * step``, k = 0 to 14, whose measured KL divergence is within ``max_kl`` and
    which earns a tenth of the improvement that the gradient promises. If none does, the parameters stay exactly as
    they were.

    Args:
        params: The actor's parameters, as one group. The critic must share none of them.
        max_kl: The bound on the mean ``KL(old || new)`` of one step.
        damping: Added to the Fisher matrix's diagonal.
        cg_iterations: The most Fisher-vector products of one step.
        line_search: ``False`` takes the whole step unchecked, which is the natural policy gradient.

    >>> import rlloss
    >>> actor = rlloss.modules.CategoricalActor(torch.nn.Linear(3, 2))
    >>> with torch.no_grad():
    ...     batch = actor(TensorDict(observation=torch.randn(64, 3), advantage=torch.randn(64), batch_size=[64]))
    >>> metrics = TRPO(actor.parameters(), max_kl=0.01).step(rlloss.TrustRegionLoss(actor).closure(batch))
    >>> bool(0 < metrics["step_kl"] <= 0.01)
    True
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        max_kl: float = 0.01,
        damping: float = 1e-3,
        cg_iterations: int = 10,
        line_search: bool = True,
    ) -> None:
        defaults = {
            "max_kl": check_positive("max_kl", max_kl),
            "damping": check_range("damping", damping),
            "cg_iterations": check_count("cg_iterations", cg_iterations),
            "line_search": line_search,
        }
        super().__init__(params, defaults)

    def step(self, closure: Closure | None = None) -> TensorDict:  # type: ignore[override]
        """Take one step on ``loss.closure(batch)``, and return its metrics. ``.grad`` is neither read nor written."""
        options = self.param_groups[0]
        with sdpa_kernel(SDPBackend.MATH):  # The fused attention kernels have no second derivative.
            region = self._open(closure)
        gradient = self._gradient(region)
        product = fisher_product(region, self._parameters(), options["damping"])
        x, residual, iterations = conjugate_gradient(product, gradient, options["cg_iterations"])
        curvature = float(x.dot(gradient - residual))  # x.Fx, without one more Fisher-vector product.
        step = x * math.sqrt(2 * options["max_kl"] / (curvature + 1e-8)) if 0 < curvature < math.inf else None
        return self._take(region, gradient, step, cg_iterations=iterations, cg_residual=residual.norm())
