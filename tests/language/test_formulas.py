"""Values and gradients, against a loop over one sequence at a time and against liger-kernel."""

import itertools

import pytest
import torch
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

import rlloss
from rlloss import language
from tests.language.support import (
    LAYOUTS,
    Causal,
    aggregated,
    alone,
    distributions,
    log_probs,
    pairs,
    rollout,
    sequences,
    with_gradients,
)

WITH_EMPTY = [*LAYOUTS, "ppp.....", "........"]
AGGREGATES = ["token", "sequence", 20]


@pytest.fixture
def policy():
    return language.TokenPolicy(Causal(cap=3.0).double(), 0.7, chunk_size=4)


@pytest.fixture
def reference():
    return Causal().double()


def assert_same(loss, batch, expected, model):
    assert_close(with_gradients(rlloss.total(loss(batch)), model), with_gradients(expected, model))


def rows_of(policy, batch):
    """Each sequence with a completion, its log-probabilities and their ratios to the stored ones."""
    for row in batch:
        if row["completion_mask"].any():
            new = log_probs(policy.model, row, 0.7)
            old = row["token_log_prob"][row["completion_mask"]] if "token_log_prob" in row else new.detach()
            yield row, new, (new - old).exp()


def clipped(ratio, advantage, low, high):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def k3(new, reference, row):
    d = new - log_probs(reference, row, 0.7).detach()
    return (-d).exp() + d - 1


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "on-policy"])
@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_grpo_leaves_empty_sequences_out_of_its_denominator(policy, reference, aggregate, stored):
    batch = rollout(policy, WITH_EMPTY).exclude(*[] if stored else ["token_log_prob"])
    losses = [
        clipped(ratio, row["advantage"], 0.2, 0.28) + 0.3 * ratio * k3(new, reference, row)
        for row, new, ratio in rows_of(policy, batch)
    ]
    loss = language.GRPOLoss(policy, reference, clip=(0.2, 0.28), beta=0.3, aggregate=aggregate)
    assert_same(loss, batch, aggregated(losses, aggregate), policy)
    assert (0 < loss(batch)["objective/clip_fraction"] < 1) == stored


def test_dual_clip_bounds_the_loss_of_a_negative_advantage(policy):
    batch, losses, bound = rollout(policy, spread=1.0), [], 0
    for row, _, ratio in rows_of(policy, batch):
        loss = clipped(ratio, advantage := row["advantage"], 0.2, 0.2)
        losses.append(torch.minimum(loss, -1.5 * advantage) if advantage < 0 else loss)
        bound += (losses[-1] != loss).sum()
    assert bound
    assert_same(language.GRPOLoss(policy, dual_clip=1.5), batch, aggregated(losses), policy)


@pytest.mark.parametrize("drop", [False, True])
def test_another_samplers_weight_is_on_the_objective_and_not_the_kl(policy, reference, drop):
    batch, losses = rollout(policy), []
    for row, new, ratio in rows_of(policy, batch):
        weight = (row["token_log_prob"] - row["sampler_log_prob"])[row["completion_mask"]].exp()
        weight = weight * ((weight >= 0.8) & (weight <= 1.3)) if drop else weight.clamp(0.8, 1.3)
        losses.append(weight * clipped(ratio, row["advantage"], 0.2, 0.2) + ratio * k3(new, reference, row))
    loss = language.GRPOLoss(policy, reference, beta=1.0, sampler=language.SamplerWeight(0.8, 1.3, drop=drop))
    assert_same(loss, batch, aggregated(losses), policy)


def test_gspo_clips_the_geometric_mean(policy):
    batch = rollout(policy, WITH_EMPTY)
    losses = [clipped(r.log().mean().exp(), row["advantage"], 0.05, 0.1) for row, _, r in rows_of(policy, batch)]
    loss = language.GSPOLoss(policy, clip=(0.05, 0.1))
    assert 0 < loss(batch)["objective/clip_fraction"] < 1
    assert_same(loss, batch, torch.stack(losses).mean(), policy)


def test_cispo_keeps_the_gradient_of_a_capped_token(policy):
    batch = rollout(policy)
    losses = [-r.detach().clamp(max=1.1) * row["advantage"] * new for row, new, r in rows_of(policy, batch)]
    loss = language.CISPOLoss(policy, cap=1.1)
    assert loss(batch)["objective/clip_fraction"] > 0
    assert_same(loss, batch, aggregated(losses), policy)


def test_token_ppo(policy):
    value, batch = language.TokenValue(Causal(1).double()), rollout(policy)
    for key in ("advantage", "value_target", "token_value"):
        batch[key] = torch.randn(6, 8).double().masked_fill(~batch["completion_mask"], torch.nan)
    losses = []
    for row, _, ratio in rows_of(policy, batch):
        advantage, target, old = (row[k][row["completion_mask"]] for k in ("advantage", "value_target", "token_value"))
        new = alone(value.model, row)[0].squeeze(-1)
        error = torch.maximum((new - target) ** 2, (old + (new - old).clamp(-0.3, 0.3) - target) ** 2)
        losses.append(clipped(ratio, advantage, 0.2, 0.2) + 0.5 * error)
    loss = language.TokenPPOLoss(policy, value, clip_value=0.3)
    assert_same(loss, batch, aggregated(losses), loss)


