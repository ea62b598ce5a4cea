"""What makes TorchRL's ``SoftUpdate`` and ``HardUpdate`` move every ``Target`` below a loss.

They look among the named children for ``target_<x>_params``, keep the tensors of that attribute and of ``<x>_params``,
and read the first again before each step. That read is when the tensors that they kept are pointed at today's.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.modules import TdMpc2QEnsemble

from rlloss.networks.targets import HALF, Copied, Pair, Target, follow, pair_of, resume_average
from rlloss.plumbing.selections import Selection
from rlloss.plumbing.torchrl_internals import is_loss_module, target_pairs


class _Served:
    """The aliases that a loss's updaters hold: targets, and sources that claim to learn, as TorchRL requires."""

    def __init__(self) -> None:
        self.targets: list[Tensor] = []
        self.sources: list[Tensor] = []
        self.is_asked_anew = True


# Kept outside the loss, so that its copies and pickles hold none of them.
_served: WeakKeyDictionary[nn.Module, _Served] = WeakKeyDictionary()


def _averaged(every: list[Pair]) -> list[Pair]:
    """What an updater has to average. The rest is copied here."""
    pairs = []
    for pair in every:
        target, source = pair
        if type(pair) is Copied:
            target.copy_(source)
            continue
        pairs.append((target, source))
        if target.dtype in HALF:
            pairs.append((average := resume_average(target), source.float()))
            target.copy_(average)
    return pairs


class TargetUpdaters(nn.Module):
    """The base of ``Loss`` that finds its targets, and serves them to the updaters."""

    def _targets(self) -> tuple[list[Pair], list[Target]]:
        """Each tensor of the targets that keep the common pace, with its source; and the other targets."""
        pairs, paced = [], []
        for module in _target_holders(self):
            if isinstance(module, Target) and module.has_own_pace:
                paced.append(module)
            elif isinstance(module, Target):
                pairs += module.pairs()
            else:
                pairs += [pair_of(target, source) for target, source in target_pairs(module)]
        return pairs, paced

    def _target_pairs(self) -> list[Pair]:
        """Each tensor of each target that moves, with its source."""
        pairs, paced = self._targets()
        return pairs + [pair for target in paced if target.tau != 0 for pair in target.pairs()]

    def _move_targets(self, tau: float | Tensor) -> bool:
        """Returns whether there is any."""
        pairs, paced = self._targets()
        follow(pairs, tau)
        for target in paced:
            target._step(tau)
        return bool(pairs or paced)

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        yield from super().named_children()
        if not torch.compiler.is_compiling() and self._target_pairs():
            _served.setdefault(self, _Served()).is_asked_anew = True
            yield "target_tracked_params", nn.Identity()

    def children(self) -> Iterator[nn.Module]:
        return (child for _, child in nn.Module.named_children(self))

    @torch.no_grad()
    def _serve(self) -> _Served:
        common, paced = self._targets()
        if any(target.tau != 0 for target in paced):
            raise ValueError(
                "TorchRL's updaters move all targets alike, and a Target here has its own tau or every. Use "
                "loss.update_targets(tau) or rlloss.Update."
            )
        served, pairs = _served.setdefault(self, _Served()), _averaged(common)
        if len(pairs) != len(served.targets):
            if not served.is_asked_anew:
                raise RuntimeError("A network behind a Target has gained or lost a layer. Build the updater anew.")
            served.targets = [target.detach() for target, _ in pairs]
            served.sources = [source.detach().requires_grad_() for _, source in pairs]
        for position, (target, source) in enumerate(pairs):
            served.targets[position].data, served.sources[position].data = target.data, source.data
        return served

    @property
    def target_tracked_params(self) -> Any:
        served = self._serve()
        served.is_asked_anew = False
        return TensorDict({str(position): x for position, x in enumerate(served.targets)})

    @property
    def tracked_params(self) -> Any:
        return TensorDict({str(position): x for position, x in enumerate(self._serve().sources)})


def is_torchrls(module: nn.Module) -> bool:
    """Whether ``module`` is a loss, but none of rlloss."""
    return is_loss_module(module) and not isinstance(module, TargetUpdaters)


_target_holders = Selection(lambda module: isinstance(module, Target | TdMpc2QEnsemble) or is_torchrls(module))
