"""The options of ``Update`` on a device: captured as eager, and neither waits."""

import math

import pytest
import torch
from torch.testing import assert_close

import rlloss
from rlloss.optim import unit_rows
from tests.cuda.test_faults import never_waiting
from tests.faults import SPOILERS, state_of
from tests.support import ACT, action_spec, critics, deterministic_actor, make_batch, value_net

OPTIONS = {
    "every": {"every": {"td3.actor": 2, "targets": 2}},
    "micro_batches": {"micro_batches": 3},
    "autocast": {"autocast": torch.float16},
    "skip": {"nonfinite": "skip"},
}
OPTIONS["all"] = {name: x for options in OPTIONS.values() for name, x in options.items()}


def trainer(device, cudagraphs=False, *, cloning=False, **options):
    torch.manual_seed(0)
    kind, value = rlloss.TD3BCLoss if cloning else rlloss.TD3Loss, value_net()
    parts = {
        "td3": kind(deterministic_actor(), critics(), action_spec=action_spec(), target_noise=0.1 * ACT),
        "value": rlloss.ValueLoss(value, rlloss.OneStepBootstrap(rlloss.Target(value, tau=1, every=3))),
    }
    loss, batch, steps = rlloss.Compose(parts).to(device), make_batch(12).to(device), torch.zeros(()).to(device)
    optimizer = torch.optim.Adam(loss.trained_parameters(), 0.01, eps=1e-3)
    after = [unit_rows(value), lambda: steps.add_(1)]
    update = rlloss.Update(loss, optimizer, tau=0.2, after_step=after, cudagraphs=cudagraphs, **options)
    update.load_state_dict({"calls": 0, "scale": 16.0, "good_steps": 0})
    return update, batch, steps


@pytest.mark.parametrize("cloning", [False, True], ids=["one pass", "several"])
@pytest.mark.parametrize("option", OPTIONS)
def test_a_captured_update_equals_the_eager_one_and_neither_waits(option, cloning, replays):
    def train(cudagraphs):
        update, batch, steps = trainer("cuda:0", cudagraphs, cloning=cloning, **OPTIONS[option])
        for call in range(6):
            rows = batch.clone()
            with never_waiting() if call > 3 else torch.enable_grad():
                update(rows)
        rlloss.check_faults()
        return state_of(update), steps.cpu(), rows["td_error"].cpu()

    assert_close(train(True), train(False), rtol=1e-2, atol=1e-3)
    assert len(replays) >= 4


@pytest.mark.parametrize("cudagraphs", [False, True])
@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_a_bad_batch_moves_no_paced_target_and_runs_no_function(cudagraphs, nonfinite):
    update, batch, steps = trainer("cuda:0", cudagraphs, nonfinite=nonfinite)
    for _ in range(3):
        update(batch.clone())
    before, bad = state_of(update), SPOILERS["nan reward"](batch.cpu()).to("cuda:0")
    with never_waiting():
        out = update(bad)
    assert_close((state_of(update), steps.item()), (before, 3.0), rtol=0, atol=0)
    if nonfinite == "skip":
        rlloss.check_faults()
        assert out["skipped"].item() == 1 and math.isnan(out["loss_value"].item())
    else:
        with pytest.raises(rlloss.BatchError):
            rlloss.check_faults()
        assert update.calls == 3
