"""The mathematics, as pure functions of tensors."""

from rlloss.functional.distributional import hl_gauss, huber, project, quantile_error
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.images import ssim
from rlloss.functional.quantiles import masked_quantiles
from rlloss.functional.ranks import across_ranks
from rlloss.functional.returns import gae, lambda_return, one_step_return
from rlloss.functional.scan import discounted_scan
from rlloss.functional.statistics import explained_variance, gradient_norm, standardize, summary
from rlloss.functional.two_hot import symexp, symlog, two_hot, two_hot_cross_entropy

__all__ = [
    "across_ranks",
    "discounted_scan",
    "explained_variance",
    "gae",
    "gradient_norm",
    "hl_gauss",
    "huber",
    "lambda_return",
    "masked_quantiles",
    "one_step_return",
    "project",
    "quantile_error",
    "ssim",
    "standardize",
    "stop_gradient",
    "summary",
    "symexp",
    "symlog",
    "two_hot",
    "two_hot_cross_entropy",
]
