"""A run whose frames are a language model's completions."""

import itertools
import json
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from rlloss._extras import require
from rlloss.language import TokenPolicy
from rlloss.recipes.parts.language import models, prompts
from rlloss.recipes.parts.language.config import LanguageConfig
from rlloss.recipes.parts.language.rewards import load_reward, reward_of
from rlloss.training.config import RunError
from rlloss.training.envs.gym_batch import EnvError
from rlloss.training.files import write_atomically
from rlloss.training.folders import MODEL
from rlloss.training.run import Run


class LanguageRun(Run):
    """Call :meth:`load_policy`, then ``track``, loop over :meth:`completions`, and ``finish``."""

    config: LanguageConfig

    def load_policy(self) -> TokenPolicy:
        """Read the prompts, the reward and the model. The quickest goes first, so that a mistake shows at once."""
        config, logging = self.config, require("transformers", "language").logging
        if config.frames < (size := config.groups * config.group_size * self.processes.count):
            raise RunError(f"--frames {config.frames} is less than one batch of {size} completions.")
        if (self.folder / MODEL).exists() and not config.resume:
            raise RunError(f"{self.folder / MODEL} would be overwritten. Choose another --out.")
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            self.at_exit(logging.enable_progress_bar)
        examples = prompts.read_examples(Path(config.prompts)) if config.prompts else prompts.built_in_examples()
        self._reward = load_reward(config.reward, examples)
        architecture = models.load("AutoConfig", config.model).get_text_config()
        room = (getattr(architecture, "max_position_embeddings", None) or math.inf) - config.longest_completion
        self.tokenizer = models.load("AutoTokenizer", config.model)
        self._prompts = prompts.tokenized(examples, self.tokenizer, room)
        # In the checkpoint, so that no held-out prompt is trained on after the file has been corrected.
        self._task = self._components["task"] = {"bound": prompts.held_out_bound(self._prompts, config.held_out)}
        self.policy = models.make_policy(config).to(self.device)
        self.watch(self.policy)
        return self.policy

    def autocast(self) -> AbstractContextManager:
        """The precision of the update's forward pass."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.config.bfloat16)

    def _share(self, *, held_out: bool) -> list[prompts.Prompt]:
        if not (share := [x for x in self._prompts if (x.rank < self._task["bound"]) == held_out]):
            raise RunError(f"--prompts has lost all that the run {'held out' if held_out else 'trained on'}.")
        return share

    def _rewarded(self, chosen: list[prompts.Prompt]) -> tuple[TensorDictBase, list[str]]:
        stops = models.stop_tokens(self.policy.model, self.tokenizer)
        with self.autocast():
            batch = models.sample(self.policy, [x.ids for x in chosen], stops, self.config.longest_completion)
        rows = zip(batch["input_ids"].cpu(), batch["completion_mask"].cpu(), strict=True)
        written = [[token for token in ids[own].tolist() if token not in stops] for ids, own in rows]
        texts = [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in written]
        rewards = [reward_of(self._reward, text, prompt) for text, prompt in zip(texts, chosen, strict=True)]
        return batch.set("reward", torch.tensor(rewards, device=self.device)), texts

    def _training_batches(self, start: int) -> Iterator[TensorDictBase]:
        groups, size, ranks = self.config.groups, self.config.group_size, self.processes
        order = prompts.shuffled(self._share(held_out=False), self.config.seed, start // size)
        while True:
            own = list(itertools.islice(order, groups * ranks.count))[ranks.rank :: ranks.count]
            batch, _ = self._rewarded([prompt for prompt in own for _ in range(size)])
            yield batch.set("group", torch.arange(groups * size, device=self.device) // size)

    def _held_out_completions(self) -> list[dict[str, Any]]:
        """With the same prompts and random numbers each time. It leaves the random state alone."""
        config, found = self.config, list[dict[str, Any]]()
        order = itertools.islice(prompts.shuffled(self._share(held_out=True), config.seed), config.eval_episodes)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(config.seed)
            while chosen := list(itertools.islice(order, config.groups * config.group_size)):
                batch, texts = self._rewarded(chosen)
                for prompt, text, reward in zip(chosen, texts, batch["reward"].tolist(), strict=True):
                    found.append({"prompt": prompt.example["prompt"], "completion": text, "reward": reward})
        return found

    def _scored(self) -> list[dict[str, Any]]:
        """The same, recorded. If the reward fails, a checkpoint keeps all that has been learned."""
        if self.frames:
            found: Any = self.next_batch((self._held_out_completions() for _ in range(1)), 0)
        else:
            try:
                found = self._held_out_completions()
            except EnvError as error:
                raise RunError(f"{error}.") from error
        self.record({"eval_return": _mean(found)})
        return found

    def completions(self) -> Iterator[TensorDictBase]:
        """The main loop: batches with ``reward`` and ``group``, never beyond ``--frames`` completions."""
        config, batches = self.config, self._training_batches(self.frames)
        size = config.groups * config.group_size * self.processes.count
        if "initial" not in self._task:
            self._task["initial"] = _mean(self._scored())
        for frames in self.steps(config.frames, size, unit="completion"):
            batch = self.next_batch(batches, size)
            means = {"return": batch["reward"], "length": batch["completion_mask"].sum(-1), "cut": batch["truncated"]}
            self.record({name: x.float().mean() for name, x in means.items()})
            yield batch
            if (every := config.eval_every) and frames // every > (frames - size) // every:
                score = _mean(self._scored())
                self._metrics.write(frames)
                for callback in self.callbacks:
                    callback.after_evaluation(self, score)

    def _save(self, policy: nn.Module) -> None:
        (self.folder / "summary.json").unlink(missing_ok=True)  # It describes an earlier model.
        models.save(self.folder / MODEL, self.policy.model, self.tokenizer)

    def finish(self, policy: nn.Module, **results: Any) -> dict[str, Any]:
        """Score the model on the held-out prompts, save it, and return the summary."""
        found = self._scored()
        score = {"eval_return_mean": _mean(found), "eval_return_std": float(np.std([x["reward"] for x in found]))}
        summary = super().finish(policy, initial_return_mean=self._task["initial"], **score, **results)
        if self.writes:
            lines = "".join(json.dumps(x) + "\n" for x in found).encode()
            write_atomically(self.folder / "completions.jsonl", lambda file: file.write(lines))
        return summary


def _mean(completions: list[dict[str, Any]]) -> float:
    return float(np.mean([x["reward"] for x in completions]))
