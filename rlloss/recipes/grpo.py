"""Group relative policy optimisation of a causal language model."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch

from rlloss import language
from rlloss.recipes.parts.language import LanguageConfig, LanguageRun
from rlloss.recipes.parts.language import make_policy as make_policy
from rlloss.training import Ceiling, Count, Limits, Share

__all__ = ["Config", "train"]


@dataclass(kw_only=True)
class Config(LanguageConfig):
    lr: float = 2e-5
    """Adam's learning rate, annealed linearly to zero. Larger models want about 1e-6, and adapters more."""
    beta: Annotated[float, Limits(0)] = 0.0
    """The weight of the KL to the starting model; 0 needs no reference."""
    clip_low: Share = 0.2
    """How far below 1 a token's ratio is clipped (the clip range)."""
    clip_high: float = 0.2
    """How far above 1 it is clipped."""
    epochs: Count = 1
    """Updates on each batch of completions."""
    max_grad_norm: Ceiling = 1.0
    """Clips the gradient norm."""


def train(config: Config) -> dict[str, Any]:
    """Train, and return what the run writes to ``summary.json``."""
    with LanguageRun("grpo", config) as run:
        policy = run.load_policy()
        reference = policy.reference() if config.beta else None
        loss = language.GRPOLoss(policy, reference, clip=(config.clip_low, config.clip_high), beta=config.beta)
        optimizer = run.adam(loss.trained_parameters(), config.lr)
        run.track(loss=loss, optimizer=optimizer)
        update = run.update(loss, optimizer, max_grad_norm=config.max_grad_norm, micro_batches=config.micro_batches)
        advantage = language.GroupAdvantage()

        for batch in run.completions():
            run.anneal(optimizer, config.lr)
            if config.epochs > 1:
                with torch.no_grad(), run.autocast():
                    pieces = batch.chunk(config.micro_batches)
                    batch["token_log_prob"] = torch.cat([policy.log_probs(piece) for piece in pieces])
            batch = advantage(batch)
            for _ in range(config.epochs):
                update(batch)
        return run.finish(policy)
