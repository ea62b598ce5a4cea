"""The laws on code that knows nothing of rlloss."""

import copy

import pytest
import torch
from torch import nn

from rlloss.testing import CONVENTIONS, LAWS, as_loss, check_estimator, check_gradients, check_loss, gradient_map
from tests.support import OBS, make_batch
from tests.testing import plain

MISTAKES = {
    plain.dqn: {
        "broadcast": "broadcast",
        "dueling": "broadcast",
        "one row": "order",
        "undetached": "constants",
        "done": "time_limit",
        "inverted": "termination",
        "no flag": "termination",
        "masked reward": "termination",
        "own state": "bootstrap",
        "argmax": "bootstrap",
        "min": "bootstrap",
        "online": "targets",
        "no mask": "action_mask",
    },
    plain.c51: {"softmax dim": "broadcast", "ties": "extremes", "log of softmax": "extremes"},
    plain.sac: {
        "sample": "regularizers",
        "no tanh": "density",
        "plus": "density",
        "squashed": "density",
        "mean": "density",
        "no epsilon": "extremes",
        "own state": "bootstrap",
        "max target": "pessimism",
        "max actor": "pessimism",
        "target entropy sign": "entropy",
        "entropy sign": "entropy",
        "not frozen": "routes",
        "alpha leak": "routes",
        "alpha sign": "multipliers",
        "entropy target": "multipliers",
    },
    plain.td3: {"uniform": "noise", "shared": "noise", "no clamp": "bounds", "stored": "bootstrap"},
    plain.cql: {"repeat": "order", "dim": "broadcast", "sum": "repeat", "by hand": "extremes", "positive": "bounds"},
    plain.soft_value: {"density": "density", "below": "bounds"},
    plain.mpo: {"max": "pessimism", "plus": "regularizers", "kl sign": "regularizers"},
    plain.awac: {"max": "pessimism"},
    plain.ppo: {
        "softmax twice": "density",
        "upside down": "ratios",
        "no exp": "ratios",
        "min": "ratios",
        "clip only": "ratios",
        "broadcast": "broadcast",
        "ties": "extremes",
        "value min": "value_target",
        "plus": "value_target",
        "entropy": "entropy",
    },
    plain.a2c: {
        "done": "time_limit",
        "late flag": "episodes",
        "no cut": "episodes",
        "forwards": "episodes",
        "softmax dim": "broadcast",
        "undetached": "constants",
        "sign": "improvement",
        "entropy": "entropy",
    },
    plain.awr: {"overflow": "extremes"},
    plain.discrete_temperature: {"negative target": "multipliers"},
    plain.masked_temperature: {"negative target": "multipliers"},
    plain.lagrangian: {"sign": "multipliers", "min cost": "pessimism"},
    plain.grpo: {
        "no shift": "next_token",
        "prompt": "next_token",
        "denominator": "padding",
        "group dim": "groups",
        "k1": "regularizers",
        "plus": "regularizers",
        "kl sign": "regularizers",
    },
    plain.cispo: {"floor": "ratios", "plus": "regularizers"},
    plain.reward_model: {"plus": "improvement", "early": "next_token"},
    plain.gae: {
        "done": "truncation",
        "late flag": "cuts",
        "no cut": "cuts",
        "forwards": "rewards",
        "own value": "fixed_point",
        "hidden value": "fixed_point",
        "late value": "termination",
    },
}


def checked(builder, bug, **options):
    torch.manual_seed(0)
    return (check_estimator if builder is plain.gae else check_loss)(*builder(bug), **options)


@pytest.mark.parametrize("builder", MISTAKES)
def test_right_code_passes_and_the_laws_that_its_mistakes_break_have_held(builder):
    laws = {law for bug, law in MISTAKES[builder].items() if bug != "sample"}  # That one brings its own subject.
    assert set(checked(builder, None).held) >= laws


@pytest.mark.parametrize(("builder", "bug"), [(builder, bug) for builder, bugs in MISTAKES.items() for bug in bugs])
def test_a_mistake_breaks_its_law(builder, bug):
    law = MISTAKES[builder][bug]
    with pytest.raises(AssertionError, match=rf"fails {law}:\n\[{law}\] (.|\n)*Usual cause(.|\n)*Smallest batch"):
        checked(builder, bug, only=law)


def test_a_failure_names_the_function_the_term_the_line_and_the_smallest_batch():
    with pytest.raises(AssertionError, match=r"sac_loss fails density:\n.* loss_\w+ .* plain.py:\d+(.|\n)*batch\[:1\]"):
        checked(plain.sac, "no tanh", only="density")


