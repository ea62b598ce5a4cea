import pytest
import torch
from tensordict import TensorDict

from rlloss.modules import RunningMoments
from rlloss.training import scale_rewards


@pytest.mark.parametrize("steps", [1, 8, 96])
def test_the_divisor_is_that_of_a_forward_running_sum_at_any_rollout_length(steps):
    reward, done = torch.rand(3, 96, 1), torch.rand(3, 96, 1) < 0.03
    running, sums = torch.zeros(3, 1), []
    for t in range(96):
        sums.append(running := 0.99 * running + reward[:, t])
        running = running * ~done[:, t]
    returns = RunningMoments(1)
    for rollout in TensorDict({"next": {"reward": reward, "done": done}}, [3, 96]).split(steps, 1):
        scale_rewards(rollout, returns, 0.99)
    assert returns.std.item() == pytest.approx(torch.stack(sums).std(correction=0).item(), rel=1e-4)


@pytest.mark.parametrize(("shape", "flat"), [((64,), (1, 64)), ((2, 3, 16), (6, 16))])
def test_time_is_the_last_dimension_of_any_rollout(shape, flat):
    rollout = TensorDict({"next": {"reward": torch.rand(*shape, 1), "done": torch.rand(*shape, 1) < 0.05}}, shape)
    usual = rollout.reshape(flat).clone()
    for rows in (rollout, usual):
        returns = RunningMoments(1)
        for piece in (pieces := rows.chunk(2, -1)):
            scale_rewards(piece, returns, 0.99)
        rows["next", "reward"] = torch.cat(pieces, -1)["next", "reward"]
    torch.testing.assert_close(rollout["next", "reward"].flatten(), usual["next", "reward"].flatten())
