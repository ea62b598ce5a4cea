"""On the same networks and batch, TorchRL's numbers and gradients."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule
from torch.testing import assert_close
from torchrl.modules import IndependentNormal, OneHotCategorical, ProbabilisticActor, TanhNormal
from torchrl.objectives import value as stock

import rlloss
from tests import support
from tests.peers import stock_ppo, stock_sac, stock_td3
from tests.support import gradients, make_batch, seeded

ESTIMATORS = {
    "one step": (rlloss.OneStepBootstrap, stock.TD0Estimator, {}),
    "lambda": (rlloss.LambdaReturn, stock.TDLambdaEstimator, {"lmbda": 0.7}),
    "gae": (rlloss.GAE, stock.GAE, {"lmbda": 0.7}),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators(name):
    ours, theirs, options = ESTIMATORS[name]
    value, batch = support.value_net(), make_batch(3, 11).exclude("state_value", ("next", "state_value"))
    estimator = ours(value, gamma=0.9, **options)
    expected = theirs(value_network=value, gamma=0.9, **options)(batch.clone())
    for key, found in estimator(batch.clone()).select(*estimator.out_keys).items():
        assert_close(found, expected[key])

    # TorchRL's estimators detach the next value, so the gradient's reference is their form on stored values.
    stored = batch.clone()
    stored["state_value"], stored["next", "state_value"] = (
        value(td.copy())["state_value"] for td in (batch, batch["next"])
    )
    reference = theirs(value_network=None, gamma=0.9, differentiable=True, **options)(stored)["value_target"]
    found = estimator.value_estimate(batch)
    assert_close(*(gradients(x.square().sum(), value.parameters()) for x in (found, reference)), rtol=1e-4, atol=1e-4)


def assert_same_gradient(ours, theirs, parameters, stock_parameters):
    found, expected = (
        torch.cat([g.flatten() for g in gradients(*pair)]) for pair in [(ours, parameters), (theirs, stock_parameters)]
    )
    assert expected.any()
    assert_close(found, expected, rtol=1e-4, atol=1e-5)


def leaves(td):
    return list(td.values(True, True))


def by_layer(members):
    return [p for layer in zip(*(member.parameters() for member in members), strict=True) for p in layer]


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("members", [1, 3])
def test_sac(members, prioritized):
    actor, critics, batch = support.gaussian_actor(low=-2.0, high=3.0), support.critics(members), make_batch(16)
    if prioritized:
        batch["priority_weight"] = torch.rand(16)
    loss, peer = rlloss.SACLoss(actor, critics, target_entropy=-2.0), stock_sac(actor, critics.members, -2.0)
    log_alpha = loss["alpha"].temperature.log_alpha
    for parameter in (log_alpha, peer.log_alpha):
        parameter.data.fill_(-0.7)
    ours, theirs = seeded(loss, batch.copy()), seeded(peer, batch.copy())
    assert_close(*({key: out[key] for key in loss.out_keys} for out in (ours, theirs)))
    ours, theirs = rlloss.total(ours), rlloss.total(theirs)
    assert_same_gradient(ours, theirs, actor.parameters(), leaves(peer.actor_network_params))
    assert_same_gradient(ours, theirs, by_layer(critics.members), leaves(peer.qvalue_network_params))
    assert_same_gradient(ours, theirs, [log_alpha], [peer.log_alpha])


def test_td3():
    actor, critics, spec, batch = (
        support.deterministic_actor(),
        support.critics(),
        support.action_spec(),
        make_batch(16),
    )
    loss = rlloss.TD3Loss(actor, critics, action_spec=spec, target_noise=0.6)
    peer = stock_td3(actor, critics.members, spec, noise=0.6)
    ours, theirs = (rlloss.total(seeded(each, batch.copy())) for each in (loss, peer))
    assert_close(ours, theirs)
    assert_same_gradient(ours, theirs, actor.parameters(), leaves(peer.actor_network_params))
    assert_same_gradient(ours, theirs, by_layer(critics.members), leaves(peer.qvalue_network_params))


def composite_actor():
    heads = [("params", "move", "logits"), ("params", "aim", "logits")]
    return ProbabilisticActor(
        TensorDictModule(TwoHeads(), ["observation"], heads),
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": dict.fromkeys(["move", "aim"], torch.distributions.Categorical)},
        return_log_prob=True,
    )


class TwoHeads(torch.nn.Linear):
    def __init__(self):
        super().__init__(support.OBS, 5)

    def forward(self, x):
        return super().forward(x).split([2, 3], -1)


ACTORS = {
    "gaussian": lambda: support.gaussian_actor(IndependentNormal),
    "tanh": lambda: support.gaussian_actor(TanhNormal, low=-2.0, high=3.0),
    "tanh of the mean too": lambda: support.gaussian_actor(TanhNormal, tanh_loc=True),
    "index": support.discrete_actor,
    "one-hot": lambda: support.discrete_actor(OneHotCategorical),
    "composite": composite_actor,
}


@pytest.mark.parametrize("clip_value", [None, 0.2])
@pytest.mark.parametrize("kind", ACTORS)
def test_ppo(kind, clip_value):
    actor, value = ACTORS[kind](), support.value_net()
    batch = make_batch(32, actor=actor)
    loss, peer = rlloss.PPOLoss(actor, value, clip_value=clip_value), stock_ppo(actor, value, clip_value=clip_value)
    if kind == "composite":
        peer.set_keys(action=["move", "aim"], sample_log_prob=["move_log_prob", "aim_log_prob"])
    ours, theirs = seeded(loss, batch.copy()), seeded(peer, batch.copy())
    assert 0 < ours["objective/clip_fraction"] < 1
    assert_close(*({key: out[key] for key in loss.out_keys} for out in (ours, theirs)))
    assert_same_gradient(rlloss.total(ours), rlloss.total(theirs), loss.trained_parameters(), peer.parameters())


@pytest.mark.parametrize("name", ["one step", "lambda"])
def test_our_estimator_inside_stock_sac(name):
    ours, theirs, options = ESTIMATORS[name]
    peer, batch = stock_sac(support.gaussian_actor(), support.critics().members, -2.0), make_batch(2, 7)
    found = []
    for estimator in (ours(None, gamma=0.9, **options), theirs(value_network=None, gamma=0.9, **options)):
        peer.make_value_estimator(estimator)
        found.append(seeded(peer, batch.copy())["loss_qvalue"])
    assert_close(*found)


def test_our_actor_inside_stock_sac():
    actor = rlloss.modules.TanhGaussianActor(support.mlp(support.OBS, 2 * support.ACT), support.action_spec())
    critics, batch = support.critics(), make_batch(8)
    losses = rlloss.SACLoss(actor, critics, target_entropy=-2.0), stock_sac(actor, critics.members, -2.0)
    assert_close(*(rlloss.total(seeded(loss, batch.copy())) for loss in losses), rtol=1e-4, atol=1e-4)


def test_our_estimator_inside_stock_td3():
    peer = stock_td3(support.deterministic_actor(), support.critics().members, support.action_spec())
    batch = make_batch(8)
    expected = seeded(peer, batch.copy())["loss_qvalue"]
    peer.make_value_estimator(rlloss.OneStepBootstrap(None, keys={"value": "state_action_value"}))
    assert_close(seeded(peer, batch)["loss_qvalue"], expected)


def test_clipped_double_q_inside_stock_sac():
    actor, critics, batch = support.gaussian_actor(), support.critics(), make_batch(8)
    peer, estimator = (
        stock_sac(actor, critics.members, -2.0),
        rlloss.ClippedDoubleQ(support.deterministic_actor(), critics),
    )
    peer.make_value_estimator(estimator)
    following = critics(estimator.actor(batch["next"].copy()))["state_action_value"].amin(-1, True)
    target = batch["next", "reward"] + 0.99 * ~batch["next", "terminated"] * following
    expected = (critics(batch.copy())["state_action_value"] - target).square().sum(-1).mean()
    assert_close(peer(batch)["loss_qvalue"], expected)


def test_our_gae_inside_stock_ppo():
    actor = support.discrete_actor()
    peer, batch = stock_ppo(actor, support.value_net()), make_batch(actor=actor).exclude("advantage", "value_target")
    peer.make_value_estimator(gamma=0.9, lmbda=0.7)
    expected = rlloss.total(peer(batch.copy()))
    peer.make_value_estimator(rlloss.GAE(peer.critic_network, gamma=0.9, lmbda=0.7))
    peer.set_keys(reward="pay")
    assert_close(rlloss.total(peer(batch.rename_key_(("next", "reward"), ("next", "pay")))), expected)


@pytest.mark.parametrize(
    ("terminated", "episodic", "expected"),
    [(False, True, [7.5, 6, 14.75, 7]), (True, True, [6.5, 2, 14.75, 7]), (True, False, [9.296875, 13.1875, 14.75, 7])],
)
def test_returns_worked_out_on_paper(terminated, episodic, expected):
    done = torch.tensor([False, True, False, False])
    following = {
        "reward": [1.0, 2, 3, 4],
        "state_value": [20.0, 8, 40, 6],
        "done": done,
        "terminated": done & terminated,
    }
    batch = TensorDict({"state_value": [10.0, 20, 30, 40], "next": following}, [4])
    assert rlloss.GAE(None, gamma=0.5, lmbda=0.5, episodic=episodic)(batch)["value_target"][:, 0].tolist() == expected
    if episodic:
        # GAE and the lambda-return coincide where the next value is the following row's, as here within an episode.
        assert rlloss.LambdaReturn(None, gamma=0.5, lmbda=0.5).value_estimate(batch)[:, 0].tolist() == expected
