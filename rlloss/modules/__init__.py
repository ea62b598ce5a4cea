"""Networks, distributions and running state."""

from rlloss.modules.actors import CategoricalActor, DeterministicActor, GaussianActor, TanhGaussianActor
from rlloss.modules.distributions import Gaussian, TanhGaussian
from rlloss.modules.ensembles import EnsembleMLP
from rlloss.modules.moments import RunningMoments

__all__ = [
    "CategoricalActor",
    "DeterministicActor",
    "EnsembleMLP",
    "Gaussian",
    "GaussianActor",
    "RunningMoments",
    "TanhGaussian",
    "TanhGaussianActor",
]
