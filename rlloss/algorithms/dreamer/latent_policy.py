"""Act in an environment from a world model's latent state."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn
from torchrl.data import Unbounded
from torchrl.envs import TensorDictPrimer

from rlloss.algorithms.dreamer.networks import LATENT
from rlloss.algorithms.dreamer.observations import ObservationScales, embed
from rlloss.algorithms.dreamer.rssm import RSSM
from rlloss.batch.context import Context
from rlloss.core.action_values import action_probabilities
from rlloss.functional.categorical import draw_one_hot
from rlloss.functional.shapes import as_flag
from rlloss.networks.policies import deterministic_action
from rlloss.plumbing.calls import call, check_keyed, missing_input
from rlloss.plumbing.entries import fetch
from rlloss.plumbing.keys import Key, missing_key, under_next


class LatentPolicy(TensorDictModuleBase):
    """What :meth:`WorldModel.policy <rlloss.WorldModel.policy>` returns.

    Each call takes one step. It samples the latent state and the action, or takes their modes if the exploration
    type says so. The belief that it stores with a row is the one that met that row's observation, and zeros at the
    start of an episode.
    """

    #: Sample the latent state whatever the exploration type.
    sample_state = False
    mask_key: Key = "action_mask"

    def __init__(
        self, scales: ObservationScales, encoder: Any, rssm: RSSM, actor: nn.Module, keys: tuple[Key, Key, Key]
    ) -> None:
        super().__init__()
        check_keyed("actor", actor)
        self.scales = scales
        self.encoder = encoder
        self.rssm = rssm
        self.actor: Any = actor
        self.action_key, self.belief_key, self.init_key = action_key, belief_key, init_key = keys
        self.in_keys = [*self.encoder.in_keys, init_key, belief_key]
        self.out_keys = [action_key, belief_key, under_next(belief_key)]

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform that adds the belief to an environment's specs."""
        return TensorDictPrimer({self.belief_key: Unbounded((self.rssm.belief_size,))}, expand_specs=True)

    def _carried(self, td: TensorDictBase, fresh: Tensor) -> Tensor:
        is_init, belief = fetch(td, self.init_key), fetch(td, self.belief_key)
        if is_init is None:
            raise missing_key(self.init_key, td, "The policy resets its state there: add InitTracker() to the env.")
        if belief is None:
            return fresh.new_zeros((*td.shape, len(fresh)))
        return torch.where(as_flag(is_init).reshape(*td.shape, 1), 0.0, belief.to(fresh.dtype))

    def _act(self, latent: TensorDictBase, allowed: Tensor | None) -> Tensor:
        """The action as the RSSM reads it."""
        code = self.rssm.action_code
        if allowed is None or not code.discrete:
            key = self.action_key if self.action_key in self.actor.out_keys else None
            return code(deterministic_action(self.actor, call(self.actor, latent), key), latent.ndim)
        probs, _, _ = action_probabilities(Context(latent.set(self.mask_key, allowed)), self.actor, self.mask_key)
        scores = (
            probs
            if interaction_type() not in (None, InteractionType.RANDOM)
            else probs / torch.empty_like(probs).exponential_()
        )
        return code(scores.argmax(-1, keepdim=True), latent.ndim)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        rssm, fresh = self.rssm, self.rssm.first_belief()
        observations = {}
        for key in self.encoder.in_keys:
            if (x := fetch(td, key)) is None:
                raise missing_input(key, td, self.encoder)
            observations[key] = self.scales(key, x, td.ndim, fresh.dtype)
        carried = self._carried(td, fresh)
        belief = torch.where((carried != 0).any(-1, keepdim=True), carried, fresh)
        probs = rssm.posterior(belief, embed(self.encoder, observations, td.shape, rssm.embedding_size))
        mode = not self.sample_state and interaction_type() not in (None, InteractionType.RANDOM)
        state = draw_one_hot(probs, mode=mode, straight_through=False).flatten(-2)

        action = self._act(TensorDict({LATENT: torch.cat([belief, state], -1)}, td.shape), fetch(td, self.mask_key))
        td.set(self.action_key, rssm.action_code.to_spec(action))
        td.set(self.belief_key, carried)
        return td.set(under_next(self.belief_key), rssm(belief, state, action))
