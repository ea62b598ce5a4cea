"""The settings of a run that samples from a language model."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rlloss.training.config import Importable, RunConfig, RunError, flag
from rlloss.training.limits import Copies, Count, Limits

_FOR_ENVIRONMENTS = ("env", "env_kwargs", "action_repeat", "raw_env", "env_workers", "save_log", "eval_steps")


@dataclass(kw_only=True)
class LanguageConfig(RunConfig):
    model: str = "distilbert/distilgpt2"
    """A Hugging Face causal model with its tokenizer, by name or folder."""
    prompts: Path | None = None
    """A JSON Lines file. Each line has a "prompt", as text or as a chat's messages, and whatever the reward needs. By
    default a built-in task: repeat the city that the prompt names."""
    reward: Importable = ""
    """reward(completion, example), as module:function. It gets the text and the line's dictionary, and returns a
    number. By default it is 1 if the completion contains the line's "answer" as a whole word, and otherwise 0."""
    held_out: Annotated[float, Limits(most=0.9)] = 0.1
    """The fraction of the prompts that is kept for the score, and never trained on."""
    frames: int = 960
    """How many completions to train on, over all processes."""
    groups: Copies = 4
    """Prompts in each batch."""
    group_size: Annotated[int, Limits(2, 65_536)] = 8
    """Completions of each prompt."""
    max_new_tokens: Annotated[int, Limits(0, 2**20)] = 0
    """The longest completion; 0 stands for 256 with --prompts, and for 4 in the built-in task."""
    temperature: float = 1.0
    """Divides the logits, in sampling and in the loss."""
    lora_rank: Annotated[int, Limits(0, 4096)] = 0
    """Train LoRA adapters of this rank on all linear layers; 0 trains the whole model."""
    micro_batches: Count = 1
    """Accumulate each update's gradient over so many pieces of the batch, in less memory."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass, in less memory."""
    compile: bool = False
    """Not possible, since completions differ in length."""
    bfloat16: bool = False
    """Run the forward passes in bfloat16. Trained weights stay in float32."""
    eval_episodes: Copies = 256
    """How many completions of held-out prompts a score is the mean of. They are sampled as in training."""
    eval_every: Annotated[int, Limits(0)] = 0
    """Completions between evaluations during training; 0 makes none."""
    checkpoint_seconds: Annotated[float, Limits(0, math.inf)] = 600.0
    """Seconds between checkpoints."""

    adjustable = ("micro_batches", "gradient_checkpointing")

    @property
    def longest_completion(self) -> int:
        return self.max_new_tokens or (256 if self.prompts else 4)

    def check(self) -> None:
        super().check()
        for name in (name for name in _FOR_ENVIRONMENTS if getattr(self, name) != getattr(RunConfig, name)):
            raise RunError(f"{flag(name)} is for environments. A language model's task is --prompts and --reward.")
        if self.compile or self.cudagraphs:
            raise RunError("--compile and --cudagraphs need batches of one shape, and completions differ in length.")
        if self.micro_batches > (size := self.groups * self.group_size):
            raise RunError(f"--micro-batches {self.micro_batches} is more than a batch's {size} completions.")
