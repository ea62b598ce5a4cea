"""The mathematics of the estimators, on batches that Hypothesis draws."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import rlloss
from rlloss.testing import trajectories, transitions
from tests.support import ACT, OBS, action_spec, critics, deterministic_actor, gaussian_actor, make_batch, seeded

REWARD, NEXT_VALUE, MASK = ("next", "reward"), ("next", "state_value"), ("collector", "mask")
FRACTIONS = st.sampled_from([0.0, 1.0]) | st.floats(0.05, 0.999)


def widened(batch):
    return batch.apply(lambda x: x.double() if x.is_floating_point() else x)


def rollouts(**options):
    return trajectories(1, 1, extras={"state_value": 1, NEXT_VALUE: 1}, **options).map(widened)


def flat(batch):
    """Per row: whether it counts, whether it terminates, and whether the following row continues it."""
    valid = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool))
    goes_on = ~batch["next", "done"][..., 0] & valid & valid.roll(-1, -1)
    goes_on[..., -1] = False
    return valid.flatten(), batch["next", "terminated"].flatten(), goes_on.flatten()


def credit(batch, decay):
    """``decay ** (k - t)`` where row k is row t or follows it in one episode, and 0 elsewhere."""
    valid, _, goes_on = flat(batch)
    matrix = torch.zeros(len(valid), len(valid), dtype=torch.float64)
    for t in valid.nonzero().flatten().tolist():
        for k in range(t, len(valid)):
            matrix[t, k] = decay ** (k - t)
            if not goes_on[k]:
                break
    return matrix


def jacobians(estimator, batch, *keys):
    def targets(*entries):
        copy = batch.clone(False)
        for key, x in zip(keys, entries, strict=True):
            copy[key] = x.reshape(*batch.shape, 1)
        return estimator.value_estimate(copy).flatten()

    return torch.autograd.functional.jacobian(targets, tuple(batch[key].flatten() for key in keys))


@given(rollouts(), FRACTIONS, FRACTIONS)
def test_lambda_return_has_its_closed_form_gradients(batch, gamma, lmbda):
    _, terminated, goes_on = flat(batch)
    weights = credit(batch, gamma * lmbda)

    by_reward, by_value = jacobians(rlloss.LambdaReturn(None, gamma=gamma, lmbda=lmbda), batch, REWARD, NEXT_VALUE)

    torch.testing.assert_close(by_reward, weights)
    torch.testing.assert_close(by_value, weights * gamma * ~terminated * (1 - lmbda * goes_on.double()))
    assert not by_reward[weights == 0].any()


@given(rollouts(), FRACTIONS, FRACTIONS)
def test_gae_target_has_its_closed_form_gradients(batch, gamma, lmbda):
    valid, terminated, _ = flat(batch)
    weights = credit(batch, gamma * lmbda)

    found = jacobians(rlloss.GAE(None, gamma=gamma, lmbda=lmbda), batch, REWARD, NEXT_VALUE, "state_value")

    torch.testing.assert_close(found, (weights, weights * gamma * ~terminated, valid.double().diag() - weights))


@given(rollouts(), FRACTIONS)
def test_lambda_zero_is_the_one_step_bootstrap(batch, gamma):
    valid, terminated, _ = flat(batch)
    expected = (batch[REWARD].flatten() + batch[NEXT_VALUE].flatten() * ~terminated * gamma).where(valid, 0)

    for estimator in (
        rlloss.OneStepBootstrap(None, gamma=gamma),
        rlloss.LambdaReturn(None, gamma=gamma, lmbda=0),
        rlloss.GAE(None, gamma=gamma, lmbda=0),
    ):
        torch.testing.assert_close(estimator.value_estimate(batch).flatten(), expected)


@given(rollouts(), FRACTIONS)
def test_lambda_one_is_the_discounted_return_with_a_final_bootstrap(batch, gamma):
    _, terminated, goes_on = flat(batch)
    earned = batch[REWARD].flatten() + batch[NEXT_VALUE].flatten() * (~terminated & ~goes_on) * gamma

    found = rlloss.LambdaReturn(None, gamma=gamma, lmbda=1).value_estimate(batch)

    torch.testing.assert_close(found.flatten(), credit(batch, gamma) @ earned.nan_to_num())


@given(trajectories(1, 1).map(widened), FRACTIONS, FRACTIONS)
def test_gae_target_is_the_lambda_return(batch, gamma, lmbda):
    batch["state_value"], batch[NEXT_VALUE] = batch["observation"].sin(), batch["next", "observation"].sin()
    expected = rlloss.LambdaReturn(None, gamma=gamma, lmbda=lmbda).value_estimate(batch)
    torch.testing.assert_close(rlloss.GAE(None, gamma=gamma, lmbda=lmbda)(batch)["value_target"], expected)


@pytest.mark.parametrize("kind", [rlloss.OneStepBootstrap, rlloss.LambdaReturn, rlloss.GAE])
@settings(max_examples=10)
@given(batch=rollouts(), scale=st.floats(-3, 3))
def test_targets_are_linear_in_the_reward(kind, batch, scale):
    def gain(reward):
        with_reward, without = (batch.clone(False).set(REWARD, x) for x in (reward, torch.zeros_like(reward)))
        return kind(None).value_estimate(with_reward) - kind(None).value_estimate(without)

    first, second = batch[REWARD], batch["observation"]
    torch.testing.assert_close(gain(first + scale * second), gain(first) + scale * gain(second))


@pytest.mark.parametrize("kind", [rlloss.LambdaReturn, rlloss.GAE])
@settings(max_examples=15)
@given(batch=rollouts(masks=False), data=st.data())
def test_an_episode_full_of_nan_leaves_the_others_alone(kind, batch, data):
    episodes = batch["collector", "traj_ids"].unsqueeze(-1)
    spoilt = episodes == data.draw(st.integers(0, int(episodes.max())))
    assume(2 * spoilt.any(-2).sum() <= batch.numel())  # Or most rows would lack a successor, which is refused.
    expected = kind(None).value_estimate(batch)
    for key in (REWARD, NEXT_VALUE, "state_value"):
        batch[key] = batch[key].masked_fill(spoilt, torch.nan).requires_grad_()

    found = kind(None).value_estimate(batch)
    (gradient,) = torch.autograd.grad(found[~spoilt].sum(), batch[REWARD])

    torch.testing.assert_close(found[~spoilt], expected[~spoilt])
    assert gradient.isfinite().all()
    assert not gradient[spoilt].any()


@settings(max_examples=15)
@given(transitions(OBS, ACT, rewards=st.floats(-3, 3)), st.integers(1, 4), st.sampled_from([None, 0.3]))
def test_clipped_double_q_is_the_smallest_of_its_members_targets(batch, size, temperature):
    actor, ensemble = seeded(gaussian_actor), critics(size)

    def target(members, **options):
        return seeded(rlloss.ClippedDoubleQ(actor, members, temperature=temperature, **options).value_estimate, batch)

    each = torch.cat([target(member) for member in ensemble.members], -1)

    torch.testing.assert_close(target(ensemble), each.amin(-1, keepdim=True))
    assert torch.isclose(target(ensemble, subset=1), each).flatten(0, -2).all(0).any()


@pytest.mark.parametrize(
    ("ending", "episodic", "expected"),
    [
        ("truncated", True, [7.5, 6, 14.75, 7]),
        ("terminated", True, [6.5, 2, 14.75, 7]),
        ("terminated", False, [9.296875, 13.1875, 14.75, 7]),
    ],
)
def test_worked_example(ending, episodic, expected):
    step = {"reward": [1, 2, 3, 4], "state_value": [20, 8, 40, 6], "terminated": [0] * 4, "truncated": [0] * 4}
    batch = TensorDict({"state_value": [10, 20, 30, 40], "next": {**step, ending: [0, 1, 0, 0]}}, [4])

    found = rlloss.GAE(None, gamma=0.5, lmbda=0.5, episodic=episodic)(batch)

    assert found["value_target"].flatten().tolist() == expected
    assert (found["advantage"] + found["state_value"]).flatten().tolist() == expected


def test_soft_lambda_target_counts_the_entropy_in_both_branches():
    actor, ensemble, batch = gaussian_actor(), critics(), make_batch(6)

    def target(**options):
        return seeded(rlloss.ClippedDoubleQ(actor, ensemble, gamma=0.9, **options).value_estimate, batch).flatten()

    hard, expected = target(), target(temperature=0.5).detach()
    for t in reversed(range(5)):
        if not batch["next", "done"][t]:
            next_q = (hard[t] - batch[REWARD][t, 0]) / 0.9
            expected[t] += 0.9 * 0.6 * (expected[t + 1] - next_q)

    torch.testing.assert_close(target(temperature=0.5, lmbda=0.6), expected)


def test_target_noise_is_clipped_in_half_ranges_and_stays_in_bounds():
    actor, ensemble, batch, seen = deterministic_actor(), critics(1), make_batch(200), []
    ensemble.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]["action"]))
    wide = type(action_spec())(-4.0, 4.0, (ACT,))

    for spec, noise in ((wide, 0.0), (wide, 5.0), (action_spec(), 5.0)):
        rlloss.ClippedDoubleQ(actor, ensemble, action_spec=spec, target_noise=noise, noise_clip=0.5)(batch)
    rlloss.ClippedDoubleQ(actor, ensemble, action_spec=action_spec(), target_noise=5.0, noise_clip=3.0)(batch)

    assert (seen[1] - seen[0]).abs().max().item() == pytest.approx(2.0)
    assert (seen[2] - seen[0]).abs().max().item() == pytest.approx(0.5)
    assert seen[3].abs().max() == 1
