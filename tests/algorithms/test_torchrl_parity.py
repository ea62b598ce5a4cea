"""The losses and estimators give TorchRL's numbers and gradients on the same weights."""

import copy
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torchrl import objectives
from torchrl.data import Categorical, OneHot
from torchrl.modules import DistributionalQValueActor, QValueActor, ValueOperator
from torchrl.objectives.value.functional import vtrace_advantage_estimate

import rlloss
from tests.contract.cases.value_based import ATOMS, CHOICES, choices, q_net, quantile_critics, support
from tests.peers import stock_dqn, stock_iql, stock_ppo, stock_with_critics
from tests.support import (
    ACT,
    OBS,
    action_spec,
    critics,
    deterministic_actor,
    discrete_actor,
    gaussian_actor,
    gradients,
    make_batch,
    mlp,
    value_net,
)


class SameDraws(TorchFunctionMode):
    """Every normal draw is 0.3 and every uniform one lies at 0.7 of its range, in whatever order they are made."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in ("normal_", "randn", "randn_like"):
            return out.fill_(0.3)
        if name == "normal":
            return args[0] + 0.3 * args[1] + torch.zeros_like(out)
        if name == "uniform_":
            return out.fill_(args[1] + 0.7 * (args[2] - args[1]))
        return out.fill_(0.7) if name == "rand_like" else out


def by_name(network):
    return [p for _, p in sorted(network.named_parameters())]


def stacked(objective, members):
    return [torch.stack(each) for each in zip(*(gradients(objective, by_name(q)) for q in members), strict=True)]


def stock_gradients(objective, params):
    return gradients(
        objective, [p for _, p in sorted((".".join(k), p) for k, p in params.items(True, True)) if p.requires_grad]
    )


def agree(ours, stock, batch, routes):
    """``routes`` maps our objective's name to theirs, our network, and the name of their parameters."""
    with SameDraws():
        found, expected = ours(batch.clone()), stock(batch.clone())
    for name, (theirs, network, params) in routes.items():
        assert_close(found[name], expected[theirs], msg=lambda m, name=name: f"{name}: {m}")
        if isinstance(network, rlloss.Ensemble):
            mine = stacked(found[name], network.members)
        else:
            mine = gradients(found[name], by_name(network))
        if params is not None:
            assert any(x.any() for x in mine)
            assert_close(list(mine), list(stock_gradients(expected[theirs], getattr(stock, params))))


def usual(actor, twins, **more):
    return {
        "loss_qvalue": ("loss_qvalue", twins, "qvalue_network_params"),
        "loss_actor": ("loss_actor", actor, "actor_network_params"),
        **more,
    }


def move_apart(network, params):
    """Change the trained weights on both sides, so that they differ from their targets."""
    with torch.no_grad():
        for name, p in network.named_parameters():
            p.add_(torch.randn_like(p) / 2)
            params[tuple(name.split("."))].copy_(p)


def unmasked(*shape, **options):
    return choices(*shape, **options).exclude("action_mask", ("next", "action_mask"))


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("error", "theirs"), [("huber", "smooth_l1"), ("squared", "l2")])
def test_dqn(one_hot, double, masked, error, theirs):
    spec = (OneHot if one_hot else Categorical)(CHOICES)
    q = QValueActor(mlp(OBS, CHOICES), spec=spec, action_mask_key="action_mask" if masked else None)
    ours, stock = rlloss.DQNLoss(q, double=double, error=error), stock_dqn(q, double_dqn=double, loss_function=theirs)
    move_apart(q, stock.value_network_params)
    batch = (choices if masked else unmasked)(30, one_hot=one_hot)
    agree(ours, stock, batch, {"loss_qvalue": ("loss", q, "value_network_params")})


