import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torch.distributions import Normal, TransformedDistribution
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchrl.modules import IndependentNormal, OneHotCategorical

import rlloss
from rlloss.algorithms.trust_region.trpo import conjugate_gradient, fisher_product
from rlloss.modules import CategoricalActor, GaussianActor
from rlloss.optim import KFAC, TRPO
from tests.contract.cases import core
from tests.support import ACT, OBS, discrete_actor, gaussian_actor, make_batch, value_net

OPTIMIZERS = {
    "trpo": lambda actor, **options: TRPO(actor.parameters(), **options),
    "kfac": lambda actor, **options: KFAC(actor, line_search=True, **options),
    "ekfac": lambda actor, **options: KFAC(actor, line_search=True, eigen=True, **options),
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def tiny(outputs):
    return nn.Sequential(nn.Linear(OBS, 2), nn.Tanh(), nn.Linear(2, outputs))


def categorical():
    return CategoricalActor(tiny(3)).double()


def gaussian():
    return GaussianActor(tiny(ACT), ACT, log_std=-0.3).double()


@torch.no_grad()
def collect(actor, rows=12):
    states = torch.randn(rows, OBS + 1, dtype=torch.float64)
    return actor(TensorDict(observation=states[:, :OBS], advantage=3 + 5 * states[:, OBS], batch_size=[rows]))


def weights(actor):
    return parameters_to_vector(actor.parameters()).detach().clone()


def jacobian(outputs, actor):
    parameters = list(actor.parameters())
    rows = [torch.autograd.grad(x, parameters, retain_graph=True, materialize_grads=True) for x in outputs.flatten()]
    return torch.stack([torch.cat([x.flatten() for x in row]) for row in rows])


def dense_fisher(actor, batch):
    """The expected outer product of the scores, by enumeration or from the Gaussian's closed form."""
    output = actor.network(batch["observation"])
    if isinstance(actor, CategoricalActor):
        rows, weight = jacobian(output.log_softmax(-1), actor), output.softmax(-1).flatten()
    else:
        log_std = actor.log_std.expand_as(output)
        rows = jacobian(torch.stack([output, log_std]), actor)
        weight = torch.stack([(-2 * log_std).exp(), torch.full_like(log_std, 2)]).flatten()
    return (rows.T * weight.detach()) @ rows / len(batch)


def policy(actor, batch):
    output = actor.network(batch["observation"])
    if isinstance(actor, CategoricalActor):
        return torch.distributions.Categorical(logits=output)
    return torch.distributions.Independent(Normal(output, actor.log_std.exp()), 1)


def surrogate(actor, batch):
    advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
    return -((policy(actor, batch).log_prob(batch["action"]) - batch["action_log_prob"]).exp() * advantage).mean()


def fisher_matrix(loss, batch, damping=0.0):
    product = fisher_product(loss.closure(batch)(), list(loss.actor.parameters()), damping)
    return torch.stack([product(v) for v in torch.eye(len(weights(loss.actor)), dtype=torch.float64)])


@pytest.mark.parametrize("make_actor", [categorical, gaussian])
def test_fisher_products_match_the_dense_matrix_with_zeros_for_unused_parameters(make_actor):
    actor = make_actor()
    actor.unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
    batch = collect(actor)
    expected = dense_fisher(actor, batch)

    found = fisher_matrix(rlloss.TrustRegionLoss(actor), batch, damping=0.1)

    torch.testing.assert_close(found, expected + 0.1 * torch.eye(len(expected), dtype=torch.float64))


@pytest.mark.parametrize("make_actor", [categorical, gaussian])
def test_step_without_search_is_the_dense_natural_gradient_scaled_to_the_bound(make_actor):
    actor = make_actor()
    batch, start = collect(actor), weights(actor)
    fisher = dense_fisher(actor, batch) + 0.05 * torch.eye(len(start), dtype=torch.float64)
    gradient = jacobian(surrogate(actor, batch), actor)[0]
    x = torch.linalg.solve(fisher, gradient)
    step = (2 * 0.02 / (x @ fisher @ x)).sqrt() * x

    optimizer = TRPO(actor.parameters(), max_kl=0.02, damping=0.05, cg_iterations=100, line_search=False)
    metrics = optimizer.step(rlloss.TrustRegionLoss(actor).closure(batch))

    torch.testing.assert_close(start - weights(actor), step, atol=1e-4, rtol=0)
    assert metrics["gradient_norm"].item() == pytest.approx(gradient.norm().item())
    assert metrics["step_norm"].item() == pytest.approx(step.norm().item(), rel=1e-3)
    assert metrics["expected_improvement"].item() == pytest.approx((gradient @ step).item(), rel=1e-3)
    assert metrics["cg_residual"] < 1e-5 < metrics["cg_iterations"] < 100
    assert all(p.grad is None for p in actor.parameters())


def test_conjugate_gradient_stops_before_a_zero_residual_or_negative_curvature():
    b = torch.tensor([1.0, 2.0])

    assert conjugate_gradient(lambda v: 2 * v, b, 10)[::2] == (pytest.approx([0.5, 1.0]), 1)
    assert conjugate_gradient(lambda v: -v, b, 10)[::2] == (pytest.approx([0.0, 0.0]), 0)
    assert conjugate_gradient(lambda v: v, 0 * b, 10)[::2] == (pytest.approx([0.0, 0.0]), 0)


@given(
    st.sampled_from(sorted(OPTIMIZERS)),
    st.sampled_from([categorical, gaussian]),
    st.floats(1e-4, 5.0),
    st.integers(2, 30),
    st.floats(0, 1),
    st.integers(0, 1000),
)
def test_an_accepted_step_keeps_the_bound_and_improves_the_surrogate(name, make_actor, max_kl, rows, stale, seed):
    torch.manual_seed(seed)
    actor = make_actor()
    batch = collect(actor, rows)
    batch["action_log_prob"] += stale * torch.randn(rows)
    old = copy.deepcopy(actor)

    metrics = OPTIMIZERS[name](actor, max_kl=max_kl).step(rlloss.TrustRegionLoss(actor).closure(batch))

    kl = torch.distributions.kl_divergence(policy(old, batch), policy(actor, batch)).mean().item()
    gain = (surrogate(old, batch) - surrogate(actor, batch)).item()
    assert kl <= max_kl
    assert gain >= 0.1 * metrics["expected_improvement"] >= 0
    # The search scores the ratio form with the standardised advantage, at its start and at each candidate.
    assert metrics["loss"].item() == pytest.approx(surrogate(old, batch).item(), abs=1e-12)
    assert (metrics["step_kl"].item(), metrics["actual_improvement"].item()) == pytest.approx((kl, gain), abs=1e-12)


def test_search_takes_the_first_fraction_that_passes():
    actor = gaussian()
    batch, whole, old = collect(actor), copy.deepcopy(actor), copy.deepcopy(actor)
    TRPO(whole.parameters(), max_kl=3.0, line_search=False).step(rlloss.TrustRegionLoss(whole).closure(batch))
    step = weights(old) - weights(whole)
    promised = jacobian(surrogate(old, batch), old)[0] @ step

    def passes(fraction):
        vector_to_parameters(weights(old) - fraction * step, whole.parameters())
        kl = torch.distributions.kl_divergence(policy(old, batch), policy(whole, batch)).mean()
        return kl <= 3.0 and surrogate(old, batch) - surrogate(whole, batch) >= 0.1 * fraction * promised

    expected = next(0.8**k for k in range(15) if passes(0.8**k))
    metrics = TRPO(actor.parameters(), max_kl=3.0).step(rlloss.TrustRegionLoss(actor).closure(batch))

    assert metrics["step_fraction"] == expected < 1
    assert metrics["improvement_ratio"] == metrics["actual_improvement"] / metrics["expected_improvement"]
    torch.testing.assert_close(weights(actor), weights(whole))


class Cliff(nn.Module):
    """Behaves on its first call, and then calls ``fail``."""

    def __init__(self, fail):
        super().__init__()
        self.fail, self.calls = fail, -1

    def forward(self, x):
        self.calls += 1
        return x if self.calls <= 1 else self.fail(x)


@each_optimizer
@pytest.mark.parametrize("fail", [lambda x: x * math.nan, lambda x: x + 10], ids=["nan", "far"])
def test_a_rejected_step_restores_the_parameters_bit_for_bit(make, fail):
    actor = GaussianActor(nn.Sequential(tiny(ACT), cliff := Cliff(fail)), ACT)
    batch, start = make_batch(actor=actor), weights(actor)

    metrics = make(actor).step(rlloss.TrustRegionLoss(actor).closure(batch))

    assert cliff.calls == 1 + 15
    assert torch.equal(weights(actor), start)
    assert metrics["step_fraction"] == metrics["step_norm"] == metrics["actual_improvement"] == 0
    assert metrics["improvement_ratio"].isnan()


def test_an_error_in_the_search_restores_the_parameters():
    actor = GaussianActor(nn.Sequential(tiny(ACT), Cliff(lambda x: 1 / 0)), ACT)
    batch, start = make_batch(actor=actor), weights(actor)

    with pytest.raises(ZeroDivisionError):
        TRPO(actor.parameters()).step(rlloss.TrustRegionLoss(actor).closure(batch))

    assert torch.equal(weights(actor), start)


@pytest.mark.parametrize("line_search", [True, False])
@pytest.mark.parametrize("cause", ["equal advantages", "zero gradient", "all masked", "nan"])
@each_optimizer
def test_nothing_to_learn_gives_no_step_and_no_nan(make, cause, line_search):
    actor = gaussian()
    batch, start = collect(actor), weights(actor)
    spoiled = batch.clone()
    if cause == "all masked":
        spoiled["collector", "mask"] = torch.zeros(len(batch), dtype=torch.bool)
    elif cause == "nan":
        spoiled["observation"][3] = math.nan
    else:
        spoiled["advantage"].fill_(0.1 if cause == "equal advantages" else 0.0)
    loss, optimizer = rlloss.TrustRegionLoss(actor, normalize_advantage=cause != "zero gradient"), make(actor)
    optimizer.param_groups[0]["line_search"] = line_search

    if cause == "nan":
        with pytest.raises(rlloss.BatchError, match=r"loss_objective .* 'observation' holds nan in row \[3\]"):
            optimizer.step(loss.closure(spoiled))
    else:
        assert all(x.isfinite() for x in optimizer.step(loss.closure(spoiled)).exclude("improvement_ratio").values())

    assert torch.equal(weights(actor), start)
    assert 0 < optimizer.step(loss.closure(batch))["step_norm"] < math.inf


class NoClosedForm(GaussianActor):
    def get_dist(self, td):
        base = torch.distributions.Independent(Normal(self._evaluate(td), self.log_std.exp()), 1)
        return TransformedDistribution(base, [torch.distributions.AffineTransform(0.0, 1.0)])


def without_closed_form(actor):
    sampled = NoClosedForm(actor.network, ACT)
    sampled.log_std = actor.log_std
    return sampled


def test_sampled_divergence_is_never_negative_and_its_hessian_never_indefinite():
    actor = gaussian()
    batch, start = collect(actor, 2), weights(actor)
    loss = rlloss.TrustRegionLoss(without_closed_form(actor), kl_samples=1)

    eigenvalues = torch.linalg.eigvalsh(fisher_matrix(loss, batch))
    region, divergences = loss.closure(batch)(), []
    for direction in torch.randn(5, len(start), dtype=torch.float64):
        for sign in (1e-3, -1e-3):  # The plain mean of log-ratios would be negative on one side.
            vector_to_parameters(start + sign * direction, actor.parameters())
            divergences.append(region.measure()[1])

    assert eigenvalues.min() > -1e-12
    assert (eigenvalues > 1e-9).sum() == 2  # One outer product of scores for each state.
    assert min(divergences) > 0


def test_sampled_fisher_approaches_the_exact_one():
    actor = gaussian()
    states = collect(actor, 4)
    loss = rlloss.TrustRegionLoss(without_closed_form(actor), kl_samples=4)

    found, expected = fisher_matrix(loss, states.repeat(1000)), dense_fisher(actor, states)

    assert (found - expected).norm() < 0.05 * expected.norm()


def test_masked_padding_changes_no_step():
    actor = gaussian()
    batch, twin = collect(actor), copy.deepcopy(actor)
    padded = torch.cat([batch, batch[:3].apply(lambda x: x * math.nan)])
    padded["collector", "mask"] = torch.arange(len(padded)) < len(batch)

    TRPO(actor.parameters()).step(rlloss.TrustRegionLoss(actor).closure(batch))
    TRPO(twin.parameters()).step(rlloss.TrustRegionLoss(twin).closure(padded))

    torch.testing.assert_close(weights(twin), weights(actor), atol=1e-5, rtol=0)


def test_a_reused_closure_measures_from_the_policy_before_each_step():
    actor = categorical()
    batch = collect(actor, 40)
    optimizer, closure = TRPO(actor.parameters()), rlloss.TrustRegionLoss(actor).closure(batch)
    optimizer.step(closure)
    old = copy.deepcopy(actor)

    metrics = optimizer.step(closure)

    assert metrics["step_kl"] > 0
    kl = torch.distributions.kl_divergence(policy(old, batch), policy(actor, batch)).mean()
    torch.testing.assert_close(metrics["step_kl"], kl.detach())


def test_a_zero_step_measures_no_change_under_dropout_and_moves_statistics_once():
    actor = CategoricalActor(nn.Sequential(nn.Linear(OBS, 8), norm := nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)))
    region = rlloss.TrustRegionLoss(actor).closure(make_batch(12, actor=actor))()
    mean, random = norm.running_mean.clone(), torch.get_rng_state()

    objective, kl = region.measure()

    assert objective == region.objective
    assert kl == 0
    assert torch.equal(norm.running_mean, mean)
    assert torch.equal(torch.get_rng_state(), random)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Linear(OBS, 8), nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, x):
        tokens = self.embed(x).reshape(-1, 2, 4)
        return self.attention(tokens, tokens, tokens, need_weights=False)[0].mean(1).unflatten(0, x.shape[:-1])


