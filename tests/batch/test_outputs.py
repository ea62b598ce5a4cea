"""What a network's output means, and what a stored number does."""

import copy
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl import modules, objectives
from torchrl.data import Bounded, Categorical, OneHot
from torchrl.envs import ExplorationType, set_exploration_type

import rlloss
from rlloss.modules import CategoricalActor, DeterministicActor, EnsembleMLP, TanhGaussianActor
from tests.support import (
    ACT,
    OBS,
    action_spec,
    critics,
    discrete_actor,
    gaussian_actor,
    make_batch,
    mlp,
    seeded,
    value_net,
)


def discrete_batch(one_hot=False):
    action = torch.arange(8) % 4
    return make_batch(8).set("action", nn.functional.one_hot(action) if one_hot else action)


DISCRETE = {
    "iql": lambda q, actor: rlloss.IQLLoss(actor, q, value_net()),
    "dqn": lambda q, actor: rlloss.DQNLoss(q),
    "sac": lambda q, actor: rlloss.DiscreteSACLoss(actor, q, target_entropy=0.5),
    "cql": lambda q, actor: rlloss.ConservativeLoss(q),
    "retrace": lambda q, actor: rlloss.QValueLoss(q, rlloss.Retrace(actor, q)),
}


@pytest.mark.parametrize("members", [0, 1, 4])
@pytest.mark.parametrize("kind", DISCRETE)
def test_a_discrete_critic_may_write_state_action_value(kind, members):
    def result(key):
        each = [modules.ValueOperator(mlp(OBS, 4), out_keys=[key]) for _ in range(members or 1)]
        return DISCRETE[kind](rlloss.Ensemble(each) if members else each[0], discrete_actor())(discrete_batch())

    assert_close(seeded(result, "state_action_value").to_dict(), seeded(result, "action_value").to_dict())


@pytest.mark.parametrize("one_hot", [False, True])
def test_discrete_iql_on_torchrls_networks_gives_its_numbers(one_hot):
    actor = discrete_actor(modules.OneHotCategorical if one_hot else torch.distributions.Categorical)
    each, value = [modules.ValueOperator(mlp(OBS, 4), out_keys=["state_action_value"]) for _ in range(2)], value_net()
    options = {"loss_function": "l2", "temperature": 3.0, "expectile": 0.7}
    space = "one-hot" if one_hot else "categorical"
    theirs = objectives.DiscreteIQLLoss(actor, copy.deepcopy(each), value, action_space=space, **options)
    objectives.SoftUpdate(theirs, tau=0.1)
    batch = discrete_batch(one_hot).exclude("state_value", ("next", "state_value"))
    expected, found = theirs(batch.clone()), rlloss.IQLLoss(actor, rlloss.Ensemble(each), value)(batch)
    for name in ("loss_qvalue", "loss_value", "loss_actor"):
        assert_close(found[name], expected[name])


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("atoms", [4, 9])
def test_torchrls_distributional_actor_is_read_as_atoms_by_actions(atoms, one_hot):
    support, batch = torch.linspace(-2, 2, atoms), discrete_batch(one_hot)
    network = nn.Sequential(nn.Linear(OBS, atoms * 4), nn.Unflatten(-1, (atoms, 4)))
    theirs = modules.DistributionalQValueActor(network, support=support, spec=OneHot(4) if one_hot else Categorical(4))
    plain = TensorDictModule(lambda x: network(x).mT, ["observation"], ["action_value"])
    found, expected = (
        rlloss.CategoricalValueLoss(q, rlloss.CategoricalDoubleQ(None, q, support))(batch)["loss_qvalue"]
        for q in (theirs, plain)
    )
    assert_close(found, expected)
    with pytest.raises(TypeError, match="CategoricalValueLoss"):
        rlloss.DQNLoss(theirs)(batch)
    with pytest.raises(ValueError, match="another support"):
        rlloss.CategoricalDoubleQ(None, theirs, support * 2)


