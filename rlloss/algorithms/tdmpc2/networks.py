"""The policy prior, the ensemble's values, and their running scale."""

import math
from typing import Any, Literal

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from rlloss.functional.gradients import stop_gradient
from rlloss.functional.quantiles import masked_quantiles
from rlloss.functional.shapes import widen
from rlloss.functional.two_hot import symexp
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.keys import Key
from rlloss.plumbing.torchrl_internals import ensemble_logits


class _Prior(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, latent: Tensor) -> tuple[Tensor, ...]:
        features = self.network(latent)
        mean, raw = widen(features).chunk(2, -1)
        log_std, noise = 6 * raw.tanh() - 4, torch.randn_like(mean)
        action = (mean + log_std.exp() * noise).tanh()
        surprise = (0.5 * noise.square() + log_std + 0.5 * math.log(2 * math.pi)).sum(-1, keepdim=True)
        entropy = surprise + (1 - action.square() + 1e-6).log().sum(-1, keepdim=True)
        return action.to(features.dtype), mean.tanh().to(features.dtype), log_std, entropy, surprise * mean.shape[-1]


class PolicyPrior(TensorDictModule):
    """TD-MPC2's policy over latent states, for actions in [-1, 1]. TorchRL builds its equal only through Hydra.

    ``network`` returns the means, and then what a tanh maps to log standard deviations in [-10, 2]. It writes
    ``action``, which is always a sample, ``mean``, ``log_std``, ``entropy`` and ``scaled_entropy``.
    """

    def __init__(self, network: nn.Module, *, latent_key: Key = "latent", action_key: Key = "action") -> None:
        super().__init__(_Prior(network), [latent_key], [action_key, "mean", "log_std", "entropy", "scaled_entropy"])


def bins_of(critics: Any, like: Tensor) -> Tensor:
    """The ensemble's bins, in symlog space. The reward head shares them."""
    return torch.linspace(critics.vmin, critics.vmax, critics.num_bins, dtype=widen(like).dtype, device=like.device)


def two_values(critics: Any, latent: Tensor, action: Tensor, weights: Literal["frozen", "target"]) -> Tensor:
    """The values of two members, drawn at random, ``[*batch, 2]``."""
    logits = ensemble_logits(critics, latent, action, weights)
    logits = widen(logits.index_select(-2, torch.randperm(critics.num_q, device=logits.device)[:2]))
    return symexp((logits.softmax(-1) * bins_of(critics, logits)).sum(-1))


class RunningScale(Tunable):
    """Follows the distance between the 5th and the 95th percentile, or 1 if that is more. It starts at 1."""

    rate: Tensor
    levels: Tensor
    value: Tensor

    def __init__(self, rate: float = 0.01) -> None:
        super().__init__()
        self.register_coefficient("rate", rate, 0, 1)
        self.register_exact("levels", torch.tensor([0.05, 0.95], dtype=torch.float64))
        self.register_exact("value", torch.ones((), dtype=torch.float64))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """The scale, as a constant. In training it first follows the ``x`` that ``mask`` selects."""
        if self.training:
            low, high = masked_quantiles(x, self.levels, mask).to(self.value.dtype).unbind()
            moved = torch.lerp(self.value, (high - low).clamp_min(1), self.rate)
            self.value.copy_(torch.where(moved.isfinite(), moved, self.value))
        return stop_gradient(self.value.to(x.dtype, copy=True))
