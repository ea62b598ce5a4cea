"""Whole updates (forward, backward, Adam and targets) of each contender, from the same weights and batch.

Each builder returns ``{name: (objectives, update)}``; ``objectives()`` gives the total loss, to compare before timing.
"""

import copy
import math
from functools import partial

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.nn.functional import softplus
from torchrl.data import Bounded, Categorical
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import SoftUpdate

import rlloss
from rlloss.modules import EnsembleMLP, TanhGaussianActor
from tests.peers import stock_dqn, stock_iql, stock_ppo, stock_sac, stock_td3

# HalfCheetah's sizes.
OBS, ACT, TAU = 17, 6, 0.005
# Thousands of larger steps on one batch would diverge, and a step costs the same at any size.
LR = 1e-6


def mlp(inputs, outputs, width):
    return MLP(inputs, outputs, num_cells=[width, width], activation_class=nn.ReLU)


def stochastic_actor(width, distribution):
    network = nn.Sequential(mlp(OBS, 2 * ACT, width), NormalParamExtractor("exp"))
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=distribution, return_log_prob=True)


def make_critics(width, members):
    return [ValueOperator(mlp(OBS + ACT, 1, width), ["observation", "action"]) for _ in range(members)]


def transitions(rows):
    done = torch.rand(rows, 1) < 0.01
    following = {
        "observation": torch.randn(rows, OBS),
        "reward": torch.randn(rows, 1),
        "terminated": done,
        "done": done,
    }
    return TensorDict(
        observation=torch.randn(rows, OBS), action=torch.rand(rows, ACT) * 2 - 1, next=following, batch_size=[rows]
    )


def contender(objectives, parameters, move_targets=None):
    optimizer = torch.optim.Adam(parameters, LR, fused=True)

    def update():
        optimizer.zero_grad()
        objectives().backward()
        optimizer.step()
        if move_targets is not None:
            move_targets()

    return objectives, update


def ours(loss, batch, compile, targets=True):
    optimizer = torch.optim.Adam(loss.trained_parameters(), LR, fused=True)
    update = rlloss.Update(loss, optimizer, TAU if targets else None, compile=compile)
    return lambda: rlloss.total(loss(batch)), partial(update, batch)


def theirs(loss, batch, targets=True):
    move = SoftUpdate(loss, tau=TAU).step if targets else None

    def objectives():
        return sum(x for name, x in loss(batch).items() if name.startswith("loss"))

    return contender(objectives, loss.parameters(), move)


def as_one_product(members, width):
    network = EnsembleMLP(OBS + ACT, members=len(members), hidden=(width, width))
    with torch.no_grad():
        for depth in (0, 2, 4):
            network.layers[depth].weight.copy_(torch.stack([q.module[depth].weight.T for q in members]))
            network.layers[depth].bias.copy_(torch.stack([q.module[depth].bias[None] for q in members]))
    return ValueOperator(network, ["observation", "action"])


def bare_sac(network, members, batch):
    """SAC as one would write it by hand, with no checks, keys or metrics."""
    network, critics = copy.deepcopy((network, nn.ModuleList(q.module for q in members)))
    targets, log_alpha = copy.deepcopy(critics).requires_grad_(False), nn.Parameter(torch.zeros(()))
    weights, target_weights = list(critics.parameters()), list(targets.parameters())
    state, action = batch["observation"], batch["action"]
    following, reward, terminated = (batch["next", key] for key in ("observation", "reward", "terminated"))

    def act(observation):
        loc, log_scale = network(observation).chunk(2, -1)
        noise = torch.randn_like(loc)
        x = loc + log_scale.exp() * noise
        log_prob = -0.5 * noise**2 - log_scale - 0.5 * math.log(2 * math.pi) - 2 * (math.log(2) - x - softplus(-2 * x))
        return x.tanh(), log_prob.sum(-1, keepdim=True)

    def values(networks, *inputs):
        return torch.cat([q(*inputs) for q in networks], -1)

    def objectives():
        alpha = log_alpha.detach().exp()
        with torch.no_grad():
            next_action, log_prob = act(following)
            soft = values(targets, following, next_action).amin(-1, True) - alpha * log_prob
            target = reward + 0.99 * ~terminated * soft
        critic_loss = (values(critics, state, action) - target).square().sum(-1).mean()
        fresh, log_prob = act(state)
        for weight in weights:
            weight.requires_grad_(False)
        actor_loss = (alpha * log_prob - values(critics, state, fresh).amin(-1, True)).mean()
        for weight in weights:
            weight.requires_grad_(True)
        return critic_loss + actor_loss + log_alpha * (ACT - log_prob.detach()).mean()

    move = torch.no_grad()(lambda: torch._foreach_lerp_(target_weights, weights, TAU))
    return contender(objectives, [*network.parameters(), *weights, log_alpha], move)