def acting(actor):
    return actor, make_batch(actor=actor)


def of_case(loss, batch):
    return loss["objective"].actor, batch


def agents():
    actor = gaussian_actor()
    with torch.no_grad():
        return actor, actor(core.agents_batch())


ACTORS = {
    "tanh": lambda: acting(gaussian_actor()),
    "normal": lambda: acting(gaussian_actor(IndependentNormal)),
    "one-hot": lambda: acting(discrete_actor(OneHotCategorical)),
    "composite": lambda: acting(core.composite_actor()),
    "masked": lambda: of_case(*core.ppo_masked_actions()),
    "lstm": lambda: (core.tanh_head(core.lstm()), core.with_starts(make_batch())),
    "attention": lambda: acting(CategoricalActor(Attention())),
    "agents": agents,
}


@each_optimizer
@pytest.mark.parametrize("build", ACTORS.values(), ids=ACTORS)
def test_every_kind_of_actor_takes_a_step_inside_the_bound(make, build):
    actor, batch = build()
    loss = rlloss.TrustRegionLoss(actor)
    before = loss(batch)["loss_objective"]

    with torch.no_grad():  # As inside many training loops; the optimiser turns gradients on itself.
        metrics = make(actor).step(loss.closure(batch))

    assert 0 < metrics["step_kl"] <= 0.01
    assert loss(batch)["loss_objective"] < before


@each_optimizer
def test_a_step_under_autocast_sees_its_own_new_weights(make):
    actor, batch = acting(discrete_actor())

    with torch.autocast(batch["observation"].device.type, torch.bfloat16):
        metrics = make(actor).step(rlloss.TrustRegionLoss(actor).closure(batch))

    assert metrics["actual_improvement"] > 0
    assert metrics["loss"].dtype == torch.float32


@each_optimizer
def test_misuse_is_named(make):
    actor, batch = acting(discrete_actor())
    loss = rlloss.TrustRegionLoss(actor)

    for wrong in (None, loss, lambda: loss(batch)):
        with pytest.raises(TypeError, match=r"step\(loss.closure\(batch\)\)"):
            make(actor).step(wrong)
    with pytest.raises(ValueError, match="reaches none"):
        make(value_net()).step(loss.closure(batch))
    with pytest.raises(KeyError, match="Run GAE"):
        make(actor).step(loss.closure(batch.exclude("advantage")))
    with pytest.raises(ValueError, match="one parameter group"):
        make(actor).add_param_group({"params": value_net().parameters()})
    with pytest.raises(ValueError, match="max_kl"):
        make(actor, max_kl=0.0)
