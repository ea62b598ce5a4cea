"""TorchRL's ``NoisyLinear`` is noisy only while exploring, which a loss does not, so its sigma would not learn."""

from typing import Any

from torch import nn

from rlloss.plumbing.modes import is_in_loss
from rlloss.plumbing.selections import Selection


class _OutsideLosses:
    """Stands in for a layer's ``True``. Inside a loss the layer follows its training mode; no other thread can tell."""

    def __bool__(self) -> bool:
        return not is_in_loss()

    def __reduce__(self) -> Any:
        return bool, (True,)


_noisy_layers = Selection(lambda module: "_use_exploration_type" in module.__dict__)


def let_noise_learn(loss: nn.Module) -> None:
    for module in _noisy_layers(loss):
        if module.__dict__.get("_use_exploration_type") is True:
            module.__dict__["_use_exploration_type"] = _OutsideLosses()