def quantile_critics(kind):
    if kind == "one network":
        return modules.ValueOperator(EnsembleMLP(OBS + ACT, 5, hidden=[4]), ["observation", "action"])
    return rlloss.Ensemble(modules.ValueOperator(mlp(OBS + ACT, 5), ["observation", "action"]) for _ in range(2))


ONE_VALUE = {
    "actor": lambda q, actor: rlloss.QPolicyLoss(actor, q),
    "first": lambda q, actor: rlloss.QPolicyLoss(actor, q, aggregate="first"),
    "target": lambda q, actor: rlloss.ClippedDoubleQ(actor, q),
    "critic": lambda q, actor: rlloss.QValueLoss(q, rlloss.OneStepBootstrap(None)),
    "retrace": lambda q, actor: rlloss.Retrace(actor, q),
    "expectile": lambda q, actor: rlloss.ExpectileValueLoss(value_net(), q),
    "cql": lambda q, actor: rlloss.ConservativeLoss(q, actor),
    "cloning": lambda q, actor: rlloss.CloningQPolicyLoss(actor, q),
    "joint": lambda q, actor: rlloss.JointQValueLoss(actor, q),
}


@pytest.mark.parametrize("layout", ["one network", "ensemble"])
@pytest.mark.parametrize("kind", ONE_VALUE)
def test_quantiles_are_not_read_as_members(kind, layout):
    with pytest.raises(ValueError, match="quantiles"):
        ONE_VALUE[kind](quantile_critics(layout), gaussian_actor())(make_batch(5))


def test_a_single_critics_quantiles_are_known_from_the_term_that_fits_them():
    actor, critic = gaussian_actor(), quantile_critics("ensemble").members[0]
    fit = rlloss.QuantileLoss(critic, rlloss.TruncatedQuantiles(actor, rlloss.Target(critic)))
    with pytest.raises(ValueError, match="aggregate='mean'"):
        rlloss.Compose({"qvalue": fit, "actor": rlloss.QPolicyLoss(actor, critic)})


def test_members_with_a_trailing_one_are_no_agents():
    def result(outputs):
        q = modules.ValueOperator(EnsembleMLP(OBS + ACT, outputs, hidden=[4]), ["observation", "action"])
        return rlloss.SACLoss(gaussian_actor(), q, target_entropy=-ACT)(make_batch(5)).to_dict()

    assert_close(seeded(result, 1), seeded(result, None))


@pytest.mark.parametrize("compile", [False, "replay"])
def test_a_noisy_layer_learns_its_noise_and_acts_without_it(compile):
    layer, batch = modules.NoisyLinear(OBS, 4), discrete_batch()
    q = TensorDictModule(layer, ["observation"], ["action_value"])
    loss = rlloss.QValueLoss(q, rlloss.OneStepBootstrap(None, gamma=0.0), error="squared")
    update = rlloss.Update(loss, torch.optim.SGD(loss.parameters(), 1.0), compile=compile)
    for _ in range(2):
        layer.reset_noise()
        mu, sigma = layer.weight_mu.clone(), layer.weight_sigma.clone()
        update(batch)
        assert_close(layer.weight_sigma - sigma, (layer.weight_mu - mu) * layer.weight_epsilon)
        assert (layer.weight_sigma != sigma).all()
    for each in (layer, copy.deepcopy(layer)):
        assert each.weight is each.weight_mu


@pytest.mark.parametrize("from_the_actor", [False, True])
def test_the_cloning_term_is_the_same_in_any_unit(from_the_actor):
    def result(half):
        spec, batch, q = Bounded(-half, half, (ACT,)), make_batch(8), mlp(OBS + ACT, 1)
        actor = DeterministicActor(mlp(OBS, ACT), spec)
        critic = TensorDictModule(lambda x, a: q(x, a / half), ["observation", "action"], ["state_action_value"])
        loss = (
            rlloss.CloningQPolicyLoss(actor, critic)
            if from_the_actor
            else rlloss.TD3BCLoss(actor, critic, action_spec=spec)
        )
        objective = loss(batch.set("action", batch["action"] * half))["loss_actor"]
        return objective, torch.autograd.grad(objective, list(actor.parameters()))

    assert_close(seeded(result, 500.0), seeded(result, 1.0))


