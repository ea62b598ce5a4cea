"""The names of the package itself, which it loads on first use."""

import rlloss.data as data
import rlloss.extending as extending
import rlloss.functional as functional
import rlloss.language as language
import rlloss.modules as modules
import rlloss.optim as optim
from rlloss.algorithms.cql import CQLLoss
from rlloss.algorithms.crossq import CrossQLoss
from rlloss.algorithms.curiosity.intrinsic_reward import IntrinsicReward
from rlloss.algorithms.curiosity.loss import CuriosityPPOLoss
from rlloss.algorithms.curiosity.rnd import RNDLoss
from rlloss.algorithms.curiosity.vae import VAELoss
from rlloss.algorithms.discrete_sac import DiscreteSACLoss
from rlloss.algorithms.dqn import DQNLoss
from rlloss.algorithms.dreamer.imagination import Imagination
from rlloss.algorithms.dreamer.imagined_terms import (
    ImaginedPolicyLoss,
    ImaginedQValueLoss,
    ImaginedValueLoss,
    ReplayValueLoss,
)
from rlloss.algorithms.dreamer.loss import DreamerV3Loss
from rlloss.algorithms.dreamer.model_terms import ContinuationLoss, LatentKLLoss, ReconstructionLoss, RewardLoss
from rlloss.algorithms.dreamer.world_model import WorldModel
from rlloss.algorithms.fql import FQLLoss
from rlloss.algorithms.impala import ImpalaLoss
from rlloss.algorithms.iql import IQLLoss
from rlloss.algorithms.mpo import MPOLoss
from rlloss.algorithms.offline_sac import OfflineSACLoss
from rlloss.algorithms.ppo import PPOLoss
from rlloss.algorithms.pqn import PQNLoss
from rlloss.algorithms.qmix import QMixLoss
from rlloss.algorithms.sac import SACLoss
from rlloss.algorithms.svg.loss import SVGLoss
from rlloss.algorithms.svg.policy_terms import OneStepSVGLoss, TrajectorySVGLoss
from rlloss.algorithms.td3 import TD3Loss
from rlloss.algorithms.td3_bc import TD3BCLoss
from rlloss.algorithms.tdmpc2.loss import TDMPC2Loss
from rlloss.algorithms.tqc import TQCLoss
from rlloss.algorithms.trust_region.surrogate import TrustRegionLoss
from rlloss.algorithms.xqc import XQCLoss
from rlloss.batch.context import Context
from rlloss.batch.episodes import EpisodeKeys
from rlloss.compiler.recorder import TraceError
from rlloss.core.compose import Compose
from rlloss.core.estimator import Estimator
from rlloss.core.gradient_report import GradientReport, gradient_report
from rlloss.core.loss import Loss
from rlloss.core.reduction import Masked, total
from rlloss.core.update import Update
from rlloss.core.validation import validate
from rlloss.dynamics.losses import ModelLikelihoodLoss, TransitionFilterLoss
from rlloss.estimators.discrete import CategoricalDoubleQ, DoubleQ, ExpectedQ, QuantileDoubleQ
from rlloss.estimators.double_q import ClippedDoubleQ
from rlloss.estimators.projected import ProjectedQ
from rlloss.estimators.quantiles import TruncatedQuantiles
from rlloss.estimators.state_values import GAE, LambdaReturn, OneStepBootstrap
from rlloss.estimators.traces import Retrace, VTrace
from rlloss.networks.categorical_critic import CategoricalCritic
from rlloss.networks.ensembles import Ensemble
from rlloss.networks.targets import Target
from rlloss.networks.temperature import Temperature
from rlloss.plumbing.faults import BatchError, check_faults
from rlloss.plumbing.freezing import frozen
from rlloss.terms.actors import ClippedSurrogateLoss, QPolicyLoss
from rlloss.terms.behavior import AdaptiveKLLoss, BehaviorCloningLoss, BehaviorKLLoss
from rlloss.terms.constrained import Constrained
from rlloss.terms.critics import QValueLoss, ValueLoss
from rlloss.terms.discrete import DiscreteQPolicyLoss, DiscreteTemperatureLoss
from rlloss.terms.distributional import CategoricalValueLoss, HLGaussLoss, QuantileLoss
from rlloss.terms.encoded import Encoded
from rlloss.terms.entropy import EntropyLoss, TemperatureLoss
from rlloss.terms.fitted_values import FittedValueLoss
from rlloss.terms.harmonized import Harmonized
from rlloss.terms.importance import ImportanceRatio
from rlloss.terms.joint_batch import JointCategoricalLoss, JointQValueLoss
from rlloss.terms.offline import AdvantageWeightedLoss, CloningQPolicyLoss, ConservativeLoss, ExpectileValueLoss
from rlloss.terms.policy_gradient import PolicyGradientLoss
from rlloss.terms.streams import RewardStreams

__all__ = [
    "GAE",
    "AdaptiveKLLoss",
    "AdvantageWeightedLoss",
    "BatchError",
    "BehaviorCloningLoss",
    "BehaviorKLLoss",
    "CQLLoss",
    "CategoricalCritic",
    "CategoricalDoubleQ",
    "CategoricalValueLoss",
    "ClippedDoubleQ",
    "ClippedSurrogateLoss",
    "CloningQPolicyLoss",
    "Compose",
    "ConservativeLoss",
    "Constrained",
    "Context",
    "ContinuationLoss",
    "CrossQLoss",
    "CuriosityPPOLoss",
    "DQNLoss",
    "DiscreteQPolicyLoss",
    "DiscreteSACLoss",
    "DiscreteTemperatureLoss",
    "DoubleQ",
    "DreamerV3Loss",
    "Encoded",
    "Ensemble",
    "EntropyLoss",
    "EpisodeKeys",
    "Estimator",
    "ExpectedQ",
    "ExpectileValueLoss",
    "FQLLoss",
    "FittedValueLoss",
    "GradientReport",
    "HLGaussLoss",
    "Harmonized",
    "IQLLoss",
    "Imagination",
    "ImaginedPolicyLoss",
    "ImaginedQValueLoss",
    "ImaginedValueLoss",
    "ImpalaLoss",
    "ImportanceRatio",
    "IntrinsicReward",
    "JointCategoricalLoss",
    "JointQValueLoss",
    "LambdaReturn",
    "LatentKLLoss",
    "Loss",
    "MPOLoss",
    "Masked",
    "ModelLikelihoodLoss",
    "OfflineSACLoss",
    "OneStepBootstrap",
    "OneStepSVGLoss",
    "PPOLoss",
    "PQNLoss",
    "PolicyGradientLoss",
    "ProjectedQ",
    "QMixLoss",
    "QPolicyLoss",
    "QValueLoss",
    "QuantileDoubleQ",
    "QuantileLoss",
    "RNDLoss",
    "ReconstructionLoss",
    "ReplayValueLoss",
    "Retrace",
    "RewardLoss",
    "RewardStreams",
    "SACLoss",
    "SVGLoss",
    "TD3BCLoss",
    "TD3Loss",
    "TDMPC2Loss",
    "TQCLoss",
    "Target",
    "Temperature",
    "TemperatureLoss",
    "TraceError",
    "TrajectorySVGLoss",
    "TransitionFilterLoss",
    "TruncatedQuantiles",
    "TrustRegionLoss",
    "Update",
    "VAELoss",
    "VTrace",
    "ValueLoss",
    "WorldModel",
    "XQCLoss",
    "check_faults",
    "data",
    "extending",
    "frozen",
    "functional",
    "gradient_report",
    "language",
    "modules",
    "optim",
    "total",
    "validate",
]
