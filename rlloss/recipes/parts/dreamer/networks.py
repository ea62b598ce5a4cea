"""The networks of the recipe ``dreamer-v3``."""

from functools import partial

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import DreamerV3ImageDecoder, DreamerV3ImageEncoder

import rlloss
from rlloss.modules import RSSM, DreamerActor, DreamerMLP, RunningMoments, TwoHotHead
from rlloss.recipes.parts.dreamer.config import Config
from rlloss.training.config import RunError
from rlloss.training.envs.gym_batch import Spaces


class _Add(nn.Module):
    def __init__(self, offset: float) -> None:
        super().__init__()
        self.offset = offset

    def forward(self, x: Tensor) -> Tensor:
        return x + self.offset


def _convolutions(config: Config, shape: tuple[int, ...], latent: int) -> tuple[nn.Module, int, nn.Module]:
    """The image encoder, the size of its output, and the decoder."""
    if config.image_size % 16:
        raise RunError(f"Convolutions need an --image-size that is a multiple of 16, not {config.image_size}.")
    count = max(1, (config.image_size // config.smallest_map).bit_length() - 1)
    mults = (1, 2, 4, 8) if config.version == "2023" else (2, 3, 4, 4)
    stages = {"depth": config.channels or 16, "mults": mults[:count]}
    encoder = DreamerV3ImageEncoder(shape[0], **stages)
    decoder = DreamerV3ImageDecoder(latent, shape, num_blocks=1, **stages)
    with torch.no_grad():
        # A large initial output teaches the model to ignore its state, and draw the mean image.
        decoder.layers[-1].weight.mul_(0.01)
        if config.standardize:
            # The still background is exactly zero, where RMSNorm multiplies the gradient by a hundred.
            encoder.layers[0].bias.normal_(std=0.1)
    return encoder, encoder.output_features(shape), decoder


def make_networks(config: Config, spaces: Spaces) -> tuple[rlloss.WorldModel, DreamerActor, TwoHotHead]:
    """The world model, the actor and the critic."""
    version, key = config.version, spaces.observation_key
    mlp = partial(DreamerMLP, width=config.width, depth=config.depth, version=version)
    latent = config.belief_size + config.groups * config.classes
    encoder: nn.Module
    decoder: nn.Module
    if spaces.pixels and (config.channels or not config.pixels):
        encoder, embedding, decoder = _convolutions(config, spaces.observation_shape, latent)
    elif spaces.pixels:
        encoder, embedding = nn.Sequential(nn.Flatten(-3), _Add(-0.5), mlp(spaces.observation_size, None)), config.width
        painter = mlp(latent, spaces.observation_size, output_scale=0.01)
        decoder = nn.Sequential(painter, _Add(0.5), nn.Unflatten(-1, spaces.observation_shape))
    else:
        encoder, embedding = mlp(spaces.observation_size, None), config.width
        decoder = mlp(latent, spaces.observation_size)

    def two_hot(out_key: str, depth: int) -> TwoHotHead:
        network = mlp(latent, config.bins, depth=depth, output_scale=0.0)
        return TwoHotHead(network, bins=config.bins, limit=config.limit, version=version, out_key=out_key)

    sizes = {name: getattr(config, name) for name in ("belief_size", "width", "groups", "classes")}
    model = rlloss.WorldModel(
        TensorDictModule(encoder, [key], ["embedding"]),
        RSSM(spaces.action_spec, embedding, version=version, **sizes),
        TensorDictModule(decoder, ["latent"], [key]),
        two_hot("reward", config.head_depth),
        TensorDictModule(mlp(latent, 1, depth=config.head_depth), ["latent"], ["continuation"]),
        normalizers={key: RunningMoments(spaces.observation_shape)} if config.standardize else None,
        max_starts=config.max_starts or 2 + config.length // 9,
        keys={"belief": "belief", "fresh_belief": "fresh_belief"} if config.carry else None,
    )
    outputs = spaces.action_size * (1 if spaces.discrete else 2)
    actor = DreamerActor(mlp(latent, outputs, output_scale=0.01), spaces.action_spec)
    return model, actor, two_hot("state_value", config.depth)
