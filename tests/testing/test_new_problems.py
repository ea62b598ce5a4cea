"""``check_learning`` on plain functions, TorchRL's losses, constraints and tokens; and the strategies for tokens."""

import copy
import math
import re
from functools import partial

import pytest
import torch
import torchrl.objectives
from hypothesis import find, given, settings
from torch import nn
from torch.nn import functional as F
from torchrl.envs import ExplorationType, exploration_type
from torchrl.modules import QValueActor

import rlloss
from rlloss import language
from rlloss.testing import Learner, as_loss, check_learning, check_loss, completions, preferences
from tests.language.support import VOCABULARY, Causal
from tests.learners import Bigram, actor_of, critics_of, net, value_of

quickly = settings(max_examples=3, deadline=None, derandomize=True, database=None, phases=["generate"])


def q_learning(problem, discounted=True):
    q = net(problem.observation_size, problem.action_size)
    target, gamma = copy.deepcopy(q), problem.gamma if discounted else 1.0

    def value(batch):
        return q(batch["observation"]).gather(-1, batch["action"][..., None])

    def loss(batch):
        following = target(batch["next", "observation"]).amax(-1, True).detach()
        return F.mse_loss(value(batch), batch["next", "reward"] + gamma * ~batch["next", "terminated"] * following)

    def policy(batch):
        return batch.set("action", q(batch["observation"]).argmax(-1))

    return Learner(as_loss(loss, q), value=value, policy=policy, targets=[(target, q)])


def test_a_plain_function_learns_and_the_report_says_what():
    report = check_learning(q_learning, "discrete")

    assert {"discount", "time limit", "bandit"} <= set(report.held)
    assert set(report.not_applied) == {"masked action", "binding limit", "slack limit"}
    with pytest.raises(AssertionError, match="'discount'"):
        check_learning(lambda problem: q_learning(problem, discounted=False), "discrete")


def test_one_of_torchrls_losses_learns():
    def build(problem):
        q = QValueActor(net(problem.observation_size, problem.action_size), spec=problem.action_spec)
        loss = torchrl.objectives.DQNLoss(q, action_space="categorical")
        loss.make_value_estimator(gamma=problem.gamma)
        return Learner(loss, value=q, policy=q)

    assert "discount" in check_learning(build, "discrete", skip="masked action").held


def iql(problem, expectile=0.7):
    actor, critics = actor_of(problem), critics_of(problem)
    loss = rlloss.IQLLoss(actor, critics, value_of(problem), expectile=expectile, beta=3.0, gamma=problem.gamma)
    return Learner(loss, value=critics, policy=actor)


@pytest.mark.slow
@pytest.mark.parametrize("actions", ["continuous", "discrete"])
def test_iql_with_its_papers_settings_is_not_asked_for_the_best_policys_value(actions):
    report = check_learning(iql, actions)

    assert {"bandit", "discount", "time limit", "noisy transition"} <= set(report.held)
    assert "stays near its data" in report.not_applied["best next action"]


def undervalued(problem):
    """Its bootstrap is a quarter of the way from the best action to the worst, whatever the data."""
    q = net(problem.observation_size, problem.action_size)

    def value(batch):
        return q(batch["observation"]).gather(-1, batch["action"][..., None])

    def loss(batch):
        after = batch["next"]
        low, high = q(after["observation"]).detach().aminmax(dim=-1, keepdim=True)
        return F.mse_loss(value(batch), after["reward"] + problem.gamma * ~after["terminated"] * high.lerp(low, 0.25))

    return Learner(as_loss(loss, q), value=value, policy=lambda x: x.set("action", q(x["observation"]).argmax(-1)))


@pytest.mark.slow
@pytest.mark.parametrize("build", [partial(iql, expectile=0.3), partial(iql, expectile=0.5), undervalued])
def test_a_value_that_is_no_better_than_the_datas_or_is_wrong_on_good_data_fails(build):
    with pytest.raises(AssertionError, match="'best next action'"):
        check_learning(build, "discrete")


