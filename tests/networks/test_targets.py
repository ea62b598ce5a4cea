import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrl.modules import ValueOperator
from torchrl.objectives import HardUpdate, SoftUpdate

import rlloss
from rlloss.modules import RunningMoments
from tests.support import critics, gaussian_actor


def test_floats_are_averaged_once_and_other_buffers_copied():
    norm = nn.BatchNorm1d(1)
    source = nn.Sequential(norm, nn.Sequential(norm))
    target = rlloss.Target(source)
    for tensor in norm.state_dict().values():
        tensor.fill_(5)
    target.update(0.25)
    moved = target.module[0]
    assert (moved.weight.item(), moved.running_mean.item(), moved.num_batches_tracked.item()) == (2.0, 1.25, 5)


def test_a_target_stays_in_evaluation_mode():
    target = rlloss.Target(nn.Dropout(0.5)).train()
    assert target(torch.ones(100)).eq(1).all()


UPDATES = {
    "ours": lambda loss: lambda: loss.update_targets(0.25),
    "soft": lambda loss: SoftUpdate(loss, tau=0.25).step,
    "hard": lambda loss: HardUpdate(loss, value_network_update_interval=1).step,
}
JOURNEYS = {
    "built": lambda loss: loss,
    "cast": lambda loss: loss.double(),
    "copied": copy.deepcopy,
    "pickled": lambda loss: pickle.loads(pickle.dumps(loss)),
}


@pytest.mark.parametrize("journey", JOURNEYS)
@pytest.mark.parametrize("update", UPDATES)
def test_every_updater_moves_a_nested_target(update, journey):
    loss = JOURNEYS[journey](rlloss.Compose({"sac": rlloss.SACLoss(gaussian_actor(), critics(), target_entropy=-1)}))
    term = loss["sac"]["qvalue"]
    step = UPDATES[update](loss)
    before = [p.detach().clone() for p in term.critics.parameters()]
    for p in term.critics.parameters():
        p.data.add_(1)
    step()
    assert_close(list(term.estimator.critics.parameters()), [p + (1 if update == "hard" else 0.25) for p in before])


def test_a_loss_without_targets_or_a_rate_above_one_is_refused():
    with pytest.raises(ValueError, match="holds no Target"):
        rlloss.EntropyLoss(gaussian_actor()).update_targets(0.1)
    with pytest.raises(ValueError, match="tau must be"):
        rlloss.Target(nn.Linear(1, 1)).update(2)


def critic_and_loss(network):
    value = ValueOperator(network)
    loss = rlloss.ValueLoss(value, rlloss.OneStepBootstrap(rlloss.Target(value)))
    return loss.estimator.value.module.module, loss


def mover(way, loss, tau):
    if way == "ours":
        return lambda: loss.update_targets(tau)
    return (SoftUpdate(loss, tau=tau) if tau < 1 else HardUpdate(loss, value_network_update_interval=1)).step


@pytest.mark.parametrize("tau", [0.25, 1.0])
@pytest.mark.parametrize("way", ["ours", "TorchRL's"])
def test_batch_norms_statistics_are_averaged_and_an_inputs_are_copied(way, tau):
    network = nn.Sequential(RunningMoments(1), nn.BatchNorm1d(1))
    target, loss = critic_and_loss(network)
    move = mover(way, loss, tau)
    loss.double()  # It replaces the buffers that an updater has seen.
    network[0].update(torch.full((1000, 1), 50.0))
    network[1].running_mean.fill_(8)
    move()
    assert (target[0].mean, target[1].running_mean) == (network[0].mean, 8 * tau)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("way", ["ours", "TorchRL's"])
def test_a_target_in_half_precision_follows_the_exact_average(way, dtype):
    network = nn.Linear(1, 1, bias=False).to(dtype)
    nn.init.ones_(network.weight)
    target, loss = critic_and_loss(network)
    move = mover(way, loss, 0.0005)
    nn.init.constant_(network.weight, 1.5)
    for _ in range(1000):
        move()
    assert target.weight.item() == pytest.approx(1.5 - 0.5 * 0.9995**1000, abs=torch.finfo(dtype).eps)
    target.weight.fill_(4)  # As a checkpoint would.
    move()
    assert target.weight.item() == pytest.approx(4, abs=0.02)


@pytest.mark.parametrize("way", ["ours", "TorchRL's"])
def test_a_target_follows_replaced_layers(way):
    network = nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 1))
    target, loss = critic_and_loss(network)
    move = mover(way, loss, 1.0)
    network[0], network[1] = nn.Linear(1, 5), nn.Linear(5, 1)
    move()
    nn.init.ones_(network[1].bias)
    move()
    assert target(torch.ones(1)) == network(torch.ones(1))
    network.append(nn.Linear(1, 1))
    if way != "ours":
        with pytest.raises(RuntimeError, match="Build the updater anew"):
            move()
    mover(way, loss, 1.0)()
    assert target(torch.ones(1)) == network(torch.ones(1))
