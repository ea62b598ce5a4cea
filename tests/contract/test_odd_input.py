"""The rules of docs/odd-input.md, over every registered loss and estimator that reads what they are about."""

import functools
import math

import pytest
import torch
from tensordict import lazy_stack

import rlloss
from rlloss.plumbing.entries import map_leaves
from rlloss.testing.probe import Probe, cloned, difference
from rlloss.testing.rows import check_terminal, padded, run_steadily
from tests.cases import one_quick_per_family
from tests.contract.registry import build, cases_of, example, exemptions

REWARD, DONE, TERMINATED, TRUNCATED = (("next", name) for name in ("reward", "done", "terminated", "truncated"))
FLAGS = [DONE, TERMINATED, TRUNCATED]
MASK = ("collector", "mask")
COLUMNS = [REWARD, *FLAGS, "state_value", ("next", "state_value"), "advantage", "value_target", "action_log_prob"]


def read_by(case):
    module, batch = example(case)
    return [key for key in module.in_keys if key in batch.keys(True)]


def over_cases(*keys, kind=(rlloss.Loss, rlloss.Estimator), where=lambda module, batch: True):
    """Run a test on the cases that read one of ``keys``, apart from those that name it as an exemption."""

    def parametrize(test):
        cases = [case for case in cases_of(kind) if not keys or set(keys) & set(read_by(case))]
        rule = test.__name__.removeprefix("test_")
        cases = [case for case in cases if where(*example(case)) and rule not in exemptions(case)]
        assert cases
        return pytest.mark.parametrize("case", one_quick_per_family(cases, rule))(test)

    return parametrize


@functools.cache
def probe_of(case):
    module, batch = build(case)
    if TERMINATED in batch.keys(True):
        terminated = batch[TERMINATED]
        batch.setdefault(TRUNCATED, batch.get(DONE, terminated) & ~terminated)
        batch.setdefault(DONE, terminated | batch[TRUNCATED])
    return Probe(module, batch)


def changed(batch, keys, fn):
    return map_leaves(lambda key, x: fn(x) if key in keys else x, batch)


def assert_same(expected, found):
    assert difference(expected, found) is None


def assert_finite(probe, result):
    assert all(x.isfinite().all() for x in probe.objectives(result.outputs).values())
    assert all(x.isfinite().all() for x in result.gradients.values())


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32], ids=str)
@over_cases(*FLAGS, "is_init")
def test_flags_of_any_dtype(case, dtype):
    probe = probe_of(case)
    assert_same(probe.baseline, probe.run(changed(probe.batch, [*FLAGS, "is_init", MASK], lambda x: x.to(dtype))))


@pytest.mark.parametrize("absent", FLAGS, ids=lambda key: key[1])
@over_cases(*FLAGS)
def test_two_flags_give_the_third(case, absent):
    probe = probe_of(case)
    assert_same(probe.baseline, probe.run(probe.batch.exclude(absent)))


@over_cases(TERMINATED)
def test_done_alone_is_refused(case):
    probe = probe_of(case)
    with pytest.raises(KeyError, match=r"time limit.*set_keys\(terminated='done'\)"):
        probe.call(probe.batch.exclude(TERMINATED, TRUNCATED))


@over_cases(*COLUMNS)
def test_trailing_one_is_optional(case):
    probe = probe_of(case)
    present = [key for key in COLUMNS if key in read_by(case)]
    # Every other entry, too: a [B, B] result needs one of each shape.
    for keys in (present, present[::2], present[1::2]):
        batch = changed(probe.batch, keys, lambda x: x.squeeze(-1) if x.shape[-1] == 1 else x.unsqueeze(-1))
        assert_same(probe.baseline, probe.run(batch))


@over_cases(*COLUMNS)
def test_wrong_shape_is_refused(case):
    probe = probe_of(case)
    for key in (key for key in COLUMNS if key in read_by(case)):
        batch = changed(probe.batch, [key], lambda x: x.new_ones(*probe.batch.shape, 7, 5))
        try:
            found = probe.run(batch)
        except ValueError as error:
            assert "set_keys" in str(error)
            assert "7, 5" in str(error)
        else:
            # Not every declared entry is read: a one-step target needs `done` only when `terminated` is absent.
            assert_same(probe.baseline, found)