def sac(width, rows, members=2, compile=False):
    actor, critics, batch = stochastic_actor(width, TanhNormal), make_critics(width, members), transitions(rows)
    network = actor.module[0].module[0]
    lean_actor = TanhGaussianActor(copy.deepcopy(network), Bounded(-1.0, 1.0, (ACT,)))
    lean = rlloss.SACLoss(lean_actor, as_one_product(critics, width), target_entropy=-ACT)
    return {
        "TorchRL": theirs(stock_sac(actor, critics, -ACT), batch.copy()),
        "rlloss": ours(rlloss.SACLoss(actor, rlloss.Ensemble(critics), target_entropy=-ACT), batch, compile),
        "rlloss, own networks": ours(lean, batch, compile),
        "bare PyTorch": bare_sac(network, critics, batch),
    }


def td3(width, rows, compile=False):
    actor = TensorDictModule(nn.Sequential(mlp(OBS, ACT, width), nn.Tanh()), ["observation"], ["action"])
    critics, batch, spec = make_critics(width, 2), transitions(rows), Bounded(-1.0, 1.0, (ACT,))
    return {
        "TorchRL": theirs(stock_td3(actor, critics, spec), batch.copy()),
        "rlloss": ours(rlloss.TD3Loss(actor, rlloss.Ensemble(critics), action_spec=spec), batch, compile),
    }


def ppo(width, rows, compile=False, distribution=IndependentNormal):
    actor, value, batch = stochastic_actor(width, distribution), ValueOperator(mlp(OBS, 1, width)), transitions(rows)
    with torch.no_grad():
        batch["action_log_prob"] = actor.get_dist(batch.copy()).log_prob(batch["action"])
    batch["advantage"], batch["value_target"] = torch.randn(2, rows, 1)
    return {
        "TorchRL": theirs(stock_ppo(actor, value), batch.copy(), targets=False),
        "rlloss": ours(rlloss.PPOLoss(actor, value), batch, compile, targets=False),
    }


def dqn(width, rows, compile=False):
    q, batch = QValueActor(mlp(OBS, ACT, width), spec=Categorical(ACT)), transitions(rows)
    batch["action"] = torch.randint(ACT, (rows,))
    return {"TorchRL": theirs(stock_dqn(q), batch.copy()), "rlloss": ours(rlloss.DQNLoss(q), batch, compile)}


def iql(width, rows, compile=False):
    actor, critics, value = (
        stochastic_actor(width, TanhNormal),
        make_critics(width, 2),
        ValueOperator(mlp(OBS, 1, width)),
    )
    batch = transitions(rows)
    return {
        "TorchRL": theirs(stock_iql(actor, critics, value), batch.copy()),
        "rlloss": ours(rlloss.IQLLoss(actor, rlloss.Ensemble(critics), value), batch, compile),
    }


def check_same_objective(contenders):
    """Each draws its noise in the same order, so one seed gives them all the same number."""
    totals = {}
    for name, (objectives, _) in contenders.items():
        torch.manual_seed(1)
        totals[name] = objectives().detach()
    for name, total in totals.items():
        torch.testing.assert_close(total, totals["TorchRL"], rtol=1e-4, atol=1e-4, msg=lambda m, n=name: f"{n}: {m}")
