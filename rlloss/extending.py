"""What the built-in terms and estimators are written with, beside ``Loss``, ``Estimator`` and ``Context``."""

from rlloss.batch.episodes import EpisodeKeys
from rlloss.core.action_values import (
    CriticKeys,
    action_probabilities,
    by_member,
    by_outcome,
    chosen,
    is_discrete,
    legal_actions,
    member_values,
    q_values,
)
from rlloss.core.estimator import check_estimator_type
from rlloss.core.loss import Routes
from rlloss.core.reduction import Reduction, Terms
from rlloss.networks.policies import bounds, check_stochastic, half_range_of, stored_action_keys
from rlloss.networks.temperature import as_temperature
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Key, Keys, under_next, unique

__all__ = [
    "CriticKeys",
    "EpisodeKeys",
    "Key",
    "Keys",
    "Reduction",
    "Routes",
    "Terms",
    "action_probabilities",
    "as_temperature",
    "bounds",
    "by_member",
    "by_outcome",
    "check_count",
    "check_estimator_type",
    "check_keyed",
    "check_stochastic",
    "chosen",
    "device_of",
    "half_range_of",
    "is_discrete",
    "legal_actions",
    "member_values",
    "q_values",
    "stored_action_keys",
    "under_next",
    "unique",
]