@over_cases()
def test_missing_key_is_named(case):
    probe = probe_of(case)
    for key in (key for key in read_by(case) if key not in FLAGS):
        try:
            # The following row can stand in for a next observation, so that goes with its own.
            found = probe.run(probe.batch.exclude(key, *key[1:] if key == ("next", "observation") else ()))
        except KeyError as error:
            assert (key if isinstance(key, str) else key[-1]) in str(error)
            assert "Its keys are" in str(error)
            assert "set_keys" in str(error)
        else:
            assert_same(probe.baseline, found)


@over_cases("advantage", kind=rlloss.Loss)
def test_missing_advantage_says_to_run_gae(case):
    probe = probe_of(case)
    with pytest.raises(KeyError, match=r"GAE.*before shuffling"):
        probe.call(probe.batch.exclude("advantage"))


def as_many_agents_as_steps(_, batch):
    return batch.ndim == 2 and batch.get("action", batch).shape[:-1] == (*batch.shape, batch.shape[-1])


@over_cases(REWARD, "advantage", where=as_many_agents_as_steps)
def test_team_entries_are_shared_by_the_agents(case):
    probe = probe_of(case)
    agents = probe.batch["observation"].shape[:3]
    batch = changed(probe.batch, [REWARD, *FLAGS, "value_target"], lambda x: x.unsqueeze(-2).expand(*agents, 1))
    assert_same(probe.baseline, probe.run(batch))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
@over_cases(REWARD)
def test_rewards_of_any_dtype(case, dtype):
    probe = probe_of(case)
    whole = changed(probe.batch, [REWARD], lambda x: (2 * x).round())

    expected, found = probe.run(whole), probe.run(changed(whole, [REWARD], lambda x: x.to(dtype)))

    assert_same(expected, found)
    assert all(found.outputs[name].dtype == x.dtype for name, x in expected.outputs.items())


@over_cases("advantage", "value_target", "action_log_prob", kind=rlloss.Loss)
def test_stored_numbers_in_float64(case):
    probe = probe_of(case)
    found = probe.run(changed(probe.batch, ["advantage", "value_target", "action_log_prob"], torch.Tensor.double))

    assert_same(probe.baseline, found)
    assert all(x.dtype == torch.float32 for x in probe.objectives(found.outputs).values())


@over_cases(("next", "observation"), ("next", "state_value"))
def test_terminal(case):
    check_terminal(probe_of(case), math.inf)  # The contract has tried NaN.


@over_cases("observation", kind=rlloss.Loss)
def test_nan_that_counts_is_not_hidden(case):
    probe = probe_of(case)
    batch = changed(probe.batch, ["observation"], lambda x: x.float().index_fill(0, torch.tensor(0), math.nan))
    try:
        result = probe.run(batch)
    except (RuntimeError, ValueError) as error:
        assert "nan" in str(error).lower()  # PyTorch refuses to sample from NaN probabilities.
    else:
        assert any(x.isnan() for x in probe.objectives(result.outputs).values())


@over_cases(REWARD, kind=rlloss.Estimator, where=lambda module, batch: batch.ndim == 2)
def test_nan_stays_in_its_episode(case):
    probe = probe_of(case)
    key, batch = str(probe.module.out_keys[0]), cloned(probe.batch)
    batch[REWARD][0, 2] = math.nan
    episode = torch.nn.functional.pad(batch[DONE][0, :-1].flatten(1).any(-1), (1, 0)).cumsum(0)
    spared = torch.ones(batch.shape, dtype=torch.bool)
    spared[0, :3] = episode[:3] != episode[2] if getattr(probe.module, "episodic", True) else False

    found = probe.run(batch).outputs[key]

    assert found[0, 2].isnan().all()
    torch.testing.assert_close(found[spared], probe.baseline.outputs[key][spared])


@over_cases()
def test_padding_in_front_changes_nothing(case):
    probe = probe_of(case)
    grown = padded(probe.batch, [MASK], math.inf)
    steps = grown.ndim - 1
    expected, found = (
        run_steadily(probe, probe.batch),
        run_steadily(probe, map_leaves(lambda _, x: x.roll(2, steps), grown)),
    )
    objectives = {name: expected.outputs[name] for name in probe.objectives(expected.outputs)}
    assert_same(expected._replace(outputs=objectives), found)


