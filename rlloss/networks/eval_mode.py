"""A view of a network in evaluation mode."""

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from rlloss._torch import uncompiled
from rlloss.functional.gradients import stop_gradient
from rlloss.plumbing.calls import call
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.substitution import in_eval_mode


class InEvalMode(TensorDictModuleBase):
    """Runs ``module`` as in evaluation mode, without changing the mode that its other users see."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.in_keys, self.out_keys = (list(getattr(module, side)) for side in ("in_keys", "out_keys"))
        self.module = module

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # The statistics are constants, also when an earlier pass of this call has just moved them.
        statistics = {x: stop_gradient(x) for x in self.module.buffers() if x.is_floating_point()}
        with in_eval_mode(walk(uncompiled(self.module)), statistics) as module:
            return call(module, tensordict)
