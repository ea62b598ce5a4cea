"""From a reward for each sequence to advantages."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.estimator import Estimator, check_estimator_type, write_results
from rlloss.estimators.state_values import GAE
from rlloss.functional.statistics import select, standardize
from rlloss.language.policy import TokenPolicy, as_reference, check_beta, check_policy
from rlloss.language.terms import STORED_LOG_PROB
from rlloss.language.tokens import from_front, stored, to_front
from rlloss.language.value import TokenValue, check_value
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.entries import MASK
from rlloss.plumbing.faults import Flag
from rlloss.plumbing.keys import Key, Keys, Renamable


def _per_sequence(ctx: Context, key: Key) -> Tensor:
    return ctx.as_column(key, ctx[key], torch.empty((*ctx.shape, 1), device="meta")).squeeze(-1)


class _Advantage(Renamable, Tunable):
    @dataclass
    class _AcceptedKeys:
        reward: Key = "reward"
        advantage: Key = "advantage"

    def outputs(self, ctx: Context, reward: Tensor) -> dict[Key, Tensor]:
        raise NotImplementedError

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        """Write the results into ``batch`` and return it; if it is locked, into a shallow copy."""
        with Flag(type(self).__name__) as flag, torch.no_grad():
            ctx, key = Context(batch), self.tensor_keys.reward
            reward = _per_sequence(ctx, key)
            reward = select(reward if reward.dtype == torch.float64 else reward.float(), ctx.mask)
            ctx.refuse(~reward.isfinite(), f"{key!r} is not finite. Correct it, or leave the row out with {MASK!r}.")
            outputs = self.outputs(ctx, reward)
        return write_results(batch, ctx, outputs, flag)


class GroupAdvantage(_Advantage):
    """Writes ``advantage``, each ``reward`` less the mean of the sequences with the same ``group``; all are ``[N]``.

    Call it on whole groups, before the batch is shuffled or shared out. A tied group, or one of one, gets exactly 0.

    Args:
        scale: Divide by the group's sample standard deviation plus 1e-4.
        leave_one_out: Subtract the mean of the group's other sequences.
        keys: Other names for the three entries.

    >>> batch = TensorDict(reward=[1.0, 0.0, 5.0, 5.0], group=[7, 7, 3, 3], batch_size=[4])
    >>> GroupAdvantage(scale=False)(batch)["advantage"]
    tensor([ 0.5000, -0.5000,  0.0000,  0.0000])
    """

    @dataclass
    class _AcceptedKeys(_Advantage._AcceptedKeys):
        group: Key = "group"

    def __init__(self, scale: bool = True, leave_one_out: bool = False, *, keys: Keys | None = None) -> None:
        super().__init__()
        self.scale, self.leave_one_out = scale, leave_one_out
        self._start_keys(keys)

    def outputs(self, ctx: Context, reward: Tensor) -> dict[Key, Tensor]:
        key, reward = self.tensor_keys.group, reward.flatten()
        if not isinstance(ctx[key], Tensor) or ctx[key].is_floating_point():
            raise TypeError(f"{key!r} must be a tensor of integers, equal for the completions of one prompt.")
        group = _per_sequence(ctx, key).flatten().long().contiguous()
        slot = torch.searchsorted(group.sort().values, group)
        counts = None if ctx.mask is None else ctx.mask.flatten()

        def over_group(x: Tensor, op: str = "sum", neutral: float = 0.0) -> Tensor:
            return torch.full_like(x, neutral).scatter_reduce(0, slot, select(x, counts, neutral), op)[slot]

        size = over_group(torch.ones_like(reward))
        # Shifting by one of the rewards first makes equal ones centre to exactly zero.
        centred = reward - over_group(reward, "amax", -torch.inf)
        centred, others = centred - over_group(centred) / size, (size - 1).clamp_min(1)
        advantage = centred * size / others if self.leave_one_out else centred
        if self.scale:
            advantage = advantage / ((over_group(centred.square()) / others).sqrt() + 1e-4)
        return {self.tensor_keys.advantage: advantage.view(ctx.shape)}


class TokenAdvantage(_Advantage):
    """Runs an estimator along each completion's tokens, across those that are masked in between.

    A token earns ``-beta * (log pi - log pi_ref)``, and the last one the sequence's ``reward`` too. A call writes
    ``advantage``, ``value_target``, ``token_value`` and ``token_log_prob``, all ``[N, T]``. Log-probabilities that are
    stored already stay. Call it once for each batch of completions.

    Args:
        policy: The policy that sampled.
        value: A :class:`TokenValue`. ``None`` counts as zero, and the default advantage is then the reward-to-go.
        reference: What ``beta`` keeps the policy near.
        beta: The weight of the KL in the reward.
        estimator: One that reads stored values. The default is ``GAE(None, gamma=1, lmbda=0.95)``, with ``lmbda=1``
            if there is no ``value``.
        normalize: Standardise the advantages over all completion tokens.
        keys: Other names for the entries.
    """

    @dataclass
    class _AcceptedKeys(_Advantage._AcceptedKeys):
        value_target: Key = "value_target"
        token_value: Key = "token_value"
        token_log_prob: Key = STORED_LOG_PROB

    beta: Tensor

    def __init__(
        self,
        policy: TokenPolicy,
        value: TokenValue | None = None,
        reference: nn.Module | None = None,
        *,
        beta: float = 0.0,
        estimator: Estimator | None = None,
        normalize: bool = True,
        keys: Keys | None = None,
    ) -> None:
        super().__init__()
        self.policy, self.value = check_policy(policy), None if value is None else check_value(value)
        self.reference = None if reference is None else as_reference(policy, reference)
        self.estimator = estimator or GAE(None, gamma=1.0, lmbda=1.0 if value is None else 0.95)
        check_estimator_type(self.estimator)
        if self.estimator.value is not None:
            raise ValueError("The estimator must read stored values, as GAE(None) does. Pass the model as value.")
        check_beta(beta, reference)
        self.register_coefficient("beta", beta, 0, 0 if reference is None else torch.inf)
        self.normalize = normalize
        self._start_keys(keys)

    def _targets(self, rewards: Tensor, score: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        rewards, values, counts = (to_front(x, mask) for x in (rewards, values, mask))
        last = counts & ~torch.cat([counts[..., 1:], torch.zeros_like(counts[..., :1])], -1)
        keys, rewards = self.estimator.tensor_keys, rewards + select(score.unsqueeze(-1).expand_as(rewards), last)
        following = {keys.reward: rewards, keys.value: values.roll(-1, -1), keys.terminated: last, keys.done: last}
        steps = TensorDict({keys.value: values, "next": following, MASK: counts}, mask.shape)
        return from_front(self.estimator.value_estimate(steps).squeeze(-1), mask)

    def outputs(self, ctx: Context, reward: Tensor) -> dict[Key, Tensor]:
        keys, mask = self.tensor_keys, self.policy.mask(ctx)
        is_stored = ctx.get(keys.token_log_prob) is not None
        old = stored(ctx, keys.token_log_prob, reward, mask) if is_stored else self.policy.log_probs(ctx)
        values = torch.zeros_like(old) if self.value is None else self.value.values(ctx)
        rewards = torch.zeros_like(old) if self.reference is None else self.beta * (self.reference.log_probs(ctx) - old)
        target = self._targets(rewards, reward.to(values.dtype), values, mask)
        advantage = select(standardize(target - values, mask), mask) if self.normalize else target - values
        return {
            keys.advantage: advantage,
            keys.value_target: target,
            keys.token_value: values,
            keys.token_log_prob: old,
        }