def test_c51():
    network = nn.Sequential(mlp(OBS, ATOMS * CHOICES), nn.Unflatten(-1, (ATOMS, CHOICES)))
    peer = DistributionalQValueActor(copy.deepcopy(network), support(), spec=Categorical(CHOICES))
    stock, batch = objectives.DistributionalDQNLoss(peer, gamma=0.99), unmasked(30)
    objectives.SoftUpdate(stock, tau=0.1)
    q = TensorDictModule(lambda x: network(x).mT, ["observation"], ["action_value"])
    found = rlloss.CategoricalValueLoss(q, rlloss.CategoricalDoubleQ(q, q, support()))(batch.clone())["loss_qvalue"]
    expected = stock(batch)["loss"]
    assert_close(found, expected)
    assert_close(gradients(found, by_name(network)), gradients(expected, by_name(stock)))


def test_discrete_sac():
    actor, twins = discrete_actor(), rlloss.Ensemble([q_net(), q_net()])
    options = {"action_space": "categorical", "num_actions": CHOICES, "loss_function": "l2", "alpha_init": 0.3}
    stock = stock_with_critics(objectives.DiscreteSACLoss, actor, twins.members, target_entropy=0.5, **options)
    ours = rlloss.DiscreteSACLoss(actor, twins, target_entropy=0.5, alpha=0.3)
    agree(ours, stock, unmasked(30), usual(actor, twins))
    assert_close(ours(batch := unmasked(30))["loss_alpha"], stock(batch)["loss_alpha"])


def test_tqc():
    actor, twins = gaussian_actor(), quantile_critics()
    stock = stock_with_critics(objectives.TQCLoss, actor, twins.members, target_entropy=-ACT, alpha_init=0.3)
    ours = rlloss.TQCLoss(actor, twins, target_entropy=-ACT, alpha=0.3)
    agree(ours, stock, make_batch(30), usual(actor, twins, loss_alpha=("loss_alpha", ours["alpha"], None)))


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(OBS + ACT), mlp(OBS + ACT, 1))

    def forward(self, observation, action):
        return self.layers(torch.cat([observation, action], -1))


def test_crossq():
    actor = gaussian_actor()
    twins = rlloss.Ensemble(ValueOperator(Normalised(), ["observation", "action"]) for _ in range(2))
    options = {"target_entropy": -ACT, "alpha_init": 0.3, "loss_function": "l2"}
    stock = stock_with_critics(objectives.CrossQLoss, actor, twins.members, **options)
    ours, batch = rlloss.CrossQLoss(actor, twins, target_entropy=-ACT, alpha=0.3), make_batch(30)
    # TorchRL lets the state after a termination into the statistics.
    batch["next", "terminated"] = torch.zeros(30, 1, dtype=torch.bool)
    with SameDraws():
        found, expected = ours(batch.clone()), stock(batch.clone())
    for name in ("loss_qvalue", "loss_actor", "loss_alpha"):
        assert_close(found[name], expected[name])
    weights = [p for _, p in sorted((".".join(k), p) for k, p in stock.qvalue_network_params.items(True, True))]
    weights = [p for p in weights if p.requires_grad]
    assert_close(stacked(found["loss_qvalue"], twins.members), list(gradients(expected["loss_qvalue"], weights)))
    mine = gradients(found["loss_actor"], by_name(actor))
    assert_close(mine, stock_gradients(expected["loss_actor"], stock.actor_network_params))


def test_iql():
    actor, twins, value = gaussian_actor(), critics(), value_net()
    routes = usual(actor, twins, loss_value=("loss_value", value, "value_network_params"))
    agree(rlloss.IQLLoss(actor, twins, value), stock_iql(actor, twins.members, value), make_batch(30), routes)


def test_cql():
    actor, twins, batch = gaussian_actor(), critics(), make_batch(30)
    options = {"target_entropy": -ACT, "alpha_init": 0.3, "loss_function": "l2", "min_q_weight": 5.0}
    stock = objectives.CQLLoss(copy.deepcopy(actor), copy.deepcopy(list(twins.members)), **options)
    objectives.SoftUpdate(stock, tau=0.1)
    ours = rlloss.CQLLoss(actor, twins, target_entropy=-ACT, alpha=0.3)
    # TorchRL proposes actions at the state after a termination too, which we never read.
    batch["next", "terminated"] = torch.zeros(30, 1, dtype=torch.bool)
    agree(ours, stock, batch, usual(actor, twins, loss_conservative=("loss_cql", twins, "qvalue_network_params")))


