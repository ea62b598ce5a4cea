"""What the terms of one call share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.nn import CompositeDistribution
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent
from torchrl.modules import GRUModule, LSTMModule, TransformerModule

from rlloss.batch.episodes import EpisodeKeys, episode_keys, finite_rows, read_terminated
from rlloss.batch.missing_successors import complete_next, leave_out_lost
from rlloss.batch.order import restart_networks
from rlloss.batch.repeated_ends import check_no_end_repeats
from rlloss.batch.rows import Rows, shape_error
from rlloss.batch.saturation import rescored
from rlloss.batch.stored_actions import check_not_replaced, check_was_chosen, check_within_bounds
from rlloss.batch.successors import successors
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import as_dtype
from rlloss.functional.statistics import both, masked_max, masked_mean, masked_min, summary
from rlloss.networks.policies import act, deterministic_action, distribution, is_stochastic, log_prob_key
from rlloss.networks.scoring import (
    action_shape,
    add_components,
    as_action,
    bounds_of,
    choices_of,
    draw,
    entropy,
    has_entropy,
    is_reparameterized,
    log_prob,
)
from rlloss.plumbing.calls import memory_keys, recurrent
from rlloss.plumbing.coefficients import note_capture
from rlloss.plumbing.entries import fetch, put, scratch
from rlloss.plumbing.faults import BatchError
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, accepted, as_path, missing_key, under_next, unique


class Supplied(NamedTuple):
    """What the caller of an estimator has for it, beside the batch.

    Attributes:
        params: The weights for its value network, from one of TorchRL's functional losses.
        target_params: The same, for the value of what follows.
        values: Whether the batch holds that network's values already, so that it need not run.
        continuation: What multiplies each row's discount, ``[*batch, 1]``.
    """

    params: TensorDictBase | None = None
    target_params: TensorDictBase | None = None
    values: bool = False
    continuation: Tensor | None = None


class _Estimates(Protocol):
    def _target_in(self, ctx: "Context") -> Tensor: ...

    def _outputs_in(self, ctx: "Context") -> dict[Key, Tensor]: ...


class Context(Rows):
    """One call's view of the batch, which :meth:`Loss.terms <rlloss.Loss.terms>` receives.

    ``ctx[key]`` reads an entry. Time is always the last batch dimension here, and masked rows hold nothing that a
    network could not take, so a term need not think about either. Whatever the methods compute is shared by all parts
    of a :class:`~rlloss.Compose`: do not change it in place.

    Attributes:
        batch: The batch as described, a ``TensorDict``.
        mask: Which rows count, ``[*batch]``, or ``None`` if all do.
        shape: The batch's shape.
    """

    reduction = "mean"

    def __init__(
        self,
        td: TensorDictBase,
        *,
        mask: Tensor | None = None,
        mask_key: Key | None = "auto",
        supplied: Supplied | None = None,
        owner: nn.Module | None = None,
    ) -> None:
        super().__init__(td, mask=mask, mask_key=mask_key, owner=owner)
        self.supplied = supplied or Supplied()
        #: The estimators that have looked for the rows' successors.
        self.completed: list[nn.Module] = []
        #: The shapes that :meth:`mean` has been given.
        self.averaged: list[torch.Size] = []

    def read_by(self, owner: nn.Module, mask_key: Key | None) -> Self:
        """Prepare the batch for the networks of ``owner``, and refuse a mask that it would overlook."""
        if self._accelerator is not None:
            note_capture(owner)
        if mask_key == "auto":
            self._check_no_mask_is_overlooked(owner)
            check_no_end_repeats(self)
        if self.shape and self.shape.numel() and self.get("is_init") is not None and (networks := recurrent(owner)):
            self.memory = unique(key for network in networks for key in memory_keys(network))
            self.has_transformer = any(isinstance(network, TransformerModule) for network in networks)
            names = [m.tensor_keys for m in walk(owner) if "traj_ids" in accepted(m)]
            restart_networks(self, names[0] if names else EpisodeKeys())
            is_ambiguous = self.shape[-1] == 1 and self["is_init"].shape == self.shape
            if is_ambiguous and any(isinstance(network, LSTMModule | GRUModule) for network in networks):
                # They would squeeze time away, and take the rows for one sequence.
                put(self.batch, "is_init", self["is_init"].unsqueeze(-1))
        return self

    def _check_no_mask_is_overlooked(self, owner: nn.Module) -> None:
        masks = fetch(self.batch, "masks")  # As pad_sequence writes them.
        nested = (
            [("masks", *as_path(key)) for key in masks.keys(True, True)] if isinstance(masks, TensorDictBase) else []
        )
        keys: list[Key] = ["mask", "masks", *nested[:1]]
        for key in keys:
            fits = isinstance(flags := fetch(self.batch, key), Tensor) and flags.numel() == self.shape.numel()
            if fits and key not in getattr(owner, "in_keys", ()):
                raise BatchError(
                    f"The batch has an entry {key!r}, which may mark padding, or mean 'not done'. On the "
                    f"{type(owner).__name__}, set loss_mask_key = {key!r} to leave out the rows where it is false, or "
                    "None to count every row."
                )

    def differentiates(self, component: nn.Module) -> bool:
        """Whether any part of the loss that is being called says so in :meth:`Loss.differentiates`."""
        return getattr(self.owner, "differentiates", lambda _: True)(component)

    def over(self, td: TensorDictBase, mask: Tensor | None = None) -> "Context":
        """A context for a derived batch, such as a dream, in which only ``mask`` says which rows count."""
        derived = Context(td, mask=mask, mask_key=None, owner=self.owner)
        derived.memory = self.memory
        return derived

    def replacing(self, entries: Mapping[Key, Any]) -> "Context":
        """A context for the same rows and masks, with other ``entries``."""
        same = self.over(scratch(self.batch, entries), self.mask if self.agent_mask is None else self.agent_mask)
        same._same_as = self
        return same

    def following(self, in_keys: list[Key], keys: Any = None) -> "Context":
        """A context for the ``"next"`` entries, for a term that learns from the next observation.

        A terminated row whose ``in_keys`` are not finite there has no final observation, and is masked. ``keys`` are
        the term's ``tensor_keys``, if it can rename the flags.
        """
        keys = episode_keys(keys)
        leave_out_lost(self, keys, in_keys)
        terminated = read_terminated(self, keys).reshape(*self.shape, -1).any(-1)
        finite = torch.ones_like(terminated)
        for key in in_keys:
            finite = finite & finite_rows(self[under_next(key)], len(self.shape))
        return self.over(successors(self, keys, None), both(self.mask, finite | ~terminated))

    def successors(self, in_keys: Sequence[Key], keys: Any = None) -> TensorDictBase:
        """The ``"next"`` entries for a network that reads ``in_keys``; a terminated row holds its own observation."""
        keys = episode_keys(keys)
        complete_next(self, keys, in_keys)
        for key in in_keys:
            if key != keys.is_init and key not in self.memory:
                self[under_next(key)]  # Names the whole key if it is missing; the network would only know its end.
        return successors(self, keys, read_terminated(self, keys), reads=in_keys)

    def _dist(self, actor: Any) -> Distribution:
        return distribution(actor, scratch(self.batch), self._trunks())

    def dist(self, actor: Any) -> Distribution:
        """The distribution of ``actor`` on the batch. A plain ``TanhNormal`` comes as the equal ``TanhGaussian``."""
        return self.once(self._dist, actor)

    def _sample(self, actor: Any) -> tuple[Any, Tensor | None]:
        return draw(self.dist(actor))

    def sample(self, actor: Any, key: Key | None = None, *, deterministic: bool = False) -> tuple[Any, Any]:
        """A fresh action, reparameterised if possible, and its log-probability, ``[*batch, *agents]``.

        A deterministic actor gives what it writes at ``key`` (by default ``"action"``), and ``None``. So does
        any actor if ``deterministic`` is set.
        """
        if deterministic and is_stochastic(actor):
            return act(actor, self.batch, key, deterministic=True)
        if is_stochastic(actor):
            return self.once(self._sample, actor)
        return deterministic_action(actor, self.run(actor), key), None

    def _action(self, dist: Any, key: Key) -> Tensor:
        action, expected = self[key], action_shape(dist)
        if action.shape != expected and not ((*action.shape, 1) == expected or action.shape == (*expected, 1)):
            raise shape_error(key, action.shape, f"the shape of the actor's actions, {list(expected)},")
        action = action if action.shape == expected else action.reshape(expected)
        if (count := choices_of(dist)) is not None:
            action = self.as_index(key, action, count)
        check_within_bounds(self, bounds_of(dist, action), key, action.detach())
        return as_action(dist, action)

    def as_index(self, key: Key, action: Tensor, count: int) -> Tensor:
        """A stored choice among ``count`` actions as integers. One out of range would bring a GPU down."""
        index = action.long().clamp(0, count - 1)
        self.refuse(
            index != action,
            f"{key!r} must hold whole numbers from 0 to {count - 1}, one for each of the network's outputs. Subtract "
            "the first action's number, or mask the rows that hold no action.",
        )
        return index

    def _log_prob(self, actor: Any, key: Key) -> Tensor:
        dist = self.dist(actor)
        if isinstance(dist, CompositeDistribution):
            nested = isinstance(self.get(key), TensorDictBase)
            places = {
                name: unravel_key((key, name)) if nested and self.get(name) is None else name for name in dist.dists
            }
            actions = {name: self._action(part, places[name]).detach() for name, part in dist.dists.items()}
            return log_prob(dist, actions)
        return log_prob(dist, self._action(dist, key).detach())

    def log_prob(self, actor: Any, key: Key = "action") -> Tensor:
        """The log-probability that ``actor`` now gives the stored action, ``[*batch, *agents]``."""
        return self.once(self._log_prob, actor, key)

    def _stored_score(self, dist: Any, key: Key) -> Tensor:
        stored, expected = self[key], dist.batch_shape
        if type(dist) is Independent and stored.shape == (*expected, *dist.event_shape):
            return stored.flatten(len(expected)).sum(-1)  # A bare Normal stores a log-probability for each element.
        if stored.shape not in (expected, (*expected, 1)):
            advice = " (several choices that form one action need Independent)" if isinstance(dist, Categorical) else ""
            raise shape_error(key, stored.shape, f"{list(expected)}, with or without a trailing 1{advice},")
        return stored.reshape(expected)

    def log_ratio(self, actor: Any, action_key: Key = "action", key: Key = "action_log_prob") -> Tensor:
        """``log pi(a) - log pi_old(a)``, ``[*batch, *agents]``, with the old log-probability as stored at ``key``."""
        dist, new = self.dist(actor), self.log_prob(actor, action_key)
        if self.get(key) is None and not isinstance(dist, CompositeDistribution):
            advice = "Collect with return_log_prob=True, or name the entry with set_keys(sample_log_prob=...)."
            if self.get(beside := log_prob_key(action_key)) is not None:
                advice = f"Call set_keys(sample_log_prob={beside!r})."
            raise missing_key(key, self.batch, advice)
        if not isinstance(dist, CompositeDistribution):
            old = self._stored_score(dist, key)
        elif isinstance(self.get(key), Tensor):
            old = self.as_column(key, self[key], new.unsqueeze(-1)).squeeze(-1)
        else:
            old = add_components([self._stored_score(part, log_prob_key(name)) for name, part in dist.dists.items()])
        check_was_chosen(self, actor, key, old, new)
        check_not_replaced(self, actor, dist, action_key, lambda: self._action(dist, action_key), old)
        old = rescored(self, actor, dist, action_key, as_dtype(old, new.dtype))
        return new - stop_gradient(old)

    def _entropy(self, actor: Any) -> Tensor:
        dist = self.dist(actor)
        if not has_entropy(dist) and is_reparameterized(dist) and (score := self.sample(actor)[1]) is not None:
            return -score
        return entropy(dist)

    def entropy(self, actor: Any) -> Tensor:
        """The entropy of ``actor``, ``[*batch, *agents]``: the closed form, or ``-log pi`` of the shared sample."""
        return self.once(self._entropy, actor)

    def target(self, estimator: _Estimates) -> Tensor:
        """The target of ``estimator`` as a constant, ``[*batch, *agents, 1]``."""
        return self.once(estimator._target_in, self)

    def outputs(self, estimator: _Estimates) -> dict[Key, Tensor]:
        """All that a call of ``estimator`` would write, such as its advantage, as constants."""
        return self.once(estimator._outputs_in, self)

    def mean(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The mean of ``x``, ``[*batch, ...]``, over the valid rows that ``mask`` also selects; 0 if there are none."""
        self.averaged.append(x.shape)
        return masked_mean(x, both(self.mask_for(x), mask))

    def min(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The smallest such element, detached; NaN if there is none."""
        return masked_min(x, both(self.mask_for(x), mask))

    def max(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The largest such element, detached; NaN if there is none."""
        return masked_max(x, both(self.mask_for(x), mask))

    def summary(self, x: Tensor, prefix: str) -> dict[str, Tensor]:
        """The mean, standard deviation, min and max of ``x`` over the valid rows, as ``prefix_mean`` and so on."""
        return summary(x, prefix, self.mask_for(x))


def context_for(owner: Any, td: TensorDictBase, supplied: Supplied | None = None) -> Context:
    """``td`` as a call of ``owner``, a loss or an estimator, reads it."""
    mask_key = owner.loss_mask_key
    return Context(td, mask_key=mask_key, supplied=supplied, owner=owner).read_by(owner, mask_key)
