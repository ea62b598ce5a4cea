"""What a policy reads, what it refuses, and how it shares its work."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import rlloss
from rlloss import language
from tests.language.support import LAYOUTS, Causal, log_probs, rollout, sequences


def test_a_token_is_scored_by_the_logits_before_it_wherever_the_padding_is():
    policy, batch = language.TokenPolicy(Causal(), 0.5), sequences()
    batch["input_ids"][~batch["attention_mask"]] = -100
    expected = torch.cat([log_probs(policy.model, row, 0.5) for row in batch])
    for rows in (batch, batch.reshape(2, 3), batch.apply(torch.Tensor.int)):
        found = policy.log_probs(rows).view(6, 8)
        assert_close(found, torch.zeros(6, 8).masked_scatter(batch["completion_mask"], expected))


def test_dropout_never_moves_the_ratio_of_an_unchanged_policy():
    policy = language.TokenPolicy(Causal())
    loss, batch = language.GRPOLoss(policy, policy.reference(), beta=1.0), rollout(policy, spread=0.0)
    for module in (loss, policy.model):
        module.train()
        out = loss(batch)
        assert out["objective/kl_approx"] == 0 and out["loss_kl"] == 0


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.size = max(self.size, out.numel()) if torch.is_tensor(out) else self.size
        return out


def test_terms_share_one_pass_and_logits_exist_for_one_chunk_at_a_time():
    policy, calls = language.TokenPolicy(Causal(500, vocabulary=500), chunk_size=7), []
    reference = policy.reference()
    parts = {
        "grpo": language.GRPOLoss(policy, reference, beta=0.1),
        "entropy": language.TokenEntropyLoss(policy),
        "exact": language.ExactKLLoss(policy, reference),
    }
    loss, batch = rlloss.Compose(parts), rollout(policy)
    for each in (policy, reference):
        each.model.register_forward_hook(lambda model, *_: calls.append(model))
    with Largest() as largest:
        rlloss.total(loss(batch)).backward()
    assert calls == [policy.model, reference.model]
    assert largest.size == 7 * 500


@pytest.mark.parametrize("aggregate", ["token", "sequence", 8])
def test_micro_batches_take_one_pass_and_the_whole_batchs_count(aggregate):
    def train(micro_batches):
        torch.manual_seed(0)
        policy, calls = language.TokenPolicy(Causal().double()), []
        loss = language.GRPOLoss(policy, Causal().double(), beta=0.2, aggregate=aggregate)
        batch = rollout(policy, ["ppp.....", "pp......", *LAYOUTS])
        update = rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters(), 0.1), micro_batches=micro_batches)
        for _ in range(2):  # These also try whether rows affect each other.
            update(batch)
        policy.model.register_forward_hook(lambda *_: calls.append(None))
        out = update(batch)
        assert len(calls) == micro_batches
        return out.to_dict(), list(policy.parameters())

    assert_close(train(4), train(1))


@pytest.mark.parametrize(
    "key, place, value, message",
    [
        ("completion_mask", (2, 6), True, r"calls padding.*row \[2\]"),
        ("completion_mask", (0, 2), True, r"first token.*row \[0\]"),
        ("completion_mask", (1, 0), True, r"first token.*row \[1\]"),
        ("input_ids", (3, 0), 11, r"ids from 0 to 10.*row \[3\]"),
        ("attention_mask", (3, 4), 2, r"only 0 and 1.*row \[3\]"),
        ("advantage", 4, torch.nan, r"'advantage' holds nan in row \[4\]"),
    ],
)
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_bad_batch_is_refused_and_changes_nothing(key, place, value, message, micro_batches):
    policy = language.TokenPolicy(Causal())
    batch, before = rollout(policy), [p.clone() for p in policy.parameters()]
    batch["attention_mask"] = batch["attention_mask"].long()
    batch[key][place] = value
    optimizer = torch.optim.SGD(policy.parameters(), 0.1)
    with pytest.raises(rlloss.BatchError, match=message):
        rlloss.Update(language.GRPOLoss(policy), optimizer, micro_batches=micro_batches)(batch)
    assert_close(list(policy.parameters()), before, rtol=0, atol=0)


def test_stored_log_probabilities_that_are_shifted_or_misnamed_are_refused():
    policy = language.TokenPolicy(Causal())
    batch = rollout(policy)
    with pytest.raises(KeyError, match="old"):
        language.GRPOLoss(policy, keys={"token_log_prob": "old"})(batch)
    with pytest.raises(ValueError, match="the prompt's included"):
        language.GRPOLoss(policy)(batch.set("token_log_prob", batch["token_log_prob"][:, 1:]))


def test_a_reference_keeps_still_and_one_that_would_drift_is_refused():
    policy = language.TokenPolicy(Causal(), 0.7)
    loss, batch = language.GRPOLoss(policy, policy.reference(), beta=0.1), rollout(policy)
    before = policy.log_probs(batch).detach()
    rlloss.Update(loss, torch.optim.AdamW(loss.parameters(), 0.1))(batch)
    assert_close(loss["kl"].reference.log_probs(batch), before)
    assert not torch.allclose(policy.log_probs(batch), before)
    for other in (policy, policy.model):
        with pytest.raises(ValueError, match="would drift"):
            language.GRPOLoss(policy, other)
    with pytest.raises(ValueError, match=r"temperature is 0.7 and the reference's 1"):
        language.GRPOLoss(policy, language.TokenPolicy(Causal()))
    with pytest.raises(ValueError, match="there is none"):
        language.GRPOLoss(policy, beta=0.1)


class Forbidding(Causal):
    def forward(self, ids):
        return super().forward(ids).index_fill(-1, torch.tensor(0), -torch.inf)


class Reversed(Causal):
    def forward(self, ids):
        return super().forward(ids.flip(1)).flip(1)


def test_a_model_that_edits_its_logits_is_refused_in_chunks_and_right_without():
    with pytest.raises(TypeError, match=r"more to its logits.*chunk_size=None"):
        language.TokenPolicy(Forbidding())
    policy, batch = language.TokenPolicy(Forbidding(), chunk_size=None), sequences(["ppc"])
    entropy = policy.entropy(batch)[0, 2]
    assert_close(entropy, torch.special.entr(policy.model(batch["input_ids"])[0, 1].softmax(-1)).sum())
    assert all(x.isfinite().all() for x in torch.autograd.grad(entropy, list(policy.parameters())))


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(TypeError, match="sees the tokens that follow"):
        language.TokenPolicy(Reversed())


def test_a_number_for_each_sequence_never_depends_on_the_padding():
    policy, batch = language.TokenPolicy(Causal()), sequences()
    with pytest.raises(ValueError, match="aggregate='sequence'"):
        language.SFTLoss(policy, reduction="none")(batch)
    found = language.SFTLoss(policy, aggregate="sequence", reduction="none")(batch)["loss_likelihood"]
    assert_close(found, torch.stack([-log_probs(policy.model, row).mean() for row in batch]))


@pytest.mark.parametrize("aggregate", ["tokens", 0, 2.5, True])
def test_an_unknown_aggregate_is_refused(aggregate):
    with pytest.raises(ValueError, match="aggregate must be"):
        rlloss.Masked(torch.ones(1, 2), torch.ones(1, 2, dtype=torch.bool), aggregate)


def test_more_chunks_allocate_no_more_tensors_of_logits():
    vocabulary = 1000
    policy = language.TokenPolicy(Causal(vocabulary, cap=3.0), chunk_size=4)

    def allocations(chunks):
        batch = sequences(["p" + "cccc" * chunks])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            policy.log_probs(batch).sum().backward()
        return sum(x.self_cpu_memory_usage >= 4 * vocabulary * 4 for x in profile.events())

    assert 0 < allocations(2) == allocations(8)
