"""Losses for language models: GRPO and its family, token PPO, preferences and distillation."""

from rlloss.language.advantages import GroupAdvantage, TokenAdvantage
from rlloss.language.batches import from_generate, from_torchrl, from_turns
from rlloss.language.divergences import ExactKLLoss, TokenEntropyLoss, TokenKLLoss
from rlloss.language.on_policy import CISPOLoss, GRPOLoss, GSPOLoss, TokenPPOLoss
from rlloss.language.policy import TokenPolicy
from rlloss.language.preferences import DPOLoss, RewardModelLoss
from rlloss.language.supervised import DistillationLoss, SFTLoss
from rlloss.language.surrogates import ClippedTokenLoss, SamplerWeight
from rlloss.language.value import TokenValue, TokenValueLoss

__all__ = [
    "CISPOLoss",
    "ClippedTokenLoss",
    "DPOLoss",
    "DistillationLoss",
    "ExactKLLoss",
    "GRPOLoss",
    "GSPOLoss",
    "GroupAdvantage",
    "RewardModelLoss",
    "SFTLoss",
    "SamplerWeight",
    "TokenAdvantage",
    "TokenEntropyLoss",
    "TokenKLLoss",
    "TokenPPOLoss",
    "TokenPolicy",
    "TokenValue",
    "TokenValueLoss",
    "from_generate",
    "from_torchrl",
    "from_turns",
]
