import itertools
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import rlloss
from rlloss.functional import across_ranks
from rlloss.optim import unit_rows
from tests.cases import one_case_each
from tests.contract.registry import build
from tests.distributed.launch import on_two_ranks
from tests.faults import SPOILERS, learner, state_of
from tests.splitting import UNSPLITTABLE, one_update, uneven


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


def refusing_together(rank):
    for compile, spoil in itertools.product((False, "replay"), SPOILERS.values()):
        loss, batch = learner()
        update = rlloss.Update(loss, torch.optim.Adam(loss.trained_parameters()), compile=compile)
        with across_ranks():
            update(batch.clone())
            before = state_of(update)
            with pytest.raises(rlloss.BatchError, match=spoil.cause if rank else "another rank|Another rank"):
                update(spoil(batch) if rank else batch.clone())
            assert_close(state_of(update), before, rtol=0, atol=0)
            update(batch.clone())
    shuffle = SPOILERS["shuffled"]
    for call in (loss["value"].estimator, torch.nn.parallel.DistributedDataParallel(loss)):
        with across_ranks(), pytest.raises(rlloss.BatchError, match=shuffle.cause if rank else "Another rank"):
            call(shuffle(batch) if rank else batch.clone())


@pytest.mark.slow
def test_all_ranks_refuse_a_batch_that_one_has():
    on_two_ranks(refusing_together)


def splitting(rank):
    for case in (x for x in one_case_each(rlloss.Loss) if x not in UNSPLITTABLE):
        loss, batch = uneven(case)
        size = len(batch) // 2
        half = slice(rank * size, (rank + 1) * size)
        *expected, errors = one_update(uneven(case)[0], batch[: 2 * size].clone(), 1)
        with across_ranks():
            found = one_update(loss, batch[half].clone(), 2)
        expected.append({name: x[half] for name, x in errors.items()})
        assert_close(
            list(found), expected, rtol=1e-6, atol=1e-8, equal_nan=True, msg=lambda x, case=case: f"{case}: {x}"
        )


@pytest.mark.slow
def test_micro_batches_on_two_ranks_give_the_whole_batchs_gradient():
    on_two_ranks(splitting)


def with_every_option(compile, rank=None):
    loss, batch = build("core.ppo")
    options = {"every": {"critic": 2}, "after_step": [unit_rows(loss["critic"])], "nonfinite": "skip"}
    options |= {"micro_batches": 2, "autocast": torch.float16, "compile": compile}
    update = rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters(), 0.01), **options)
    batches = torch.stack([batch.reshape(-1).clone() for _ in range(10)])
    update.load_state_dict({"calls": 0, "scale": 256.0, "good_steps": 0})
    batches["advantage"][6, -1] = torch.nan
    with across_ranks() if rank is not None else nullcontext():
        return update.many(batches if rank is None else batches.chunk(2, 1)[rank])["skipped"], loss.state_dict()


def skipping_together(rank):
    for compile in (False, "replay"):
        assert_close(with_every_option(compile, rank), with_every_option(False), rtol=0.01, atol=1e-3)


@pytest.mark.slow
def test_ranks_rest_project_and_skip_together():
    on_two_ranks(skipping_together)
