"""A new name for a key reaches every part and estimator below a loss."""

from typing import Any

from tensordict import unravel_key
from torch import nn

from rlloss.core.target_updaters import is_torchrls
from rlloss.plumbing.keys import Keys, accepted, check_accepted, rename, unique
from rlloss.plumbing.torchrl_internals import is_loss_module


def _key_holders(module: nn.Module) -> list[Any]:
    """The modules with keys to rename. One of TorchRL's losses passes names on to its own estimator."""
    holders = [module] if accepted(module) else []
    if is_torchrls(module):
        return holders
    return holders + [holder for child in module.children() for holder in _key_holders(child)]


def _check_none_merges(loss: nn.Module, holders: list[Any], keys: Keys) -> None:
    """One part may have been given an entry of its own, as a cost's estimator is for ``reward``."""
    for name, new in keys.items():
        having = [x for x in holders if name in accepted(x) and getattr(x.tensor_keys, name, None) is not None]
        now = [getattr(x.tensor_keys, name) for x in having]
        own = [key for x, key in zip(having, now, strict=True) if key != getattr(x._AcceptedKeys(), name)]
        if isinstance(new, str | tuple) and len(set(now)) > 1 and any(key != unravel_key(new) for key in own):
            raise ValueError(
                f"{type(loss).__name__} reads {name!r} from {unique(now)} in different places, and would read all from "
                f"{new!r}. Call set_keys on the part that you mean."
            )


def rename_below(loss: nn.Module, keys: Keys) -> None:
    holders = _key_holders(loss)
    check_accepted(type(loss).__name__, keys, [name for holder in holders for name in accepted(holder)])
    _check_none_merges(loss, holders, keys)
    for holder in holders:
        own = {name: key for name, key in keys.items() if name in accepted(holder)}
        if is_loss_module(holder) and not is_torchrls(holder):
            rename(holder, own)
        elif own:
            holder.set_keys(**own)
