"""What makes batches: model rollouts, mixed buffers, reward transforms and log readers."""

from rlloss.dynamics.disturbance import TransitionDisturbance
from rlloss.dynamics.mixing import MixedReplayBuffer
from rlloss.dynamics.penalties import ModelUncertainty, UncertaintyPenalty
from rlloss.dynamics.rollouts import ModelRollout, open_loop
from rlloss.dynamics.selectors import EliteSelector, FilterSelector
from rlloss.logs.errors import LogError
from rlloss.logs.loading import load_log

__all__ = [
    "EliteSelector",
    "FilterSelector",
    "LogError",
    "MixedReplayBuffer",
    "ModelRollout",
    "ModelUncertainty",
    "TransitionDisturbance",
    "UncertaintyPenalty",
    "load_log",
    "open_loop",
]
