"""Categorical critics, shared encoders, constraints, and the control algorithms that are made of them."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import ValueOperator

import rlloss
from rlloss.modules import EnsembleMLP, RandomShift, TanhGaussianActor
from tests.support import ACT, OBS, action_spec, critics, gaussian_actor, make_batch, mlp

ATOMS, FEATURES, SIDE = 9, 4, 5


def support():
    return torch.linspace(-6, 6, ATOMS)


def categorical(batched=False):
    if batched:
        return rlloss.CategoricalCritic(EnsembleMLP(OBS + ACT, ATOMS, hidden=[8], activation=nn.Tanh), support())
    return rlloss.CategoricalCritic([mlp(OBS + ACT, ATOMS) for _ in range(2)], support())


def fitted(term, estimator, batched):
    network = categorical(batched)
    return term(network, estimator(gaussian_actor(), rlloss.Target(network), temperature=0.3)), make_batch()


def sac_on_features():
    actor = TanhGaussianActor(mlp(FEATURES, 2 * ACT), action_spec(), in_keys=["features"])
    twins = rlloss.Ensemble(ValueOperator(mlp(FEATURES + ACT, 1), ["features", "action"]) for _ in range(2))
    return rlloss.SACLoss(actor, twins, target_entropy=-ACT)


def encoder():
    return TensorDictModule(mlp(OBS, FEATURES), ["observation"], ["features"])


class FromBytes(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2 * SIDE * SIDE, FEATURES)

    def forward(self, pixels):
        return self.layer(pixels.flatten(-3).to(self.layer.weight.dtype) / 255).tanh()


def with_pixels(batch):
    """Frames of bytes that chain where the observations do."""
    weights = torch.randn(OBS, 2 * SIDE * SIDE)
    for rows in (batch, batch["next"]):
        rows["pixels"] = ((rows.pop("observation") @ weights).sigmoid() * 255).byte().unflatten(-1, (2, SIDE, SIDE))
    return batch


def encoded_pixels():
    sac = sac_on_features()
    loss = rlloss.Compose({"sac": sac, "cloning": rlloss.BehaviorCloningLoss(sac["actor"].actor)})
    network = TensorDictModule(FromBytes(), ["pixels"], ["features"])
    return rlloss.Encoded(loss, network, ["sac.qvalue", "cloning"], RandomShift(1)), with_pixels(make_batch())


def cost_limit():
    cost = rlloss.QPolicyLoss(gaussian_actor(), critics(), aggregate="max")
    return rlloss.Constrained(rlloss.Compose({"cost": cost}, weights={"cost": -1.0}), 0.3), make_batch()


CASES = {
    "projected_q": lambda: (rlloss.ProjectedQ(gaussian_actor(), categorical(), temperature=0.3), make_batch()),
    "mean_double_q": lambda: (rlloss.ClippedDoubleQ(gaussian_actor(), critics(), aggregate="mean"), make_batch()),
    "projected": lambda: fitted(rlloss.CategoricalValueLoss, rlloss.ProjectedQ, batched=True),
    "hl_gauss": lambda: fitted(rlloss.HLGaussLoss, rlloss.ClippedDoubleQ, batched=False),
    "constrained": lambda: (rlloss.Constrained(rlloss.BehaviorCloningLoss(gaussian_actor()), 1.0), make_batch()),
    "cost_limit": cost_limit,
    "encoded": lambda: (rlloss.Encoded(sac_on_features(), encoder()), make_batch()),
    "encoded_pixels": encoded_pixels,
}

EXEMPT = {
    "cost_limit": {"pessimism": "The cautious critic of a cost is the highest."},
    "encoded_pixels": {"missing_key_is_named": "Without the next frames, it asks for the rows' order instead."},
}
