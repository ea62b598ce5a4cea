"""What the kit must not be fooled by, what it leaves alone, and how it treats TorchRL's own losses."""

import copy

import pytest
import torch
from torch import nn
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import ClipPPOLoss, SACLoss, SoftUpdate

import rlloss
from rlloss.functional import stop_gradient
from rlloss.modules import TanhGaussianActor
from rlloss.testing import check_estimator, check_gradients, check_loss, gradient_map
from tests.contract.registry import build
from tests.support import ACT, OBS, action_spec, critic, critics, gaussian_actor, make_batch, mlp, value_net


def stock_sac(kind=SACLoss):
    actor = gaussian_actor()
    loss = kind(actor, critic(), action_spec=action_spec())
    SoftUpdate(loss, tau=0.1)
    return loss, actor


def test_gradient_map_of_sac_has_one_network_for_each_objective():
    actor, members, alpha = gaussian_actor(), critics(), rlloss.Temperature(1.0)
    loss = rlloss.SACLoss(actor, members, target_entropy=-2, alpha=alpha)

    found = gradient_map(loss, make_batch(), {"actor": actor, "critics": members, "alpha": alpha})

    assert found == {"loss_qvalue": {"critics"}, "loss_actor": {"actor"}, "loss_alpha": {"alpha"}}
    assert str(found).splitlines() == [
        "             actor  critics  alpha",
        "loss_qvalue    .       x       .",
        "loss_actor     x       .       .",
        "loss_alpha     .       .       x",
    ]


def test_gradient_map_reads_a_stock_loss():
    loss, actor = stock_sac()
    groups = {"actor": actor, "critics": loss.qvalue_network_params, "alpha": loss.log_alpha}

    found = gradient_map(loss, make_batch(), groups)

    assert found == {"loss_qvalue": {"critics"}, "loss_actor": {"actor"}, "loss_alpha": {"alpha"}}


def test_gradient_map_follows_an_actor_that_a_stock_part_shares_with_ours():
    stock, actor = stock_sac()
    loss = rlloss.Compose({"sac": stock, "cloning": rlloss.BehaviorCloningLoss(actor)})

    found = gradient_map(loss, make_batch(), {"actor": actor})

    assert {name for name, reached in found.items() if reached} == {"loss_sac_actor", "loss_cloning"}
    check_gradients(loss, make_batch())


def test_a_connection_counts_even_where_its_gradient_is_zero():
    actor = gaussian_actor()
    loss = rlloss.Compose({"entropy": rlloss.EntropyLoss(actor)}, weights={"entropy": 0.0})

    assert gradient_map(loss, make_batch(), {"actor": actor}) == {"loss_entropy": {"actor"}}


def test_stock_objectives_match_finite_differences_for_their_own_parameters():
    loss, actor = stock_sac()
    check_gradients(loss, make_batch(), objective="loss_actor", parameters=actor)
    check_gradients(loss, make_batch(), objective="loss_qvalue", parameters=loss.qvalue_network_params)
    check_gradients(loss, make_batch(), objective="loss_alpha", parameters=[loss.log_alpha])
    ppo = ClipPPOLoss(actor, value_net())
    check_gradients(ppo, make_batch(actor=actor), objective="loss_objective", parameters=actor)


def test_a_stock_loss_owes_the_laws_and_not_the_conventions():
    loss, actor = stock_sac()
    report = check_loss(loss, make_batch(12), trains={"loss_actor": [actor]})

    assert {"routes", "termination", "density", "multipliers"} <= set(report.held)
    assert "conventions" in report.not_applied["mask"]
    with pytest.raises(AssertionError, match="loss_qvalue never reaches"):
        check_loss(loss, make_batch(12), trains={"loss_qvalue": [actor]}, only="routes")


class HalvedActorGradient(SACLoss):
    def actor_loss(self, batch):
        loss, metadata = super().actor_loss(batch)
        return (loss + loss.detach()) / 2, metadata


def test_the_finite_differences_of_a_stock_loss_can_fail():
    loss, actor = stock_sac(HalvedActorGradient)
    with pytest.raises(AssertionError, match=r"gradient of loss_actor for actor_network_params\S+ is wrong"):
        check_gradients(loss, make_batch(), objective="loss_actor", parameters=actor)


def test_naming_the_network_that_a_stock_loss_only_copied_is_no_pass():
    original = critic()
    loss = SACLoss(gaussian_actor(), original, action_spec=action_spec())
    SoftUpdate(loss, tau=0.1)
    with pytest.raises(AssertionError, match="trains a copy"):
        check_gradients(loss, make_batch(), objective="loss_qvalue", parameters=original)


def test_a_named_objective_that_cannot_move_is_no_pass():
    actor = gaussian_actor()
    loss = rlloss.Compose({"entropy": rlloss.EntropyLoss(actor)}, weights={"entropy": 0.0})
    with pytest.raises(AssertionError, match="nothing to check"):
        check_gradients(loss, make_batch(), objective="loss_entropy", parameters=actor)


