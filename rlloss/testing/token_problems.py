"""Tiny problems for a language model: after one of two prompts, write its two tokens and stop."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlloss.testing.learner import Learner
from rlloss.testing.problems import VOCABULARY

# Token 0 stops a completion, and pads it. The last token alone tells which comes next, so a bigram model will do.
ANSWERS = torch.tensor([[1, 3, 4, 0], [2, 5, 6, 0]])
GROUPS, SIZE, ENOUGH = 4, 16, 0.5
TOKEN_TASKS = {
    "first token": "a flipped sign in the objective or the advantage, chosen and rejected swapped, or logits that are "
    "not shifted against the tokens.",
    "later token": "a mask or a shift that is off by one, or only one token of a completion that counts.",
    "stop token": "a mask that leaves out the stop token, because it is the padding token too.",
}


def _log_probs(policy: Any, ids: Tensor) -> Tensor:
    output = policy(ids)
    return getattr(output, "logits", output).log_softmax(-1)


def _sequences(ids: Tensor) -> TensorDict:
    stops = (ids == 0).long()
    real = stops.cumsum(1) - stops == 0
    completion = real & (torch.arange(ids.shape[1]) > 0)
    return TensorDict(input_ids=ids * real, attention_mask=real, completion_mask=completion, batch_size=[len(ids)])


def token_batch(learner: Learner) -> TensorDict:
    group = torch.arange(GROUPS).repeat_interleave(SIZE)
    right = ANSWERS[group % len(ANSWERS)]
    ids = right[:, :1] if learner.on_policy else right
    while ids.shape[1] < right.shape[1]:
        ids = torch.cat([ids, _log_probs(learner.policy, ids)[:, -1].exp().multinomial(1)], 1)
    batch = _sequences(ids)
    ids, counted = batch["input_ids"], batch["completion_mask"]
    log_probs = _log_probs(learner.policy, ids)[:, :-1].gather(-1, ids[:, 1:, None])[..., 0]
    # One point for each token of the right beginning, and an offset for each group, which must not matter.
    reward = (ids == right).cumprod(1)[:, 1:].sum(1) + 3.0 * group
    centred = (reward.view(GROUPS, SIZE) - reward.view(GROUPS, SIZE).mean(1, keepdim=True)).flatten()
    wrong = right.scatter_add(1, torch.randint(1, 4, (len(ids), 1)), torch.randint(1, VOCABULARY, (len(ids), 1)))
    entries = {"reward": reward, "group": group, "advantage": centred}
    entries["token_log_prob"] = torch.nn.functional.pad(log_probs, (1, 0)) * counted
    return batch.update({**entries, "chosen": _sequences(right), "rejected": _sequences(wrong % VOCABULARY)})


def token_errors(learner: Learner, updates: int, lr: float) -> dict[str, str]:
    """Train, and say what is wrong in each task that has something wrong."""
    learner.train(lambda _: token_batch(learner), updates, lr)
    with torch.no_grad():
        log_probs = _log_probs(learner.policy, ANSWERS)[:, :-1].gather(-1, ANSWERS[:, 1:, None])
    found = zip(TOKEN_TASKS, log_probs.exp().amin((0, 2)).tolist(), strict=True)
    return {name: f"the right token has a probability of {x:.2f}" for name, x in found if not x >= ENOUGH}
