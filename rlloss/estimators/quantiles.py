"""The estimator of TQC."""

from dataclasses import dataclass

from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.core.action_values import by_member, is_categorical
from rlloss.core.estimator import Estimator
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.returns import one_step_return
from rlloss.networks.policies import check_stochastic
from rlloss.networks.temperature import Temperature, as_temperature
from rlloss.plumbing.calls import check_keyed
from rlloss.plumbing.devices import device_of
from rlloss.plumbing.keys import Key, Keys, unique


class TruncatedQuantiles(Estimator):
    """Pool all critics' quantiles for the actor's next action, and bootstrap from all but the largest.

    The target is ``[*batch, *agents, members * (K - drop)]``, in increasing order.

    Args:
        actor: Chooses the next action.
        critics: Each member writes ``K`` quantiles as ``state_action_value``; usually a ``Target``.
        drop: How many quantiles are left out for each member.
        gamma: The discount factor.
        temperature: Subtracts ``alpha * log pi`` from each quantile.
    """

    @dataclass
    class _AcceptedKeys(Estimator._AcceptedKeys):
        action: Key = "action"
        state_action_value: Key = "state_action_value"

    def __init__(
        self,
        actor: nn.Module,
        critics: nn.Module,
        *,
        drop: int = 2,
        gamma: float = 0.99,
        temperature: Temperature | float | None = None,
        keys: Keys | None = None,
    ) -> None:
        super().__init__(None, gamma=gamma, keys=keys)
        if drop < 0:
            raise ValueError(f"drop must be 0 or more, not {drop}.")
        self.actor = check_keyed("actor", actor) if temperature is None else check_stochastic(actor, "A temperature")
        self.critics, self.drop = check_keyed("critics", critics), drop
        self.temperature = as_temperature(temperature, device_of(self))
        self.register_coefficient("gamma", gamma, 0, 1)  # Again, now that the networks tell the device.

    def next_keys(self) -> list[Key]:
        return unique(key for key in (*self.actor.in_keys, *self.critics.in_keys) if key != self.tensor_keys.action)

    def next_value(self, rows: Context, following: TensorDictBase | None = None) -> Tensor:
        keys, after = self.tensor_keys, rows.over(self.successors(rows) if following is None else following)
        if is_categorical(self.critics):
            raise TypeError("A CategoricalCritic writes no quantiles. Use ProjectedQ.")
        action, log_prob = after.sample(self.actor, keys.action)
        quantiles = by_member(
            after, self.critics, keys.state_action_value, after.run(self.critics, {keys.action: action})
        )
        members, count = quantiles.shape[-2:]
        if self.drop >= count:
            raise ValueError(f"drop is {self.drop}, and each critic writes only {count} quantiles.")
        kept = quantiles.flatten(-2).sort().values[..., : members * (count - self.drop)]
        return kept if self.temperature is None else kept - stop_gradient(self.temperature()) * log_prob.unsqueeze(-1)

    def estimate(self, rows: Context) -> Tensor:
        quantiles = self.next_value(rows)
        reward, terminated, gamma = self.transition(rows, quantiles)
        return one_step_return(reward, quantiles, terminated=terminated, gamma=gamma)
