"""A user's term that broadcasts rows against rows is refused, and one whose sizes only happen to match is not."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

import rlloss
from tests.support import OBS, make_batch


class Term(rlloss.Loss):
    def __init__(self, formula):
        super().__init__()
        self.network, self.formula = nn.Sequential(nn.Linear(OBS, 4), nn.Dropout(0.1)), formula

    def terms(self, ctx):
        return {"loss_x": self.formula(ctx, self.network(ctx["observation"]), ctx.column("advantage"))}

    def trains(self):
        return {"loss_x": [self.network]}


WRONG = {
    "per row": lambda ctx, y, column: column * y.sum(-1),
    "by hand": lambda ctx, y, column: y.sum(-1).unsqueeze(-1) * column.squeeze(-1),
    "ctx.mean": lambda ctx, y, column: ctx.mean(y.sum(-1).unsqueeze(-1) * column.squeeze(-1)),
    "mean": lambda ctx, y, column: (column * y.sum(-1)).mean(),
    "summed again": lambda ctx, y, column: (y.sum(-1) - column).square().sum(-1),
    "flattened": lambda ctx, y, column: (y.sum(-1).reshape(-1, 1) - column.flatten()).square().mean(),
    "mse_loss": lambda ctx, y, column: mse_loss(y.sum(-1), column),
}
RIGHT = {
    "as many outputs as rows": lambda ctx, y, column: column * y,
    "as many atoms as rows": lambda ctx, y, column: (column * torch.linspace(0, 1, 4) * y).sum(-1),
    "a contrast": lambda ctx, y, column: cross_entropy(y @ y.T, torch.arange(len(y)), reduction="none"),
    "all pairs": lambda ctx, y, column: (y[:, 0][:, None] - y[:, 0]).abs().mean(-1),
    "a fixed number of rows": lambda ctx, y, column: y * torch.eye(4),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("rows", [2, 4, 7])
@pytest.mark.parametrize("formula", WRONG)
def test_a_broadcast_is_refused_in_each_call(formula, rows):
    loss = rlloss.Compose({"own": Term(WRONG[formula])})
    for _ in range(2):
        with pytest.raises(ValueError, match="Term broadcasts rows against rows"):
            loss(make_batch(rows))


@pytest.mark.parametrize(("formula", "shape"), [("per row", (1, 5)), ("per row", (5, 5)), ("flattened", (2, 5))])
def test_a_broadcast_is_refused_with_two_batch_dimensions(formula, shape):
    with pytest.raises(ValueError, match="broadcasts rows against rows"):
        Term(WRONG[formula])(make_batch(*shape))


@pytest.mark.parametrize("formula", RIGHT)
def test_a_coincidence_is_accepted_and_costs_no_draw(formula):
    loss, batch = Term(RIGHT[formula]), make_batch(4)

    def result(call):
        torch.manual_seed(1)
        return call(batch), torch.rand(1)

    by_hand = result(lambda batch: loss.terms(rlloss.Context(batch))["loss_x"].mean())
    assert_close(result(lambda batch: loss(batch)["loss_x"]), by_hand)