@over_cases()
def test_all_rows_masked_gives_zero(case):
    probe = probe_of(case)
    batch = map_leaves(lambda _, x: torch.full_like(x, math.nan) if x.is_floating_point() else x, probe.batch)

    result = probe.run(batch.set(MASK, torch.zeros(batch.shape, dtype=torch.bool)))

    assert all(x == 0 for x in probe.objectives(result.outputs).values())
    assert all((x == 0).all() for x in result.gradients.values())
    assert all(x.isfinite().all() for x in result.buffers.values())


def strided(_, x):
    return torch.stack([x, x], -1)[..., 0]


LAYOUTS = {
    "non-contiguous": lambda batch: map_leaves(strided, batch),
    "locked": lambda batch: batch.lock_(),
    "lazily stacked": lambda batch: lazy_stack([row.clone() for row in batch.unbind(0)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@over_cases()
def test_any_layout(case, layout):
    probe = probe_of(case)
    batch = LAYOUTS[layout](cloned(probe.batch))
    expected = probe.baseline
    probe.rewind()
    assert_same(expected, probe.result(probe.evaluate(batch)))


@over_cases()
def test_expanded_batch(case):
    probe = probe_of(case)
    batch = cloned(probe.batch)[:1].expand(probe.batch.shape)
    expected = probe.run(map_leaves(lambda _, x: x.contiguous(), batch))
    probe.rewind()
    assert_same(expected, probe.result(probe.evaluate(batch)))


@over_cases(where=lambda _, batch: batch.ndim == 2)
def test_time_first(case):
    probe = probe_of(case)
    batch = map_leaves(lambda _, x: x.contiguous(), probe.batch.transpose(0, 1))
    batch.names = ["time", None]

    expected, found = run_steadily(probe, probe.batch), run_steadily(probe, batch)

    outputs = {name: x.transpose(0, 1) if x.ndim > 1 else x for name, x in found.outputs.items()}
    assert_same(expected, found._replace(outputs=outputs))


@over_cases()
def test_one_sample_is_finite(case):
    probe = probe_of(case)
    assert_finite(probe, run_steadily(probe, probe.batch[(slice(1),) * probe.batch.ndim]))


@over_cases("advantage")
def test_equal_advantages_are_finite(case):
    probe = probe_of(case)
    assert_finite(probe, probe.run(changed(probe.batch, ["advantage"], lambda x: torch.full_like(x, 0.1))))


@over_cases(kind=rlloss.Loss)
def test_empty_batch_is_refused_by_a_loss(case):
    probe = probe_of(case)
    with pytest.raises(ValueError, match="empty batch"):
        probe.call(probe.batch[:0])


def assert_empty_targets(probe, batch):
    outputs = probe.call(batch)
    for key in map(str, probe.module.out_keys):
        assert outputs[key].shape == (*batch.shape, *probe.baseline.outputs[key].shape[batch.ndim :])


@over_cases(kind=rlloss.Estimator)
def test_empty_batch_gives_empty_targets(case):
    assert_empty_targets(probe_of(case), probe_of(case).batch[:0])


@over_cases(kind=rlloss.Estimator)
def test_no_time_steps_give_empty_targets(case):
    assert_empty_targets(probe_of(case), probe_of(case).batch[..., :0])


@over_cases()
def test_autocast_gives_float32(case, monkeypatch):
    probe = probe_of(case)
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        # oneDNN cannot build a bfloat16 LSTM on such a CPU, and PyTorch's own kernel can.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        outputs = probe.call()
    result = probe.result(outputs)

    assert_finite(probe, result)
    assert all(x.dtype == torch.float32 for x in probe.objectives(result.outputs).values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@over_cases(kind=rlloss.Estimator)
def test_half_precision_gives_float32(case, dtype):
    probe = probe_of(case)
    half = Probe(
        build(case)[0].to(dtype), map_leaves(lambda _, x: x.to(dtype) if x.is_floating_point() else x, probe.batch)
    )

    expected, found = run_steadily(probe, probe.batch), run_steadily(half, half.batch)

    for key in map(str, probe.module.out_keys):
        torch.testing.assert_close(found.outputs[key], expected.outputs[key], atol=0.1, rtol=0.05)


@over_cases("action", kind=rlloss.Loss, where=lambda _, batch: batch["action"].is_floating_point())
def test_action_on_its_bound_is_finite(case):
    probe = probe_of(case)
    assert_finite(probe, probe.run(changed(probe.batch, ["action"], torch.sign)))
