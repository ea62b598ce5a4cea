"""Several agents, and vectors of rewards."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.modules import ValueOperator
from torchrl.objectives.value import GAE as TorchRLGAE

import rlloss
from rlloss.modules import GaussianActor
from tests.contract.cases.real_networks import team_batch
from tests.support import ACT, OBS, gradients, make_batch, mlp, value_net


@pytest.mark.parametrize("normalize", [False, True, "agent"])
@pytest.mark.parametrize("trailing", [(), (1,)])
def test_a_mask_for_each_agent(normalize, trailing):
    actor, value, batch = GaussianActor(mlp(OBS, ACT), ACT), value_net(), team_batch()
    with torch.no_grad():
        actor(batch)
    batch["action_log_prob"] += 0.05 * torch.randn(2, 3, 3)
    alive = torch.arange(18).reshape(2, 3, 3) % 4 != 1
    advantage = batch["advantage"][..., 0].clone()
    for group in (
        [alive] if normalize is True else [alive & (torch.arange(3) == i) for i in range(3)] if normalize else []
    ):
        advantage[group] = (advantage[group] - advantage[group].mean()) / advantage[group].std()
    ratio = (actor.get_dist(batch).log_prob(batch["action"]) - batch["action_log_prob"]).exp()
    error = value(batch.clone())["state_value"] - batch["value_target"]
    for key in ("observation", "action", "advantage", "value_target", "action_log_prob"):
        batch[key][~alive] = torch.nan
    loss = rlloss.PPOLoss(actor, value, normalize_advantage=normalize, critic_coeff=1)
    loss.loss_mask_key = "alive"

    out = loss(batch.set("alive", alive.reshape(*alive.shape, *trailing)))

    assert_close(out["loss_objective"], -(ratio * advantage)[alive].mean())
    assert_close(out["loss_critic"], error[alive].square().mean())
    assert all(x.isfinite().all() for x in gradients(rlloss.total(out), loss.trained_parameters()))


def test_a_masked_agent_cuts_its_own_return_alone():
    batch = team_batch()[0].exclude(("next", "terminated"), ("next", "truncated"))
    batch["next"].update({"reward": torch.ones(3, 1), "state_value": torch.zeros(3, 3, 1), "done": torch.zeros(3, 1)})
    batch["observation"], batch["next", "observation"] = torch.zeros(2, 3, 3, OBS)
    batch["collector", "mask"] = torch.tensor([[1, 1, 1], [1, 0, 1], [1, 1, 0]])
    estimator = rlloss.LambdaReturn(None, gamma=1, lmbda=1, keys={"terminated": "done"})
    assert estimator.value_estimate(batch)[..., 0].T.tolist() == [[3, 2, 1], [1, 0, 1], [2, 1, 0]]


def test_a_mask_that_fits_no_agents_is_refused():
    with pytest.raises(ValueError, match="one flag per row"):
        rlloss.ValueLoss(value_net())(make_batch().set(("collector", "mask"), torch.ones(2, 6, 3)))


@pytest.mark.parametrize("flags", [1, 3])
def test_a_vector_of_rewards_and_values(flags):
    value, batch = ValueOperator(mlp(OBS, 3)), make_batch().exclude("state_value", ("next", "state_value"))
    batch["next", "reward"] = torch.randn(2, 6, 3)
    wide = batch.clone()
    for name in ("done", "terminated", "truncated"):
        wide["next", name] = batch["next", name].expand(2, 6, 3)
    expected = TorchRLGAE(gamma=0.99, lmbda=0.95, value_network=value)(wide.clone())
    found = rlloss.GAE(value)(wide if flags == 3 else batch)
    assert_close(found["advantage"], expected["advantage"])
    assert_close(rlloss.ValueLoss(value)(found)["loss_value"], expected["advantage"].square().mean())
