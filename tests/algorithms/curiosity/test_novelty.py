import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Normal, kl_divergence

import rlloss
from rlloss.functional import ssim
from rlloss.modules import RunningMoments
from rlloss.recipes import ppo_rnd, ppo_vae
from rlloss.testing import check_gradients, gradient_map
from rlloss.training.envs.gym_batch import Spaces
from tests.support import ACT, OBS, critics, gaussian_actor, make_batch, mlp, seeded


def rnd(**options):
    return rlloss.RNDLoss(mlp(OBS, 5), mlp(OBS, 5), **options)


def vae(**options):
    return rlloss.VAELoss(mlp(OBS, 4), mlp(2, OBS), **options)


both_terms = pytest.mark.parametrize("make", [rnd, vae])


def arriving(x, key="observation"):
    return TensorDict({"next": {key: x}}, x.shape[:1])


def image_vae(**options):
    decoder = nn.Sequential(nn.Linear(2, 144), nn.Sigmoid(), nn.Unflatten(1, (1, 12, 12)))
    return rlloss.VAELoss(nn.Sequential(nn.Flatten(), nn.Linear(144, 4)), decoder, **options)


def test_rnd_is_the_mean_squared_feature_error_on_the_normalised_next_observation():
    normalizer, batch = RunningMoments(OBS, clip=5.0), make_batch()
    normalizer.mean.fill_(1.0), normalizer.var.fill_(0.04)
    loss = rnd(proportion=1.0, normalizer=normalizer)
    x = ((batch["next", "observation"] - 1) / 0.2).clamp(-5, 5)
    expected = (loss.predictor(x) - loss.target(x)).square().mean(-1, keepdim=True)

    torch.testing.assert_close(loss(batch)["loss_rnd"], expected.mean())
    torch.testing.assert_close(loss.reward(batch), expected.detach())
    assert not loss.reward(batch).requires_grad
    assert normalizer.count == 1e-4


@pytest.mark.parametrize("beta", [None, 0.7])
def test_vae_adds_the_gaussian_kl_and_weighs_it_by_one_over_the_size(beta):
    loss, x = vae(proportion=1.0, beta=beta), torch.randn(7, OBS)
    mu, logvar = loss.encoder(x).chunk(2, -1)
    posterior = Normal(mu, (logvar / 2).exp())
    error = (loss.decoder(seeded(posterior.rsample)) - x).square().mean(-1)
    kl = kl_divergence(posterior, Normal(0.0, 1.0)).sum(-1)

    out = seeded(loss, arriving(x))

    torch.testing.assert_close(out["loss_vae"], (error + (beta or 1 / OBS) * kl).mean())
    torch.testing.assert_close((out["reconstruction"], out["kl"]), (error.mean().detach(), kl.mean().detach()))


def test_vae_bonus_decodes_the_mean_and_draws_nothing():
    loss, x = vae(), torch.randn(7, OBS)
    random = torch.get_rng_state()

    bonus = loss.reward(arriving(x))

    torch.testing.assert_close(bonus[:, 0], (loss.decoder(loss.encoder(x)[:, :2]) - x).square().mean(-1).detach())
    assert torch.equal(torch.get_rng_state(), random)


def test_ssim_bonus_is_one_minus_ssim_of_the_newest_frame_scaled_to_one():
    loss, stack = image_vae(reconstruction="ssim", frames=4), torch.randint(256, (5, 4, 12, 12), dtype=torch.uint8)
    x = stack[:, 3:] / 255

    bonus = loss.reward(arriving(stack))

    torch.testing.assert_close(bonus[:, 0], 1 - ssim(loss.decoder(loss.encoder(x)[:, :2]), x).detach())
    assert (bonus > 0).all()


def test_ssim_refuses_standardised_images():
    with pytest.raises(ValueError, match=r"images in \[0, 1\]"):
        image_vae(reconstruction="ssim", normalizer=RunningMoments((1, 12, 12)))
    with pytest.raises(rlloss.BatchError, match=r"images in \[0, 1\]"):  # On CUDA the assertion would end the process.
        image_vae(reconstruction="ssim").cpu()(arriving(torch.randn(2, 1, 12, 12).cpu()))


