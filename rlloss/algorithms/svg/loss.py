"""Stochastic value gradients through one step of a model."""

from torch import nn

from rlloss.algorithms.svg.policy_terms import OneStepSVGLoss
from rlloss.core.compose import Compose
from rlloss.core.loss import Loss
from rlloss.core.reduction import Reduction
from rlloss.dynamics.losses import ModelLikelihoodLoss
from rlloss.dynamics.models import Dynamics
from rlloss.dynamics.transitions import TransitionFunction
from rlloss.estimators.state_values import OneStepBootstrap
from rlloss.networks.targets import Target
from rlloss.networks.temperature import Temperature, as_temperature
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Keys
from rlloss.terms.entropy import TemperatureLoss
from rlloss.terms.fitted_values import FittedValueLoss
from rlloss.terms.importance import ImportanceRatio


class SVGLoss(Compose):
    """SVG(1) from replayed transitions: ``loss_model``, ``loss_value`` and ``loss_actor``.

    With a ``temperature`` it is soft SVG. Call ``update_targets(tau)`` after each optimiser step.

    Args:
        actor: A Gaussian or tanh-Gaussian actor. The batch needs its ``action_log_prob``.
        value: The network that writes ``state_value``.
        model: The dynamics, which are fitted to the same batch.
        reward: A differentiable ``reward(state, action, next_state)``, or ``None`` for the model's reward head.
        temperature: A fixed alpha, or a :class:`~rlloss.Temperature`. A learned one adds ``loss_alpha``.
        target_entropy: What a learned temperature steers the entropy to.
        gamma: The discount factor.
        max_ratio: The clip of the importance ratios.
    """

    def __init__(
        self,
        actor: nn.Module,
        value: nn.Module,
        model: Dynamics,
        reward: TransitionFunction | None,
        *,
        temperature: Temperature | float | None = None,
        target_entropy: float | None = None,
        gamma: float = 0.99,
        max_ratio: float = 5.0,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        alpha = as_temperature(temperature)
        if alpha is not None:
            alpha.to(device_of(actor))
        if (alpha is not None and alpha.learn) != (target_entropy is not None):
            raise ValueError("target_entropy and a Temperature with learn=True go together: pass both or neither.")
        ratio = ImportanceRatio(actor, max_ratio=max_ratio)
        slow, online = OneStepBootstrap(Target(value), gamma=gamma), OneStepBootstrap(value, gamma=gamma)
        explorer = None if alpha is None else actor
        parts: dict[str, Loss] = {
            "model": ModelLikelihoodLoss(model),
            "value": FittedValueLoss(value, slow, ratio=ratio, actor=explorer, temperature=alpha),
            "actor": OneStepSVGLoss(actor, model, reward, online, ratio=ratio, temperature=alpha),
        }
        if alpha is not None and target_entropy is not None:
            parts["alpha"] = TemperatureLoss(actor, alpha, target_entropy=target_entropy)
        super().__init__(parts, reduction=reduction, keys=keys)
