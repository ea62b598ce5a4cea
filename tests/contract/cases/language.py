"""The losses for language models, on a model that needs no other library, with several chunks of logits."""

import torch

from rlloss import language
from tests.language.support import Causal, pairs, rollout, sequences


def policy(**options):
    return language.TokenPolicy(Causal(**options), 0.8, chunk_size=16)


def on_rollout(build, spread=0.4):
    def case():
        actor = policy()
        return build(actor), rollout(actor, spread=spread)

    return case


def with_value(build):
    def case():
        actor, value = policy(), language.TokenValue(Causal(1))
        batch = rollout(actor).set("reward", torch.randn(6))
        batch = language.TokenAdvantage(actor, value, Causal(), beta=0.1)(batch)
        batch["token_value"] += 0.3 * torch.randn_like(batch["token_value"])
        return build(actor, value), batch

    return case


CASES = {
    "grpo": on_rollout(lambda actor: language.GRPOLoss(actor, Causal(), beta=0.1)),
    "gspo": on_rollout(lambda actor: language.GSPOLoss(actor, Causal(), clip=0.1, beta=0.1)),
    "cispo": on_rollout(lambda actor: language.CISPOLoss(actor, cap=4.0, aggregate=8), 1.5),
    "clipped": on_rollout(lambda actor: language.ClippedTokenLoss(actor, sampler=language.SamplerWeight(0.5, 4.0))),
    "token_kl": on_rollout(lambda actor: language.TokenKLLoss(actor, Causal(), aggregate="sequence")),
    "token_ppo": with_value(lambda actor, value: language.TokenPPOLoss(actor, value)),
    "token_value": with_value(lambda _, value: language.TokenValueLoss(value, clip=0.2)),
    "exact_kl": lambda: (language.ExactKLLoss(policy(cap=2.0), Causal()), sequences()),
    "entropy": lambda: (language.TokenEntropyLoss(policy()), sequences()),
    "sft": lambda: (language.SFTLoss(policy()), sequences()),
    "distillation": lambda: (language.DistillationLoss(policy(), Causal(cap=2.0)), sequences()),
    "dpo": lambda: (language.DPOLoss(policy(), Causal(), beta=0.5), pairs()),
    "reward_model": lambda: (language.RewardModelLoss(Causal(1)), pairs()),
}
