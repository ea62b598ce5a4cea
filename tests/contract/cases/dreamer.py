"""DreamerV3's terms, and Harmonized."""

import rlloss
from rlloss.modules import PercentileNormalizer
from tests.dreamer_support import imagination, networks, transitions, world_model
from tests.support import make_batch, value_net


def model_term(kind, **options):
    return kind(world_model(max_starts=2), **options), transitions(2, 3)


def policy_term(discrete=False, **options):
    dream = imagination(discrete, horizon=2, max_starts=2)
    normalizer = PercentileNormalizer(rate=0.5, min_scale=0.01)
    return rlloss.ImaginedPolicyLoss(dream, normalizer=normalizer, **options), transitions(2, 3, discrete=discrete)


def critic_term(kind):
    dream = imagination(horizon=2, max_starts=2)
    critic = dream.estimator.value
    return kind(critic, dream, slow=rlloss.Target(critic)), transitions(2, 3)


def dreamer(discrete, version, **options):
    loss = rlloss.DreamerV3Loss(*networks(discrete, version, max_starts=2), version=version, horizon=2, **options)
    return loss, transitions(2, 3, discrete=discrete)


CASES = {
    "reconstruction": lambda: model_term(rlloss.ReconstructionLoss),
    "reward": lambda: model_term(rlloss.RewardLoss),
    "continuation": lambda: model_term(rlloss.ContinuationLoss),
    "latent_kl": lambda: model_term(rlloss.LatentKLLoss, free_nats=0.05),
    "imagined_policy": lambda: policy_term(discrete=True, gradient="dynamics", state_entropy_coeff=0.1),
    "imagined_value": lambda: critic_term(rlloss.ImaginedValueLoss),
    "replay_value": lambda: critic_term(rlloss.ReplayValueLoss),
    "harmonized": lambda: (rlloss.Harmonized(rlloss.ValueLoss(value_net())), make_batch()),
    "dreamer_2023": lambda: dreamer(False, "2023", harmonize=True),
    "dreamer_2025": lambda: dreamer(True, "2025"),
}