class OneNetwork(rlloss.Loss):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def reads(self):
        return ["observation"]

    def trains(self):
        return {"loss_x": [self.network]}


class StraightThrough(OneNetwork):
    def terms(self, ctx):
        probabilities = self.network(ctx["observation"]).softmax(-1)
        sample = stop_gradient(torch.distributions.OneHotCategorical(probabilities).sample())
        sample = sample + probabilities - stop_gradient(probabilities)
        return {"loss_x": sample.cumsum(-1).square()}


class Kinked(OneNetwork):
    def terms(self, ctx):
        y = self.network(ctx["observation"])
        return {"loss_x": y.relu() + y.clamp(-1, 0).square() + torch.minimum(y, -2 * y)}


class RejectionSampled(OneNetwork):
    def terms(self, ctx):
        a, b = self.network(ctx["observation"]).exp().chunk(2, -1)
        return {"loss_x": torch.distributions.Beta(a, b).rsample() * torch.distributions.Gamma(a, b).rsample()}


def test_samples_with_implicit_gradients_pass():
    check_loss(RejectionSampled(mlp(OBS, 4)), make_batch())


@pytest.mark.parametrize("seed", range(3))
def test_straight_through_samples_pass(seed):
    check_gradients(StraightThrough(mlp(OBS, 4)), make_batch(), seed=seed)


@pytest.mark.parametrize("seed", range(3))
def test_sitting_exactly_on_kinks_passes(seed):
    network = MLP(OBS, 4, num_cells=[16], activation_class=nn.ReLU)
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    check_gradients(Kinked(network), make_batch(), seed=seed)


@pytest.mark.slow
def test_sac_of_real_size_with_relus_passes():
    def wide(inputs, outputs):
        return MLP(inputs, outputs, num_cells=[256, 256], activation_class=nn.ReLU)

    members = rlloss.Ensemble(ValueOperator(wide(OBS + ACT, 1), ["observation", "action"]) for _ in range(2))
    actor = TanhGaussianActor(wide(OBS, 2 * ACT), action_spec())
    check_loss(rlloss.SACLoss(actor, members, target_entropy=-ACT), make_batch(256))


class MaskedAndPooled(OneNetwork):
    def terms(self, ctx):
        y = self.network(ctx["observation"])
        return {"loss_x": rlloss.Masked(y.square(), ctx["observation"] > 0)}


class Pooled(OneNetwork):
    def terms(self, ctx):
        return {"loss_x": ctx.mean(self.network(ctx["observation"])).square()}


class NextState(OneNetwork):
    reads_final_observation = True

    def reads(self):
        return [("next", "observation"), ("next", "terminated")]

    def terms(self, ctx):
        following = ctx.following(["observation"])
        return {"loss_x": rlloss.Masked(self.network(following["observation"]).square(), following.mask)}


@pytest.mark.parametrize("kind", [MaskedAndPooled, Pooled, NextState])
def test_masked_terms_batch_means_and_final_observations_pass(kind):
    check_loss(kind(mlp(OBS, OBS)), make_batch())


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_loss_passes_whatever_reduction_it_was_built_with(reduction):
    check_loss(rlloss.SACLoss(gaussian_actor(), critics(), target_entropy=-2, reduction=reduction), make_batch())


@pytest.mark.parametrize("case", ["core.sac_batch_norm_and_dropout", "core.gae"])
def test_the_checks_leave_the_loss_the_batch_and_the_random_state_alone(case):
    module, batch = build(case)
    state, entries, random = copy.deepcopy(module.state_dict()), batch.clone(), torch.get_rng_state()

    with torch.no_grad():
        if isinstance(module, rlloss.Loss):
            gradient_map(module, batch, {"all": module})
        (check_loss if isinstance(module, rlloss.Loss) else check_estimator)(module, batch)

    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(batch.to_dict(), entries.to_dict(), rtol=0, atol=0)
    assert all(p.grad is None for p in module.parameters())
    assert torch.equal(torch.get_rng_state(), random)


def test_misuse_of_the_kit_says_what_to_do():
    loss, batch = rlloss.ValueLoss(value_net()), make_batch()
    with pytest.raises(ValueError, match=r"no check named 'devices'.*'device'"):
        check_loss(loss, batch, skip=["devices"])
    with pytest.raises(TypeError, match="Use check_estimator"):
        check_loss(rlloss.GAE(None), batch)
    with pytest.raises(TypeError, match="objective and parameters together"):
        check_gradients(stock_sac()[0], batch)
    with pytest.raises(ValueError, match=r"no objective 'loss_v'.*loss_value"):
        check_gradients(loss, batch, objective="loss_v", parameters=loss.value)
    with pytest.raises(TypeError, match="must be a TensorDict"):
        check_loss(loss, batch.to_dict())
    with pytest.raises(ValueError, match="Run the network once first"):
        check_loss(rlloss.ValueLoss(ValueOperator(nn.LazyLinear(1))), batch)
    with pytest.raises(KeyError, match="Run GAE"):
        check_loss(loss, batch.exclude("value_target"))
