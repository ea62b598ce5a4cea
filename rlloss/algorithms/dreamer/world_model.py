"""A latent model of the environment, and what it makes of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlloss.algorithms.dreamer.arrivals import Arrivals, pack
from rlloss.algorithms.dreamer.latent_policy import LatentPolicy
from rlloss.algorithms.dreamer.networks import LATENT, ScalarHead, check_scalar_head
from rlloss.algorithms.dreamer.observations import ObservationScales, embed
from rlloss.algorithms.dreamer.rssm import RSSM
from rlloss.batch.episodes import EpisodeKeys, finite_rows, read_terminated
from rlloss.batch.missing_successors import leave_out_lost
from rlloss.batch.order import read_cuts
from rlloss.batch.rows import Rows, shape_error
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import pad_right
from rlloss.networks.moments import RunningMoments
from rlloss.plumbing.calls import call, check_keyed
from rlloss.plumbing.entries import fetch, new_batch
from rlloss.plumbing.faults import can_read, refuse_if
from rlloss.plumbing.keys import Key, Keys, Renamable, under_next, unique


class Posterior(NamedTuple):
    """A batch as the world model sees it. Every tensor starts with ``[*batch, steps]``.

    Attributes:
        layout: Its ``row``, ``first`` and ``mask`` say where each step comes from, and whether it holds data.
        observations: By key, as the networks see them: images in [0, 1], and vectors after ``symlog``.
        seen: Whether a step has an observation of its own. A final one that is not finite does not count.
        action: The action that led to the step, one-hot or in [-1, 1]; zero at a first step.
        reward: The reward received on arriving, ``[..., 1]``; zero at a first step.
        reward_known: False at a first step that may lie in the middle of an episode.
        terminated: Whether the step is terminal.
        belief: ``h``.
        probs: The posterior over ``z``, ``[..., groups, classes]``.
        latent: ``concat(h, z)``, with a straight-through sample of ``z``.
    """

    layout: Arrivals
    observations: dict[Key, Tensor]
    seen: Tensor
    action: Tensor
    reward: Tensor
    reward_known: Tensor
    terminated: Tensor
    belief: Tensor
    probs: Tensor
    latent: Tensor


def latent_batch(latent: Tensor) -> TensorDict:
    """What the heads and the actor read."""
    return new_batch({LATENT: latent}, latent.shape[:-1])


def _by_row(rows: Rows, layout: Arrivals, belief: Tensor, stored: Tensor) -> Tensor:
    """The belief that met each row's own observation, or ``stored`` where the window does not give it."""
    row = torch.arange(rows.shape[-1], device=stored.device).expand(rows.shape).contiguous()
    step = torch.searchsorted(layout.row, row).clamp_max(layout.row.shape[-1] - 1)
    # A row that is masked has no step of its own.
    follows = (layout.mask & ~layout.first).gather(-1, step) & (layout.row.gather(-1, step) == row)
    fresh = belief.take_along_dim((step - 1).clamp_min(0).unsqueeze(-1), -2)  # The step before the one that it gives.
    return torch.where(follows.unsqueeze(-1), fresh.to(stored.dtype), stored)


