"""PPO with curiosity from a variational autoencoder."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

import rlloss
from rlloss.modules import RunningMoments
from rlloss.recipes.parts.curiosity import PIXELS, CuriosityConfig, convolutions, feature_size, input_shape, train_with
from rlloss.recipes.parts.curiosity import make_policy as make_policy
from rlloss.training import RunError, Spaces, Width, mlp

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(CuriosityConfig):
    pretrain_epochs: int = 4
    """Passes of the VAE alone over each warm-up rollout."""
    latents: Width = 16
    """The size of the VAE's latent code."""
    reconstruction: Literal["mse", "ssim"] = "mse"
    """The reconstruction error; ssim needs images, from --pixels or the environment."""
    beta: float | None = None
    """The weight of the VAE's KL term; by default one over the size of an observation, or of a frame."""

    may_be_zero = (*CuriosityConfig.may_be_zero, "beta")


def make_curiosity(config: Config, spaces: Spaces) -> rlloss.VAELoss:
    if config.reconstruction == "ssim" and not spaces.pixels:
        raise RunError(
            "--reconstruction ssim compares images, so it needs --pixels or an environment that observes them."
        )
    if spaces.pixels:
        side = math.ceil(config.image_size / 16)
        encoder = nn.Sequential(convolutions(1), nn.Linear(feature_size(spaces), 2 * config.latents))
        decoder = nn.Sequential(
            *(nn.Linear(config.latents, 64 * side**2), nn.LeakyReLU(), nn.Unflatten(1, (64, side, side))),
            *(nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.LeakyReLU()),
            *(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.LeakyReLU()),
            nn.ConvTranspose2d(16, 1, 8, 4, 2),
        )
        if extra := 16 * side - config.image_size:
            decoder.append(nn.ZeroPad2d((0, -extra, 0, -extra)))
    else:
        encoder = mlp(spaces.observation_size, config.hidden, 2 * config.latents)
        decoder = mlp(config.latents, config.hidden, spaces.observation_size)
    ssim = config.reconstruction == "ssim"
    return rlloss.VAELoss(
        encoder,
        decoder.append(nn.Sigmoid()) if ssim else decoder,
        reconstruction=config.reconstruction,
        beta=config.beta,
        proportion=config.proportion,
        normalizer=None if ssim else RunningMoments(input_shape(spaces), clip=5.0),
        frames=PIXELS.frames if spaces.pixels else 1,
        keys={"observation": spaces.observation_key},
    )


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    return train_with("ppo-vae", config, make_curiosity)
