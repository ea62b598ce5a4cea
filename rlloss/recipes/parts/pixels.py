"""What lets ``sac`` and ``td3`` learn from rendered pictures."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import ValueOperator

import rlloss
from rlloss.modules import EnsembleMLP, RandomShift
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
    draw_batches,
    make_buffer,
    make_critics,
)

__all__ = ["Observing", "PixelConfig"]

PICTURES = ["pixels", "action", "is_init", ("next", "pixels"), ("next", "reward"), ("next", "terminated")]


@dataclass(kw_only=True)
class PixelConfig(OffPolicyConfig):
    pixels: bool = False
    """Observe the rendered picture, through an encoder that the critics train on randomly shifted frames."""
    image_size: Count = 64
    """The side of a picture, for --pixels."""
    stacked_frames: Count = 3
    """How many of the latest pictures make an observation."""
    gray: bool = False
    """Observe pictures in grey."""
    features: Width = 50
    """The length of the encoder's output."""
    shift: Count = 4
    """The most pixels by which a picture is shifted in training."""

    may_be_zero = (*OffPolicyConfig.may_be_zero, "shift")

    def check(self) -> None:
        super().check()
        if self.pixels and self.shift >= self.image_size:
            raise RunError("--shift must be below --image-size.")

    @property
    def form(self) -> Pixels | None:
        """What ``Run.make_env`` takes as ``pixels``."""
        return Pixels(self.image_size, self.stacked_frames, self.gray) if self.pixels else None


class Standardized(ImageFeatures):
    """Standardises each observation first. On a bright, even background the features would all be nearly the same."""

    def forward(self, pixels: Tensor, vector: Tensor | None = None) -> Tensor:
        return super().forward(255 * nn.functional.layer_norm(pixels.float(), pixels.shape[-3:], eps=1.0), vector)


class Observing:
    """All that differs between learning from vectors and from pictures.

    Attributes:
        encoder: The encoder of pictures, or ``None``.
        key: The entry that the actor and the critics read.
        size: Its length.
    """

    def __init__(self, config: PixelConfig, spaces: Spaces) -> None:
        self.config, self.encoder = config, None
        self.key, self.size = (
            ("features", config.features) if config.pixels else ("observation", spaces.observation_size)
        )
        if config.pixels:
            images = Standardized(spaces.observation_shape, 256)
            network = nn.Sequential(images, nn.Linear(images.size, self.size), nn.LayerNorm(self.size), nn.Tanh())
            self.encoder = TensorDictModule(network, ["pixels"], [self.key])

    def policy(self, actor: nn.Module) -> nn.Module:
        return actor if self.encoder is None else TensorDictSequential(self.encoder, actor)

    def critics(self, run: Run) -> nn.Module:
        if self.encoder is None:
            return make_critics(run, self.config)
        inputs, config = self.size + run.spaces.action_size, self.config
        network = EnsembleMLP(inputs, members=config.critics, hidden=config.hidden)
        return ValueOperator(network, [self.key, "action"]).to(run.device)

    def loss(self, loss: rlloss.Compose) -> rlloss.Compose:
        if self.encoder is None:
            return loss
        shift = RandomShift(self.config.shift) if self.config.shift else None
        return rlloss.Encoded(loss, self.encoder, ["qvalue"], shift)

    def trained_with(self, critics: nn.Module) -> list[nn.Parameter]:
        return [*critics.parameters(), *(() if self.encoder is None else self.encoder.parameters())]

    def buffer(self, run: Run) -> Any:
        """For pictures it holds bytes, and each observation once."""
        if self.encoder is None:
            return make_buffer(run, self.config)
        return PictureBuffer(storage=run.storage(self.config.buffer_size, ndim=2), batch_size=self.config.batch_size)

    def store(self, buffer: Any, rollout: TensorDictBase) -> None:
        buffer.extend(rollout.select(*TRANSITION).reshape(-1) if self.encoder is None else rollout.select(*PICTURES))

    def batches(self, buffer: Any, count: int) -> Iterator[TensorDictBase]:
        if self.encoder is None:
            return draw_batches(buffer, count)
        return (buffer.sample().exclude("index", "is_init") for _ in range(count))
