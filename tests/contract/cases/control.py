"""Categorical critics, shared encoders, constraints, and the control algorithms that are made of them."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import FlowMatchingPolicy, OneStepPolicy, QMixer, TdMpc2QEnsemble, ValueOperator, WorldModel

import rlloss
from rlloss.modules import EnsembleMLP, PolicyPrior, RandomShift, TanhGaussianActor
from tests.contract.cases.value_based import CHOICES, choices, chooser, q_net, twin_q
from tests.support import ACT, OBS, action_spec, critics, gaussian_actor, make_batch, mlp

ATOMS, FEATURES, SIDE, AGENTS = 9, 4, 5, 2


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


class Normalized(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, outputs))

    def forward(self, *inputs):
        x = torch.cat(inputs, -1)
        return self.layers(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def xqc():
    actor = TanhGaussianActor(Normalized(OBS, 2 * ACT), action_spec())
    network = rlloss.CategoricalCritic([Normalized(OBS + ACT, ATOMS) for _ in range(2)], support())
    return rlloss.XQCLoss(actor, network, target_entropy=-ACT, alpha=0.3), make_batch()


def joint_categorical():
    network = categorical()
    return rlloss.JointCategoricalLoss(network, rlloss.ProjectedQ(gaussian_actor(), network)), make_batch()


def moved(loss):
    """With targets that lag behind their networks."""
    for p in loss.trained_parameters():
        p.data += 0.05 * torch.randn_like(p)
    return loss


def team_networks():
    q = TensorDictModule(mlp(OBS, CHOICES), [("agents", "observation")], [("agents", "action_value")])
    keys = [("agents", "chosen_action_value"), "observation"]
    return q, TensorDictModule(QMixer((OBS,), 4, AGENTS, "cpu"), keys, ["chosen_action_value"])


def team_batch(*shape):
    """The team's state is ``observation``, and each agent has a view of it. Each state forbids one other action."""
    batch, views = make_batch(*shape), torch.randn(AGENTS, OBS)
    action = torch.randint(CHOICES, (*batch.shape, AGENTS))
    allowed = torch.arange(CHOICES) != (action.unsqueeze(-1) + 1) % CHOICES
    for rows, mask in ((batch, allowed), (batch["next"], allowed.roll(-1, -3))):
        rows["agents"] = {"observation": rows["observation"].unsqueeze(-2) * views, "action_mask": mask}
    return batch.set(("agents", "action"), action)


def flow_networks(**bounds):
    flow = FlowMatchingPolicy(mlp(OBS + ACT + 1, ACT), ACT, 3, **bounds)
    return flow, OneStepPolicy(mlp(OBS + ACT, ACT), ACT, **bounds), critics()


def latent_networks():
    model = WorldModel(
        TensorDictModule(mlp(OBS, FEATURES), ["observation"], ["latent"]),
        TensorDictModule(mlp(FEATURES + ACT, FEATURES), ["latent", "action"], [("next", "latent")]),
        TensorDictModule(mlp(FEATURES + ACT, ATOMS), ["latent", "action"], [("next", "reward_logits")]),
    )
    ensemble = TdMpc2QEnsemble([mlp(FEATURES + ACT, ATOMS) for _ in range(3)], num_bins=ATOMS, vmin=-3.0, vmax=3.0)
    return model, PolicyPrior(mlp(FEATURES, 2 * ACT)), ensemble


CASES = {
    "projected_q": lambda: (rlloss.ProjectedQ(gaussian_actor(), categorical(), temperature=0.3), make_batch()),
    "mean_double_q": lambda: (rlloss.ClippedDoubleQ(gaussian_actor(), critics(), aggregate="mean"), make_batch()),
    "projected": lambda: fitted(rlloss.CategoricalValueLoss, rlloss.ProjectedQ, batched=True),
    "hl_gauss": lambda: fitted(rlloss.HLGaussLoss, rlloss.ClippedDoubleQ, batched=False),
    "constrained": lambda: (rlloss.Constrained(rlloss.BehaviorCloningLoss(gaussian_actor()), 1.0), make_batch()),
    "cost_limit": cost_limit,
    "encoded": lambda: (rlloss.Encoded(sac_on_features(), encoder()), make_batch()),
    "encoded_pixels": encoded_pixels,
    "joint_categorical": joint_categorical,
    "xqc": xqc,
    "mpo": lambda: (moved(rlloss.MPOLoss(gaussian_actor(), critics(), action_size=ACT, samples=3)), make_batch()),
    "mpo_discrete": lambda: (moved(rlloss.MPOLoss(chooser(), twin_q())), choices()),
    "qmix": lambda: (rlloss.QMixLoss(*team_networks(), lmbda=0.5, double=True), team_batch()),
    "fql": lambda: (rlloss.FQLLoss(*flow_networks(), normalize=True), make_batch()),
    "tdmpc2": lambda: (rlloss.TDMPC2Loss(*latent_networks()), make_batch()),
    "pqn": lambda: (rlloss.PQNLoss(q_net()), choices()),
}

EXEMPT = {
    "qmix": {"missing_key_is_named": "Beside the next state, a missing next view is a BatchError that names it."},
    "xqc": {"micro_batches": "BatchNorm1d"},
    "encoded_pixels": {"missing_key_is_named": "Without the next frames, it asks for the rows' order instead."},
}
