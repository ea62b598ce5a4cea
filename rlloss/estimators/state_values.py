"""The estimators that bootstrap from a state value."""

import torch
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.batch.episodes import read_done
from rlloss.batch.successors import successors
from rlloss.core.estimator import Estimator
from rlloss.functional.returns import gae, lambda_return, one_step_return
from rlloss.plumbing.keys import Key, Keys, under_next, unique
from rlloss.plumbing.modes import using


class OneStepBootstrap(Estimator):
    """``reward + gamma * V(next)``, and the reward alone where the episode terminated.

    >>> from tensordict import TensorDict
    >>> step = {"reward": [0.0, 0.0], "state_value": [1.0, 1.0], "terminated": [0, 1]}
    >>> OneStepBootstrap(None, gamma=1.0).value_estimate(TensorDict({"next": step}, [2])).squeeze(-1)
    tensor([1., 0.])
    """

    def estimate(self, rows: Context) -> Tensor:
        next_value = self.next_value(rows)
        reward, terminated, gamma = self.transition(rows, next_value)
        return one_step_return(reward, next_value, terminated=terminated, gamma=gamma)


class LambdaReturn(Estimator):
    """The lambda-return along the batch's time dimension: see :func:`rlloss.functional.lambda_return`.

    ``lmbda=0`` is the one-step bootstrap, and ``lmbda=1`` the discounted return with a final bootstrap.
    """

    lmbda: Tensor

    def __init__(
        self, value: nn.Module | None, *, gamma: float = 0.99, lmbda: float = 0.95, keys: Keys | None = None
    ) -> None:
        super().__init__(value, gamma=gamma, keys=keys)
        self.register_coefficient("lmbda", lmbda, 0, 1)

    def estimate(self, rows: Context) -> Tensor:
        next_value = self.next_value(rows)
        reward, terminated, gamma = self.transition(rows, next_value)
        done, time = self.cuts(rows, next_value), len(rows.shape) - 1
        return lambda_return(
            reward, next_value, terminated=terminated, done=done, gamma=gamma, lmbda=self.lmbda, time_dim=time
        )


class GAE(Estimator):
    """Generalised advantage estimation: see :func:`rlloss.functional.gae`.

    Calling it writes ``advantage``, ``value_target`` and ``state_value``. Do so once per rollout, before shuffling.

    With ``episodic=False`` the return runs on across episode ends, as an intrinsic reward's does: the row after an
    end is its successor.
    """

    lmbda: Tensor

    def __init__(
        self,
        value: nn.Module | None,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.95,
        episodic: bool = True,
        keys: Keys | None = None,
    ) -> None:
        super().__init__(value, gamma=gamma, keys=keys)
        self.register_coefficient("lmbda", lmbda, 0, 1)
        self.episodic = episodic

    @property
    def reads_final_observation(self) -> bool:
        return not self.episodic

    @property
    def in_keys(self) -> list[Key]:
        return unique([*self.next_keys(), *super().in_keys])

    @property
    def out_keys(self) -> list[Key]:
        return [self.tensor_keys.advantage, self.tensor_keys.value_target, self.tensor_keys.value]

    def _value(self, rows: Context) -> Tensor:
        if self.value is None or rows.supplied.values:
            return rows.column(self.tensor_keys.value)
        with using(rows.supplied.params, self.value):
            return self._value_in(rows, rows.run(self.value))

    def _value_across_ends(self, rows: Context, value: Tensor, cuts: Tensor) -> Tensor:
        keys = self.tensor_keys
        done = read_done(rows, keys)
        following = None if self.value is None else successors(rows, keys, done, keep_finite=True)
        next_value = rows.as_column(under_next(keys.value), self.next_value(rows, following), value)
        done = rows.as_column(under_next(keys.done), done, value)
        next_value = torch.where(done & ~next_value.isfinite(), value, next_value)
        return torch.where(done & ~cuts, value.roll(-1, len(rows.shape) - 1), next_value)

    def outputs(self, rows: Context) -> dict[Key, Tensor]:
        keys = self.tensor_keys
        value = self._value(rows)
        reward, terminated, gamma = self.transition(rows, value)
        cuts = self.cuts(rows, value, episodic=self.episodic)
        if self.episodic:
            next_value = rows.as_column(under_next(keys.value), self.next_value(rows), value)
        else:
            next_value, terminated = self._value_across_ends(rows, value, cuts), torch.zeros_like(terminated)
        advantage, target = gae(
            reward,
            value,
            next_value,
            terminated=terminated,
            done=cuts,
            gamma=gamma,
            lmbda=self.lmbda,
            time_dim=len(rows.shape) - 1,
        )
        return {keys.advantage: advantage, keys.value_target: target, keys.value: value}

    def estimate(self, rows: Context) -> Tensor:
        return self.outputs(rows)[self.tensor_keys.value_target]
