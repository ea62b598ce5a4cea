"""Every check by its name, and which of them are laws."""

from collections.abc import Callable, Mapping

from rlloss.testing import differences, keys, routes, rows, splitting, state
from rlloss.testing.experiment import either, watching
from rlloss.testing.laws import (
    critics,
    divergences,
    estimators,
    extremes,
    likelihoods,
    mixing,
    multipliers,
    next_values,
    noise,
    objectives,
    preferences,
    ratios,
    samples,
    targets,
    tokens,
)
from rlloss.testing.probe import Probe

Checks = Mapping[str, Callable[[Probe], None]]

GRADIENT_LAWS: Checks = {
    "routes": routes.check_routes,
    "finite": routes.check_finite,
    "finite_differences": differences.check_differences,
}
LOSS_LAWS: Checks = {
    **GRADIENT_LAWS,
    "backward": state.check_backward,
    "slope": objectives.check_slopes,
    "constants": likelihoods.check_constants,
    "broadcast": mixing.check_broadcast,
    "repeat": mixing.check_repeat,
    "order": mixing.check_order,
    "termination": targets.check_termination,
    "time_limit": objectives.check_time_limit,
    "bootstrap": either(targets.check_bootstrap, watching(next_values.check_next_values)),
    "episodes": targets.check_returns,
    "targets": either(objectives.check_targets, watching(next_values.check_target_networks)),
    "value_target": critics.check_value_target,
    "pessimism": critics.check_pessimism,
    "improvement": either(likelihoods.check_improvement, preferences.check_sides),
    "ratios": ratios.check_loss_ratios,
    "entropy": samples.check_entropy,
    "regularizers": divergences.check_regularizers,
    "multipliers": multipliers.check_multipliers,
    "density": samples.check_density,
    "noise": noise.check_noise,
    "bounds": critics.check_bounds,
    "action_mask": objectives.check_action_mask,
    "extremes": extremes.check_extremes,
    "padding": tokens.check_padding,
    "next_token": either(tokens.check_next_token, preferences.check_last_token),
    "groups": tokens.check_groups,
}
ESTIMATOR_LAWS: Checks = {
    "finite": routes.check_finite,
    "finite_differences": differences.check_differences,
    "episodes": rows.check_episodes,
    "termination": estimators.check_termination,
    "truncation": estimators.check_truncation,
    "rewards": estimators.check_rewards,
    "discount": estimators.check_discount,
    "shift": estimators.check_shift,
    "fixed_point": estimators.check_fixed_point,
    "cuts": estimators.check_cuts,
    "ratios": ratios.check_estimator_ratios,
    "pessimism": critics.check_estimator_pessimism,
    "noise": noise.check_noise,
    "bounds": critics.check_bounds,
    "action_mask": objectives.check_action_mask,
}
_SHARED_CONVENTIONS: Checks = {
    "keys": keys.check_declared_keys,
    "renaming": keys.check_renaming,
    "batch": state.check_batch,
    "parameters": state.check_parameters,
    "mask": rows.check_mask,
    "terminal": rows.check_terminal,
    "copies": state.check_copies,
    "float64": state.check_float64,
    "device": state.check_device,
}
LOSS_CHECKS: Checks = {
    **LOSS_LAWS,
    "reduction": rows.check_reduction,
    "metrics": state.check_metrics,
    "micro_batches": splitting.check_micro_batches,
    **_SHARED_CONVENTIONS,
}
ESTIMATOR_CHECKS: Checks = {"outputs": state.check_outputs, **ESTIMATOR_LAWS, **_SHARED_CONVENTIONS}

#: The names of the checks that are mathematics, and hold for anyone's loss or estimator.
LAWS = tuple({**LOSS_LAWS, **ESTIMATOR_LAWS})
#: The names of the checks that are asked of an ``rlloss.Loss`` or ``rlloss.Estimator`` alone.
CONVENTIONS = tuple(name for name in {**LOSS_CHECKS, **ESTIMATOR_CHECKS} if name not in LAWS)
