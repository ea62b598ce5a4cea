"""Reinforcement-learning losses for TorchRL, made of small terms that add up."""

from rlloss import data, functional, modules, optim
from rlloss.algorithms.curiosity_ppo import CuriosityPPOLoss
from rlloss.algorithms.dreamer import DreamerV3Loss
from rlloss.algorithms.offline_sac import OfflineSACLoss
from rlloss.algorithms.ppo import PPOLoss
from rlloss.algorithms.sac import SACLoss
from rlloss.algorithms.svg import SVGLoss
from rlloss.algorithms.td3 import TD3Loss
from rlloss.data.imagination import Imagination
from rlloss.data.intrinsic import IntrinsicReward
from rlloss.data.world_model import WorldModel
from rlloss.estimators.base import Estimator
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.estimators.state_values import GAE, LambdaReturn, OneStepBootstrap
from rlloss.estimators.validation import validate
from rlloss.losses.actors import ClippedSurrogateLoss, QPolicyLoss
from rlloss.losses.base import Loss
from rlloss.losses.behavior import BehaviorCloningLoss, BehaviorKLLoss
from rlloss.losses.compose import Compose
from rlloss.losses.context import Context
from rlloss.losses.critics import QValueLoss, ValueLoss
from rlloss.losses.curiosity import RNDLoss, VAELoss
from rlloss.losses.dynamics import ModelLikelihoodLoss, TransitionFilterLoss
from rlloss.losses.entropy import EntropyLoss, TemperatureLoss
from rlloss.losses.harmonized import Harmonized
from rlloss.losses.imagined import ImaginedPolicyLoss, ImaginedValueLoss, ReplayValueLoss
from rlloss.losses.off_policy import AdaptiveKLLoss, FittedValueLoss, ImportanceRatio
from rlloss.losses.reduction import Masked, total
from rlloss.losses.streams import RewardStreams
from rlloss.losses.trust_region import TrustRegionLoss
from rlloss.losses.value_gradients import OneStepSVGLoss, TrajectorySVGLoss
from rlloss.losses.world_model import ContinuationLoss, LatentKLLoss, ReconstructionLoss, RewardLoss
from rlloss.modules.ensembles import Ensemble
from rlloss.modules.freezing import frozen
from rlloss.modules.targets import Target
from rlloss.modules.temperature import Temperature

__version__ = "0.1.0"

__all__ = [
    "GAE",
    "AdaptiveKLLoss",
    "BehaviorCloningLoss",
    "BehaviorKLLoss",
    "ClippedDoubleQ",
    "ClippedSurrogateLoss",
    "Compose",
    "Context",
    "ContinuationLoss",
    "CuriosityPPOLoss",
    "DreamerV3Loss",
    "Ensemble",
    "EntropyLoss",
    "Estimator",
    "FittedValueLoss",
    "Harmonized",
    "Imagination",
    "ImaginedPolicyLoss",
    "ImaginedValueLoss",
    "ImportanceRatio",
    "IntrinsicReward",
    "LambdaReturn",
    "LatentKLLoss",
    "Loss",
    "Masked",
    "ModelLikelihoodLoss",
    "OfflineSACLoss",
    "OneStepBootstrap",
    "OneStepSVGLoss",
    "PPOLoss",
    "QPolicyLoss",
    "QValueLoss",
    "RNDLoss",
    "ReconstructionLoss",
    "ReplayValueLoss",
    "RewardLoss",
    "RewardStreams",
    "SACLoss",
    "SVGLoss",
    "TD3Loss",
    "Target",
    "Temperature",
    "TemperatureLoss",
    "TrajectorySVGLoss",
    "TransitionFilterLoss",
    "TrustRegionLoss",
    "VAELoss",
    "ValueLoss",
    "WorldModel",
    "data",
    "frozen",
    "functional",
    "modules",
    "optim",
    "total",
    "validate",
]
