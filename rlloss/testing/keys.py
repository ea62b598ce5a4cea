"""The checks of declared and renamed keys."""

from collections import defaultdict
from typing import Any

from tensordict import unravel_key
from torch import nn
from torchrl.objectives import LossModule

from rlloss.core.loss import Loss
from rlloss.plumbing.entries import fetch, mask_keys_for, scratch
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, accepted, under_next
from rlloss.testing.probe import Probe, Result, blaming, failure, require_same

# Entries that count when they are there, and so are not listed in in_keys.
OPTIONAL = (
    "truncated",
    "is_init",
    "traj_ids",
    "index",
    "steps_to_next_obs",
    "priority_weight",
    "action_mask",
    "token_log_prob",
)


def keys_by_name(module: nn.Module) -> dict[str, set[Key]]:
    """The keys that each name of ``set_keys`` stands for, in the module and everything below it."""
    found = defaultdict(set)
    stock = [child for child in walk(module) if isinstance(child, LossModule) and not isinstance(child, Loss)]
    hidden = {
        below for child in stock for below in walk(child)[1:]
    }  # A TorchRL loss names its estimator's keys itself.
    for holder in (child for child in walk(module) if child not in hidden):
        for name in accepted(holder):
            key = getattr(holder.tensor_keys, name, None)
            if isinstance(key, str | tuple):
                found[name].add(unravel_key(key))
    return found


def mask_keys(module: Any) -> list[Key]:
    return list(mask_keys_for(getattr(module, "loss_mask_key", "auto")))


def check_declared_keys(probe: Probe) -> None:
    module, named = probe.module, keys_by_name(probe.module)
    optional = [*OPTIONAL, ("collector", "traj_ids"), *(key for name in OPTIONAL for key in named[name])]
    kept = [*module.in_keys, *mask_keys(module), *optional, *map(under_next, optional)]
    when = f"Given only its in_keys, {list(module.in_keys)}"
    cause = "an entry that is read but not declared. Add it to _AcceptedKeys, or list it in reads() or in_keys."
    with blaming(when, cause):
        require_same(probe.baseline, probe.run(probe.batch.select(*kept, strict=False)), when, cause)
    if not probe.is_estimator:
        for name in probe.objectives(probe.baseline.outputs).keys() - set(module.out_keys):
            raise failure(f"{name} is not in out_keys.", "an objective that trains() does not list.")


def _network_keys(module: nn.Module, side: str) -> list[tuple[str, ...]]:
    # A TorchRL loss keeps the networks that it made functional out of its submodules.
    hidden = [x for child in walk(module) for x in child.__dict__.values() if isinstance(x, nn.Module)]
    networks = [child for root in (module, *hidden) for child in walk(root) if not accepted(child)]
    keys = [unravel_key(key) for network in networks for key in getattr(network, side, None) or ()]
    return [(key,) if isinstance(key, str) else key for key in keys]


def _among(key: Key, paths: list[tuple[str, ...]]) -> bool:
    return any(place[: len(path)] == path for path in paths for place in (under_next(key)[1:], under_next(key)))


def check_renaming(probe: Probe) -> None:
    module, named = probe.module, keys_by_name(probe.module)
    read, written = _network_keys(module, "in_keys"), _network_keys(module, "out_keys")
    taken = {key for keys in named.values() for key in keys}
    for key in sorted(taken, key=str):
        names = [name for name, keys in named.items() if key in keys]
        # A network's keys are its own, and one name cannot restore the different keys of two parts.
        if _among(key, read) or any(len(named[name]) > 1 for name in names):
            continue
        new = ("renamed", *under_next(key)[1:])
        moves = {key: new} if under_next(key) in taken else {key: new, under_next(key): under_next(new)}
        moves = {old: to for old, to in moves.items() if fetch(probe.batch, old) is not None}
        if not moves:
            continue
        batch = scratch(probe.batch)
        for old, to in moves.items():
            batch.set(to, batch.pop(old))
        when = f"After set_keys({names[0]}={new!r}) and the same renaming in the batch"
        cause = (
            f"the key {key!r} written out. Declare {names[0]} in the term's _AcceptedKeys, "
            f"and read self.tensor_keys.{names[0]}."
        )
        with blaming(when, cause):
            try:
                module.set_keys(**dict.fromkeys(names, new))
                found = probe.run(batch)
            except KeyError as error:
                if _among(key, written) and repr(new) in str(error):
                    continue  # The new name was used, and the network would have to write it.
                raise
            finally:
                module.set_keys(**dict.fromkeys(names, key))
        outputs = {str(key) if name == str(new) else name: x for name, x in found.outputs.items()}
        require_same(probe.baseline, Result(outputs, *found[1:]), when, cause)