class WorldModel(Renamable, nn.Module):
    """An encoder, an :class:`~rlloss.modules.RSSM` and the heads that read its ``"latent"``.

    It reads transitions with time as the last batch dimension, or the one named ``"time"``. ``T`` rows become
    ``T + max_starts`` arrival steps: each row gives one, and each sequence one more for its first observation.
    The state is reset wherever an episode or a slice ends.

    Args:
        encoder: Reads the observations, and writes ``"embedding"`` or several entries ``("embedding", name)``.
            An image, which has three dimensions or is a ``uint8`` matrix, arrives in [0, 1]. Anything else arrives
            after ``symlog``.
        rssm: The dynamics.
        decoder: Writes the observations to reconstruct, under their own keys and on those same scales.
        reward: A :class:`~rlloss.modules.TwoHotHead` or a :class:`~rlloss.modules.SymlogHead`.
        continuation: Writes, as its last output, the logit that the episode goes on. Without it, dreams never end.
        max_starts: How many sequences one window may hold. An eager call in one CPU process makes room for more.
            Elsewhere shapes cannot follow the data, and such a batch is refused.
        normalizers: For some observation keys, the moments of the stored values, which you update with each new
            rollout. A vector is standardised before ``symlog``, so that a dimension in small units is not
            neglected. An image is shifted to a mean of 0.5 in every pixel, which removes a still background.
        keys: Other names for the batch's entries, as for :meth:`set_keys`. ``belief`` is off by default; it names
            the belief that :meth:`policy` stores with each row, from which a window then resumes. With
            ``fresh_belief``, each call of a loss writes what :meth:`beliefs` would give into the batch under that name.
    """

    @dataclass
    class _AcceptedKeys(EpisodeKeys):
        action: Key = "action"
        reward: Key = "reward"
        step_count: Key = "step_count"
        steps_to_next_obs: Key = "steps_to_next_obs"
        belief: Key | None = None
        fresh_belief: Key | None = None

    def __init__(
        self,
        encoder: Any,
        rssm: RSSM,
        decoder: Any,
        reward: ScalarHead,
        continuation: nn.Module | None = None,
        *,
        max_starts: int = 1,
        normalizers: Mapping[Key, RunningMoments] | None = None,
        keys: Keys | None = None,
    ) -> None:
        super().__init__()
        check_keyed("encoder", encoder)
        check_keyed("decoder", decoder)
        check_scalar_head("reward", reward)
        if continuation is not None:
            check_keyed("continuation", continuation)
        if max_starts < 1:
            raise ValueError(f"max_starts must be at least 1, not {max_starts}.")
        self.encoder = encoder
        self.rssm = rssm
        self.decoder = decoder
        self.reward = reward
        self.continuation: Any = continuation
        self.max_starts = max_starts
        if stray := [key for key in self.decoder.out_keys if key not in self.encoder.in_keys]:
            raise ValueError(
                f"The decoder writes {stray}, and the encoder reads {list(self.encoder.in_keys)}. Write each "
                "reconstruction under its observation's key, and hide other outputs with decoder.select_out_keys."
            )
        if stray := [key for key in normalizers or {} if key not in self.encoder.in_keys]:
            raise ValueError(f"There are normalizers for {stray}, and the encoder reads {list(self.encoder.in_keys)}.")
        self.scales = ObservationScales(normalizers or {})
        self._start_keys(keys)

    @property
    def in_keys(self) -> list[Key]:
        keys = self.tensor_keys
        now = [*self.encoder.in_keys, keys.action, *([] if keys.belief is None else [keys.belief])]
        return unique([*now, *map(under_next, [*self.encoder.in_keys, keys.reward, keys.done, keys.terminated])])

    def observe(self, td: TensorDictBase) -> Posterior:
        """Filter a batch of transitions. The result keeps its gradient, and ``td`` stays as it was."""
        return self.posterior(Rows(td))

    def posterior(self, rows: Rows) -> Posterior:
        """The same for a loss's context: computed once per call, and shared by all terms."""
        return rows.once(self._observe, rows)

    def _observe(self, rows: Rows) -> Posterior:
        keys, dtype = self.tensor_keys, self.rssm.from_belief.weight.dtype
        if rows.get(keys.steps_to_next_obs) is not None:
            raise ValueError(
                f"The batch has {keys.steps_to_next_obs!r}, so its rows span several steps, and a world model learns "
                "single ones. Collect without MultiStep."
            )
        like = torch.empty((*rows.shape, 1), dtype=dtype, device=rows[keys.action].device)
        leave_out_lost(rows, keys, self.encoder.in_keys)
        layout = self._lay_out(rows, read_cuts(rows, keys, like).squeeze(-1))
        ended = read_terminated(rows, keys, like).squeeze(-1)
        observations, seen = self._observations(rows, layout, ended, dtype)
        action = layout.choose(0.0, self._action(rows))
        # Samplers set is_init at the start of every slice, so only the step count proves an episode's start.
        reward_known = ~layout.first
        if rows.get(keys.step_count) is not None:
            reward_known = reward_known | (layout.take(rows.column(keys.step_count, like)).squeeze(-1) == 0)

        embedding = embed(self.encoder, observations, layout.row.shape, self.rssm.embedding_size)
        belief, state, probs = self.rssm.observe(embedding, action, layout.first, self._restarts(rows, layout))
        if keys.belief is not None and keys.fresh_belief is not None:
            rows.write(keys.fresh_belief, _by_row(rows, layout, belief.detach(), rows[keys.belief]))
        return Posterior(
            layout,
            observations,
            seen,
            action,
            layout.choose(0.0, rows.column(under_next(keys.reward), like)),
            reward_known & layout.mask,
            layout.take(ended) & ~layout.first,
            belief,
            probs,
            torch.cat([belief, state], -1).to(dtype),
        )

    def _lay_out(self, rows: Rows, cuts: Tensor) -> Arrivals:
        layout = pack(cuts, rows.mask, self.max_starts)
        if can_read(cuts):
            lacking = int(layout.dropped.max())
            return pack(cuts, rows.mask, self.max_starts + lacking) if lacking else layout
        refuse_if(
            (layout.dropped > 0).any(),
            f"A window holds more than max_starts={self.max_starts} episodes or slices, so its last steps would be "
            "lost. Raise the WorldModel's max_starts.",
        )
        return layout

    def _observations(
        self, rows: Rows, layout: Arrivals, ended: Tensor, dtype: torch.dtype
    ) -> tuple[dict[Key, Tensor], Tensor]:
        observations, lost = {}, torch.zeros_like(ended)
        for key in self.encoder.in_keys:
            now, after = rows[key], rows[under_next(key)]
            if after.shape != now.shape:
                raise shape_error(under_next(key), after.shape, f"the shape of {key!r}, {list(now.shape)},")
            if after.is_floating_point():
                # The step still teaches the reward and the ending, so the last real observation stands in.
                missing = ended & ~finite_rows(after, ended.ndim)
                after, lost = torch.where(pad_right(missing, after.ndim), now, after), lost | missing
            observations[key] = self.scales(key, layout.choose(now, after), ended.ndim, dtype)
        return observations, layout.mask & (layout.first | ~layout.take(lost))

    def _action(self, rows: Rows) -> Tensor:
        key, code = self.tensor_keys.action, self.rssm.action_code
        action = rows[key]
        if tuple(action.shape[len(rows.shape) :]) not in code.stored_shapes():
            raise shape_error(key, action.shape, f"the shape of the RSSM's actions, {[*rows.shape, *code.shape]},")
        return code(action, len(rows.shape))

    def _restarts(self, rows: Rows, layout: Arrivals) -> Tensor:
        """The belief that each step would have as a first one. A stored belief of zeros marks an episode's start."""
        key, fresh = self.tensor_keys.belief, self.rssm.first_belief()
        if key is None:
            return fresh.expand(*layout.row.shape, -1)
        if rows[key].shape != (*rows.shape, len(fresh)):
            raise shape_error(key, rows[key].shape, f"{[*rows.shape, len(fresh)]}")
        stored = stop_gradient(layout.take(rows[key])).to(fresh.dtype)
        return torch.where((stored != 0).any(-1, keepdim=True), stored, fresh)

    @torch.no_grad()
    def beliefs(self, td: TensorDictBase) -> Tensor:
        """The batch's stored beliefs as the model would compute them now, to write back into a replay buffer.

        The first row of each sequence keeps its own, since nothing in the batch precedes it.
        """
        if self.tensor_keys.belief is None:
            raise ValueError("This model reads no stored beliefs. Switch that on with set_keys(belief='belief').")
        rows = Rows(td)
        posterior = self.posterior(rows)
        return rows.restore(_by_row(rows, posterior.layout, posterior.belief, rows[self.tensor_keys.belief]))

    def decoded(self, latent: Tensor) -> dict[Key, Tensor]:
        """The decoder's outputs by key, on the networks' scales."""
        result = call(self.decoder, latent_batch(latent))
        return {key: fetch(result, key) for key in self.decoder.out_keys}

    def continuation_logit(self, latent: Tensor) -> Tensor:
        """The logit that the episode goes on, without a trailing 1."""
        key = self.continuation.out_keys[-1]
        logit = fetch(call(self.continuation, latent_batch(latent)), key)
        if logit.shape not in (latent.shape[:-1], (*latent.shape[:-1], 1)):
            raise shape_error(key, logit.shape, f"one logit a step, {[*latent.shape[:-1], 1]},")
        return logit.reshape(latent.shape[:-1]).to(latent.dtype)

    @torch.no_grad()
    def predict(self, td: TensorDictBase, *, context: int) -> TensorDict:
        """Compare a batch's observations with the model's, to see what it has learned.

        The result is ``[*batch, steps]``, with ``"mask"`` and three groups of observations: ``"real"``,
        ``"reconstructed"`` from the posterior, and ``"imagined"``. The last sees the first ``context`` steps of each
        sequence, which ``"sees"`` marks, and then follows the recorded actions with the prior alone. Vectors are in
        their own units, and images in [0, 1].
        """
        if context < 1:
            raise ValueError(f"context must be at least 1 step, not {context}.")
        posterior, rssm = self.observe(td), self.rssm
        layout = posterior.layout
        steps = torch.arange(layout.row.shape[-1], device=layout.row.device)
        sees = steps - (steps * layout.first).cummax(-1).values < context
        latents = [posterior.latent[..., 0, :]]
        for step in range(1, len(steps)):
            imagined = rssm.imagine(latents[-1], posterior.action[..., step, :])[0]
            latents.append(torch.where(sees[..., step, None], posterior.latent[..., step, :], imagined))
        groups = {
            "real": {key: posterior.observations[key] for key in self.decoder.out_keys},
            "reconstructed": self.decoded(posterior.latent),
            "imagined": self.decoded(torch.stack(latents, -2)),
        }
        result = TensorDict(mask=posterior.seen, sees=sees, batch_size=layout.row.shape)
        rows = Rows(td)
        for name, group in groups.items():
            for key, x in group.items():
                result[name, key] = self.scales.invert(key, x, rows[key], len(rows.shape))
        return result

    def policy(self, actor: nn.Module, *, sample_state: bool = False, mask_key: Key | None = None) -> LatentPolicy:
        """A recurrent policy for a collector or a rollout, which shares this model's networks and ``actor``.

        It reads the observations and ``is_init``, so give the environment an ``InitTracker``. It writes the action,
        within its bounds, and carries ``belief`` from step to step. ``env.append_transform(
        policy.make_tensordict_primer())`` declares that entry. With ``sample_state`` it samples the latent state also
        without exploration, as the official code does: the actor was trained on samples, and never on modes.

        It takes only the discrete actions that an entry ``action_mask`` allows. ``mask_key`` names another entry, and
        lists it among the ``in_keys``.
        """
        keys = self.tensor_keys
        names = (keys.action, keys.belief or "belief", keys.is_init)
        policy = LatentPolicy(self.scales, self.encoder, self.rssm, actor, names)
        policy.sample_state = sample_state
        if mask_key is not None:
            policy.mask_key, policy.in_keys = mask_key, [*policy.in_keys, mask_key]
        return policy
