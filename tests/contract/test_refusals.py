"""Each kind of fault gives the right result or an error, in every registered loss and estimator that could have it."""

import math

import pytest
import torch
from torch.testing import assert_close

import rlloss
from rlloss.plumbing.entries import map_leaves
from rlloss.testing.probe import cloned
from rlloss.testing.rows import run_steadily
from tests.contract.registry import build
from tests.contract.test_odd_input import (
    DONE,
    FLAGS,
    MASK,
    REWARD,
    TERMINATED,
    TRUNCATED,
    assert_same,
    changed,
    over_cases,
    probe_of,
    read_by,
)
from tests.faults import state_of

NEXT, IDS = ("next", "observation"), ("collector", "traj_ids")


def has_states(_, batch):
    return batch.ndim == 2 and NEXT in batch.keys(True) and batch["observation"].shape == batch[NEXT].shape


def one_walk(batch):
    """The rows of ``batch`` as trajectories in which no episode ends."""
    batch = changed(cloned(batch), [*FLAGS, "is_init"], torch.zeros_like).exclude(IDS)
    return batch.set(NEXT, torch.cat([batch["observation"][:, 1:], batch[NEXT][:, -1:]], 1))


def objectives(probe, result):
    return result._replace(outputs={name: result.outputs[name] for name in probe.objectives(result.outputs)})


@over_cases(NEXT, where=has_states)
def test_flattened_rollouts_are_cut_as_marked_ones_are(case):
    probe = probe_of(case)
    flat = one_walk(probe.batch).reshape(-1)
    ids = torch.arange(len(probe.batch)).repeat_interleave(probe.batch.shape[1])
    assert_same(probe.run(cloned(flat).set(IDS, ids)), probe.run(flat))


@over_cases(NEXT, where=has_states)
def test_unrelated_rows_are_apart_or_refused(case):
    probe = probe_of(case)
    backwards = map_leaves(lambda _, x: x.flip(1), one_walk(probe.batch))
    try:
        found = probe.run(backwards)
    except rlloss.BatchError as error:
        assert "unrelated rows" in str(error)
    else:
        assert_same(probe.run(backwards.set(IDS, torch.arange(backwards.numel()).reshape(backwards.shape))), found)


@over_cases(NEXT, kind=rlloss.Loss, where=lambda loss, batch: has_states(loss, batch) and DONE in batch.keys(True))
def test_nan_after_a_time_limit_is_a_masked_row(case):
    probe = probe_of(case)
    batch = one_walk(probe.batch)
    if not batch[NEXT].is_floating_point():
        batch = changed(batch, ["observation", NEXT], torch.Tensor.float)
    batch[DONE][0, 1] = batch[TRUNCATED][0, 1] = True
    masked = cloned(batch).set(MASK, ~batch[DONE].reshape(*batch.shape, -1).any(-1))
    batch[NEXT][0, 1] = math.nan
    assert_same(objectives(probe, run_steadily(probe, masked)), run_steadily(probe, batch))


@over_cases(NEXT, kind=rlloss.Estimator, where=has_states)
def test_without_next_observations_the_last_rows_are_masked(case):
    probe = probe_of(case)
    batch = one_walk(probe.batch).refine_names(None, "time")
    mask = (torch.arange(batch.shape[1]) < batch.shape[1] - 1).expand(batch.shape)
    expected, found = run_steadily(probe, cloned(batch).set(MASK, mask)), run_steadily(probe, batch.exclude(NEXT))
    for key in map(str, probe.module.out_keys):
        assert_close(found.outputs[key][mask], expected.outputs[key][mask])


@over_cases(REWARD, TERMINATED, kind=rlloss.Estimator)
def test_n_step_rows_of_another_discount_are_refused(case):
    probe = probe_of(case)
    entries = {"steps_to_next_obs": torch.ones(probe.batch.shape).long(), "gamma": torch.full(probe.batch.shape, 0.123)}
    with pytest.raises(rlloss.BatchError, match="another discount"):
        probe.call(cloned(probe.batch).update(entries))


@over_cases()
def test_a_root_mask_is_refused_until_it_is_named(case):
    module, batch = build(case)
    batch = batch.exclude(MASK).set("mask", torch.ones(batch.shape, dtype=torch.bool))
    with pytest.raises(rlloss.BatchError, match="loss_mask_key"):
        module(batch.clone())
    for module.loss_mask_key in ("mask", None):
        assert module(batch.clone())[module.out_keys[0]].isfinite().all()


@over_cases("observation", kind=rlloss.Loss, where=lambda _, batch: batch["observation"].is_floating_point())
def test_an_update_refuses_nan_and_changes_nothing(case):
    loss, batch = build(case)
    update = rlloss.Update(loss, torch.optim.Adam(loss.trained_parameters()))
    update(batch.clone())
    before = state_of(update)
    batch["observation"][0] = math.nan
    with pytest.raises(rlloss.BatchError, match=r"'observation' holds nan in row \[0"):
        update(batch)
    assert_close(state_of(update), before, rtol=0, atol=0)


STORED = ["action", "action_log_prob", "advantage", "value_target", "state_value"]


@over_cases(*STORED, kind=rlloss.Loss)
def test_stored_numbers_are_constants_and_observations_are_not(case):
    loss, batch = build(case)
    keys = [key for key in [*STORED, "observation"] if key in read_by(case) and batch[key].is_floating_point()]
    leaves = {key: batch[key].requires_grad_() for key in keys}
    rlloss.total(loss(batch)).backward()
    assert [key for key, x in leaves.items() if x.grad is not None and key != "observation"] == []
    if "observation" in leaves and case.startswith("core."):  # A model's terms take the state as data, too.
        assert leaves["observation"].grad is not None


def estimators(loss):
    return [module for module in loss.modules() if isinstance(module, rlloss.Estimator)]


@over_cases(kind=rlloss.Loss, where=lambda loss, _: bool(estimators(loss)))
def test_a_new_discount_takes_effect_or_is_refused(case):
    loss, _ = build(case)
    try:
        loss.gamma = 0.125
    except AttributeError as error:
        assert str(error).count(".gamma") > 1
    else:
        assert [estimator.gamma for estimator in estimators(loss)] == [0.125]


@over_cases(REWARD, kind=rlloss.Estimator)
def test_the_discount_has_the_values_dtype(case):
    estimator, batch = build(case)
    rows = rlloss.Context(batch)
    assert estimator.transition(rows, rows.column(REWARD))[2].dtype == torch.float32


@over_cases(kind=rlloss.Loss)
def test_an_objective_without_an_optimiser_is_refused(case):
    loss, _ = build(case)
    with pytest.raises(ValueError, match="holds no parameter of"):
        rlloss.Update(loss, torch.optim.SGD([torch.zeros(1, requires_grad=True)]))
