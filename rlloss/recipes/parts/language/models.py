"""Load, sample from and save a Hugging Face model."""

import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence

from rlloss._extras import require
from rlloss.language import TokenPolicy, from_generate
from rlloss.recipes.parts.language.config import LanguageConfig
from rlloss.training.config import RunError


def load(kind: str, name: str, **options: Any) -> Any:
    """What the class ``kind`` of ``transformers`` makes of the model's name or folder."""
    loader = getattr(require("transformers", "language"), kind)
    # An adapter stores where its base is, and must find it from any folder.
    source = str(Path(name).resolve()) if Path(name).is_dir() else name
    try:
        return loader.from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        cause = "" if Path(name).is_dir() else "There is no such folder, and as a name on the Hub: "
        raise RunError(f"--model {name} cannot be loaded: {cause}{' '.join(str(error).split())[:300]}") from error


def make_policy(config: LanguageConfig, spaces: Any = None) -> TokenPolicy:
    """The starting model, with its adapters, as a policy."""
    if (Path(config.model) / "adapter_config.json").exists():
        raise RunError(f"--model {config.model} is an adapter. Merge it into its base with merge_and_unload().")
    # Small steps would vanish in the rounding of half-precision weights.
    dtype = torch.bfloat16 if config.bfloat16 and config.lora_rank else torch.float32
    model = load("AutoModelForCausalLM", config.model, dtype=dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out|`gradient_checkpointing_enable` is deprecated")
        if config.gradient_checkpointing:
            model.gradient_checkpointing_enable()
        if rank := config.lora_rank:
            peft = require("peft", "language")
            adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
            model = peft.get_peft_model(model, adapter)
    try:
        return TokenPolicy(model, config.temperature)
    except TypeError as error:
        raise RunError(f"--model {config.model} cannot be trained: {error}") from error


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    own = model.generation_config.eos_token_id
    return sorted({tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])} - {None})


def sample(policy: TokenPolicy, prompts: Sequence[list[int]], stops: list[int], max_new_tokens: int) -> TensorDict:
    """One completion of each prompt, from the policy's own distribution."""
    model = policy.model.get_base_model() if hasattr(policy.model, "get_base_model") else policy.model
    rows, padding = [torch.tensor(ids, device=model.device) for ids in prompts], stops[0] if stops else 0
    given = {
        "input_ids": pad_sequence(rows, True, padding, "left"),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True, 0, "left"),
    }
    # A config that is passed to generate is filled up from the model's, whose top_p or penalties the loss cannot know.
    own, ends = model.generation_config, {"eos_token_id": stops or None, "pad_token_id": padding}
    model.generation_config = type(own)(
        do_sample=True, top_k=0, temperature=policy.temperature, max_new_tokens=max_new_tokens, **ends
    )
    try:
        return from_generate(given, model.generate(**given), stops)
    finally:
        model.generation_config = own


def save(folder: Path, model: Any, tokenizer: Any) -> None:
    """Write beside ``folder`` and rename, so that a kill leaves no mixture of two models."""
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
    except Exception as error:  # Safetensors has an error of its own for a full disk.
        shutil.rmtree(partial, ignore_errors=True)
        raise RunError(f"{folder} cannot be written, and stays as it was: {error}") from error
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
