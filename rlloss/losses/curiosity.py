"""Terms whose error on an observation says how new it is."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlloss.estimators.base import training_modes
from rlloss.estimators.episodes import finite_rows
from rlloss.estimators.rows import shape_error
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.images import ssim
from rlloss.functional.shapes import widen
from rlloss.functional.statistics import both, select, summary
from rlloss.losses.base import Loss, Routes
from rlloss.losses.context import Context
from rlloss.losses.reduction import Masked, Reduction, Terms
from rlloss.modules.calls import call, fetch
from rlloss.modules.coefficients import check_count
from rlloss.modules.freezing import frozen
from rlloss.modules.keys import Key, Keys, under_next
from rlloss.modules.moments import RunningMoments


def _through(network: Any, x: Tensor) -> Any:
    """``network(x)``, for a plain network or a keyed one with a single input."""
    if not hasattr(network, "in_keys"):
        return network(x)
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
        with training_modes(), frozen(self):
            x, mask = self.inputs(ctx)
            bonus = self._unflatten(ctx, self.novelty(x))
        return stop_gradient(ctx.restore(select(bonus, mask).unsqueeze(-1)))

    @torch.no_grad()
    def update_normalizer(self, td: TensorDictBase) -> None:
        """Merge the finite next observations of ``td`` into the normaliser, if there is one.

        Call it on random-policy steps to warm up. :class:`~rlloss.IntrinsicReward` calls it once a rollout.
        """
        if self.normalizer is not None:
            ctx = self.context(td)
            x, mask = self._observations(ctx)
            self.normalizer.update(x, both(mask, finite_rows(x, len(ctx.shape))))

    def diagnose(self, ctx: Context) -> Terms:
        x, mask = self.inputs(ctx)
        return summary(self._unflatten(ctx, self.novelty(x)), "bonus", mask)


class RNDLoss(CuriosityLoss):
    """``loss_rnd``: random network distillation, ``mean over features of (predictor(x) - target(x))^2``.

    ``x`` is ``("next", "observation")``, with ``uint8`` scaled to [0, 1]. Trains ``predictor``. The same error is
    the bonus, :meth:`reward`, and its mean over all rows is the metric ``error``.

    Args:
        predictor: Maps ``[rows, ...]`` to ``[rows, features]``. A ``TensorDictModule`` also names the entry to read.
        target: A random network with the same outputs. It is fixed from now on, and stays in evaluation mode.
        proportion: The chance that a row is learned from, drawn anew in each call.
        normalizer: Standardises ``x``, usually ``RunningMoments(shape, clip=5.0)``. A call never moves it.
        frames: How many frames are stacked, newest last, in the observation's first dimension. Only that one is used.

    >>> loss = RNDLoss(nn.Linear(3, 8), nn.Linear(3, 8))
    >>> loss.reward(TensorDict({"next": {"observation": torch.randn(5, 3)}}, [5])).shape
    torch.Size([5, 1])
    """

    predictor: nn.Module
    target: nn.Module

    def __init__(
        self,
        predictor: nn.Module,
        target: nn.Module,
        *,
        proportion: float = 0.25,
        normalizer: RunningMoments | None = None,
        frames: int = 1,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        networks = {"predictor": predictor, "target": target}
        super().__init__(
            networks, proportion=proportion, normalizer=normalizer, frames=frames, reduction=reduction, keys=keys
        )
        if set(predictor.parameters()) & set(target.parameters()):
            raise ValueError("predictor and target share parameters, so the target would not be fixed. Build two.")
        for parameter in target.parameters():
            parameter.requires_grad = False
        target.eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.target.eval()
        return self

    def novelty(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            features = stop_gradient(_through(self.target, x))
        prediction = _through(self.predictor, x)
        if prediction.shape != features.shape or features.ndim < 2:
            raise ValueError(
                f"predictor and target must both return [rows, features], and they return {list(prediction.shape)} "
                f"and {list(features.shape)}."
            )
        return (widen(prediction) - widen(features)).square().mean(-1)

    def terms(self, ctx: Context) -> Terms:
        x, mask = self.inputs(ctx)
        error = self._unflatten(ctx, self.novelty(x))
        return {"loss_rnd": Masked(error, self._learning_rows(ctx, mask)), "error": Masked(error, mask)}

    def trains(self) -> Routes:
        return {"loss_rnd": [self.predictor]}


class VAELoss(CuriosityLoss):
    """``loss_vae``: ``reconstruction + beta * KL(N(mu, exp(logvar)) || N(0, I))``. Trains ``encoder`` and ``decoder``.

    It models ``x``, which is ``("next", "observation")``, with ``uint8`` scaled to [0, 1]. The bonus, :meth:`reward`,
    is the reconstruction error from ``z = mu``. The metrics are ``reconstruction`` and ``kl``, over all rows.

    Args:
        encoder: Maps ``[rows, ...]`` to ``(mu, logvar)``, or to one tensor with the two halves in its last dimension.
            A ``TensorDictModule`` also names the entry to read.
        decoder: Maps ``[rows, latents]`` back to the shape of ``x``.
        reconstruction: ``"mse"``, the mean squared error over the elements, or ``"ssim"``, which is ``1 - SSIM`` and
            needs images ``[channels, height, width]`` in [0, 1].
        beta: The divergence's weight. ``None`` is one over the number of elements in ``x``.
        proportion: The chance that a row is learned from, drawn anew in each call.
        normalizer: Standardises ``x`` for ``"mse"``, usually ``RunningMoments(shape, clip=5.0)``.
        frames: How many frames are stacked, newest last, in the observation's first dimension. Only that one is used.

    >>> loss = VAELoss(nn.Linear(3, 2 * 4), nn.Linear(4, 3))
    >>> sorted(loss(TensorDict({"next": {"observation": torch.randn(5, 3)}}, [5])).keys())
    ['kl', 'loss_vae', 'reconstruction']
    """

    encoder: nn.Module
    decoder: nn.Module
    beta: Tensor | None

    def __init__(
        self,
        encoder: nn.Module,
        decoder: nn.Module,
        *,
        reconstruction: Literal["mse", "ssim"] = "mse",
        beta: float | None = None,
        proportion: float = 0.25,
        normalizer: RunningMoments | None = None,
        frames: int = 1,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        networks = {"encoder": encoder, "decoder": decoder}
        super().__init__(
            networks, proportion=proportion, normalizer=normalizer, frames=frames, reduction=reduction, keys=keys
        )
        if reconstruction not in ("mse", "ssim"):
            raise ValueError(f"reconstruction must be 'mse' or 'ssim', not {reconstruction!r}.")
        if reconstruction == "ssim" and normalizer is not None:
            raise ValueError("SSIM compares images in [0, 1], not standardised ones. Leave the normalizer out.")
        self.reconstruction = reconstruction
        if beta is None:
            self.beta = None
        else:
            self.register_coefficient("beta", beta)

    def _posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        result = _through(self.encoder, x)
        halves = result.chunk(2, -1) if isinstance(result, Tensor) else result
        if len(halves) != 2 or halves[0].shape != halves[1].shape:
            found = list(result.shape) if isinstance(result, Tensor) else [list(half.shape) for half in halves]
            raise ValueError(f"The encoder must return as many log-variances as means, and it returns {found}.")
        return widen(halves[0]), widen(halves[1])

    def _error(self, x: Tensor, latent: Tensor) -> Tensor:
        decoded, rows = _through(self.decoder, latent.to(x.dtype)), latent.shape[:-1]
        if decoded.shape != x.shape:
            raise ValueError(f"The decoder returns {list(decoded.shape)} for inputs of shape {list(x.shape)}.")
        if self.reconstruction == "mse":
            return (widen(decoded) - widen(x)).square().reshape(*rows, -1).mean(-1)
        if x.ndim != len(rows) + 3:
            raise ValueError(f"SSIM needs observations [channels, height, width], not {list(x.shape[len(rows) :])}.")
        message = "SSIM needs images in [0, 1]: divide them by 255, keep them as uint8, or use reconstruction='mse'."
        torch._assert_async(~(((x < 0) | (x > 1)) & x.isfinite()).any(), message)
        return 1 - ssim(decoded, x)

    def novelty(self, x: Tensor) -> Tensor:
        return self._error(x, self._posterior(x)[0])

    def terms(self, ctx: Context) -> Terms:
        x, mask = self.inputs(ctx)
        mu, logvar = self._posterior(x)
        error = self._unflatten(ctx, self._error(x, mu + (logvar / 2).exp() * torch.randn_like(mu)))
        kl = self._unflatten(ctx, 0.5 * (mu.square() + logvar.expm1() - logvar).sum(-1))
        beta = kl.numel() / x.numel() if self.beta is None else self.beta
        return {
            "loss_vae": Masked(error + beta * kl, self._learning_rows(ctx, mask)),
            "reconstruction": Masked(error, mask),
            "kl": Masked(kl, mask),
        }

    def trains(self) -> Routes:
        return {"loss_vae": [self.encoder, self.decoder]}
