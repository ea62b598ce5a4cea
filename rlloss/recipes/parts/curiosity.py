"""PPO with an extrinsic and an intrinsic reward stream: all of ppo-rnd and ppo-vae but the curiosity term."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rlloss
from rlloss.modules import RunningMoments
from rlloss.training.config import WarmupConfig
from rlloss.training.envs.gym_batch import Pixels, Spaces
from rlloss.training.limits import Ceiling, Copies, Limits, Rows, Share, Widths
from rlloss.training.networks import mlp, on_policy_actor, orthogonal
from rlloss.training.on_policy import minibatches, scale_rewards
from rlloss.training.run import Run
from rlloss.training.updating import in_groups

__all__ = ["PIXELS", "CuriosityConfig", "convolutions", "feature_size", "input_shape", "make_policy", "train_with"]

# The default image, its newest frame, and the feature maps that `convolutions` makes of it.
PIXELS, FRAME, MAPS = Pixels(size=64, frames=4, gray=True), (1, 64, 64), (64, 4, 4)


@dataclass(kw_only=True)
class CuriosityConfig(WarmupConfig):
    pixels: bool = False
    """Learn from the rendered image, as four stacked grey frames."""
    image_size: Annotated[int, Limits(36, 1024)] = PIXELS.size
    """The side of each frame, at least 36."""
    envs: Copies = 16
    """Parallel environments in each process."""
    steps: Rows = 128
    """Steps of each environment in a rollout."""
    warmup_frames: int = 2048
    """Random steps, in whole rollouts, for the normalisers and --pretrain-epochs."""
    pretrain_epochs: int = 0
    """Passes of the curiosity term alone over each warm-up rollout."""
    epochs: int = 4
    """Passes over each rollout."""
    batch_size: Rows = 256
    """Rows in a minibatch."""
    hidden: Widths = (64, 64)
    """The widths of the hidden linear layers."""
    shared_trunk: bool = False
    """Give the policy and both values one network, with ReLUs in its MLP and only the last layer apart."""
    lr: float = 2e-3
    """Adam's learning rate for the actor and the value network."""
    anneal: bool = True
    """Anneal that learning rate linearly to zero."""
    rewards: Literal["scaled", "sign", "raw"] = "scaled"
    """Divide the environment's rewards by the standard deviation of their running discounted sum, take their sign, or
    leave them. Scaling makes rare rewards very large."""
    curiosity_lr: float = 1e-4
    """Adam's learning rate for the curiosity networks. A high one lets the bonus die out early."""
    gamma: Share = 0.99
    """The discount factor of the environment's reward."""
    intrinsic_gamma: Share = 0.99
    """The discount factor of the bonus, the intrinsic reward."""
    lmbda: Share = 0.95
    """GAE's lambda."""
    extrinsic_weight: float = 2.0
    """The weight of the environment's advantage."""
    intrinsic_weight: float = 1.0
    """The weight of the bonus's advantage; 0 turns the bonus off."""
    normalize_advantage: bool = True
    """Standardise the combined advantage in each minibatch."""
    proportion: Share = 0.25
    """The probability that the curiosity term learns from a row."""
    clip_epsilon: Share = 0.2
    """PPO's clip range. The likelihood ratio is clipped this far from 1."""
    entropy_coeff: float = 0.001
    """The weight of the entropy bonus."""
    max_grad_norm: Ceiling = 0.5
    """Clips the gradient norm, for each of the actor, the value network and the curiosity networks."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {
            **{"frames": 491_520_000, "envs": 128, "batch_size": 4096, "warmup_frames": 819_200, "image_size": 84},
            **{"hidden": (256, 448), "shared_trunk": True, "lr": 1e-4, "anneal": False, "max_grad_norm": math.inf},
            **{"gamma": 0.999, "rewards": "sign", "normalize_advantage": False, "clip_epsilon": 0.1},
        },
        "minigrid": {"rewards": "raw", "lr": 1e-3, "anneal": False, "batch_size": 512, "hidden": (128, 128)},
    }
    may_be_zero: ClassVar[tuple[str, ...]] = (
        *("gamma", "intrinsic_gamma", "lmbda", "extrinsic_weight", "intrinsic_weight"),
        *("pretrain_epochs", "proportion", "entropy_coeff"),
    )


def convolutions(channels: int) -> nn.Sequential:
    """DQN's convolutions, from ``[rows, channels, height, width]`` to flat features."""
    network = nn.Sequential()
    for inputs, outputs, kernel, stride in [(channels, 32, 8, 4), (32, 64, 4, 2), (64, MAPS[0], 3, 1)]:
        network.extend([nn.Conv2d(inputs, outputs, kernel, stride), nn.LeakyReLU()])
    return orthogonal(network.append(nn.Flatten()))


