from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import rlloss
from rlloss.functional import across_ranks
from tests.contract.registry import build
from tests.distributed.launch import on_two_ranks


def train(case, compile, rank=None):
    loss, batch = build(case)
    batch["collector", "mask"] = torch.arange(batch.numel()).reshape(batch.shape) != 2
    update = rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters(), 0.1), max_grad_norm=1.0, compile=compile)
    with across_ranks() if rank is not None else nullcontext():
        for _ in range(3):
            update(batch.clone() if rank is None else batch[rank : rank + 1].clone())
    return loss.state_dict()


def each_rank(rank):
    assert_close(train("core.ppo", "replay", rank), train("core.ppo", False))
    # Its draws differ with the batch's shape, so the eager ranks are the reference.
    assert_close(train("dreamer.imagined_policy", "replay", rank), train("dreamer.imagined_policy", False, rank))


@pytest.mark.slow
def test_two_ranks_take_the_step_of_one_process_on_the_joined_batch():
    on_two_ranks(each_rank)