def test_td3_bc():
    actor, twins = deterministic_actor(), critics()
    options = {"action_spec": action_spec(), "loss_function": "l2"}
    stock = stock_with_critics(objectives.TD3BCLoss, actor, twins.members, **options)
    agree(rlloss.TD3BCLoss(actor, twins, action_spec=action_spec()), stock, make_batch(30), usual(actor, twins))


@torch.no_grad()
def with_vtrace(actor, value, rho=1.0, c=1.0):
    """A batch with TorchRL's V-trace. Its class scores a fresh action, not the stored one, so this is its function."""
    batch = make_batch(3, 12, actor=actor)
    after = batch["next"]
    scores = actor.get_dist(batch.copy()).log_prob(batch["action"])[..., None], batch["action_log_prob"][..., None]
    values = value.module(batch["observation"]), value.module(after["observation"])
    batch["advantage"], batch["value_target"] = vtrace_advantage_estimate(
        0.99, *scores, *values, after["reward"], after["done"], after["terminated"], rho, c
    )
    return batch


@pytest.mark.parametrize(("rho", "c"), [(1.0, 1.0), (1.3, 0.8)])
def test_vtrace(rho, c):
    actor, value = gaussian_actor(), value_net()
    expected = with_vtrace(actor, value, rho, c)
    found = rlloss.VTrace(value, actor, rho_max=rho, c_max=c)(expected.exclude("advantage", "value_target"))
    for key in ("advantage", "value_target"):
        assert_close(found[key], expected[key])


def test_impala_is_a2c_on_vtrace():
    actor, value = discrete_actor(), value_net()
    stock = objectives.A2CLoss(*copy.deepcopy((actor, value)), critic_coeff=0.5, loss_critic_type="l2")
    routes = {
        "loss_objective": ("loss_objective", actor, "actor_network_params"),
        "loss_entropy": ("loss_entropy", actor, "actor_network_params"),
        "loss_critic": ("loss_critic", value, "critic_network_params"),
    }
    agree(rlloss.ImpalaLoss(actor, value), stock, with_vtrace(actor, value), routes)


@pytest.mark.parametrize("make_actor", [discrete_actor, gaussian_actor])
@pytest.mark.parametrize("options", [{}, {"normalize_advantage": False, "clip_value": 0.2}])
def test_ppo(make_actor, options):
    actor, value = make_actor(), value_net()
    batch = rlloss.GAE(value)(make_batch(3, 12, actor=actor)).reshape(-1)
    for key in ("action_log_prob", "state_value"):  # As after some updates, so that both clips bind.
        batch[key] = batch[key] + torch.randn_like(batch[key]) / 2
    routes = {
        "loss_objective": ("loss_objective", actor, "actor_network_params"),
        "loss_entropy": ("loss_entropy", actor, "actor_network_params"),
        "loss_critic": ("loss_critic", value, "critic_network_params"),
    }
    agree(rlloss.PPOLoss(actor, value, **options), stock_ppo(actor, value, **options), batch, routes)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (rlloss.OneStepBootstrap, objectives.value.TD0Estimator),
        (partial(rlloss.LambdaReturn, lmbda=1.0), objectives.value.TD1Estimator),
        (partial(rlloss.LambdaReturn, lmbda=0.8), partial(objectives.value.TDLambdaEstimator, lmbda=0.8)),
        (partial(rlloss.GAE, lmbda=0.8), partial(objectives.value.GAE, lmbda=0.8)),
    ],
    ids=["td0", "td1", "td-lambda", "gae"],
)
def test_an_estimators_target(ours, theirs):
    value, batch = value_net(), make_batch(3, 12).exclude("value_target", "state_value", ("next", "state_value"))
    expected = theirs(gamma=0.9, value_network=value)(batch.clone())
    assert_close(ours(value, gamma=0.9)(batch)["value_target"], expected["value_target"])
