"""Views of a network in another mode than its own."""

from collections.abc import Callable
from typing import Any, TypeVar

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from rlloss._torch import uncompiled
from rlloss.functional.gradients import stop_gradient
from rlloss.networks.targets import Target
from rlloss.plumbing.calls import call
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.substitution import in_eval_mode, in_modes

T = TypeVar("T")


class InEvalMode(TensorDictModuleBase):
    """Runs ``module``, a critic or an actor, as in evaluation mode. Its other users see no change of mode."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.in_keys, self.out_keys = (list(getattr(module, side)) for side in ("in_keys", "out_keys"))
        self.module = module

    def _apply_to(self, fn: Callable[[Any], T]) -> T:
        # The statistics are constants, also when an earlier pass of this call has just moved them.
        statistics = {x: stop_gradient(x) for x in self.module.buffers() if x.is_floating_point()}
        with in_eval_mode(walk(uncompiled(self.module)), statistics) as module:
            return fn(module)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._apply_to(lambda module: call(module, tensordict))


class InSourceMode(TensorDictModuleBase):
    """Runs a :class:`~rlloss.Target` with each layer in the mode of its source's, and moves no running statistics.

    In training, its batch normalisation then uses the statistics of the batch.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        if not isinstance(target, Target):
            raise TypeError(f"InSourceMode takes a Target, not a {type(target).__name__}.")
        self.in_keys, self.out_keys, self.target = list(target.in_keys), list(target.out_keys), target

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        modes = [layer.training for layer in walk(uncompiled(self.target.source))]
        statistics = {x: x.clone() for x in self.target.buffers()}
        with in_modes(walk(uncompiled(self.target.module)), modes, statistics) as module:
            return call(module, tensordict)