@pytest.mark.parametrize("chunk_size", [1, 4, 1000, None])
def test_sft_entropy_and_distillation_whatever_the_chunks(reference, chunk_size):
    policy, batch = language.TokenPolicy(Causal(cap=3.0).double(), 0.7, chunk_size=chunk_size), sequences()
    own = [distributions(policy.model, row, 0.7) for row in batch]
    both = [(p, distributions(reference, row, 0.7).detach()) for p, row in zip(own, batch, strict=True)]
    expected = {
        language.SFTLoss(policy): [-log_probs(policy.model, row, 0.7) for row in batch],
        language.TokenEntropyLoss(policy): [(p.exp() * p).sum(-1) for p in own],
        language.DistillationLoss(policy, reference): [(q.exp() * (q - p)).sum(-1) for p, q in both],
        language.DistillationLoss(policy, reference, forward=False): [(p.exp() * (p - q)).sum(-1) for p, q in both],
    }
    for loss, losses in expected.items():
        assert_same(loss, batch, aggregated(losses), policy)


PREFERENCES = {
    "sigmoid": lambda margin: -logsigmoid(0.7 * margin),
    "hinge": lambda margin: (1 - 0.7 * margin).clamp_min(0),
    "ipo": lambda margin: (margin - 1 / 1.4) ** 2,
}


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("kind", PREFERENCES)
def test_dpo_leaves_out_a_pair_with_an_empty_completion(policy, reference, kind, per_token):
    def rho(row):
        d = log_probs(policy.model, row, 0.7) - log_probs(reference, row, 0.7).detach()
        return d.mean() if per_token else d.sum()

    batch = pairs()
    batch["rejected", "completion_mask"][0] = False
    margins = torch.stack([rho(pair["chosen"]) - rho(pair["rejected"]) for pair in batch[1:]])
    loss = language.DPOLoss(policy, reference, beta=0.7, kind=kind, per_token=per_token)
    assert_same(loss, batch, PREFERENCES[kind](margins).mean(), policy)


def test_a_reward_model_is_scored_at_each_last_token():
    model, batch = Causal(1).double(), pairs()
    loss = language.RewardModelLoss(model)
    chosen, rejected = (
        torch.stack([model(row["input_ids"][row["attention_mask"]][None])[0, -1, 0] for row in batch[side]])
        for side in ("chosen", "rejected")
    )
    assert_same(loss, batch, -logsigmoid(chosen - rejected).mean(), model)


@pytest.mark.parametrize("ratio", [True, False], ids=["reverse", "forward"])
def test_the_kl_terms_expected_gradient_by_enumeration(policy, reference, ratio):
    batch = sequences(["pc"] * 11).set("input_ids", torch.stack([torch.full((11,), 3), torch.arange(11)], -1))
    p, q = (distributions(model, batch[0], 0.7)[0] for model in (policy.model, reference))
    each = language.TokenKLLoss(policy, reference, ratio=ratio, aggregate=1, reduction="none")(batch)["loss_kl"]
    exact = (p.exp() * (p - q)).sum() if ratio else (q.exp() * (q - p)).sum()
    assert_close(with_gradients((p.exp().detach() * each).sum(), policy)[1], with_gradients(exact, policy)[1])


def padded_log_probs(model, batch):
    zeros = torch.zeros(batch["input_ids"].shape, dtype=torch.float64)
    return zeros.masked_scatter(batch["completion_mask"], torch.cat([log_probs(model, row, 0.7) for row in batch]))


@pytest.mark.slow
def test_the_grpo_family_equals_liger_kernel(policy, reference):
    from liger_kernel.chunked_loss.grpo_loss import LigerFusedLinearGRPOFunction as Liger

    batch = rollout(policy)
    mask, new = batch["completion_mask"].double(), padded_log_probs(policy.model, batch)
    stored = padded_log_probs(reference, batch).detach(), batch["token_log_prob"]
    options = {"clip": (0.1, 0.3), "beta": 0.2}
    settings = {
        language.GRPOLoss(policy, reference, **options): {"loss_type": "dapo"},
        language.GRPOLoss(policy, reference, **options, aggregate="sequence"): {"loss_type": "grpo"},
        language.GRPOLoss(policy, reference, **options, aggregate=20): {"loss_type": "dr_grpo"},
        language.CISPOLoss(policy, reference, cap=1.2, beta=0.2): {"loss_type": "cispo", "epsilon_high": 1.2},
        language.GSPOLoss(policy, clip=(0.1, 0.3)): {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "beta": 0.0,
        },
    }
    shared = {"epsilon_low": 0.1, "epsilon_high": 0.3, "beta": 0.2, "max_completion_length": 20}
    for loss, own in settings.items():
        theirs = Liger.ppo_loss_fn(
            new, mask, batch["advantage"], mask, *stored, use_bias_correction_kl=True, **shared | own
        )
        assert_same(loss, batch, theirs[0], policy)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sigmoid", "hinge"])
def test_dpo_equals_liger_kernel(policy, reference, kind):
    from liger_kernel.chunked_loss.dpo_loss import LigerFusedLinearDPOFunction as Liger

    batch = pairs()
    sums = [
        padded_log_probs(model, batch[side]).sum(-1)
        for model, side in itertools.product((policy.model, reference), ("chosen", "rejected"))
    ]
    theirs = Liger.preference_loss_fn(*sums[:2], torch.empty(12), *sums[2:], beta=0.7, loss_type=kind)
    assert_same(language.DPOLoss(policy, reference, beta=0.7, kind=kind), batch, theirs[0], policy)