@pytest.mark.slow
def test_ipo_passes_with_its_papers_beta_and_a_stronger_one_stays_near_the_reference():
    def build(problem, beta):
        nn.init.zeros_((model := Bigram(problem.vocabulary_size)).head.bias)  # A uniform reference.
        policy = language.TokenPolicy(model)
        return Learner(language.DPOLoss(policy, policy.reference(), kind="ipo", beta=beta), policy=model)

    def ipo(beta):
        return check_learning(partial(build, beta=beta), "tokens")

    assert ipo(0.1).held == ["first token", "later token", "stop token"]
    # A margin of 1 / (2 * beta) over six other tokens is a probability of e / (e + 6).
    found = re.findall(r"stays near its first policy.*? probability of ([\d.]+)", str(ipo(0.5).not_applied))
    assert [*map(float, found)] == pytest.approx([math.e / (math.e + 6)] * 3, abs=0.02)


def lagrangian(problem, bug=None):
    actor, raw = nn.Linear(problem.observation_size, 1, bias=False), nn.Parameter(torch.zeros(()))

    def loss(batch):
        reward, cost = batch["next", "reward"], batch["next", "cost"]
        weight = 5 * raw if bug == "negative" else F.softplus(5 * raw)
        gain = reward - weight.detach() * cost
        log_prob = torch.distributions.Normal(actor(batch["observation"]), 0.2).log_prob(batch["action"])
        dual = weight * (cost.mean() - problem.cost_limit)
        return -(log_prob * (gain - gain.mean())).mean() + (dual if bug == "sign" else -dual)

    def policy(batch):
        mean, explores = actor(batch["observation"]), exploration_type() == ExplorationType.RANDOM
        return batch.set("action", mean + 0.2 * explores * torch.randn_like(mean))

    return Learner(as_loss(loss, [actor, raw]), policy=policy, on_policy=True, constrained=True)


def test_a_constraint_is_held_where_it_binds_and_let_go_where_it_does_not():
    assert check_learning(lagrangian, "continuous").held == ["binding limit", "slack limit"]


@pytest.mark.parametrize(("bug", "name"), [("sign", "binding limit"), ("negative", "slack limit")])
def test_a_wrong_multiplier_fails_a_problem(bug, name):
    with pytest.raises(AssertionError, match=name):
        check_learning(lambda problem: lagrangian(problem, bug), "continuous")


@pytest.mark.parametrize(("bug", "name"), [("no shift", "first token"), ("pad mask", "stop token")])
def test_a_wrong_loss_for_tokens_fails_a_problem(bug, name):
    def build(problem):
        model = Bigram(problem.vocabulary_size)

        def loss(batch):
            ids = batch["input_ids"]
            logits = model(ids)[:, 1:] if bug == "no shift" else model(ids)[:, :-1]
            return F.cross_entropy(
                logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0 if bug == "pad mask" else -1
            )

        return Learner(as_loss(loss, model), policy=model)

    with pytest.raises(AssertionError, match=name):
        check_learning(build, "tokens")


@quickly
@given(completions(VOCABULARY, padding="both"))
def test_grpo_passes_on_drawn_completions(batch):
    torch.manual_seed(0)
    check_loss(language.GRPOLoss(language.TokenPolicy(Causal()), Causal(), beta=0.1), batch)


@pytest.mark.slow
@quickly
@given(preferences(VOCABULARY, padding="left"))
def test_dpo_passes_on_drawn_preferences(batch):
    torch.manual_seed(0)
    assert batch["chosen", "attention_mask"][:, -1].all()
    check_loss(language.DPOLoss(language.TokenPolicy(Causal()), Causal()), batch)


def test_a_drawn_group_shares_its_prompt_and_has_a_mean_advantage_of_zero():
    def is_varied(batch):
        return len(batch) > 3 and bool(batch["advantage"].any() and not batch["attention_mask"].all())

    batch = find(completions(5), is_varied, settings=settings(derandomize=True, database=None, phases=["generate"]))
    prompts = [row["input_ids"][row["attention_mask"] & ~row["completion_mask"]].tolist() for row in batch]

    assert prompts[0] == prompts[1] == prompts[2]
    torch.testing.assert_close(batch["advantage"][:3].sum(), torch.tensor(0.0))
