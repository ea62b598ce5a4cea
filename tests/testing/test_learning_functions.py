"""``check_learning`` on plain functions as people write them."""

import pytest
import torch

from rlloss.testing import Learner, as_loss, check_learning


def test_a_policy_that_samples_is_judged_by_its_median_action():
    def build(problem):
        mean = torch.nn.Linear(problem.observation_size, 1)

        def loss(batch):
            weight = (10 * batch["next", "reward"]).clamp(max=20).exp()
            return (weight * (mean(batch["observation"]) - batch["action"]).square()).sum() / weight.sum()

        def policy(batch):
            action = mean(batch["observation"])
            return batch.set("action", action + 0.3 * torch.randn_like(action))

        return Learner(as_loss(loss, trains=[mean]), policy=policy)

    for seed in range(3):
        assert check_learning(build, "continuous", seed=seed).held == ["bandit"]


def test_a_function_for_flat_batches_is_told_their_shape():
    def build(problem):
        q = torch.nn.Linear(problem.observation_size, problem.action_size)

        def value(batch):
            return q(batch["observation"])[torch.arange(len(batch)), batch["action"]]

        return Learner(as_loss(lambda batch: value(batch).square().mean(), trains=[q]), value=value)

    with pytest.raises(IndexError) as caught:
        check_learning(build, "discrete")
    assert "batch.reshape(-1)" in caught.value.__notes__[0]
