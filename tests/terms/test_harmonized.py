import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import rlloss
from rlloss.testing import check_loss
from tests.dreamer_support import transitions, world_model
from tests.support import gradients


class Stored(rlloss.Loss):
    """Each named entry of the batch is an objective."""

    def __init__(self, *names):
        super().__init__()
        self.names, self.layer = names, nn.Linear(1, 1)

    def terms(self, ctx):
        return {f"loss_{name}": rlloss.Masked(ctx[name], ctx.get("keep")) for name in self.names}

    def trains(self):
        return {f"loss_{name}": [] for name in self.names}


def test_each_objective_has_its_own_weight_and_one_softplus():
    loss = rlloss.Harmonized(Stored("a", "b"))
    loss.harmonizers["loss_a"].log_scale.data.fill_(1.5)
    batch = TensorDict(a=[1.0, 3.0, -50.0], b=[5.0, 5.0, torch.nan], keep=[True, True, False], batch_size=[3])

    out = loss(batch)

    expected = {
        "loss_harmonized_a": 2 * math.exp(-1.5) + math.log1p(math.exp(1.5)),
        "loss_harmonized_b": 5 + math.log(2),
    }
    expected |= {"raw_a": 2, "raw_b": 5, "weight_a": math.exp(-1.5), "weight_b": 1}
    assert {name: x.item() for name, x in out.items()} == pytest.approx(expected)


@pytest.mark.parametrize("size", [0.01, 1.0, 300.0])
def test_the_scale_settles_at_its_closed_form(size):
    loss, batch = rlloss.Harmonized(Stored("a")), TensorDict(a=torch.full((4,), size), batch_size=[4])
    (scale,) = loss.trained_parameters()
    optimum = math.log((size + math.sqrt(size**2 + 4 * size)) / 2)
    slopes = []
    for offset in (-0.1, 0.0, 0.1):
        scale.data.fill_(optimum + offset)
        slopes.append(gradients(rlloss.total(loss(batch)), [scale])[0].item())
    assert slopes[0] < -0.01 and abs(slopes[1]) < 1e-6 and slopes[2] > 0.01


def test_a_negative_term_is_an_error(device):
    if device.type != "cpu":
        pytest.skip("a failed assertion on the device would end the process")
    with pytest.raises(rlloss.BatchError, match="'loss_a' is negative"):
        rlloss.Harmonized(Stored("a"))(TensorDict(a=[1.0, -3.0], batch_size=[2]))


def test_a_mean_over_no_rows_costs_nothing():
    loss = rlloss.Harmonized(rlloss.RewardLoss(world_model()))
    objective = rlloss.total(loss(transitions().set(("collector", "mask"), torch.zeros(2, 5, dtype=torch.bool))))
    assert objective == 0
    assert not any(gradient.any() for gradient in gradients(objective, loss.trained_parameters()))


def test_a_harmonized_composition_keeps_the_contract():
    model = world_model(max_starts=1)
    parts = rlloss.Compose({"reward": rlloss.RewardLoss(model), "kl": rlloss.LatentKLLoss(model)})
    loss = rlloss.Harmonized(parts)
    check_loss(loss, transitions(2, 2))
    assert_close(len(loss.trained_parameters()), len(parts.trained_parameters()) + 2)
