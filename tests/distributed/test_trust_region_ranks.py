import copy

import pytest
import torch
from torch import nn

import rlloss
from rlloss.functional import across_ranks
from rlloss.modules import Gaussian, GaussianActor, RunningMoments
from rlloss.optim import KFAC, TRPO, TrustRegionStepper
from tests.distributed.launch import on_two_ranks
from tests.support import ACT, OBS, make_batch, mlp, value_net


class RowwiseGaussian(Gaussian):
    """Its noise depends on the row alone, so that the ranks draw what a single process does."""

    def _noise(self, sample_shape=()):
        return (50 * self.loc).sin()


class Actor(GaussianActor):
    def get_dist(self, td):
        return RowwiseGaussian(self._evaluate(td), self.log_std.exp())


def update(kind, state, batch):
    """Two rollouts' worth of everything that keeps a statistic or takes a step."""
    loss, intrinsic = state = copy.deepcopy(state)
    if kind == "trpo":
        optimizers = [TRPO(loss["actor"].parameters(), damping=0.1), torch.optim.SGD(loss["critic"].parameters(), 0.1)]
    else:
        optimizers = [KFAC(loss[name], eigen=kind == "ekfac", line_search=True, decay=0.5) for name in loss]
    stepper = TrustRegionStepper(loss, dict(zip(loss, optimizers, strict=True)))
    for _ in range(2):
        metrics = stepper.update(intrinsic(batch.clone()))
    assert metrics["actor/step_fraction"] > 0
    return {name: x for name, x in state.state_dict().items() if name != "1.returns"} | metrics.to_dict()


def joined_and_split(rank):
    torch.set_default_dtype(torch.float64)
    actor = Actor(mlp(OBS, ACT), ACT)
    loss = rlloss.Compose({"actor": rlloss.TrustRegionLoss(actor), "critic": rlloss.ValueLoss(value_net())})
    curiosity = rlloss.RNDLoss(mlp(OBS, 4), mlp(OBS, 4), normalizer=RunningMoments(OBS))
    state, batch = nn.ModuleList([loss, rlloss.IntrinsicReward(curiosity)]), make_batch(4, 12, actor=actor)
    results = []
    # Unequal sizes and masks; and then a rank with no valid row at all.
    for lengths in ([5, 12, 9, 12], [0, 12, 9, 12]):
        batch["collector", "mask"] = torch.arange(12) < torch.tensor(lengths)[:, None]
        for kind in ("trpo", "kfac", "ekfac"):
            joined = update(kind, state, batch)
            with across_ranks():
                results.append((update(kind, state, batch.split([1, 3])[rank]), joined))
    return results


@pytest.mark.slow
def test_two_ranks_with_unequal_masks_update_as_one_process_on_the_joined_batch():
    for results in on_two_ranks(joined_and_split):
        assert len(results) == 6
        for split, joined in results:
            torch.testing.assert_close(split, joined, atol=1e-6, rtol=1e-5)
