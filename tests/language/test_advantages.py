import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import rlloss
from rlloss import language
from tests.language.support import Causal, alone, log_probs, sequences


@pytest.mark.parametrize("leave_one_out", [False, True])
@pytest.mark.parametrize("scale", [False, True])
def test_groups_in_any_order_and_of_any_size_without_their_masked_rows(scale, leave_one_out):
    group, reward = torch.tensor([9, -4, 9, 2**40, -4, 9, 9, -4]), torch.randn(8).double()
    valid = torch.arange(8) != 5
    batch = TensorDict(reward=reward.masked_fill(~valid, torch.nan).unsqueeze(-1), group=group, batch_size=[8])
    expected = torch.zeros_like(reward)
    for i in (0, 1, 2, 4, 6, 7):
        own = (group == group[i]) & valid
        expected[i] = reward[i] - reward[own & (torch.arange(8) != i) if leave_one_out else own].mean()
        expected[i] /= reward[own].std() + 1e-4 if scale else 1
    found = language.GroupAdvantage(scale, leave_one_out)(batch.set(("collector", "mask"), valid))
    assert_close(found["advantage"], expected)


@pytest.mark.parametrize("reward", [10.1, 0.1, 1e6 / 3])
def test_a_tied_group_gets_exactly_zero(reward):
    batch = TensorDict(reward=torch.full((15,), reward), group=torch.arange(15) // 8, batch_size=[15])
    assert not language.GroupAdvantage()(batch)["advantage"].any()


def test_rewards_that_are_not_finite_and_groups_that_are_not_integers_are_refused():
    batch = TensorDict(reward=[0.0, torch.nan], group=[0, 0], batch_size=[2])
    with pytest.raises(rlloss.BatchError, match=r"'reward' is not finite.*row \[1\]"):
        language.GroupAdvantage()(batch)
    with pytest.raises(TypeError, match="integers"):
        language.GroupAdvantage()(TensorDict(reward=[True, False], group=[0.0, 0.0], batch_size=[2]))


@pytest.mark.parametrize("kind", [rlloss.GAE, rlloss.LambdaReturn])
def test_value_and_trace_carry_across_tool_tokens(kind):
    policy, value, reference = language.TokenPolicy(Causal()), language.TokenValue(Causal(1)), Causal()
    batch = sequences().set("reward", torch.randn(6))
    estimator = kind(None, gamma=0.9, lmbda=0.6)
    language.TokenAdvantage(policy, value, reference, beta=0.3, estimator=estimator, normalize=False)(batch)

    for row in batch:
        own, old = row["completion_mask"], log_probs(policy.model, row).detach()
        rewards, values = -0.3 * (old - log_probs(reference, row)), alone(value.model, row)[0].squeeze(-1)
        rewards[-1] += row["reward"]
        advantages, advantage, following = [], 0.0, 0.0
        for reward, now in zip(rewards.flip(0), values.flip(0), strict=True):
            advantage, following = reward + 0.9 * following - now + 0.9 * 0.6 * advantage, now
            advantages.insert(0, advantage)
        advantages = torch.stack(advantages)
        expected = {"advantage": advantages, "value_target": advantages + values, "token_value": values}
        for key, x in (expected | {"token_log_prob": old}).items():
            assert_close(row[key], torch.zeros(8).masked_scatter(own, x))


def test_without_a_value_it_is_the_standardised_reward_to_go():
    policy, reference, batch = language.TokenPolicy(Causal()), Causal(), sequences().set("reward", torch.randn(6))
    language.TokenAdvantage(policy, reference=reference, beta=0.3)(batch)
    kl = [log_probs(policy.model, row) - log_probs(reference, row) for row in batch]
    to_go = torch.cat([r - 0.3 * x.flip(0).cumsum(0).flip(0) for r, x in zip(batch["reward"], kl, strict=True)])
    assert_close(batch["advantage"][batch["completion_mask"]], (to_go - to_go.mean()) / to_go.std())