def test_the_report_says_why_each_other_check_did_not_apply():
    report = checked(plain.awr, None, skip="order")

    assert report.not_applied["order"] == "skipped"
    assert "no prediction is compared with a target" in report.not_applied["termination"]
    assert "no input_ids" in report.not_applied["padding"]
    assert "conventions" in report.not_applied["device"]
    assert set(report.held).isdisjoint([*report.not_applied, *CONVENTIONS])
    assert "termination" in str(report)
    assert "<td" in report._repr_html_()


def test_only_takes_every_law():
    for law in LAWS:
        report = checked(plain.awr, None, only=law)
        assert [*report.held, *report.not_applied] == [law]


def test_the_function_s_networks_and_tensors_are_left_as_they_were():
    network, scale, seen = nn.Sequential(nn.Linear(OBS, 4), nn.BatchNorm1d(4)), torch.ones(4), torch.zeros(())
    other = nn.Linear(OBS, 4)
    other.calls = 0

    def loss(batch):
        other.calls += 1
        seen.add_(1)
        return (network(batch["observation"]) @ scale - other(batch["observation"]).detach() @ scale).square().mean()

    before, batch = copy.deepcopy([network.state_dict(), other.state_dict()]), make_batch(8)
    random = torch.get_rng_state()
    report = check_loss(as_loss(loss, trains=network), batch)

    assert {"routes", "finite_differences", "broadcast"} <= set(report.held)
    torch.testing.assert_close([network.state_dict(), other.state_dict()], before, rtol=0, atol=0)
    assert network.training
    assert seen == 0
    assert all(p.grad is None for p in network.parameters())
    assert torch.equal(torch.get_rng_state(), random)


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def test_finite_differences_take_a_detach_as_meant_and_find_a_wrong_backward():
    network = nn.Linear(OBS, 1)

    def error(batch):
        return network(batch["observation"]) - network(batch["next", "observation"]).detach()

    check_gradients(as_loss(lambda batch: error(batch).square().mean(), network), make_batch(8))
    with pytest.raises(AssertionError, match="finite_differences"):
        check_gradients(as_loss(lambda batch: WrongBackward.apply(error(batch)).mean(), network), make_batch(8))


def test_gradient_map_reads_a_function():
    torch.manual_seed(0)
    loss, batch = plain.sac("alpha leak")
    found = gradient_map(loss, batch, {name.removeprefix("loss_"): group for name, group in loss.trains.items()})

    assert found == {"loss_critic": {"critic"}, "loss_actor": {"actor", "alpha"}, "loss_alpha": {"alpha"}}


def test_entries_may_have_other_names():
    torch.manual_seed(0)
    loss, batch = plain.dqn("inverted")
    batch.rename_key_(("next", "reward"), ("next", "pay"))

    def renamed(batch):
        return loss.function(batch.clone().set(("next", "reward"), batch["next", "pay"]))

    assert "termination" in check_loss(as_loss(renamed, loss.trains), batch, only="termination").not_applied
    with pytest.raises(AssertionError, match="termination"):
        check_loss(as_loss(renamed, loss.trains, keys={"reward": "pay"}), batch, only="termination")


def test_preferences_with_labels_of_their_own_need_not_read_the_last_input():
    model, batch = plain.Bigram(), plain.reward_model(None)[1]
    for side in batch.values():
        side["labels"] = side["input_ids"].masked_fill(~side["completion_mask"], -100)

    def score(side):
        logits = model(side["input_ids"])[:, :-1].mT
        return -nn.functional.cross_entropy(logits, side["labels"][:, 1:], reduction="none").sum(1)

    loss = as_loss(lambda pairs: -(score(pairs["chosen"]) - score(pairs["rejected"])).sigmoid().log().mean(), model)
    assert "improvement" in check_loss(loss, batch, only=["improvement", "next_token"]).held


def test_misuse_says_what_to_do():
    network = nn.Linear(OBS, 1)
    with pytest.raises(TypeError, match="as_loss"):
        check_loss(lambda batch: network(batch["observation"]).mean(), make_batch())
    with pytest.raises(TypeError, match="Pick the objectives"):
        check_loss(as_loss(lambda batch: (network(batch["observation"]).mean(), {}), network), make_batch())
    with pytest.raises(ValueError, match="Did you mean 'broadcast'"):
        checked(plain.awr, None, only="broadcasts")
