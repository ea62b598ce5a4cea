"""Networks, distributions and running state."""

from rlloss.modules.actors import CategoricalActor, DeterministicActor, GaussianActor, TanhGaussianActor
from rlloss.modules.distributions import Gaussian, TanhGaussian
from rlloss.modules.dreamer_networks import DreamerActor, DreamerMLP, SymlogHead, TwoHotHead
from rlloss.modules.dynamics import Dynamics, GaussianDynamics, Prediction
from rlloss.modules.ensembles import EnsembleMLP
from rlloss.modules.moments import RunningMoments
from rlloss.modules.percentiles import PercentileNormalizer
from rlloss.modules.reproduction import reproduce
from rlloss.modules.rssm import RSSM
from rlloss.modules.transition_filter import TransitionFilter

__all__ = [
    "RSSM",
    "CategoricalActor",
    "DeterministicActor",
    "DreamerActor",
    "DreamerMLP",
    "Dynamics",
    "EnsembleMLP",
    "Gaussian",
    "GaussianActor",
    "GaussianDynamics",
    "PercentileNormalizer",
    "Prediction",
    "RunningMoments",
    "SymlogHead",
    "TanhGaussian",
    "TanhGaussianActor",
    "TransitionFilter",
    "TwoHotHead",
    "reproduce",
]
