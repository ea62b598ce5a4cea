"""Get a distribution or an action out of any kind of actor."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    TensorDictModuleWrapper,
    TensorDictSequential,
)
from tensordict.nn.distributions import Delta as TensorDictDelta
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.parallel import DistributedDataParallel
from torchrl.modules import (
    Actor,
    AdditiveGaussianModule,
    Delta,
    EGreedyModule,
    IndependentNormal,
    OneHotCategorical,
    OrnsteinUhlenbeckProcessModule,
    TanhDelta,
    TanhNormal,
)

from rlloss._torch import uncompiled
from rlloss.functional.shapes import widen
from rlloss.networks.distributions import Gaussian, TanhGaussian
from rlloss.networks.eval_mode import InEvalMode
from rlloss.networks.scoring import draw, over_action_vectors
from rlloss.networks.targets import Target
from rlloss.plumbing.calls import (
    Memo,
    call,
    explaining_missing_keys,
    missing_input,
    output,
    resume_memory,
    split_actor,
)
from rlloss.plumbing.entries import fetch, map_leaves, put, scratch
from rlloss.plumbing.faults import can_read, refuse_if
from rlloss.plumbing.freezing import Frozen, walk, while_frozen
from rlloss.plumbing.keys import Key, MissingKeyError, as_path
from rlloss.plumbing.protocols import StochasticActor

POINT_MASSES = (Delta, TanhDelta, TensorDictDelta)
# Their checks wait for the device, and raise on one rank alone. The fault flag finds the same NaN and indices.
UNCHECKED = (torch.distributions.Categorical, torch.distributions.Normal, OneHotCategorical)
# They act only while collecting.
EXPLORATION = (AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule)


def log_prob_key(action_key: Key) -> Key:
    """Where TorchRL's actors store the log-probability of the action at ``action_key``."""
    return f"{action_key}_log_prob" if isinstance(action_key, str) else (*action_key[:-1], f"{action_key[-1]}_log_prob")


def bounds(action_spec: Any) -> tuple[Tensor, Tensor]:
    """The finite ``low`` and ``high`` of a bounded spec, or of the only leaf of a composite one."""
    if hasattr(action_spec, "values") and len(leaves := list(action_spec.values(True, True))) == 1:
        action_spec = leaves[0]
    space = getattr(action_spec, "space", None)
    low, high = getattr(space, "low", None), getattr(space, "high", None)
    if low is None or high is None or not low.is_floating_point() or not (high - low).isfinite().all():
        raise ValueError(
            f"action_spec must be continuous with finite bounds, such as Bounded(-1, 1, (2,)): {action_spec}"
        )
    # A batched environment repeats its bounds for each copy, and the training batch has another size.
    while low.ndim > 1 and (low == low[0]).all() and (high == high[0]).all():
        low, high = low[0], high[0]
    return torch.atleast_1d(low).clone(), torch.atleast_1d(high).clone()


def half_range_of(actor: Any, action_spec: Any = None) -> Tensor | None:
    """Half the distance between the action's bounds: those of ``action_spec``, or else those that ``actor`` keeps."""
    if action_spec is not None:
        low, high = bounds(action_spec)
    else:
        holders = [(vars(m).get("distribution_kwargs") or {**vars(m), **m._buffers}) for m in walk(actor)]
        found = [(x["low"], x["high"]) for x in holders if x.get("low") is not None and x.get("high") is not None]
        if not found:
            return None
        low, high = map(torch.as_tensor, found[-1])
    return torch.where(high > low, (high - low) / 2, 1.0)


class NoRoomError(ValueError):
    """An element of the action can take only one value, so it has no density."""


def check_room(low: Any, high: Any) -> None:
    """Refuse bounds between which no density exists."""
    if (equal := low >= high) is not False and (equal := torch.as_tensor(equal)).any():
        first = int(equal.flatten().nonzero()[0])
        low, high = (float(torch.as_tensor(x).expand(equal.shape).flatten()[first]) for x in (low, high))
        raise NoRoomError(
            f"Element {first} of the action has no room between its bounds: low is {low:g} and high is {high:g}. "
            "Leave that element out of the action."
        )


