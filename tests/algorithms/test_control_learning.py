"""What QMIX, a constraint and FQL each learn, and their simpler relatives do not."""

import itertools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import MLP, FlowMatchingPolicy, OneStepPolicy, QMixer, ValueOperator

import rlloss
from rlloss.modules import EnsembleMLP, TanhGaussianActor
from tests.contract.test_contract import SEEDS

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", SEEDS)]


def train(loss, batches, updates, lr, tau=0.1):
    optimizer = torch.optim.Adam(loss.trained_parameters(), lr, betas=(0.8, 0.99), fused=True)
    update = rlloss.Update(loss, optimizer, tau=tau)
    for step in range(updates):
        optimizer.param_groups[0]["lr"] = lr * min(1, 2 * (1 - step / updates))
        update(batches())


def two_step_game():
    """Every transition of the QMIX paper's game. Agent 0 picks a sure 7, or a matrix that pays 8 for agreeing on 1."""
    state, first, second = torch.tensor(list(itertools.product(range(3), range(2), range(2)))).unbind(-1)
    payoffs = torch.tensor([[[0.0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]])

    def seen(state):
        views = nn.functional.one_hot(2 * state[:, None] + torch.arange(2), 6).float()
        return {"state": torch.eye(3)[state], "agents": {"observation": views}}

    ends = {"reward": payoffs[state, first, second, None], "terminated": state[:, None] > 0, "done": state[:, None] > 0}
    batch = TensorDict({**seen(state), "next": seen(1 + first) | ends}, [12])
    return batch.set(("agents", "action"), torch.stack([first, second], -1)), payoffs


@pytest.mark.parametrize(("mixed", "earned"), [(True, 8), (False, 7)], ids=["qmix", "vdn"])
def test_qmix_solves_the_two_step_game_and_vdn_settles_for_less(mixed, earned, seed):
    torch.manual_seed(seed)
    batch, payoffs = two_step_game()
    q = TensorDictModule(MLP(6, 2, num_cells=[32]), [("agents", "observation")], [("agents", "action_value")])
    mixer = TensorDictModule(QMixer((3,), 8, 2, "cpu"), ["values", "state"], ["team_value"]) if mixed else None

    train(rlloss.QMixLoss(q, mixer), lambda: batch, 400, 0.02)

    greedy = q.module(torch.eye(6)).argmax(-1).view(3, 2)
    state = 1 + greedy[0, 0]
    assert payoffs[state, *greedy[state]] == earned


def speeding():
    """A higher action earns more, and costs more. Each state is drawn anew."""
    action, never = torch.rand(128, 1) * 2 - 1, torch.zeros(128, 1, dtype=torch.bool)
    after = {"observation": torch.rand(128, 1), "reward": action, "cost": (action + 1) / 2}
    rows = {"observation": torch.rand(128, 1), "action": action, "next": after | {"terminated": never, "done": never}}
    return TensorDict(rows, [128])


@pytest.mark.parametrize("constrained", [True, False], ids=["lagrangian", "plain"])
def test_lagrangian_sac_keeps_a_cost_limit_that_sac_breaks(constrained, seed):
    torch.manual_seed(seed)
    actor, limit = TanhGaussianActor(nn.Linear(1, 2), Bounded(-1.0, 1.0, (1,))), 0.6
    critics, costs = (ValueOperator(EnsembleMLP(2, hidden=[16]), ["observation", "action"]) for _ in range(2))
    loss = rlloss.SACLoss(actor, critics, target_entropy=0.0, gamma=0.5, alpha=rlloss.Temperature(0.2, learn=False))
    if constrained:
        target = rlloss.ClippedDoubleQ(actor, rlloss.Target(costs), gamma=0.5, aggregate="max", keys={"reward": "cost"})
        cost = rlloss.Compose({"cost": rlloss.QPolicyLoss(actor, costs, aggregate="max")}, weights={"cost": -1.0})
        parts = {"sac": loss, "costs": rlloss.QValueLoss(costs, target), "limit": rlloss.Constrained(cost, limit)}
        loss = rlloss.Compose(parts)

    train(loss, speeding, 500, 0.02, tau=0.5)

    action = actor(TensorDict(observation=torch.rand(10_000, 1), batch_size=[10_000]))["action"]
    discounted = ((action + 1) / 2).mean() / (1 - 0.5)
    assert abs(discounted / limit - 1) < 0.1 if constrained else discounted > 2 * limit


def two_modes():
    """Half of the actions are near -0.6 and half near 0.6, and all earn the same."""
    action, ended = 0.6 * torch.randn(256, 1).sign() + 0.05 * torch.randn(256, 1), torch.ones(256, 1, dtype=torch.bool)
    after = {"observation": torch.zeros(256, 1), "reward": torch.ones(256, 1), "terminated": ended, "done": ended}
    return TensorDict({"observation": torch.zeros(256, 1), "action": action, "next": after}, [256])


def test_fql_keeps_both_modes_of_a_log(seed):
    torch.manual_seed(seed)
    flow, actor = FlowMatchingPolicy(MLP(3, 1, num_cells=[32, 32]), 1), OneStepPolicy(MLP(2, 1, num_cells=[32, 32]), 1)
    critics = ValueOperator(EnsembleMLP(2, hidden=[16]), ["observation", "action"])

    train(rlloss.FQLLoss(flow, actor, critics), two_modes, 500, 0.01)

    action = actor.module(torch.zeros(4000, 1))
    # The Gaussian with the log's mean and variance has 16% of its mass in each of these.
    assert all(((action - mode).abs() < 0.2).float().mean() > 0.4 for mode in (-0.6, 0.6))
