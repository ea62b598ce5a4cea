import sys

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from torchrl.data import Bounded, Categorical, Composite, OneHot, Unbounded

import rlloss
from rlloss.testing import check_estimator, check_gradients, check_loss, trajectories, transitions
from tests.support import ACT, OBS, critics, gaussian_actor, seeded, value_net

MASK = ("collector", "mask")
PPO_ENTRIES = {"advantage": 1, "value_target": 1, "action_log_prob": ()}
SEARCH = settings(max_examples=300)


@given(trajectories(OBS, ACT) | transitions(OBS, ACT))
def test_every_batch_is_valid(batch):
    rlloss.validate(batch)


@given(trajectories(OBS, ACT, masks=False))
def test_a_trajectory_continues_until_it_is_done(batch):
    done = batch["next", "done"][..., :-1, 0]

    assert batch.names[-1] == "time"
    assert torch.equal(batch["observation"][..., 1:, :][~done], batch["next", "observation"][..., :-1, :][~done])
    assert torch.equal(batch["is_init"][..., 1:, 0], done)
    assert torch.equal(batch["collector", "traj_ids"].diff() != 0, done)


@given(transitions(OBS, ACT))
def test_transitions_are_unrelated_for_a_multi_step_estimator(batch):
    value = seeded(value_net)
    expected = rlloss.OneStepBootstrap(value).value_estimate(batch)
    torch.testing.assert_close(rlloss.LambdaReturn(value).value_estimate(batch), expected)


OBSERVATIONS = Composite(
    pixels=Bounded(0, 255, (2, 4, 4), dtype=torch.uint8),
    body=Composite(angle=Bounded(1.0, 2.0, (2,)), speed=Bounded(-torch.inf, torch.inf, (2,)), force=Unbounded(1)),
)


@pytest.mark.parametrize("action", [Bounded(2.0, 5.0, (2,)), Categorical(3), OneHot(3)], ids=lambda x: type(x).__name__)
@settings(max_examples=8)
@given(data=st.data())
def test_values_lie_in_their_specs(action, data):
    batch = data.draw(trajectories(OBSERVATIONS, action, shape=(2, 3), masks=False, endings=False))

    assert batch.shape == (2, 3)
    assert not batch["next", "done"].any()
    assert all(action.is_in(row) for row in batch["action"].flatten(0, 1))
    for step in (batch, batch["next"]):
        assert all(OBSERVATIONS.is_in(row) for row in step.select(*OBSERVATIONS.keys()).reshape(-1))
        assert step["body", "speed"].isfinite().all()


@pytest.mark.parametrize(
    "wanted",
    [
        lambda batch: (batch["next", "truncated"] & batch["next", "terminated"]).any(),
        lambda batch: batch["next", "reward"].abs().nan_to_num().max() > 1e5,
        lambda batch: batch["observation"].isnan().any() and not batch[MASK].all(),
        lambda batch: (batch["action"].abs() == 1).any(),
        lambda batch: batch.ndim == 3,
    ],
    ids=["both endings", "extreme reward", "masked NaN", "action on its bound", "three dimensions"],
)
def test_odd_batches_turn_up(wanted):
    unshrunk = settings(SEARCH, phases=[Phase.generate])
    assert wanted(find(trajectories(OBS, ACT), lambda batch: bool(wanted(batch)), settings=unshrunk))


def test_an_extreme_reward_shrinks_to_one_plain_row():
    found = find(transitions(OBS, ACT), lambda batch: bool((batch["next", "reward"] > 1e5).any()), settings=SEARCH)

    assert found.shape == (1,)
    assert not found["observation"].any()
    assert not found["next", "done"].any()


@pytest.mark.slow
def test_a_bug_across_a_truncation_shrinks_to_two_steps():
    right = rlloss.LambdaReturn(None)
    forgetful = rlloss.LambdaReturn(None, keys={"done": "terminated", "is_init": "none", "traj_ids": "none"})

    def leaks(batch):
        return not torch.equal(forgetful.value_estimate(batch), right.value_estimate(batch))

    found = find(trajectories(1, 1, extras={("next", "state_value"): 1}), leaks, settings=SEARCH)

    assert found.shape == (2,)
    assert found["next", "truncated"].flatten().tolist() == [True, False]


@pytest.mark.slow
@settings(max_examples=6)
@given(transitions(OBS, ACT))
def test_sac_passes_the_contract_on_any_batch(batch):
    check_loss(rlloss.SACLoss(seeded(gaussian_actor), critics(), target_entropy=-ACT), batch)


@settings(max_examples=15)
@given(trajectories(OBS, ACT, extras=PPO_ENTRIES))
def test_ppo_has_the_right_gradients_on_any_batch(batch):
    check_gradients(rlloss.PPOLoss(seeded(gaussian_actor), value_net()), batch)


@pytest.mark.slow
@settings(max_examples=10)
@given(trajectories(OBS, ACT))
def test_gae_passes_the_contract_on_any_batch(batch):
    check_estimator(rlloss.GAE(seeded(value_net)), batch)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="a TorchRL spec, a positive size or a shape"):
        transitions("three", 1)
    with pytest.raises(ValueError, match="no size below 1"):
        find(transitions(3, 1, shape=(2, 0)), lambda _: True)


def test_without_hypothesis_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match="'testing' extra"):
        transitions(3, 1)
