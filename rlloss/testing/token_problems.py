"""Tiny problems for a language model: after one of two prompts, write its two tokens and stop."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlloss.testing.learner import Learner
from rlloss.testing.problems import VOCABULARY, Miss

# Token 0 stops a completion, and pads it. The last token alone tells which comes next, so a bigram model will do.
ANSWERS = torch.tensor([[1, 3, 4, 0], [2, 5, 6, 0]])
GROUPS, SIZE, ENOUGH = 4, 16, 0.5
# In nats, against every other token. IPO settles at 1 / (2 * beta).
LEAD = 0.2
TOKEN_TASKS = {
    "first token": "a flipped sign in the objective or the advantage, chosen and rejected swapped, or logits that are "
    "not shifted against the tokens.",
    "later token": "a mask or a shift that is off by one, or only one token of a completion that counts.",
    "stop token": "a mask that leaves out the stop token, because it is the padding token too.",
}


def _log_probs(policy: Any, ids: Tensor) -> Tensor:
    output = policy(ids)
    return getattr(output, "logits", output).log_softmax(-1)


def _sequences(ids: Tensor, last: Tensor | int = ANSWERS.shape[1]) -> TensorDict:
    stops = (ids == 0).long()
    real = (stops.cumsum(1) - stops == 0) & (torch.arange(ids.shape[1]) <= last)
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
    # A pair ends where it differs. Otherwise later tokens alone could earn a finite margin, such as IPO's.
    fork = torch.randint(1, 4, (len(ids), 1))
    wrong = right.scatter_add(1, fork, torch.randint(1, VOCABULARY, (len(ids), 1))) % VOCABULARY
    entries = {"reward": reward, "group": group, "advantage": centred}
    entries["token_log_prob"] = torch.nn.functional.pad(log_probs, (1, 0)) * counted
    return batch.update({**entries, "chosen": _sequences(right, fork), "rejected": _sequences(wrong, fork)})


def token_errors(learner: Learner, updates: int, lr: float) -> dict[str, Miss]:
    """Train, and say what is wrong in each task that has something wrong."""
    right = ANSWERS[:, 1:, None]
    with torch.no_grad():
        before = _log_probs(learner.policy, ANSWERS)[:, :-1]
    learner.train(lambda _: token_batch(learner), updates, lr)
    with torch.no_grad():
        after = _log_probs(learner.policy, ANSWERS)[:, :-1]
    gains = after - before
    leads = gains.gather(-1, right) - gains.scatter(-1, right, -torch.inf).amax(-1, keepdim=True)
    found = zip(TOKEN_TASKS, after.gather(-1, right).exp().amin((0, 2)), leads.amin((0, 2)), strict=True)
    return {
        name: Miss(f"the right token has a probability of {x:.2f}", bool(lead > LEAD))
        for name, x, lead in found
        if not x >= ENOUGH
    }
