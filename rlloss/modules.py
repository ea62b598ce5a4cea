"""Networks, distributions and running state."""

from rlloss.algorithms.dreamer.networks import DreamerActor, DreamerMLP, SymlogHead, TwoHotHead
from rlloss.algorithms.dreamer.percentiles import PercentileNormalizer
from rlloss.algorithms.dreamer.rssm import RSSM
from rlloss.algorithms.svg.reproduction import reproduce
from rlloss.algorithms.tdmpc2.networks import PolicyPrior
from rlloss.algorithms.tdmpc2.planner import PlanningPolicy
from rlloss.dynamics.models import Dynamics, GaussianDynamics, Prediction
from rlloss.dynamics.transition_filter import TransitionFilter
from rlloss.dynamics.windows import Window
from rlloss.networks.actors import (
    CategoricalActor,
    DeterministicActor,
    GaussianActor,
    MultiCategoricalActor,
    TanhGaussianActor,
)
from rlloss.networks.augmentation import RandomShift
from rlloss.networks.backbones import FeatureTransformer, ResidualMLP, TemporalConvolution
from rlloss.networks.distributions import Gaussian, TanhGaussian
from rlloss.networks.ensembles import EnsembleMLP
from rlloss.networks.eval_mode import InEvalMode, InSourceMode
from rlloss.networks.moments import RunningMoments
from rlloss.networks.multiplier import Multiplier

__all__ = [
    "RSSM",
    "CategoricalActor",
    "DeterministicActor",
    "DreamerActor",
    "DreamerMLP",
    "Dynamics",
    "EnsembleMLP",
    "FeatureTransformer",
    "Gaussian",
    "GaussianActor",
    "GaussianDynamics",
    "InEvalMode",
    "InSourceMode",
    "MultiCategoricalActor",
    "Multiplier",
    "PercentileNormalizer",
    "PlanningPolicy",
    "PolicyPrior",
    "Prediction",
    "RandomShift",
    "ResidualMLP",
    "RunningMoments",
    "SymlogHead",
    "TanhGaussian",
    "TanhGaussianActor",
    "TemporalConvolution",
    "TransitionFilter",
    "TwoHotHead",
    "Window",
    "reproduce",
]
