"""QMIX and VDN: one team value, mixed from each agent's value of its own action."""

from typing import Any, Literal

from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.action_values import q_values
from rlloss.core.compose import Compose
from rlloss.core.estimator import Estimator
from rlloss.core.loss import Routes
from rlloss.core.reduction import Reduction
from rlloss.estimators.discrete import DoubleQ
from rlloss.networks.targets import Target
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.keys import Key, Keys, missing_key, unique
from rlloss.terms.critics import QValueLoss

AGENTS_KEYS = {name: ("agents", name) for name in ("action", "action_value", "action_mask")}


def _state_keys(mixer: Any) -> list[Key]:
    return [] if mixer is None else list(mixer.in_keys[1:])


def _mix(ctx: Context, mixer: Any, values: Tensor) -> Tensor:
    """From the agents' ``values``, ``[*batch, agents, 1]``, to the team's, ``[*batch, 1]``."""
    if values.ndim != len(ctx.shape) + 2 or values.shape[-1] != 1:
        raise ValueError(
            f"QMixLoss needs one value for each agent, [*batch, agents, 1], and got {list(values.shape)} for a batch "
            f"of {list(ctx.shape)}. The network must write [*batch, agents, actions]."
        )
    if mixer is None:
        return values.sum(-2)
    for key in (key for key in _state_keys(mixer) if ctx.get(key) is None):
        advice = "A mixer's first key gets the agents' values, and the others are read from the batch."
        raise missing_key(key, ctx.batch, advice)
    inputs = zip(mixer.in_keys, (values, *(ctx[key] for key in _state_keys(mixer))), strict=True)
    result = ctx.run(mixer, {key: x.contiguous() for key, x in inputs})  # TorchRL's QMixer takes views.
    return ctx.value_of(mixer, result, mixer.out_keys[0])


class MixedDoubleQ(DoubleQ):
    """:class:`~rlloss.DoubleQ` for a team: each agent takes its best action, and ``mixer`` joins their values."""

    def __init__(self, q: nn.Module | None, target: nn.Module, mixer: nn.Module | None, **options: Any) -> None:
        super().__init__(q, target, **options)
        self.mixer = mixer

    def next_keys(self) -> list[Key]:
        return unique([*self.target.in_keys, *_state_keys(self.mixer)])

    def evaluate(self, following: Context) -> tuple[Tensor, None]:
        return _mix(following, self.mixer, super().evaluate(following)[0]), None


class MixedQValueLoss(QValueLoss):
    """:class:`~rlloss.QValueLoss` on the team's value of the stored actions. Trains ``critics`` and ``mixer``."""

    def __init__(self, critics: nn.Module, mixer: nn.Module | None, estimator: Estimator, **options: Any) -> None:
        super().__init__(critics, estimator, **options)
        self.mixer: Any = mixer

    @property
    def in_keys(self) -> list[Key]:
        return [key for key in super().in_keys if self.mixer is None or key != self.mixer.in_keys[0]]

    def values(self, ctx: Context) -> Tensor:
        if ctx.agent_mask is not None:
            ctx.refuse(
                ~ctx.agent_mask.flatten(len(ctx.shape)).all(-1),
                "The mask leaves out single agents, and a team's value needs them all. Mask whole rows, and give an "
                "absent agent an action_mask that allows only its idle action.",
            )
        return _mix(ctx, self.mixer, q_values(ctx, self.critics, self.tensor_keys))

    def trains(self) -> Routes:
        return {"loss_qvalue": [self.critics, *([] if self.mixer is None else [self.mixer])]}


class QMixLoss(Compose):
    """QMIX, or without a mixer VDN: ``loss_qvalue``, on the team's reward and flags.

    As in TorchRL, ``action``, ``action_value`` and the optional ``action_mask`` are under ``"agents"``.

    Args:
        q: Writes each agent's value of every action, ``[*batch, agents, actions]``.
        mixer: A ``TensorDictModule``, as around TorchRL's ``QMixer``. It gets the agents' values,
            ``[*batch, agents, 1]``, at its first key, may read a state at the others, and writes the team's value.
            ``None`` adds the agents' values up.
        gamma: The discount factor.
        lmbda: Above 0, the target is Peng's Q(lambda).
        double: Double Q-learning: let ``q`` pick the next actions that its target values.
        error: ``"squared"`` or ``"huber"``.
    """

    def __init__(
        self,
        q: nn.Module,
        mixer: nn.Module | None = None,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.0,
        double: bool = False,
        error: Literal["squared", "huber"] = "squared",
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        if mixer is not None:
            check_keyed("mixer", mixer)
        slow = None if mixer is None else Target(mixer)
        target = MixedDoubleQ(q if double else None, Target(q), slow, gamma=gamma, lmbda=lmbda)
        term = MixedQValueLoss(q, mixer, target, error=error, keys=AGENTS_KEYS)
        super().__init__({"qvalue": term}, reduction=reduction, keys=keys)
