"""Mistakes of meaning, which the laws and ``check_learning`` must catch and name; and correct losses that look odd."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import BatchRenorm1d, QValueActor, ValueOperator

import rlloss
from rlloss.functional import lambda_return, stop_gradient
from rlloss.testing import Learner, check_estimator, check_learning, check_loss
from tests.contract.cases.value_based import choices, q_net
from tests.learners import actor_of, critics_of, net, value_of
from tests.support import OBS, critics, gaussian_actor, make_batch, value_net


class Planted(rlloss.Estimator):
    def __init__(self, value, bug=None, gamma=0.9):
        super().__init__(value, gamma=gamma)
        self.bug = bug

    def estimate(self, rows):
        following, time = self.next_value(rows), len(rows.shape) - 1
        reward, terminated, gamma = self.transition(rows, following)
        inputs = {
            "reward": reward,
            "next_value": following,
            "terminated": terminated,
            "done": self.cuts(rows, following),
        }
        done = rows.column(("next", self.tensor_keys.done), following) > 0
        inputs |= {
            "time limit": {"terminated": done},
            "last row": {"terminated": inputs["done"]},
            "no termination": {"terminated": torch.zeros_like(done)},
            "flags alone": {"done": done},
            "negative reward": {"reward": -reward},
            "negative value": {"next_value": -following},
        }.get(self.bug, {})
        gamma = {"no discount": 1.0, "squared": gamma**2, "halved": gamma / 2}.get(self.bug, gamma)
        order = (lambda x: x.flip(time)) if self.bug == "backwards" else (lambda x: x)
        return order(lambda_return(**{k: order(x) for k, x in inputs.items()}, gamma=gamma, lmbda=0.7, time_dim=time))


def without_ends(*shape):
    batch = make_batch(*shape).exclude("value_target")
    for flag in ("done", "terminated", "truncated"):
        batch["next", flag] = torch.zeros_like(batch["next", flag])
    return batch.refine_names(..., "time")


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("time limit", r"\[truncation\] A truncation does not bootstrap"),
        ("last row", r"\[truncation\] The batch's last row"),
        ("no termination", r"\[termination\]"),
        ("flags alone", r"\[cuts\] A reward crosses a change of"),
        ("negative reward", r"\[rewards\] The target does not rise"),
        ("negative value", r"\[shift\]"),
        ("no discount", r"\[discount\] .*does not depend on gamma"),
        ("squared", r"\[discount\] Doubling gamma"),
        ("halved", r"\[shift\]"),
        ("backwards", r"\[rewards\] The target depends on an earlier"),
    ],
)
def test_a_law_catches_it_on_a_batch_without_any_end(bug, message):
    with pytest.raises(AssertionError, match=message):
        check_estimator(Planted(value_net(), bug), without_ends(1))


@pytest.mark.parametrize("shape", [(1,), (2, 6), (2, 1, 3)])
def test_the_estimator_without_a_bug_passes(shape):
    check_estimator(Planted(value_net()), without_ends(*shape))


class Optimist(rlloss.Estimator):
    def __init__(self):
        super().__init__(None)
        self.members = rlloss.Ensemble([value_net(), value_net()])

    def next_keys(self):
        return ["observation"]

    def estimate(self, rows):
        following = rows.over(self.successors(rows)).run(self.members)["state_value"].amax(-1, True)
        reward, terminated, gamma = self.transition(rows, following)
        return reward + torch.where(terminated, 0.0, gamma * following)


def test_the_largest_critic_is_caught_unless_that_law_is_skipped():
    with pytest.raises(AssertionError, match=r"fails pessimism:"):
        check_estimator(Optimist(), without_ends())
    check_estimator(Optimist(), without_ends(), skip="pessimism")


class OwnDQN(rlloss.Loss):
    """Q-learning written out by hand."""

    def __init__(self, q, bug=None, gamma=0.9):
        super().__init__()
        self.q, self.bug, self.gamma = q, bug, 1.0 if bug == "no discount" else gamma
        self.target = rlloss.Target(
            q if bug != "other target" else TensorDictModule(net(*bug_sizes(q)), q.in_keys, ["action_value"])
        )

    def terms(self, ctx):
        after = ctx.batch["next"]
        q = ctx.run(self.q)["action_value"].gather(-1, ctx["action"].unsqueeze(-1))
        values = (self.q if self.bug == "undetached" else self.target)(after.select("observation"))["action_value"]
        legal = (ctx if self.bug == "own mask" else after)["action_mask"]
        values = values if self.bug == "no mask" else values.masked_fill(~legal, -torch.inf)
        ended = after["done" if self.bug == "time limit" else "terminated"]
        target = after["reward"] + torch.where(ended, 0.0, self.gamma * values.amax(-1, True))
        error = q - (target if self.bug == "undetached" else stop_gradient(target))
        return {"loss_q": {"sign": -error.square(), "flat": error.square().round()}.get(self.bug, error.square())}

    def trains(self):
        return {"loss_q": [self.q]}


def bug_sizes(q):
    first, *_, last = (layer for layer in q.modules() if isinstance(layer, nn.Linear))
    return first.in_features, last.out_features


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("time limit", r"\[time_limit\]"),
        ("no mask", r"\[action_mask\]"),
        ("other target", r"\[targets\] The Target target"),
        ("flat", r"\[slope\] loss_q has no gradient"),
    ],
)
def test_a_law_for_losses_catches_it(bug, message):
    with pytest.raises(AssertionError, match=message):
        check_loss(OwnDQN(q_net(), bug), choices(), skip=["keys", "terminal"])


def test_the_loss_without_a_bug_passes_the_laws_and_learns():
    check_loss(OwnDQN(q_net()), choices(), skip=["keys", "terminal"])
    check_learning(own_dqn(None), "discrete")


def test_a_loss_that_takes_no_masks_is_not_asked_to_follow_them():
    assert "ignores action_mask" in check_learning(own_dqn("no mask"), "discrete").not_applied["masked action"]


def test_a_target_of_other_critics_is_caught():
    target = rlloss.ClippedDoubleQ(gaussian_actor(), rlloss.Target(critics()))
    with pytest.raises(AssertionError, match=r"fails targets:"):
        check_loss(rlloss.QValueLoss(critics(), target), make_batch())


def own_dqn(bug):
    def build(problem):
        q = QValueActor(net(problem.observation_size, problem.action_size), spec=problem.action_spec)
        return Learner(OwnDQN(q, bug, problem.gamma), value=q, policy=q)

    return build


def backwards(problem):
    value = value_of(problem)
    return Learner(rlloss.ValueLoss(value, Planted(rlloss.Target(value), "backwards", problem.gamma)), value=value)


def flipped(part):
    def build(problem):
        actor, twins = actor_of(problem), critics_of(problem)
        loss = rlloss.SACLoss(actor, twins, target_entropy=-1.5, alpha=0.2, gamma=problem.gamma)
        loss.weights[part] = -1.0
        return Learner(loss, value=twins, policy=actor)

    return build


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "actions", "message"),
    [
        (own_dqn("sign"), "discrete", "'constant reward'.*where 1.00 is right.\nUsual cause: a flipped sign"),
        (own_dqn("no discount"), "discrete", "'discount': a value is 1.50 where 0.54 is right"),
        (own_dqn("other target"), "discrete", "'discount'.*\n.*Target"),
        (own_dqn("time limit"), "discrete", "'time limit'"),
        (own_dqn("undetached"), "discrete", "'noisy transition'.*\n.*not detached"),
        (own_dqn("own mask"), "discrete", "'masked action'"),
        (backwards, "discrete", "'discount'.*\n.*wrong way in time"),
        (flipped("actor"), "continuous", "'bandit': the policy plays .*\n.*flipped sign in the actor"),
        (flipped("alpha"), "continuous", "fails the problem"),
    ],
)
def test_check_learning_names_the_problem(build, actions, message):
    with pytest.raises(AssertionError, match=message):
        check_learning(build, actions)


def test_check_learning_leaves_the_random_state_and_says_what_is_missing():
    before = torch.get_rng_state()
    with pytest.raises(ValueError, match="No problem applies"):
        check_learning(lambda problem: Learner(rlloss.ValueLoss(value_of(problem))), "discrete")
    assert torch.equal(torch.get_rng_state(), before)


class GradientPenalty(rlloss.ValueLoss):
    def terms(self, ctx):
        with torch.enable_grad():
            x = ctx["observation"].detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.value.module(x).sum(), x, create_graph=True)
        return {"loss_value": slope.square().sum(-1)}


def value_with(*layers):
    return ValueOperator(nn.Sequential(*layers, nn.Tanh(), nn.Linear(8, 1)))


CORRECT = {
    "gradient penalty": lambda: GradientPenalty(value_net()),
    "spectral norm": lambda: rlloss.ValueLoss(value_with(nn.utils.parametrizations.spectral_norm(nn.Linear(OBS, 8)))),
    "batch renorm": lambda: rlloss.ValueLoss(value_with(nn.Linear(OBS, 8), BatchRenorm1d(8))),
    "a weight of zero": lambda: rlloss.PPOLoss(gaussian_actor(), value_net(), entropy_coeff=0.0),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_loss_raises_no_alarm(name):
    check_loss(CORRECT[name](), make_batch(12))