def saturating(kind=modules.TanhNormal, **options):
    head = TensorDictModule(lambda x: (x, torch.full_like(x, 0.5)), ["observation"], ["loc", "scale"])
    actor = modules.ProbabilisticActor(
        head, ["loc", "scale"], distribution_class=kind, distribution_kwargs=options, return_log_prob=True
    )
    batch = TensorDict(observation=torch.linspace(-10, 10, 200)[:, None], advantage=torch.randn(200), batch_size=[200])
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        return actor, actor(batch)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"low": -2.0, "high": 6.0},
        {"tanh_loc": True, "upscale": 20.0},
        {"kind": partial(modules.TanhNormal, high=3.0)},
    ],
)
def test_an_unchanged_saturated_tanh_normal_has_a_ratio_of_one(options):
    actor, batch = saturating(**options)
    assert rlloss.Context(batch).log_ratio(actor).abs().max() < 1e-3


@pytest.mark.parametrize("spoil", [lambda x: x.exclude("loc"), lambda x: x.set("loc", x["loc"] + 0.2)])
def test_saturated_actions_without_their_old_parameters_are_refused(spoil):
    actor, batch = saturating()
    with pytest.raises(rlloss.BatchError, match=r"saturated.*\['loc', 'scale'\]"):
        rlloss.ClippedSurrogateLoss(actor)(spoil(batch))


@pytest.mark.parametrize("kind", ["ours", "Categorical", "OneHotCategorical", "Normal"])
def test_half_precision_outputs_are_scored_in_float32(kind):
    outputs, index = (3 * torch.randn(16, 500)).bfloat16(), torch.randint(500, (16,))
    batch = TensorDict(observation=outputs, scale=torch.ones_like(outputs), action=index, batch_size=[16])
    expected = outputs.float().log_softmax(-1)[torch.arange(16), index]
    if kind == "ours":
        actor = CategoricalActor(nn.Identity())
    else:
        keys = {"loc": "observation", "scale": "scale"} if kind == "Normal" else {"logits": "observation"}
        family = getattr(modules if kind == "OneHotCategorical" else torch.distributions, kind)
        actor = modules.ProbabilisticActor(
            TensorDictModule(nn.Identity(), ["scale"], ["scale"]), keys, distribution_class=family
        )
    if kind == "OneHotCategorical":
        batch["action"] = nn.functional.one_hot(index, 500)
    elif kind == "Normal":
        batch["action"] = torch.zeros_like(outputs)
        expected = torch.distributions.Normal(outputs.float(), 1.0).log_prob(torch.zeros(())).sum(-1)
    assert_close(rlloss.Context(batch).log_prob(actor), expected)


@pytest.mark.parametrize("setting", [{"lmbda": 0.8}, {"subset": 1}, {"gamma": 0.5}], ids=str)
def test_crossq_follows_its_estimators_settings(setting):
    loss = rlloss.CrossQLoss(TanhGaussianActor(mlp(OBS, 2 * ACT), action_spec()), critics(), target_entropy=-ACT)
    for name, value in setting.items():
        setattr(loss, name, value)
    batch = make_batch()
    assert_close(seeded(loss, batch)["qvalue/target"], seeded(loss["qvalue"].estimator.value_estimate, batch).mean())


def test_declared_and_spelled_out_keys_both_count():
    class Term(rlloss.Loss):
        def reads(self):
            return ["declared"]

        def terms(self, ctx):
            return {"loss_x": ctx["spelled"]}

    class Bonus(rlloss.OneStepBootstrap):
        def reads(self):
            return ["declared"]

        def estimate(self, rows):
            return rows.column("spelled")

    for module in (Term(), rlloss.QValueLoss(critics(), Bonus(None))):
        assert {"declared", "spelled"} <= set(module.in_keys)
