"""The laws see what a loss computes through rlloss's own distributions, contexts and models."""

import pytest
import torch
from torch import nn

import rlloss
from rlloss import language
from rlloss.testing import check_loss
from tests.contract.registry import build
from tests.language.support import hugging_face, rollout
from tests.support import gaussian_actor, make_batch


class Certainty(rlloss.Loss):
    def __init__(self, actor, entropy):
        super().__init__()
        self.actor, self.entropy = actor, entropy

    def terms(self, ctx):
        return {"loss": self.entropy(ctx, self.actor)}


@pytest.mark.parametrize("entropy", [lambda ctx, x: -ctx.sample(x)[1], lambda ctx, x: ctx.entropy(x)])
def test_a_term_that_minimises_its_entropy_fails(entropy):
    with pytest.raises(AssertionError, match="fails entropy"):
        check_loss(Certainty(gaussian_actor(), entropy), make_batch(8), only="entropy")


@pytest.mark.parametrize(
    ("case", "laws"),
    [
        ("core.sac", ["entropy", "density", "multipliers", "pessimism"]),
        ("core.ppo", ["ratios", "improvement", "value_target"]),
    ],
)
def test_the_laws_of_an_algorithm_apply_to_it(case, laws):
    assert check_loss(*build(case), only=laws).held == laws


@pytest.mark.slow
def test_the_casts_inside_llamas_norms_are_not_the_losses():
    policy = language.TokenPolicy(hugging_face("llama"))
    assert check_loss(language.GRPOLoss(policy), rollout(policy), only="float64").held == ["float64"]


def test_a_cast_in_a_term_is_named_by_its_line():
    loss = Certainty(gaussian_actor(), lambda ctx, x: ctx.sample(x)[1].float().to(ctx["action"].dtype))
    with pytest.raises(AssertionError, match=r"cast to torch.float32, at test_own_path.py:\d+"):
        check_loss(loss, make_batch(8), only="float64")


def test_a_loss_too_large_to_copy_is_refused_at_once():
    loss = Certainty(nn.Linear(6000, 6000, device="meta"), None)
    with pytest.raises(ValueError, match="36,006,000 weights"):
        check_loss(loss, make_batch(8))


def test_a_term_declares_only_the_flags_that_it_names():
    class Smooth(rlloss.Loss):
        class _AcceptedKeys:
            terminated = "fell"

        def terms(self, ctx):
            return {"loss": ctx.following(["observation"], self.tensor_keys).mask.float()}

    batch = make_batch(4)
    batch["next", "fell"] = batch["next", "done"] = torch.tensor([True, False, False, False])[:, None]
    batch["next", "observation"][0] = torch.nan
    assert Smooth()(batch.exclude(("next", "terminated"), ("next", "truncated")))["loss"] == 0.75
