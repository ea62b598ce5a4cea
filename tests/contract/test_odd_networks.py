"""The rules of docs/odd-input.md that are about actions, distributions and networks."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import distributions as D
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import (
    MaskedCategorical,
    MaskedOneHotCategorical,
    OneHotCategorical,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
    set_recurrent_mode,
)

import rlloss
from rlloss.modules import TanhGaussianActor
from rlloss.testing import check_gradients, check_loss
from tests.contract.cases.core import AGENTS, agents_batch, recurrent_value, with_starts
from tests.support import (
    ACT,
    OBS,
    action_spec,
    critics,
    discrete_actor,
    gaussian_actor,
    gradients,
    make_batch,
    mlp,
    value_net,
)


class Beta(D.Beta):
    def __init__(self, loc, scale):
        super().__init__(loc.exp(), scale)


class Squashed(D.TransformedDistribution):
    def __init__(self, loc, scale):
        super().__init__(D.Normal(loc, scale), [D.TanhTransform(), D.AffineTransform(1.0, 2.0)])


@pytest.mark.parametrize(
    ("distribution", "options", "bounds"),
    [
        (TanhNormal, {"low": -2.0, "high": 3.0}, [-2.0, 3.0]),
        (TanhNormal, {"tanh_loc": True}, [-1.0, 1.0]),
        (Beta, {}, [0.0, 1.0]),
        (Squashed, {}, [-1.0, 3.0]),
    ],
)
def test_an_action_on_its_bound_has_a_finite_log_probability_and_gradient(distribution, options, bounds):
    actor = gaussian_actor(distribution, **options)
    batch = make_batch().set("action", torch.tensor(bounds).expand(2, 6, ACT))

    objective = rlloss.BehaviorCloningLoss(actor)(batch)["loss_cloning"]

    assert objective.isfinite()
    assert all(x.isfinite().all() and x.any() for x in gradients(objective, actor.parameters()))


def test_a_saturated_policy_that_has_not_changed_has_a_ratio_of_one():
    network = nn.Linear(OBS, 2 * ACT)
    with torch.no_grad():
        network.bias[:ACT] = 10
    actor = TanhGaussianActor(network, action_spec())
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = actor(make_batch())

    found = rlloss.ClippedSurrogateLoss(actor).diagnostics(batch)

    assert (batch["action"] == 1).any()
    assert found["ratio_min"] == found["ratio_max"] == 1


def masked_actor(distribution):
    network = TensorDictModule(mlp(OBS, 4), ["observation"], ["logits"])
    return ProbabilisticActor(network, {"logits": "logits", "mask": "allowed"}, distribution_class=distribution)


def with_masks(batch):
    allowed = torch.tensor([True, True, True, False]).expand(*batch.shape, 4)
    return batch.set("allowed", allowed).set(("next", "allowed"), allowed & ~batch["next", "terminated"])


ACTORS = {
    "index": lambda: discrete_actor(),
    "masked index": lambda: masked_actor(MaskedCategorical),
    "one-hot": lambda: discrete_actor(OneHotCategorical),
    "masked one-hot": lambda: masked_actor(MaskedOneHotCategorical),
    "PyTorch's one-hot": lambda: discrete_actor(D.OneHotCategorical),
}


@pytest.mark.parametrize("kind", ACTORS)
def test_discrete_actions_of_any_dtype_get_their_log_probability(kind):
    # As many steps as actions, so that a wrong shape could broadcast.
    actor, batch, index = ACTORS[kind](), with_masks(make_batch(4, 4)), torch.randint(3, (4, 4))
    logits = actor.module[0].module(batch["observation"])
    logits = logits.masked_fill(~batch["allowed"], -torch.inf) if "masked" in kind else logits
    expected = -logits.log_softmax(-1).gather(-1, index.unsqueeze(-1)).squeeze(-1)
    one_hot = nn.functional.one_hot(index, 4)
    if "one-hot" in kind:
        right, wrong = [one_hot, one_hot.bool(), one_hot.float()], index
    else:
        right, wrong = [index, index.unsqueeze(-1), index.int(), index.float()], one_hot
    loss = rlloss.BehaviorCloningLoss(actor, reduction="none")

    for action in right:
        torch.testing.assert_close(loss(batch.set("action", action))["loss_cloning"], expected)
    with pytest.raises(ValueError, match=r"'action' has shape .* the actor's actions"):
        loss(batch.set("action", wrong))


@pytest.mark.parametrize("reverse", [False, True])
def test_forbidden_actions_leave_the_divergence_and_its_gradient_finite(reverse):
    loss = rlloss.BehaviorKLLoss(masked_actor(MaskedCategorical), masked_actor(MaskedCategorical), reverse=reverse)
    batch = with_masks(make_batch())

    assert loss(batch)["dropped"] == 0
    check_gradients(loss, batch)


def test_a_final_state_may_forbid_every_action():
    members = ValueOperator(mlp(OBS, 2), ["observation"], ["state_action_value"])
    members = TensorDictSequential(TensorDictModule(torch.clone, ["action"], ["_"]), members)
    batch = with_masks(make_batch())

    found = rlloss.ClippedDoubleQ(masked_actor(MaskedCategorical), members, temperature=0.1).value_estimate(batch)

    assert found.isfinite().all()
    torch.testing.assert_close(found[:, 1], batch["next", "reward"][:, 1])


@pytest.mark.parametrize("kind", ["index", "one-hot"])
def test_a_discrete_actor_is_refused_where_the_gradient_passes_through_the_action(kind):
    with pytest.raises(TypeError, match=r"QPolicyLoss .* gives (OneHot)?Categorical"):
        rlloss.QPolicyLoss(ACTORS[kind](), critics())(make_batch())


def test_a_lazy_network_must_run_before_it_gets_a_target():
    value = ValueOperator(nn.LazyLinear(1))
    with pytest.raises(ValueError, match="Run the network once first"):
        rlloss.Target(value)
    value(make_batch())
    assert rlloss.Target(value)(make_batch())["state_value"].shape == (2, 6, 1)


def test_a_recurrent_value_resumes_from_the_states_that_a_collector_stored():
    value, batch, steps, expected = recurrent_value(), with_starts(make_batch(1, 7)), [], []
    state = {}
    with torch.no_grad(), set_recurrent_mode(False):
        for step in batch.unbind(1):
            step = value(step.update(state))
            state = step["next"].select("recurrent_state_h", "recurrent_state_c").to_dict()
            steps.append(step.update({key: step.get(key, torch.zeros_like(x)) for key, x in state.items()}))
            following = step["next"].clone().set("is_init", torch.zeros_like(step["is_init"]))
            expected.append(step["next", "reward"] + ~following["terminated"] * 0.9 * value(following)["state_value"])
    collected = torch.stack(steps, 1)
    for key in state:
        collected[key] = collected[key] * ~collected["is_init"].unsqueeze(-1)

    found = rlloss.OneStepBootstrap(value, gamma=0.9).value_estimate(collected)

    torch.testing.assert_close(found, torch.stack(expected, 1))


def test_padding_does_not_reach_a_recurrent_state():
    estimator, batch = rlloss.GAE(recurrent_value()), make_batch(1, 4)
    batch["is_init"] = torch.zeros(1, 4, 1, dtype=torch.bool)
    expected = estimator(batch[:, 2:].clone())["advantage"]
    batch["collector", "mask"] = torch.tensor([[False, False, True, True]])
    torch.testing.assert_close(estimator(batch)["advantage"][:, 2:], expected)


def test_each_agent_gets_the_target_of_its_own_value_and_the_teams_reward():
    estimator, batch = rlloss.GAE(value_net()), agents_batch()

    found = estimator.value_estimate(batch)

    for agent in range(AGENTS):
        alone = batch.clone()
        for key in ("observation", ("next", "observation")):
            alone[key] = batch[key][:, :, agent]
        torch.testing.assert_close(found[:, :, agent], estimator.value_estimate(alone))


def test_one_agent_may_terminate_before_the_others():
    estimator, batch = rlloss.OneStepBootstrap(value_net()), agents_batch().exclude(("next", "done"))
    terminated = torch.arange(AGENTS).expand(2, AGENTS, AGENTS).unsqueeze(-1) == 1
    expected = (
        batch["next", "reward"].unsqueeze(-1) + 0.99 * ~terminated * estimator.value(batch["next"])["state_value"]
    )
    batch["next", "terminated"] = terminated
    batch["next", "observation"][:, :, 1] = torch.nan

    found = estimator.value_estimate(batch)

    torch.testing.assert_close(found, expected)
    assert all(x.isfinite().all() for x in gradients(found.sum(), estimator.parameters()))


def test_keys_that_the_networks_read_and_write_can_be_nested():
    action, q = ("agent", "torque"), ("agent", "q")
    actor = TanhGaussianActor(mlp(OBS, 2 * ACT), action_spec(), action_key=action)
    networks = [mlp(OBS + ACT, 1) for _ in range(2)]
    nested = rlloss.Ensemble(ValueOperator(network, ["observation", action], [q]) for network in networks)
    plain = rlloss.Ensemble(ValueOperator(network, ["observation", "action"]) for network in networks)
    batch = make_batch()
    moved = batch.clone().rename_key_("action", action)
    loss = rlloss.SACLoss(actor, nested, target_entropy=-ACT)
    with pytest.raises(KeyError, match=r"set_keys\(action="):
        loss(moved)

    loss.set_keys(action=action, state_action_value=q)

    torch.manual_seed(1)
    expected = rlloss.SACLoss(actor, plain, target_entropy=-ACT)(batch)
    torch.manual_seed(1)
    torch.testing.assert_close(loss(moved).to_dict(), expected.to_dict())
    check_loss(loss, moved)
