"""The fault flag on a device, which no call may wait for."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from tensordict.nn import CudaGraphModule
from torch.testing import assert_close

import rlloss
from rlloss.functional import ranks
from rlloss.optim import LaProp
from tests.cuda import simulation
from tests.faults import SPOILERS, learner, state_of
from tests.support import make_batch, seeded, value_net

OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "fused adam": partial(torch.optim.Adam, fused=True),
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
    "laprop": LaProp,
}


@contextmanager
def never_waiting():
    """The simulated device also lags behind, as a real one may."""
    simulation.state.is_busy = True
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
        simulation.state.is_busy = False


def trainer(make, cudagraphs=False):
    loss, batch = seeded(learner)
    loss.to("cuda")
    return rlloss.Update(loss, make(loss.trained_parameters(), 1e-3), cudagraphs=cudagraphs), batch.to("cuda:0")


@pytest.mark.parametrize("cudagraphs", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_bad_tenth_batch_changes_nothing_and_training_goes_on(optimizer, cudagraphs):
    (update, batch), (clean, _) = (trainer(OPTIMIZERS[optimizer], cudagraphs) for _ in range(2))
    for call in range(10):
        for spoil in SPOILERS.values() if call == 9 else ():
            before, bad = state_of(update), spoil(batch.cpu()).to("cuda:0")
            with never_waiting():
                update(bad)
            assert_close(state_of(update), before, rtol=0, atol=0)
            assert bad["td_error"].isfinite().all()
            with pytest.raises(rlloss.BatchError, match=f"An earlier call of Update.*{spoil.cause}"):
                update(batch.clone())
            assert_close(state_of(update), before, rtol=0, atol=0)
        for each in (update, clean):
            torch.manual_seed(call)
            with never_waiting() if call or not cudagraphs else torch.enable_grad():
                each(batch.clone())
    assert_close(state_of(update), state_of(clean), rtol=0, atol=0)
    rlloss.check_faults()


def test_a_bad_first_batch_leaves_the_optimiser_at_its_start():
    (update, batch), (clean, _) = (trainer(torch.optim.Adam) for _ in range(2))
    update(SPOILERS["nan reward"](batch))
    with pytest.raises(rlloss.BatchError):
        rlloss.check_faults()
    for each in (update, clean):
        seeded(each, batch.clone())
    assert_close(state_of(update), state_of(clean), rtol=0, atol=0)


@pytest.mark.parametrize("cudagraphs", [False, True])
def test_an_optimiser_with_state_on_the_host_waits_and_refuses_at_once(cudagraphs):
    update, batch = trainer(torch.optim.NAdam, cudagraphs)
    update(batch.clone())
    before = state_of(update)
    with pytest.raises(rlloss.BatchError, match=r"^loss_sac_qvalue"):
        update(SPOILERS["nan reward"](batch))
    assert_close(state_of(update), before, rtol=0, atol=0)


def test_a_loss_alone_gives_nan_without_a_gradient_until_the_error_comes():
    loss, batch = rlloss.ValueLoss(value_net(), rlloss.GAE(value_net())).to("cuda"), make_batch(12)
    bad = SPOILERS["shuffled"](batch).to("cuda:0")
    with never_waiting():
        (objective := loss(bad)["loss_value"]).backward()
    assert objective.isnan() and not any(p.grad.any() for p in loss.value.parameters())
    with pytest.raises(rlloss.BatchError, match=r"earlier call of ValueLoss.*unrelated rows.*See row"):
        loss(batch.to("cuda:0"))
    assert loss(batch.to("cuda:0"))["loss_value"].isfinite()


def test_a_graph_of_ones_own_gives_nan_and_keeps_the_cause():
    gae, batch = rlloss.GAE(value_net()).to("cuda"), make_batch(12).to("cuda:0")
    graph = CudaGraphModule(lambda rows: gae(rows).select("advantage"))
    for _ in range(4):
        graph(batch.clone())
    rlloss.check_faults()
    assert graph(SPOILERS["shuffled"](batch))["advantage"].isnan().all()
    assert graph(batch.clone())["advantage"].isfinite().all()
    with pytest.raises(rlloss.BatchError, match="unrelated rows"):
        rlloss.check_faults()
    rlloss.check_faults()


def test_ranks_raise_in_the_same_call_whenever_their_flags_arrive(monkeypatch):
    monkeypatch.setattr(ranks, "_reduce", lambda x, op: x.clone())
    monkeypatch.setattr(ranks._thread, "group", object())
    gae, batch = rlloss.GAE(value_net()).to("cuda"), make_batch(12).to("cuda:0")
    gae(SPOILERS["shuffled"](batch))
    gae(batch.clone())
    with pytest.raises(rlloss.BatchError, match="unrelated rows"):
        gae(batch.clone())
    rlloss.check_faults()
