"""Read action values from any critics: continuous or discrete, one or several, numbers or quantiles."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Categorical, OneHotCategorical
from torchrl.modules import DistributionalQValueModule

from rlloss._torch import own_modules, unobserved
from rlloss.batch.context import Context
from rlloss.batch.rows import shape_error
from rlloss.functional.shapes import as_flag, widen
from rlloss.networks.categorical_critic import CategoricalCritic
from rlloss.networks.ensembles import Backbone, Ensemble
from rlloss.networks.targets import Target
from rlloss.plumbing.calls import without_choice
from rlloss.plumbing.freezing import Frozen, frozen
from rlloss.plumbing.keys import Key, as_path
from rlloss.plumbing.torchrl_internals import has_sparse_mask

_SEVERAL = (Ensemble, Backbone, CategoricalCritic)


@dataclass
class CriticKeys:
    """The keys that these functions read. Add them to a term's ``_AcceptedKeys`` by inheriting from this class."""

    action: Key = "action"
    state_action_value: Key = "state_action_value"
    action_value: Key = "action_value"
    action_mask: Key = "action_mask"


def _reads_action(critics: Any, key: Key = "action") -> bool:
    paths = map(as_path, critics.in_keys)
    return any(path[: len(as_path(key))] == as_path(key)[: len(path)] or "action" in path for path in paths)


def is_discrete(critics: Any, keys: CriticKeys, ctx: Context | None = None) -> bool:
    """Whether ``critics`` write a value for every action, instead of reading one.

    Under the name ``state_action_value``, that takes a ``ctx`` with a stored action, which they do not read.
    """
    written = critics.out_keys
    if keys.state_action_value not in written:
        return keys.action_value in written
    return (ctx is None or isinstance(ctx.get(keys.action), Tensor)) and not _reads_action(critics, keys.action)


def _find(critics: Any, kinds: Any) -> Any:
    """The outermost module of these kinds in ``critics``."""
    modules = [critics.module if isinstance(critics, Frozen) else critics]
    for module in modules:
        if issubclass(type(module), kinds):
            return module
        modules += [child for child in own_modules(module).values() if child is not None]
    return None


def has_members(critics: Any) -> bool:
    return _find(critics, _SEVERAL) is not None


def _written_key(critics: Any, key: Key) -> Key:
    """TorchRL's ``DiscreteIQLLoss`` has its critics write the value of every action as ``state_action_value``."""
    is_renamed = key == "action_value" and key not in critics.out_keys and "state_action_value" in critics.out_keys
    return "state_action_value" if is_renamed and not _reads_action(critics) else key


def _values_only(critics: Any) -> Any:
    """``critics`` without a final choice of action, which takes as long as a small network does."""
    wrapped = isinstance(critics, Frozen) or (type(critics) is Target and unobserved(critics))
    network = critics.module if wrapped else critics
    if (values := without_choice(network)) is network:
        return critics
    return frozen(values) if isinstance(critics, Frozen) else values


def _split(critics: Any, x: Tensor) -> Tensor:
    ensemble = _find(critics, _SEVERAL)
    if isinstance(ensemble, Ensemble):
        return x.unflatten(-1, (len(ensemble.members), -1))
    if isinstance(ensemble, CategoricalCritic):
        return x.unsqueeze(-1)
    if ensemble is not None:
        return x.unsqueeze(-1) if ensemble.out_features is None else x
    return x.unsqueeze(-2)


def by_member(ctx: Context, critics: Any, key: Key, result: TensorDictBase | None = None) -> Tensor:
    """What ``critics`` write at ``key``, as ``[*batch, *agents, members, outputs]``."""
    if _find(critics, DistributionalQValueModule) is not None:
        raise TypeError(
            "A DistributionalQValueActor writes logits over atoms, and this needs a value for each action. Use "
            "CategoricalValueLoss on CategoricalDoubleQ."
        )
    result = ctx.run(_values_only(critics)) if result is None else result
    return _split(critics, ctx.columns_of(critics, result, _written_key(critics, key), str(key)))


def member_values(ctx: Context, critics: Any, result: TensorDictBase, key: Key) -> Tensor:
    """The value that each member of ``critics`` wrote into ``result``, ``[*batch, *agents, members]``."""
    x = ctx.columns_of(critics, result, key, "state_action_value")
    ensemble = _find(critics, _SEVERAL)
    is_several = False
    if isinstance(ensemble, Ensemble) and x.shape[-1] > len(ensemble.members):
        inner = [_find(member, _SEVERAL) for member in ensemble.members]
        is_several = any(each is None or getattr(each, "out_features", None) for each in inner)
    elif isinstance(ensemble, Backbone) and x.shape[result.ndim :][-2:] == (ensemble.members, ensemble.out_features):
        is_several, x = x.shape[-1] > 1, x.squeeze(-1)
    if is_several:
        raise ValueError(
            f"Each member of the critics writes several numbers as {key!r}, such as quantiles, and this would read "
            "them as members. For quantiles use QuantileLoss on TruncatedQuantiles, and aggregate='mean' for the "
            "actor. If they are members, give each to the Ensemble."
        )
    return x


