"""Backward passes whose sum gets a factor that is known only afterwards."""

from collections.abc import Callable, Sequence

from torch import Tensor

from rlloss._torch import backward
from rlloss.compiler.gradients import leaves_of


class Backward:
    """Adds up the gradients of one update, for ``parameters`` and whatever else its objectives reach.

    Args:
        parameters: The optimisers' own, whose gradients have been cleared.
        claim: Is shown each objective before its backward pass.
        scale: Multiplies the objectives, and is taken out of the gradients again.
        rescaled: Whether :attr:`factor` may be set.
    """

    def __init__(
        self, parameters: Sequence[Tensor], claim: Callable[[Tensor], None] | None, scale: Tensor | None, rescaled: bool
    ) -> None:
        self._claim, self._scale, self._rescaled = claim, scale, rescaled or scale is not None
        # A tensor outside the optimisers may hold an earlier gradient, which must not get the factor.
        self._earlier: dict[Tensor, Tensor | None] = dict.fromkeys(parameters) if self._rescaled else {}
        self.factor: Tensor | float = 1.0

    def _prepare(self, x: Tensor) -> None:
        if self._claim is not None:
            self._claim(x)
        for leaf in leaves_of(x) if self._rescaled else ():
            if leaf not in self._earlier:
                self._earlier[leaf], leaf.grad = leaf.grad, None

    def add(self, objective: Tensor) -> None:
        if objective.ndim:
            raise ValueError("An update needs one number to minimise, and the loss has reduction='none'.")
        if objective.requires_grad:
            self._prepare(objective)
            backward(objective if self._scale is None else objective * self._scale)

    def pass_on(self, sources: dict[Tensor, Tensor]) -> None:
        """Carry the gradient of each detached tensor into the graph of its source."""
        if products := [(source * x.grad).sum() for x, source in sources.items() if x.grad is not None]:
            self._prepare(joined := sum(products[1:], products[0]))
            joined.backward()

    def restart(self) -> None:
        for leaf in self._earlier:
            leaf.grad = None

    def finish(self) -> None:
        factor = self.factor if self._scale is None else self.factor / self._scale
        for leaf, earlier in self._earlier.items():
            if leaf.grad is not None:
                leaf.grad.mul_(factor)
            if earlier is not None:
                leaf.grad = earlier if leaf.grad is None else earlier.add_(leaf.grad)
