"""DreamerV3."""

from torch import nn

from rlloss.algorithms.dreamer.imagination import Continuation, Imagination
from rlloss.algorithms.dreamer.imagined_terms import Gradient, ImaginedPolicyLoss, ImaginedValueLoss, ReplayValueLoss
from rlloss.algorithms.dreamer.model_terms import ContinuationLoss, LatentKLLoss, ReconstructionLoss, RewardLoss
from rlloss.algorithms.dreamer.networks import ScalarHead, Version, check_version
from rlloss.algorithms.dreamer.percentiles import PercentileNormalizer
from rlloss.algorithms.dreamer.world_model import WorldModel
from rlloss.core.compose import Compose
from rlloss.core.loss import Loss
from rlloss.estimators.state_values import LambdaReturn
from rlloss.networks.targets import Target
from rlloss.plumbing.keys import Keys
from rlloss.terms.harmonized import Harmonized

_DREAMED = ("actor", "critic")


class DreamerV3Loss(Compose):
    """DreamerV3: ``loss_reconstruction``, ``loss_reward``, ``loss_kl``, ``loss_continuation`` if the model has that
    head, ``loss_actor``, ``loss_critic`` and, in the 2025 version, ``loss_replay_critic``.

    Call ``update_targets(0.02)`` after each optimiser step, or with a larger ``tau`` after every few.

    Args:
        world_model: The model.
        actor: A stochastic actor that reads ``"latent"``, usually a :class:`~rlloss.modules.DreamerActor`.
        critic: A :class:`~rlloss.modules.TwoHotHead` or a :class:`~rlloss.modules.SymlogHead`.
        version: ``"2023"`` or ``"2025"``, the current release. It sets the KL weights, the actor's gradient, the
            meaning of the continuation, and the replay critic. The networks take their own ``version``.
        horizon: The number of imagined actions.
        harmonize: Learn the weights of the first three terms, which become ``loss_harmonized_reconstruction`` and
            so on. The two KL weights then only set their balance.
        gamma: The discount factor.
        lmbda: The lambda of the returns.
        gradient: The actor's gradient, as for :class:`~rlloss.ImaginedPolicyLoss`, instead of the version's.
        continuation: How dreams end, as for :class:`~rlloss.Imagination`, instead of the version's way.
        entropy_coeff: The weight of the actor's entropy.
        normalize_returns: Divide advantages by the running range of the returns.
        kl_weights: The ``dynamics`` and ``representation`` of :class:`~rlloss.LatentKLLoss`, instead of the version's.
        free_nats: Free bits: the KL below which that term has no gradient.
        continuation_weight: The weight of ``loss_continuation``.
        state_entropy_coeff: The weight of the imagined states' entropy in the actor's objective.
        sample: Dream with samples of the prior; otherwise with its mode.
    """

    def __init__(
        self,
        world_model: WorldModel,
        actor: nn.Module,
        critic: ScalarHead,
        *,
        version: Version = "2023",
        horizon: int = 15,
        harmonize: bool = False,
        gamma: float = 1 - 1 / 333,
        lmbda: float = 0.95,
        gradient: Gradient | None = None,
        continuation: Continuation | None = None,
        entropy_coeff: float = 3e-4,
        normalize_returns: bool = True,
        kl_weights: tuple[float, float] | None = None,
        free_nats: float = 1.0,
        continuation_weight: float = 1.0,
        state_entropy_coeff: float = 0.0,
        sample: bool = True,
        keys: Keys | None = None,
    ) -> None:
        check_version(version)
        current = version == "2025"
        dynamics, representation = kl_weights or ((1.0 if current else 0.5), 0.1)
        unit = (dynamics + representation or 1.0) if harmonize else 1.0
        parts: dict[str, Loss] = {
            "reconstruction": ReconstructionLoss(world_model),
            "reward": RewardLoss(world_model),
            "kl": LatentKLLoss(
                world_model, dynamics=dynamics / unit, representation=representation / unit, free_nats=free_nats
            ),
        }
        if harmonize:
            parts = {f"harmonized_{name}": Harmonized(part) for name, part in parts.items()}
        has_head = world_model.continuation is not None
        continuation = continuation or ("discount" if current and has_head else "mode")
        if has_head:
            parts["continuation"] = ContinuationLoss(world_model, gamma=gamma if continuation == "discount" else 1.0)

        device, slow = next(world_model.parameters()).device, Target(critic)
        estimator = LambdaReturn(critic, gamma=gamma, lmbda=lmbda)
        imagination = Imagination(
            world_model, actor, estimator, horizon=horizon, continuation=continuation, sample=sample
        )
        parts["actor"] = ImaginedPolicyLoss(
            imagination,
            gradient=gradient or ("reinforce" if current else "auto"),
            normalizer=PercentileNormalizer().to(device) if normalize_returns else None,
            entropy_coeff=entropy_coeff,
            state_entropy_coeff=state_entropy_coeff,
        )
        parts["critic"] = ImaginedValueLoss(critic, imagination, slow=slow)
        if current:
            parts["replay_critic"] = ReplayValueLoss(critic, imagination, slow=slow)
        weights = {"replay_critic": 0.3, "continuation": continuation_weight}
        super().__init__(parts, weights={name: x for name, x in weights.items() if name in parts}, keys=keys)

    def _some(self, names: list[str]) -> Compose:
        loss = Compose({name: self[name] for name in names})
        loss.weights, loss.loss_mask_key = self.weights, self.loss_mask_key
        return loss

    def model_terms(self) -> Compose:
        """All but the actor and the critic, with this loss's weights.

        The 2023 release steps the model and then dreams in the new one: update this first, then :meth:`dream_terms`.
        """
        return self._some([name for name in self if name not in _DREAMED])

    def dream_terms(self) -> Compose:
        """The actor and the critic, with this loss's weights."""
        return self._some([name for name in self if name in _DREAMED])
