"""TorchRL's planner as a policy whose steps can be compiled."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torchrl.modules import TdMpc2Planner

from rlloss.functional.shapes import as_flag
from rlloss.plumbing.calls import call, read_inputs
from rlloss.plumbing.entries import fetch, put, scratch
from rlloss.plumbing.torchrl_internals import plan_each, planning


class PriorPolicy(TensorDictModuleBase):
    """The prior on the encoder's latent state. It takes its mean unless it is exploring."""

    def __init__(self, encoder: Any, prior: Any) -> None:
        super().__init__()
        self.encoder, self.prior = encoder, prior
        self.in_keys, self.out_keys = list(encoder.in_keys), list(prior.out_keys[:1])

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        result = call(self.prior, call(self.encoder, scratch(tensordict)))
        explores = interaction_type() in (None, InteractionType.RANDOM)
        return tensordict.set(self.out_keys[0], result[self.prior.out_keys[0 if explores else 1]])


class PlanningPolicy(TensorDictModuleBase):
    """Acts as TorchRL's ``TdMpc2Planner`` does, but never waits for the device, and so can be compiled.

    It needs ``is_init``, and carries its last plan from step to step as ``plan``.
    """

    def __init__(self, planner: TdMpc2Planner) -> None:
        super().__init__()
        self.planner: Any = planner
        self.in_keys = [planner.observation_key, planner.is_init_key, "plan"]
        self.out_keys = [planner.action_key, "plan", ("next", "plan")]

    def without_planning(self) -> TensorDictModuleBase:
        """A policy in which the same encoder and prior act alone. It takes their mean unless it is exploring."""
        return PriorPolicy(self.planner.world_model.encoder, self.planner.policy_prior)

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        planner = self.planner
        (is_init,) = read_inputs(self, tensordict, [planner.is_init_key])
        with planning(planner):
            latent = call(planner.world_model.encoder, scratch(tensordict))[planner.latent_key]
            before = latent.new_zeros((*tensordict.shape, planner.horizon, planner.action_dim))
            if (stored := fetch(tensordict, "plan")) is not None:
                before = torch.where(as_flag(is_init).reshape(*tensordict.shape, 1, 1), before, stored)
            action, plan = plan_each(planner, latent, before)
        put(tensordict, planner.action_key, action)
        put(tensordict, "plan", before)
        return tensordict.set(("next", "plan"), plan)
