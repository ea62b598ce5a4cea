"""Reinforcement-learning losses for TorchRL, made of small terms that add up."""

from rlloss import functional, modules
from rlloss.algorithms.ppo import PPOLoss
from rlloss.algorithms.sac import SACLoss
from rlloss.algorithms.td3 import TD3Loss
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
from rlloss.losses.entropy import EntropyLoss, TemperatureLoss
from rlloss.losses.reduction import Masked, total
from rlloss.modules.ensembles import Ensemble
from rlloss.modules.freezing import frozen
from rlloss.modules.targets import Target
from rlloss.modules.temperature import Temperature

__version__ = "0.1.0"

__all__ = [
    "GAE",
    "BehaviorCloningLoss",
    "BehaviorKLLoss",
    "ClippedDoubleQ",
    "ClippedSurrogateLoss",
    "Compose",
    "Context",
    "Ensemble",
    "EntropyLoss",
    "Estimator",
    "LambdaReturn",
    "Loss",
    "Masked",
    "OneStepBootstrap",
    "PPOLoss",
    "QPolicyLoss",
    "QValueLoss",
    "SACLoss",
    "TD3Loss",
    "Target",
    "Temperature",
    "TemperatureLoss",
    "ValueLoss",
    "frozen",
    "functional",
    "modules",
    "total",
    "validate",
]
