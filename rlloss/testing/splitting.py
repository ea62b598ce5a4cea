"""The check that micro-batches of sequences give the whole batch's gradient."""

import torch
from torch import Tensor

from rlloss.core.update import Update
from rlloss.plumbing.constant_draws import ConstantDraws
from rlloss.testing.laws.tokens import sequences_in
from rlloss.testing.probe import Probe, Result, blaming, cloned, require_same
from rlloss.testing.report import need


def check_micro_batches(probe: Probe) -> None:
    sequences_in(probe.batch, "it is asked of losses on tokens only")
    need(len(probe.batch) > 1 and probe.parameters, "the batch has only one sequence")

    def gradients(count: int) -> Result:
        own = probe.fork()
        optimizer = torch.optim.SGD(own.module.trained_parameters(), 0.0)
        with ConstantDraws():
            Update(own.module, optimizer, micro_batches=count)(cloned(own.batch))
        found: dict[str, Tensor] = {name: p.grad for name, p in own.parameters.items() if p.grad is not None}
        return Result({}, found, {})

    when, cause = (
        "In two micro-batches",
        "a count or a mean over tokens by hand. Return rlloss.Masked(x, mask) instead.",
    )
    with blaming(when, cause):
        require_same(gradients(1), gradients(2), when, cause)
