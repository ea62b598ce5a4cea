"""The settings and networks of dreamer-v3."""

from rlloss.recipes.parts.dreamer.config import Config
from rlloss.recipes.parts.dreamer.networks import make_networks

__all__ = ["Config", "make_networks"]
