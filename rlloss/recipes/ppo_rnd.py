"""PPO with curiosity from random network distillation."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

import rlloss
from rlloss.modules import RunningMoments
from rlloss.recipes.parts.curiosity import PIXELS, CuriosityConfig, convolutions, feature_size, input_shape, train_with
from rlloss.recipes.parts.curiosity import make_policy as make_policy
from rlloss.training import Spaces, Width, Widths, mlp, orthogonal

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(CuriosityConfig):
    features: Width = 64
    """The outputs of the random network."""
    predictor_hidden: Widths = ()
    """The widths of the predictor's hidden layers; by default --hidden."""

    presets: ClassVar = {
        **CuriosityConfig.presets,
        "paper": {**CuriosityConfig.presets["paper"], "features": 512, "predictor_hidden": (512, 512)},
    }


def make_curiosity(config: Config, spaces: Spaces) -> rlloss.RNDLoss:
    size, hidden = feature_size(spaces), config.predictor_hidden or config.hidden
    predictor = orthogonal(mlp(size, hidden, config.features))
    if spaces.pixels:
        predictor = nn.Sequential(convolutions(1), predictor)
        target = orthogonal(nn.Sequential(convolutions(1), nn.Linear(size, config.features)))
    else:
        target = orthogonal(mlp(size, hidden, config.features))
    return rlloss.RNDLoss(
        predictor,
        target,
        proportion=config.proportion,
        normalizer=RunningMoments(input_shape(spaces), clip=5.0),
        frames=PIXELS.frames if spaces.pixels else 1,
        keys={"observation": spaces.observation_key},
    )


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    return train_with("ppo-rnd", config, make_curiosity)
