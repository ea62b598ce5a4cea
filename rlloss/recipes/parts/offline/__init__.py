"""What offline-sac and iql share."""

from rlloss.logs.columns import element_names
from rlloss.recipes.parts.offline.config import Config
from rlloss.recipes.parts.offline.data import Data, check_same_log, identify, read_data, split
from rlloss.recipes.parts.offline.log_config import LogConfig
from rlloss.recipes.parts.offline.networks import (
    ACTIVATIONS,
    as_policy,
    backbone,
    make_actor,
    make_critic_network,
    make_network,
    make_policy,
    window_of,
)
from rlloss.recipes.parts.offline.scores import draw_model, estimate_return, first_rows, numbered, roll_out
from rlloss.recipes.parts.offline.stages import Fit, Schedule, draw

__all__ = [
    "ACTIVATIONS",
    "Config",
    "Data",
    "Fit",
    "LogConfig",
    "Schedule",
    "as_policy",
    "backbone",
    "check_same_log",
    "draw",
    "draw_model",
    "element_names",
    "estimate_return",
    "first_rows",
    "identify",
    "make_actor",
    "make_critic_network",
    "make_network",
    "make_policy",
    "numbered",
    "read_data",
    "roll_out",
    "split",
    "window_of",
]
