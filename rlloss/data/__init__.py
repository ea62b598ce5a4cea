"""What makes batches: model rollouts, mixed buffers, reward transforms and log readers."""

from rlloss.data.disturbance import TransitionDisturbance
from rlloss.data.log_formats import LogError
from rlloss.data.logs import load_log
from rlloss.data.mixing import MixedReplayBuffer
from rlloss.data.penalties import ModelUncertainty, UncertaintyPenalty
from rlloss.data.rollouts import ModelRollout
from rlloss.data.selectors import EliteSelector, FilterSelector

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
]
