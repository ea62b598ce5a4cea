"""What surrounds a training loop: settings, environments, checkpoints, metrics and evaluation."""

from rlloss._extras import MissingExtraError
from rlloss.training.buffers import PictureBuffer
from rlloss.training.callbacks import Callback
from rlloss.training.comparison import group_runs, plot_groups, score_table
from rlloss.training.config import RunConfig, RunError, WarmupConfig, WarmupFrames
from rlloss.training.envs.factory import EnvSettings
from rlloss.training.envs.gym_batch import GymBatch, Pixels, Spaces
from rlloss.training.envs.units import ActionUnits
from rlloss.training.evaluation import evaluate
from rlloss.training.functions import FunctionSetting, load_function
from rlloss.training.limits import Capacity, Ceiling, Copies, Count, Limits, Rows, Share, Width, Widths, training_bytes
from rlloss.training.n_steps import NStepRows
from rlloss.training.networks import ImageFeatures, mlp, on_images, on_policy_actor, orthogonal, orthogonal_mlp
from rlloss.training.off_policy import (
    TRANSITION,
    OffPolicyConfig,
    default_entropy,
    draw_batches,
    draw_stacks,
    due_updates,
    make_buffer,
    make_critics,
)
from rlloss.training.on_policy import make_policy, make_value, minibatches, scale_rewards
from rlloss.training.run import Run
from rlloss.training.updating import in_groups
from rlloss.training.workers import collect_in_workers

__all__ = [
    "TRANSITION",
    "ActionUnits",
    "Callback",
    "Capacity",
    "Ceiling",
    "Copies",
    "Count",
    "EnvSettings",
    "FunctionSetting",
    "GymBatch",
    "ImageFeatures",
    "Limits",
    "MissingExtraError",
    "NStepRows",
    "OffPolicyConfig",
    "PictureBuffer",
    "Pixels",
    "Rows",
    "Run",
    "RunConfig",
    "RunError",
    "Share",
    "Spaces",
    "WarmupConfig",
    "WarmupFrames",
    "Width",
    "Widths",
    "collect_in_workers",
    "default_entropy",
    "draw_batches",
    "draw_stacks",
    "due_updates",
    "evaluate",
    "group_runs",
    "in_groups",
    "load_function",
    "make_buffer",
    "make_critics",
    "make_policy",
    "make_value",
    "minibatches",
    "mlp",
    "on_images",
    "on_policy_actor",
    "orthogonal",
    "orthogonal_mlp",
    "plot_groups",
    "scale_rewards",
    "score_table",
    "training_bytes",
]
