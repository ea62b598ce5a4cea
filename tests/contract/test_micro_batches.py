"""Micro-batches give the whole batch's update, for every registered loss, or refuse it."""

import pytest
import torch
from torch.testing import assert_close

import rlloss
from tests.cases import one_quick_per_family
from tests.contract.registry import exemptions
from tests.splitting import LOSSES, UNSPLITTABLE, one_update, uneven


@pytest.mark.parametrize("case", one_quick_per_family([x for x in LOSSES if x not in UNSPLITTABLE], "split"))
def test_the_gradient_metrics_priorities_and_statistics_are_the_whole_batchs(case):
    found, expected = one_update(*uneven(case), 3), one_update(*uneven(case), 1)
    for name in [name for name in found[0] if "stock" in case and name.endswith("/mean_of_pieces")]:
        del found[0][name], expected[0][name.rpartition("/")[0]]
    assert_close(found, expected, rtol=1e-6, atol=1e-8, equal_nan=True)


@pytest.mark.parametrize("case", UNSPLITTABLE)
def test_a_loss_that_cannot_be_split_is_refused(case):
    with pytest.raises(ValueError, match=UNSPLITTABLE[case]):
        one_update(*uneven(case), 3)


TRACEABLE = [x for x in LOSSES if x not in UNSPLITTABLE and "device" not in exemptions(x) and "real" not in x]


@pytest.mark.parametrize("case", one_quick_per_family(TRACEABLE, "traced split"))
def test_a_traced_update_equals_the_eager_one(case):
    def train(compile):
        loss, batch = uneven(case)
        update = rlloss.Update(loss, torch.optim.SGD(loss.trained_parameters(), 1e-3), micro_batches=2, compile=compile)
        outputs = [update(batch.clone()).to_dict() for _ in range(2)]
        assert not compile or [graph.calls for graph in update._traced.traced.graphs] == [1]
        return outputs, list(loss.parameters()), list(loss.buffers()), torch.rand(1)

    assert_close(train("replay"), train(False), equal_nan=True)
