"""A multiplier's gradients, and the optimum that it finds."""

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import rlloss
from tests.support import critics, gaussian_actor, gradients, make_batch

ROWS = TensorDict(weight=torch.tensor([[0.5], [1.5]]), batch_size=[2])


class Distance(rlloss.Loss):
    def __init__(self, point, centre):
        super().__init__()
        self.point, self.centre = point, centre

    def terms(self, ctx):
        return {"loss_distance": ctx["weight"] * (self.point[0] - self.centre).square()}

    def trains(self):
        return {"loss_distance": [self.point]}


@pytest.mark.parametrize("size", [None, 3])
def test_the_term_is_weighted_by_the_multiplier_which_follows_the_excess(size):
    x = torch.tensor([1.0, 2.0, 3.0])[: size or 1]
    point = nn.ParameterList([x.clone()])
    loss = rlloss.Constrained(Distance(point, 0.0), 2.0, initial=0.7, size=size)

    out = loss(ROWS)
    of_point, of_raw = gradients(rlloss.total(out), [point[0], loss.multiplier.raw])

    assert_close(of_point, 0.7 * 2 * x)
    assert_close(of_raw.reshape(-1), -torch.tensor(-0.7).expm1() * (2 - x.square()))  # softplus' is 1 - exp(-m).
    assert_close([out["value"], out["multiplier"]], [x.square().mean(), torch.tensor(0.7)])


@pytest.mark.parametrize(("limit", "best", "multiplier"), [(1.0, 1.0, 2.0), (16.0, 3.0, 0.0)])
def test_it_ends_at_the_optimum_within_the_limit(limit, best, multiplier):
    point = nn.ParameterList([torch.zeros(1)])
    loss = rlloss.Compose({"goal": Distance(point, 3.0), "limit": rlloss.Constrained(Distance(point, 0.0), limit)})
    update = rlloss.Update(loss, torch.optim.Adam(loss.trained_parameters(), 0.1, betas=(0.5, 0.9)))
    for step in range(300):
        update.optimizers[0].param_groups[0]["lr"] = 0.1 * (1 - step / 300)
        out = update(ROWS)
    assert_close([point[0].item(), out["limit/multiplier"].item()], [best, multiplier], rtol=0, atol=0.02)


def test_several_objectives_and_a_wrong_size_are_refused():
    with pytest.raises(ValueError, match="one of its parts"):
        rlloss.Constrained(rlloss.SACLoss(gaussian_actor(), critics(), target_entropy=0), 1.0)
    with pytest.raises(ValueError, match="size is 6"):
        rlloss.Constrained(rlloss.EntropyLoss(gaussian_actor()), 1.0, size=6)(make_batch(2, 6))