def _inner(actor: Any) -> tuple[list[Any], Any] | None:
    """For a wrapper or a sequence: the modules that run first, and the one that chooses the action."""
    if isinstance(actor, Frozen | Target | InEvalMode | DistributedDataParallel):
        return [], actor.module
    if uncompiled(actor) is not actor:
        return [], uncompiled(actor)
    if hasattr(type(actor), "get_dist"):
        return None
    if isinstance(actor, TensorDictModuleWrapper):
        return [], actor.td_module
    if isinstance(actor, TensorDictSequential):
        steps = [step for step in actor if not isinstance(step, EXPLORATION)]
        return (steps[:-1], steps[-1]) if steps else None
    return None


def _chooser(actor: Any) -> Any:
    return actor if (inner := _inner(actor)) is None else _chooser(inner[1])


def is_stochastic(actor: Any) -> bool:
    """Whether ``actor`` gives a distribution that is more than a point mass, whatever it is wrapped in."""
    actor = _chooser(actor)
    if (parts := split_actor(actor)) is not None:
        if not isinstance(parts[1], ProbabilisticTensorDictModule):
            return is_stochastic(parts[1])
        actor = parts[1]
    if isinstance(actor, ProbabilisticTensorDictModule):
        return actor.distribution_class not in POINT_MASSES
    return hasattr(type(actor), "get_dist") and type(actor).get_dist is not Actor.get_dist


def check_stochastic(actor: Any, user: str) -> StochasticActor:
    if not is_stochastic(actor):
        found = "gives a point mass" if hasattr(type(_chooser(actor)), "get_dist") else "has none"
        raise TypeError(f"{user} needs a stochastic actor, one with get_dist(td), and {type(actor).__name__} {found}.")
    return actor


def stored_action_keys(actor: Any, action: Key, score: Key | None = None) -> list[Key]:
    """The entries that hold the actions of ``actor``, and their log-probabilities if ``score`` is given."""
    actor = _chooser(actor)
    components = list(getattr(actor, "dist_sample_keys", ()))
    if len(components) < 2 and not any(
        m.__dict__.get("distribution_class") is CompositeDistribution for m in walk(actor)
    ):
        return [action] if score is None else [action, score]
    if score is None:
        return components
    return [*components, *([score] if score in actor.out_keys else map(log_prob_key, components))]


def _lean(head: Any, td: TensorDictBase) -> Distribution | None:
    """Our equal of the head's distribution, if it is one of TorchRL's Gaussians with its ordinary options.

    Those take longer to build and evaluate than a small network does to run, and ``TanhNormal`` waits for the device.
    """
    squashed = head.distribution_class is TanhNormal
    if not (squashed or head.distribution_class is IndependentNormal):
        return None
    options = {**head.distribution_kwargs}
    options.update({name: fetch(td, key) for name, key in zip(head.dist_keys, head.in_keys, strict=True)})
    loc, scale = options.pop("loc", None), options.pop("scale", None)
    if options.pop("tanh_loc", False) or options.pop("event_dims" if squashed else "event_dim", None) not in (None, 1):
        return None
    if not (isinstance(loc, Tensor) and isinstance(scale, Tensor) and loc.ndim > td.ndim):
        return None
    if not all(name in ("low", "high") and isinstance(x, Tensor | float | int) for name, x in options.items()):
        return None
    if squashed and options:
        low, high = options.get("low", -1.0), options.get("high", 1.0)
        if all(not isinstance(x, Tensor) or can_read(x) for x in (low, high)):
            check_room(low, high)
        elif any(isinstance(x, Tensor) and x.device == loc.device for x in (low, high)):
            refuse_if((low >= high).any(), "An element of the action has no room between its bounds. Leave it out.")
    return TanhGaussian(loc, scale, **options) if squashed else Gaussian(loc, scale, **options)


def _wide_logits(name: Key, x: Any) -> Any:
    """A categorical distribution normalises as it is built, in the dtype that it is given."""
    return widen(x) if isinstance(x, Tensor) and as_path(name)[-1] in ("logits", "probs") else x


