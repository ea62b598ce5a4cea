"""The mathematics, as pure functions of tensors."""

from rlloss.functional.gradients import stop_gradient
from rlloss.functional.ranks import across_ranks
from rlloss.functional.returns import gae, lambda_return, one_step_return
from rlloss.functional.scan import discounted_scan
from rlloss.functional.statistics import explained_variance, gradient_norm, standardize, summary

__all__ = [
    "across_ranks",
    "discounted_scan",
    "explained_variance",
    "gae",
    "gradient_norm",
    "lambda_return",
    "one_step_return",
    "standardize",
    "stop_gradient",
    "summary",
]
