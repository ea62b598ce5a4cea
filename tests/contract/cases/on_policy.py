"""Curiosity and the trust-region surrogate."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn

import rlloss
from rlloss.modules import RunningMoments
from tests.support import OBS, discrete_actor, gaussian_actor, make_batch, mlp, value_net


def warm_normalizer():
    moments = RunningMoments(OBS, clip=5.0)
    moments.update(torch.randn(20, OBS) * 2 + 1)
    return moments


def rnd():
    return rlloss.RNDLoss(mlp(OBS, 4), mlp(OBS, 4), proportion=0.75, normalizer=warm_normalizer()), make_batch()


def vae():
    encoder = TensorDictModule(mlp(OBS, 4), ["observation"], ["posterior"])
    return rlloss.VAELoss(encoder, mlp(2, OBS), proportion=0.75, normalizer=warm_normalizer()), make_batch()


def vae_ssim():
    encoder = nn.Sequential(nn.Conv2d(1, 1, 4, 4), nn.Flatten(), nn.Linear(9, 4))
    decoder = nn.Sequential(nn.Linear(2, 9), nn.Unflatten(1, (1, 3, 3)), nn.ConvTranspose2d(1, 1, 4, 4), nn.Sigmoid())
    options = {"reconstruction": "ssim", "beta": 0.1, "proportion": 1.0, "frames": 2}
    batch = make_batch()
    batch["next", "pixels"] = torch.randint(256, (*batch.shape, 2, 12, 12), dtype=torch.uint8)
    return rlloss.VAELoss(encoder, decoder, **options, keys={"observation": "pixels"}), batch


def curiosity_ppo():
    actor, (curiosity, _) = discrete_actor(), rnd()
    intrinsic = rlloss.GAE(value_net(), episodic=False, keys={"reward": "intrinsic_reward"})
    streams = rlloss.RewardStreams({"extrinsic": rlloss.GAE(value_net()), "intrinsic": intrinsic})
    batch = streams(rlloss.IntrinsicReward(curiosity)(make_batch(actor=actor)))
    return rlloss.CuriosityPPOLoss(actor, streams, curiosity, clip_epsilon=0.2), batch


def trust_region():
    actor = gaussian_actor()
    return rlloss.TrustRegionLoss(actor), make_batch(actor=actor)


CASES = {
    "rnd": rnd,
    "vae": vae,
    "vae_ssim": vae_ssim,
    "curiosity_ppo": curiosity_ppo,
    "trust_region": trust_region,
}
