"""A loss with every kind of state, and batches that it must refuse."""

import math

import torch
from torch import nn
from torchrl.modules import ValueOperator

import rlloss
from rlloss.modules import RunningMoments
from tests.support import ACT, OBS, critics, gaussian_actor, make_batch


class Normalised(rlloss.Loss):
    """A user's term that moves statistics of its own in each call."""

    def __init__(self):
        super().__init__()
        self.network, self.moments = nn.Linear(OBS, 1), RunningMoments(OBS)
        self.register_buffer("seen", torch.zeros(()))

    def terms(self, ctx):
        self.moments.update(ctx["observation"])
        self.seen.add_(ctx["next", "reward"].sum())
        return {"loss_own": self.network(self.moments(ctx["observation"])).square()}

    def trains(self):
        return {"loss_own": [self.network]}


def learner():
    value = ValueOperator(nn.Sequential(nn.Linear(OBS, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)))
    parts = {
        "own": Normalised(),
        "sac": rlloss.SACLoss(gaussian_actor(), critics(), target_entropy=-ACT),
        "value": rlloss.ValueLoss(value, rlloss.LambdaReturn(rlloss.Target(value))),
    }
    return rlloss.Compose(parts), make_batch(12)


class Spoiler:
    def __init__(self, cause, change):
        self.cause, self.change = cause, change

    def __call__(self, batch):
        return self.change(batch.clone())


def holding(key, number):
    def change(batch):
        batch[key][4] = number
        return batch

    return change


SPOILERS = {
    "nan reward": Spoiler(
        r"loss_sac_qvalue is not finite in row \[4\].*\('next', 'reward'\) holds nan in row \[4\]",
        holding(("next", "reward"), math.nan),
    ),
    "infinite action": Spoiler(r"loss_sac_qvalue.*'action' holds inf in row \[4\]", holding("action", math.inf)),
    "shuffled": Spoiler("unrelated rows", lambda batch: batch.apply(lambda x: x.flip(0))),
}


def state_of(update):
    """All that an update may change, on the CPU."""
    states = [update.loss.state_dict(), *(dict(each.state_dict()["state"]) for each in update.optimizers)]
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().cpu().clone(), [dict(x) for x in states]
    )
