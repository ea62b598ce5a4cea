"""What the built-in terms and estimators are written with, beside ``Loss``, ``Estimator`` and ``Context``."""

from rlloss.batch.episodes import EpisodeKeys
from rlloss.batch.stored_actions import check_within_bounds
from rlloss.core.action_values import (
    CriticKeys,
    action_probabilities,
    aggregated,
    by_member,
    by_outcome,
    chosen,
    is_categorical,
    is_discrete,
    legal_actions,
    member_logits,
    member_values,
    q_values,
    support_of,
)
from rlloss.core.estimator import check_estimator_type
from rlloss.core.loss import Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.functional.shapes import widen
from rlloss.networks.categorical_critic import check_support
from rlloss.networks.policies import bounds, check_stochastic, half_range_of, stored_action_keys
from rlloss.networks.temperature import as_temperature
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Key, Keys, missing_key, under_next, unique
from rlloss.plumbing.torchrl_internals import ensemble_logits
from rlloss.terms.critics import check_is_scalar

__all__ = [
    "CriticKeys",
    "EpisodeKeys",
    "Key",
    "Keys",
    "Reduction",
    "Routes",
    "Terms",
    "action_probabilities",
    "aggregated",
    "as_temperature",
    "bounds",
    "by_member",
    "by_outcome",
    "check_count",
    "check_estimator_type",
    "check_is_scalar",
    "check_keyed",
    "check_stochastic",
    "check_support",
    "check_within_bounds",
    "chosen",
    "device_of",
    "ensemble_logits",
    "half_range_of",
    "is_categorical",
    "is_discrete",
    "legal_actions",
    "member_logits",
    "member_values",
    "missing_key",
    "q_values",
    "stored_action_keys",
    "support_of",
    "under_next",
    "unique",
    "widen",
]
