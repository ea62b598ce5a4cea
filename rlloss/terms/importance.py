"""Terms that account for a policy having moved since it collected the data."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.functional.gradients import stop_gradient
from rlloss.networks.policies import check_stochastic, stored_action_keys
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.keys import Key, Keys, Renamable, unique


class ImportanceRatio(Renamable, Tunable):
    """``rho = min(pi(a | s) / pi_old(a | s), max_ratio)``: a constant weight for each row of a term that takes one.

    It reads ``action`` and ``action_log_prob``. The ratio is clipped in log space, has no lower clip, and is not
    normalised over the batch. Terms that hold the same instance compute it once.
    """

    @dataclass
    class _AcceptedKeys:
        action: Key = "action"
        sample_log_prob: Key = "action_log_prob"

    max_ratio: Tensor

    def __init__(self, actor: nn.Module, *, max_ratio: float = 5.0, keys: Keys | None = None) -> None:
        super().__init__()
        check_stochastic(actor, "ImportanceRatio")
        self.actor = actor
        self.register_coefficient("max_ratio", max_ratio, torch.finfo(torch.float32).tiny)
        self._start_keys(keys)

    @property
    def in_keys(self) -> list[Key]:
        stored = stored_action_keys(self.actor, self.tensor_keys.action, self.tensor_keys.sample_log_prob)
        return unique([*getattr(self.actor, "in_keys", ()), *stored])

    def _log_ratio(self, ctx: Context) -> Tensor:
        keys = self.tensor_keys
        return ctx.log_ratio(self.actor, keys.action, keys.sample_log_prob).detach().unsqueeze(-1)

    def _ratio(self, ctx: Context) -> Tensor:
        log_ratio = self._log_ratio(ctx)
        return stop_gradient(log_ratio.clamp(max=self.max_ratio.log().to(log_ratio.dtype)).exp())

    def forward(self, ctx: Context) -> Tensor:
        """The clipped ratio, ``[*batch, *agents, 1]``."""
        return ctx.once(self._ratio, ctx)

    def diagnose(self, ctx: Context) -> dict[str, Tensor]:
        """A summary of the ratios before clipping, and the share that is clipped."""
        ratio = self._log_ratio(ctx).exp()
        return {**ctx.summary(ratio, "ratio"), "ratio_clipped": (ratio > self.max_ratio).to(ratio.dtype)}


def check_ratio(ratio: Any) -> None:
    if ratio is not None and not isinstance(ratio, ImportanceRatio):
        raise TypeError(f"ratio must be an rlloss.ImportanceRatio or None, not a {type(ratio).__name__}.")


def weighted(ctx: Context, ratio: ImportanceRatio | None, x: Tensor) -> Tensor:
    return x if ratio is None else x * ctx.as_column("the importance ratio", ratio(ctx), x)