def feature_size(spaces: Spaces) -> int:
    """The length of a vector observation, or of what :func:`convolutions` makes of an image."""
    if not spaces.pixels:
        return spaces.observation_size
    return MAPS[0] * ((spaces.observation_shape[-1] // 4 - 1) // 2 - 3) ** 2


def input_shape(spaces: Spaces) -> tuple[int, ...]:
    """What a curiosity network sees: the vector, or the newest frame."""
    return (1, *spaces.observation_shape[1:]) if spaces.pixels else (spaces.observation_size,)


class PixelFeatures(nn.Module):
    """The convolutions, for ``uint8`` frames with any batch shape."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolutions = convolutions(channels)

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.convolutions(pixels.reshape(-1, *pixels.shape[-3:]) / 255)
        return features.reshape(*pixels.shape[:-3], -1)


class Heads(nn.Module):
    """Each output of a network as a value of its own."""

    def forward(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split(1, -1)


def _head(config: CuriosityConfig, spaces: Spaces, outputs: int, gain: float) -> nn.Sequential:
    return orthogonal(
        mlp(feature_size(spaces), config.hidden, outputs, nn.ReLU if config.shared_trunk else nn.Tanh), gain
    )


def make_policy(config: CuriosityConfig, spaces: Spaces) -> nn.Module:
    size = spaces.observation_shape[0]
    features = PixelFeatures(size) if spaces.pixels else RunningMoments(size, clip=10)
    return on_policy_actor(nn.Sequential(features, _head(config, spaces, spaces.action_size, 0.01)), spaces)


def make_streams(config: CuriosityConfig, spaces: Spaces, features: nn.Module) -> rlloss.RewardStreams:
    # Both values start at zero: the differences between random ones would drown a small bonus.
    head = _head(config, spaces, 2, 0.0)
    network = nn.Sequential(features, head[-1] if config.shared_trunk else head, Heads())
    value = TensorDictModule(network, [spaces.observation_key], ["extrinsic_value", "intrinsic_value"])
    bonus = {"reward": "intrinsic_reward", "value": "intrinsic_value"}
    estimators = {
        "extrinsic": rlloss.GAE(value, gamma=config.gamma, lmbda=config.lmbda, keys={"value": "extrinsic_value"}),
        "intrinsic": rlloss.GAE(value, gamma=config.intrinsic_gamma, lmbda=config.lmbda, episodic=False, keys=bonus),
    }
    weights = {"extrinsic": config.extrinsic_weight, "intrinsic": config.intrinsic_weight}
    return rlloss.RewardStreams(estimators, weights=weights)


def train_with(recipe: str, config: CuriosityConfig, make_curiosity: Callable[[Any, Spaces], Any]) -> dict[str, Any]:
    with Run(recipe, config) as run:
        form = dataclasses.replace(PIXELS, size=config.image_size)
        env = run.make_env(config.envs, pixels=form if config.pixels else None, images=form)
        actor: Any = make_policy(config, run.spaces).to(run.device)
        # For vectors the actor and the value network share a normaliser. For pixels each has its own convolutions.
        features: Any = PixelFeatures(PIXELS.frames) if run.spaces.pixels else actor.network[0]
        if config.shared_trunk:
            features = nn.Sequential(actor.network[0], actor.network[1][:-1])
        streams = make_streams(config, run.spaces, features).to(run.device)
        curiosity = make_curiosity(config, run.spaces).to(run.device)
        intrinsic = rlloss.IntrinsicReward(curiosity, gamma=config.intrinsic_gamma)
        returns = RunningMoments(1).to(run.device)
        loss = rlloss.CuriosityPPOLoss(
            actor,
            streams,
            curiosity,
            clip_epsilon=config.clip_epsilon,
            normalize_advantage=config.normalize_advantage,
            entropy_coeff=config.entropy_coeff,
        )
        groups = {name: loss[name].trained_parameters() for name in ("objective", "critic", "curiosity")}
        groups["critic"] = [p for p in groups["critic"] if p not in set(groups["objective"])]
        optimizer = run.adam({name: groups[name] for name in ("objective", "critic")}, config.lr, eps=1e-5)
        # Its own optimiser, so that training it alone cannot move the policy by momentum.
        curiosity_optimizer = run.adam({"curiosity": groups["curiosity"]}, config.curiosity_lr)
        run.track(
            loss=loss,
            intrinsic=intrinsic,
            returns=returns,
            optimizer=optimizer,
            curiosity_optimizer=curiosity_optimizer,
        )
        update = run.update(loss, [optimizer, curiosity_optimizer], max_grad_norm=config.max_grad_norm)
        pretrain = run.update(curiosity, curiosity_optimizer, prefix="pretraining/")

        for rollout in run.collect(env, actor, config.steps, random_frames=config.warmup_frames):
            if run.frames - rollout.numel() * run.processes.count < config.warmup_frames:
                curiosity.update_normalizer(rollout)
                for batch in minibatches(rollout.select(*curiosity.in_keys), config.batch_size, config.pretrain_epochs):
                    pretrain(batch)
            else:
                if config.rewards == "scaled":
                    scale_rewards(rollout, returns, config.gamma)
                elif config.rewards == "sign":
                    rollout["next", "reward"] = rollout["next", "reward"].sign()
                streams(intrinsic(rollout))
                if config.anneal:
                    run.anneal(optimizer, config.lr)
                for batches in in_groups(minibatches(rollout.select(*loss.in_keys), config.batch_size, config.epochs)):
                    update.many(batches)
                if run.logging:
                    run.record(loss.diagnostics(rollout))
                    run.record({"intrinsic_reward": rollout["next", "intrinsic_reward"].mean()})
            if not run.spaces.pixels:
                # Only now: the ratios above compare with the policy that collected, normaliser included.
                actor.network[0].update(rollout["observation"])
        return run.finish(actor)