@both_terms
def test_each_call_learns_from_a_new_share_of_the_rows_and_averages_over_those(make):
    loss, batch = make(proportion=0.25, reduction="none"), arriving(torch.randn(8000, OBS))
    first, second = (rlloss.total(seeded(loss, batch, seed=seed)) for seed in (0, 1))
    loss.reduction = "mean"

    # Normal draws would keep 60%, and separate masks for the VAE's two terms would touch 44%.
    assert (first != 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert ((first != 0) & (second != 0)).float().mean().item() == pytest.approx(0.25**2, abs=0.02)
    torch.testing.assert_close(rlloss.total(seeded(loss, batch)), first[first != 0].mean())


@both_terms
def test_a_proportion_of_zero_gives_zero_loss_and_gradient(make):
    loss = make(proportion=0.0)

    (objective := rlloss.total(loss(make_batch()))).backward()

    assert objective == 0
    assert all((p.grad == 0).all() for p in loss.trained_parameters())


def test_rnd_target_stays_fixed_and_in_evaluation_mode():
    target = nn.Sequential(nn.Linear(OBS, 5), nn.BatchNorm1d(5), nn.Dropout())
    loss, batch = rlloss.RNDLoss(mlp(OBS, 5), target, proportion=1.0), make_batch()

    rlloss.Compose({"rnd": loss}).train()(batch)["loss_rnd"].backward()

    assert loss.predictor.training and not target.training
    assert all(p.grad is None for p in target.parameters())
    assert torch.equal(loss.reward(batch), loss.reward(batch))


@both_terms
def test_a_missing_final_observation_earns_nothing_and_stays_out_of_the_normaliser(make):
    loss, batch = make(normalizer=RunningMoments(OBS)), make_batch(10)
    batch["next", "observation"][1] = math.nan
    assert batch["next", "terminated"][[1, 6]].all()
    kept = torch.arange(10) != 1

    loss.update_normalizer(batch)
    bonus = loss.reward(batch)

    torch.testing.assert_close(loss.normalizer.mean.float(), batch["next", "observation"][kept].mean(0))
    assert bonus[1] == 0 and (bonus[kept] > 0).all()


def test_keyed_networks_name_the_entry_and_may_write_mean_and_variance_apart():
    trunk, mu, logvar, decoder = nn.Linear(OBS, 4), nn.Linear(4, 2), nn.Linear(4, 2), mlp(2, OBS)
    encoder = TensorDictSequential(
        TensorDictModule(trunk, [("sensors", "state")], ["hidden"]),
        TensorDictModule(mu, ["hidden"], ["mu"]),
        TensorDictModule(logvar, ["hidden"], ["logvar"]),
    )
    loss, x = rlloss.VAELoss(encoder, TensorDictModule(decoder, ["z"], ["guess"])), torch.randn(5, OBS)

    bonus = loss.reward(arriving(x, ("sensors", "state")))

    assert loss.in_keys == [("next", "sensors", "state")]
    torch.testing.assert_close(bonus[:, 0], (decoder(mu(trunk(x))) - x).square().mean(-1).detach())


@both_terms
def test_each_agent_gets_its_own_bonus_and_time_stays_where_it_was(make):
    loss, x = make(), torch.randn(4, 2, 3, OBS)
    batch = TensorDict({"next": {"observation": x}}, [4, 2], names=["time", None])

    torch.testing.assert_close(loss.reward(batch), loss.reward(arriving(x.view(-1, OBS))).view(4, 2, 3, 1))


@both_terms
def test_composed_with_sac_it_trains_only_its_own_networks(make):
    actor, q, curiosity = gaussian_actor(), critics(), make(proportion=0.75)
    loss = rlloss.Compose({"sac": rlloss.SACLoss(actor, q, target_entropy=-ACT), "curiosity": curiosity})
    batch = make_batch()
    batch["next", "reward"] += 0.1 * curiosity.reward(batch)

    routes = gradient_map(loss, batch, {"actor": actor, "critics": q, "curiosity": curiosity})

    assert routes["loss_curiosity"] == {"curiosity"}
    assert (routes["loss_sac_actor"], routes["loss_sac_qvalue"]) == ({"actor"}, {"critics"})
    check_gradients(loss, batch)


def squares(columns):
    """Stacks of dark frames, the newest with a bright square at each of ``columns``."""
    frames = torch.full((len(columns), 4, 64, 64), 30, dtype=torch.uint8)
    for frame, column in zip(frames, columns, strict=True):
        frame[-1, 22:42, column : column + 20] = 220
    return arriving(frames, "pixels")


@pytest.mark.parametrize(
    ("recipe", "options"),
    [(ppo_rnd, {}), (ppo_vae, {}), (ppo_vae, {"reconstruction": "ssim"})],
    ids=["rnd", "vae", "vae-ssim"],
)
def test_unseen_frames_earn_far_more_than_trained_ones(recipe, options):
    loss = recipe.make_curiosity(recipe.Config(pixels=True, proportion=1.0, **options), Spaces((4, 64, 64), choices=2))
    trained, unseen = squares([0, 4, 8]), squares([36, 40, 44])
    loss.update_normalizer(torch.cat([trained, unseen]))  # So that only the training tells them apart.
    optimizer = torch.optim.Adam(loss.trained_parameters(), 2e-3)

    for _ in range(120 if options else 60):
        optimizer.zero_grad()
        rlloss.total(loss(trained)).backward()
        optimizer.step()

    assert loss.reward(unseen).min() > 2 * loss.reward(trained).max()


def test_misuse_is_named():
    network, batch = mlp(OBS, 5), make_batch()

    with pytest.raises(ValueError, match="share parameters"):
        rlloss.RNDLoss(network, network)
    with pytest.raises(ValueError, match=r"return \[12, 5\] and \[12, 1\]"):
        rlloss.RNDLoss(network, mlp(OBS, 1))(batch)
    with pytest.raises(ValueError, match="as many log-variances as means"):
        rlloss.VAELoss(network, mlp(2, OBS))(batch)
    with pytest.raises(ValueError, match=r"decoder returns \[12, 1\]"):
        rlloss.VAELoss(mlp(OBS, 4), mlp(2, 1))(batch)
    with pytest.raises(ValueError, match="4 stacked frames"):
        rnd(frames=4)(batch)
    with pytest.raises(ValueError, match="channels, height, width"):
        vae(reconstruction="ssim")(batch)
    with pytest.raises(ValueError, match="proportion"):
        rnd(proportion=1.5)
    with pytest.raises(TypeError, match="RunningMoments"):
        rnd(normalizer=True)
