"""Reinforcement-learning losses for TorchRL, made of small terms that add up."""

from typing import TYPE_CHECKING

from rlloss._lazy import on_first_use

__version__ = "0.2.0"

if TYPE_CHECKING:
    from rlloss._api import *  # noqa: F403
else:
    __getattr__, __dir__ = on_first_use(__name__, "rlloss._api")