def build_distribution(head: Any, td: TensorDictBase) -> Distribution:
    """What a ``ProbabilisticTensorDictModule`` makes of the parameters in ``td``, a batch that may be written to."""
    if (lean := _lean(head, td)) is not None:
        return lean
    for name, key in zip(head.dist_keys, head.in_keys, strict=True):
        if (x := fetch(td, key)) is None:
            raise missing_input(key, td, head)
        if (wide := map_leaves(_wide_logits, x) if isinstance(x, TensorDictBase) else _wide_logits(name, x)) is not x:
            put(td, key, wide)
    if head.distribution_class in UNCHECKED and "validate_args" not in head.distribution_kwargs:
        parameters = {name: fetch(td, key) for name, key in zip(head.dist_keys, head.in_keys, strict=True)}
        return head.distribution_class(**parameters, **head.distribution_kwargs, validate_args=False)
    return head.get_dist(td)


def head_of(actor: Any) -> Any:
    """The module of ``actor`` that builds its distribution."""
    actor = _chooser(actor)
    return actor if (parts := split_actor(actor)) is None else head_of(parts[1])


def distribution(actor: Any, td: TensorDictBase, memo: Memo | None = None) -> Distribution:
    """``actor.get_dist(td)``, which may write into ``td``."""
    if isinstance(actor, Frozen):
        return while_frozen(actor, lambda module: distribution(module, td))
    if isinstance(actor, InEvalMode):
        return actor._apply_to(lambda module: distribution(module, td))
    resume_memory(actor, td)
    if (
        isinstance(actor, ProbabilisticTensorDictModule)
        and type(actor).get_dist is ProbabilisticTensorDictModule.get_dist
    ):
        return over_action_vectors(build_distribution(actor, td), td.ndim)
    parts = _inner(actor) or split_actor(actor)
    if parts is None:
        stochastic = (
            actor if hasattr(type(actor), "get_dist") else check_stochastic(actor, "A distribution over actions")
        )
        return over_action_vectors(explaining_missing_keys(stochastic.get_dist, actor, td), td.ndim)
    for step in parts[0]:
        td = call(step, td, memo)
    return distribution(parts[1], td, memo)


def deterministic_action(actor: Any, result: TensorDictBase, key: Key | None) -> Tensor:
    """The action in ``result``, which a deterministic ``actor`` wrote; without a ``key``, its likeliest output."""
    if key is None:
        key = "action" if "action" in actor.out_keys else actor.out_keys[-1]
    return output(actor, result, key, "action")


def act(actor: Any, td: TensorDictBase, key: Key | None, *, deterministic: bool = False) -> tuple[Any, Tensor | None]:
    """An action for ``td``, reparameterised if possible, and its log-probability unless it is deterministic."""
    if is_stochastic(actor):
        dist = distribution(actor, scratch(td))
        if not deterministic:
            return draw(dist)
        if isinstance(dist, Gaussian | TanhGaussian):
            return dist.deterministic_sample, None
    return deterministic_action(actor, call(actor, scratch(td)), key), None


def with_action(td: TensorDictBase, action: Any, key: Key, reader: Any) -> TensorDictBase:
    """A copy of ``td`` in which the network ``reader`` will find ``action`` instead of the stored one."""
    td = scratch(td)
    reads = [as_path(name) for name in reader.in_keys]

    def is_read(entries: dict[Key, Tensor]) -> bool:
        return any(as_path(name)[: len(read)] == read for name in entries for read in reads)

    entries = {key: action} if isinstance(action, Tensor) else dict(action.items(True, True))
    if not is_read(entries) and not isinstance(action, Tensor):  # The components of one action, under its key.
        entries = {(*as_path(key), *as_path(name)): x for name, x in entries.items()}
    if not is_read(entries):
        raise MissingKeyError(
            f"The critic reads {list(reader.in_keys)}, so it would not see the action at {list(entries)}. "
            "Name the key it reads with set_keys(action=...)."
        )
    for name, value in entries.items():
        put(td, name, value)
    return td
