"""What lets ``sac`` and ``td3`` learn from rendered images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import ValueOperator

import rlloss
from rlloss.modules import EnsembleMLP, RandomShift, RunningMoments
from rlloss.training import (
    TRANSITION,
    Count,
    ImageFeatures,
    OffPolicyConfig,
    PictureBuffer,
    Pixels,
    Run,
    RunError,
    Spaces,
    Width,
    draw_stacks,
    in_groups,
    make_buffer,
    make_critics,
    scale_rewards,
)

__all__ = ["SMALL_PIXELS", "Observing", "PixelConfig"]

PICTURES = ["pixels", "action", "is_init", ("next", "pixels"), ("next", "reward"), ("next", "terminated")]
#: The preset for short tasks with a simple image.
SMALL_PIXELS = {
    "pixels": True,
    "image_size": 32,
    "gray": True,
    "shift": 1,
    "action_repeat": 2,
    "frames": 6000,
    "envs": 4,
    "steps": 10,
    "warmup_frames": 400,
    "hidden": (128, 128),
    "batch_size": 64,
    "gamma": 0.95,
    "tau": 0.03,
}


@dataclass(kw_only=True)
class PixelConfig(OffPolicyConfig):
    pixels: bool = False
    """Observe the rendered image, through an encoder that the critics train on randomly shifted frames."""
    image_size: Count = 64
    """The side of an image, for --pixels."""
    stacked_frames: Count = 3
    """How many of the latest images make an observation."""
    gray: bool = False
    """Observe images in grey."""
    features: Width = 50
    """The length of the encoder's output."""
    shift: Count = 4
    """The most pixels by which an image is shifted in training."""

    may_be_zero = (*OffPolicyConfig.may_be_zero, "shift")

    def check(self) -> None:
        super().check()
        if self.pixels and self.shift >= self.image_size:
            raise RunError("--shift must be below --image-size.")

    @property
    def form(self) -> Pixels | None:
        """What ``Run.make_env`` takes as ``pixels``."""
        return Pixels(self.image_size, self.stacked_frames, self.gray) if self.pixels else None


class Encoder(ImageFeatures):
    """As in DrQ, one linear layer follows the convolutions, and then layer normalisation and tanh.

    Each observation is standardised first. On a bright, even background the features would all be nearly the same.
    """

    def __init__(self, shape: Sequence[int], size: int) -> None:
        super().__init__(shape, size)
        self.layers[-1] = nn.Sequential(nn.LayerNorm(size), nn.Tanh())

    def forward(self, pixels: Tensor, vector: Tensor | None = None) -> Tensor:
        x = nn.functional.layer_norm(pixels.reshape(-1, *pixels.shape[-3:]).float(), pixels.shape[-3:], eps=1.0)
        # Convolutions are faster with the channels last in memory.
        return self.layers(x.movedim(1, -1).contiguous().movedim(-1, 1)).reshape(*pixels.shape[:-3], -1)


class InReturnUnits(nn.Module):
    """``network``'s outputs times the standard deviation of the discounted return, where that is above 1.

    Critics that must grow to values in the hundreds pull all of the encoder's features towards the state's value, and
    then are slow to learn what an action changes.
    """

    def __init__(self, network: nn.Module, returns: RunningMoments) -> None:
        super().__init__()
        self.network, self.returns = network, returns

    def forward(self, *inputs: Tensor) -> Tensor:
        values = self.network(*inputs)
        return values * self.returns.std.clamp_min(1).to(values.dtype)


class Observing:
    """All that differs between learning from vectors and from images.

    Attributes:
        encoder: The encoder of images, or ``None``.
        key: The entry that the actor and the critics read.
        size: Its length.
    """

    def __init__(self, config: PixelConfig, spaces: Spaces) -> None:
        self.config, self.encoder = config, None
        self.key, self.size = (
            ("features", config.features) if config.pixels else ("observation", spaces.observation_size)
        )
        if config.pixels:
            self.encoder = TensorDictModule(Encoder(spaces.observation_shape, self.size), ["pixels"], [self.key])
        self._returns = RunningMoments()

    def policy(self, actor: nn.Module) -> nn.Module:
        return actor if self.encoder is None else TensorDictSequential(self.encoder, actor)

    def critics(self, run: Run) -> nn.Module:
        if self.encoder is None:
            return make_critics(run, self.config)
        inputs, config = self.size + run.spaces.action_size, self.config
        network = EnsembleMLP(inputs, members=config.critics, hidden=config.hidden)
        return ValueOperator(InReturnUnits(network, self._returns), [self.key, "action"]).to(run.device)

    def loss(self, loss: rlloss.Compose) -> rlloss.Compose:
        if self.encoder is None:
            return loss
        shift = RandomShift(self.config.shift) if self.config.shift else None
        return rlloss.Encoded(loss, self.encoder, ["qvalue"], shift)

    def trained_with(self, critics: nn.Module) -> list[nn.Parameter]:
        return [*critics.parameters(), *(() if self.encoder is None else self.encoder.parameters())]

    def buffer(self, run: Run) -> Any:
        """For images it holds bytes, and each observation once."""
        if self.encoder is None:
            return make_buffer(run, self.config)
        return PictureBuffer(storage=run.storage(self.config.buffer_size, ndim=2), batch_size=self.config.batch_size)

    def store(self, buffer: Any, rollout: TensorDictBase) -> None:
        if self.encoder is None:
            buffer.extend(rollout.select(*TRANSITION).reshape(-1))
        else:
            buffer.extend(rollout.select(*PICTURES))
            scale_rewards(rollout.copy(), self._returns, self.config.gamma)  # Only for its statistics.

    def batches(self, buffer: Any, count: int) -> Iterator[Any]:
        """``count`` batches, several at a time, as ``update.many`` takes them."""
        if self.encoder is None:
            return draw_stacks(buffer, count)
        return in_groups(buffer.sample().exclude("index", "is_init") for _ in range(count))
