"""Terms whose error on an observation says how new it is."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.batch.episodes import finite_rows
from rlloss.batch.rows import shape_error
from rlloss.core.loss import Loss
from rlloss.core.reduction import Reduction, Terms
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.statistics import both, select, summary
from rlloss.networks.moments import RunningMoments
from rlloss.plumbing.calls import call, run_network
from rlloss.plumbing.coefficients import check_count
from rlloss.plumbing.entries import fetch
from rlloss.plumbing.freezing import keeping_statistics
from rlloss.plumbing.keys import Key, Keys, under_next
from rlloss.plumbing.modes import training_modes


def _through(network: Any, x: Tensor) -> Any:
    """``network(x)``, for a plain network or a keyed one with a single input."""
    if not hasattr(network, "in_keys"):
        return run_network(network, [x])
    result = call(network, TensorDict({network.in_keys[0]: x}, x.shape[:1]))
    read_on = {key for step in network.modules() for key in getattr(step, "in_keys", ())}
    outputs = tuple(fetch(result, key) for key in network.out_keys if key not in read_on or key in network.in_keys)
    return outputs[0] if len(outputs) == 1 else outputs


def _check_network(name: str, network: Any) -> None:
    if not isinstance(network, nn.Module):
        raise TypeError(f"{name} must be an nn.Module, not a {type(network).__name__}.")
    if len(keys := getattr(network, "in_keys", [None])) != 1:
        raise ValueError(f"{name} must read a single entry, and it reads {list(keys)}.")


class CuriosityLoss(Loss):
    """What the curiosity terms share: how they read the next observation, and which rows they learn from."""

    @dataclass
    class _AcceptedKeys(Loss._AcceptedKeys):
        observation: Key = "observation"
        done: Key = "done"
        terminated: Key = "terminated"
        truncated: Key = "truncated"
        is_init: Key = "is_init"

    reads_final_observation = True
    proportion: Tensor

    def __init__(
        self,
        networks: dict[str, nn.Module],
        *,
        proportion: float,
        normalizer: RunningMoments | None,
        frames: int,
        reduction: Reduction,
        keys: Keys | None,
    ) -> None:
        for name, network in networks.items():
            _check_network(name, network)
        reader: Any = next(iter(networks.values()))
        own = {"observation": reader.in_keys[0]} if hasattr(reader, "in_keys") else {}
        super().__init__(reduction=reduction, keys={**own, **(keys or {})})
        if normalizer is not None and not (isinstance(normalizer, nn.Module) and hasattr(normalizer, "update")):
            raise TypeError(
                f"normalizer must be a module with update(x, mask), such as RunningMoments(shape, clip=5.0), not a "
                f"{type(normalizer).__name__}."
            )
        for name, network in networks.items():
            self.add_module(name, network)
        self.normalizer, self.frames = normalizer, check_count("frames", frames)
        self.register_coefficient("proportion", proportion, 0, 1)

    @property
    def in_keys(self) -> list[Key]:
        return [under_next(self.tensor_keys.observation)]

    def novelty(self, x: Tensor) -> Tensor:
        """The bonus for each of the inputs ``x``, ``[rows, ...]``, as ``[rows, *agents]``. It draws nothing."""
        raise NotImplementedError

    def _observations(self, ctx: Context) -> tuple[Tensor, Tensor | None]:
        """The newest frame of each next observation, ``[*batch, ...]``, and the rows that have one."""
        keys = self.tensor_keys
        key = under_next(keys.observation)
        x, mask, ndim = ctx[key], ctx.mask, len(ctx.shape)
        if x.ndim == ndim or x.shape[ndim] % self.frames:
            stacked = f"a dimension of {self.frames} stacked frames" if self.frames > 1 else "a dimension of features"
            raise shape_error(key, x.shape, f"the batch's shape, {list(ctx.shape)}, followed by {stacked}")
        # A set of observations to pre-train on has no flags, and so no final observation to distrust.
        flags = [ctx.get(under_next(flag)) for flag in (keys.done, keys.terminated)]
        if x.is_floating_point() and any(flag is not None for flag in flags):
            following = ctx.following([keys.observation], keys)
            x, mask = following[keys.observation], following.mask
        size = x.shape[ndim] // self.frames
        x = x.narrow(ndim, x.shape[ndim] - size, size)
        dtype = next((p.dtype for p in self.parameters()), torch.get_default_dtype())
        return x.to(dtype) / 255 if x.dtype == torch.uint8 else x.to(dtype), mask

    def inputs(self, ctx: Context) -> tuple[Tensor, Tensor | None]:
        """What the networks see, with the batch's dimensions flattened into one, and the rows that count."""
        x, mask = ctx.once(self._observations, ctx)
        x = x.reshape(ctx.shape.numel(), *x.shape[len(ctx.shape) :])
        return x if self.normalizer is None else self.normalizer(x), mask

    def _learning_rows(self, ctx: Context, mask: Tensor | None) -> Tensor | None:
        return both(mask, torch.rand(ctx.shape, device=self.proportion.device) < self.proportion)

    def _unflatten(self, ctx: Context, x: Tensor) -> Tensor:
        return x.reshape((*ctx.shape, *x.shape[1:]))

    @torch.no_grad()
    def reward(self, td: TensorDictBase) -> Tensor:
        """The raw bonus for reaching each row's next observation, ``[*batch, *agents, 1]``, detached.

        It is zero on masked rows and where a termination left no finite observation. Nothing is written or updated.
        """
        ctx = self.context(td)
        with training_modes(), keeping_statistics(self):
            x, mask = self.inputs(ctx)
            bonus = self._unflatten(ctx, self.novelty(x))
        return stop_gradient(ctx.restore(select(bonus, mask).unsqueeze(-1)))

    @torch.no_grad()
    def update_normalizer(self, td: TensorDictBase) -> None:
        """Merge the finite next observations of ``td`` into the normaliser, if there is one.

        Call it on random-policy steps to warm up. :class:`~rlloss.IntrinsicReward` calls it once per rollout.
        """
        if self.normalizer is not None:
            ctx = self.context(td)
            x, mask = self._observations(ctx)
            self.normalizer.update(x, both(mask, finite_rows(x, len(ctx.shape))))

    def diagnose(self, ctx: Context) -> Terms:
        x, mask = self.inputs(ctx)
        return summary(self._unflatten(ctx, self.novelty(x)), "bonus", mask)
