"""A new name for a key reaches every part and estimator below a loss."""

from typing import Any

from torch import nn

from rlloss.core.target_updaters import is_torchrls
from rlloss.plumbing.keys import Keys, accepted, check_accepted, rename
from rlloss.plumbing.torchrl_internals import is_loss_module


def _key_holders(module: nn.Module) -> list[Any]:
    """The modules with keys to rename. One of TorchRL's losses passes names on to its own estimator."""
    holders = [module] if accepted(module) else []
    if is_torchrls(module):
        return holders
    return holders + [holder for child in module.children() for holder in _key_holders(child)]


def rename_below(loss: nn.Module, keys: Keys) -> None:
    holders = _key_holders(loss)
    check_accepted(type(loss).__name__, keys, [name for holder in holders for name in accepted(holder)])
    for holder in holders:
        own = {name: key for name, key in keys.items() if name in accepted(holder)}
        if is_loss_module(holder) and not is_torchrls(holder):
            rename(holder, own)
        elif own:
            holder.set_keys(**own)
