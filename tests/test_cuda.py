"""What only a GPU can show. The contract tests prove on the meta device that nothing waits for it."""

import copy
import math

import pytest
import torch
from tensordict.nn import CudaGraphModule
from torch.testing import assert_close

import rlloss
from rlloss.recipes.cli import main
from rlloss.recipes.files import read_json
from tests.cases import one_case_each
from tests.compatibility.runs import TINY_RUNS, tiny_run
from tests.contract.registry import build
from tests.support import discrete_actor, make_batch, value_net

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("case", one_case_each(rlloss.Loss))
def test_an_update_stays_on_the_device_and_never_waits_for_it(case, autocast):
    with torch.device("cuda"):
        loss, batch = build(case)
    try:
        torch.cuda.set_sync_debug_mode("error")
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            out = loss(batch)
        rlloss.total(out).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.is_cuda for x in out.values())
    assert rlloss.total(out).isfinite()


def test_a_captured_update_trains_as_an_eager_one_does_and_follows_a_new_weight():
    with torch.device("cuda"):
        actor = discrete_actor()
        loss, batches = rlloss.PPOLoss(actor, value_net()), [make_batch(32, actor=actor) for _ in range(8)]

    def train(loss, wrap):
        optimizer = torch.optim.Adam(loss.trained_parameters(), capturable=True)

        @wrap
        def update(batch):
            optimizer.zero_grad()
            out = loss(batch)
            rlloss.total(out).backward()
            optimizer.step()
            return out.detach()

        for number, batch in enumerate(batches):
            loss.weights["entropy"] = 0.1 * number
            update(batch.clone())
        return loss.state_dict()

    assert_close(train(copy.deepcopy(loss), CudaGraphModule), train(loss, lambda update: update), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("flags", [[], ["--cudagraphs"]], ids=["eager", "captured"])
@pytest.mark.parametrize("recipe", TINY_RUNS)
def test_every_recipe_runs(recipe, flags, tmp_path):
    if flags and recipe == "acktr":
        pytest.skip("K-FAC reads each layer through hooks, so the recipe refuses capture")
    assert main([*tiny_run(recipe, tmp_path), "--device", "cuda", *flags]) == 0
    assert math.isfinite(read_json(tmp_path / "summary.json")["eval_return_mean"])
