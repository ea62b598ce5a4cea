import pytest
import torch
from torch.testing import assert_close
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import ValueOperator

import rlloss


def test_the_copies_after_a_finished_environment_are_refused_until_they_are_masked():
    env = SerialEnv(3, lambda: GymEnv("CartPole-v1"))
    env.set_seed(0)
    value = ValueOperator(torch.nn.Linear(4, 1))
    loss = rlloss.ValueLoss(value, rlloss.GAE(value))
    batch = env.rollout(200, break_when_any_done=False, break_when_all_done=True)
    with pytest.raises(rlloss.BatchError, match="break_when_all_done"):
        loss(batch)

    done = batch["next", "done"].squeeze(-1)
    episodes = [rows[: int(ends.int().argmax()) + 1] for rows, ends in zip(batch, done, strict=True)]
    batch["collector", "mask"] = done.cumsum(-1) == done
    expected = sum(len(rows) * loss(rows.exclude("collector"))["loss_value"] for rows in episodes)
    assert_close(loss(batch)["loss_value"], expected / sum(map(len, episodes)))
    assert loss(env.rollout(60, break_when_any_done=False))["loss_value"] > 0