def aggregated(q: Tensor, how: str) -> Tensor:
    """The ``"min"``, ``"mean"`` or ``"max"`` of the members in the last dimension, which stays as 1."""
    return {"min": torch.amin, "mean": torch.mean, "max": torch.amax}[how](q, -1, True)  # type: ignore[operator]


def is_categorical(critics: Any) -> bool:
    """Whether there is a :class:`~rlloss.CategoricalCritic` in ``critics``."""
    return _find(critics, CategoricalCritic) is not None


def support_of(critics: Any, user: str) -> Tensor:
    """The atoms of the :class:`~rlloss.CategoricalCritic` in ``critics``, which ``user`` needs."""
    if not isinstance(found := _find(critics, _SEVERAL), CategoricalCritic):
        raise TypeError(
            f"{user} needs one CategoricalCritic. For several members, give it a list of networks instead of joining "
            "several in an Ensemble."
        )
    return found.support


def member_logits(ctx: Context, critics: Any, result: TensorDictBase | None = None) -> Tensor:
    """The logits that a :class:`~rlloss.CategoricalCritic` writes, ``[*batch, *agents, members, atoms]``."""
    return ctx.columns_of(critics, ctx.run(critics) if result is None else result, "state_action_logits", "logits")


def by_outcome(ctx: Context, critics: Any, key: Key) -> Tensor:
    """What a discrete critic expects of each action, as ``[*batch, *agents, actions, K]`` quantiles or logits."""
    x = ctx.columns_of(critics, ctx.run(_values_only(critics)), _written_key(critics, key), "action_value")
    if x.ndim < len(ctx.shape) + 2:
        raise ValueError(f"The network must write [*batch, actions, K], and it writes {list(x.shape)}.")
    return x if _find(critics, DistributionalQValueModule) is None else x.mT


def chosen(ctx: Context, values: Tensor, key: Key) -> Tensor:
    """From ``values``, ``[*batch, *agents, any, actions]``, those of the index or one-hot action at ``key``."""
    action, rows, count = ctx[key], values.shape[:-2], values.shape[-1]
    if action.shape == (*rows, count) and count > 1:
        action = widen(action if action.is_floating_point() else action.float())
        ctx.refuse(
            (action.sum(-1) - 1).abs() > 0.01,
            f"{key!r} is not one-hot. For several choices at once, let the network write [*batch, choices, actions], "
            "and store an index for each. Mask the rows that hold no action.",
        )
        action = action.argmax(-1)
    elif action.shape not in (rows, (*rows, 1)):
        raise shape_error(key, action.shape, f"an index, {list(rows)}, or a one-hot vector of {count},")
    else:
        action = ctx.as_index(key, action, count)
    return values.gather(-1, action.reshape(*rows, 1, 1).expand(*values.shape[:-1], 1)).squeeze(-1)


def q_values(ctx: Context, critics: Any, keys: CriticKeys) -> Tensor:
    """Each member's value of the stored action, ``[*batch, *agents, members]``."""
    if is_discrete(critics, keys, ctx):
        key = keys.state_action_value if keys.state_action_value in critics.out_keys else keys.action_value
        return chosen(ctx, by_member(ctx, critics, key), keys.action)
    return member_values(ctx, critics, ctx.run(critics), keys.state_action_value)


def legal_actions(ctx: Context, like: Tensor, key: Key) -> Tensor:
    """Which of the actions in ``like``, ``[*batch, *agents, actions]``, the optional mask at ``key`` allows.

    A mask that allows nothing, as a final state's may, allows everything.
    """
    if (mask := ctx.get(key)) is None:
        return torch.ones_like(like, dtype=torch.bool)
    if mask.shape != like.shape:
        raise shape_error(key, mask.shape, f"a flag for each action, {list(like.shape)},")
    mask = as_flag(mask)
    return mask | ~mask.any(-1, keepdim=True)


def action_probabilities(ctx: Context, actor: Any, key: Key) -> tuple[Tensor, Tensor, Tensor]:
    """A discrete actor's probabilities over the legal actions, their logarithms, and which actions are legal.

    All are ``[*batch, *agents, actions]``. Both numbers are 0 for an illegal action, so that their product is too.
    """
    dist = ctx.dist(actor)
    if not isinstance(dist, Categorical | OneHotCategorical) or has_sparse_mask(dist):
        raise TypeError(
            f"This needs an actor with a probability for each discrete action, not a {type(dist).__name__}."
        )
    logits = widen(dist.logits)
    legal = legal_actions(ctx, logits, key) & ~logits.isneginf()
    log_probs = logits.masked_fill(~legal, -torch.inf).log_softmax(-1)
    return log_probs.exp(), log_probs.masked_fill(~legal, 0.0), legal
