"""Curiosity from a variational autoencoder."""

from typing import Literal

import torch
from torch import Tensor, nn

from rlloss.algorithms.curiosity.novelty import CuriosityLoss, _through
from rlloss.batch.context import Context
from rlloss.core.loss import Routes
from rlloss.core.reduction import Masked, Reduction, Terms
from rlloss.functional.images import ssim
from rlloss.functional.shapes import widen
from rlloss.networks.moments import RunningMoments
from rlloss.plumbing.faults import refuse_if
from rlloss.plumbing.keys import Keys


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
        beta: The weight of the KL divergence. ``None`` is one over the number of elements in ``x``.
        proportion: The probability that a row is learned from, drawn anew in each call.
        normalizer: Standardises ``x`` for ``"mse"``, usually ``RunningMoments(shape, clip=5.0)``.
        frames: How many frames are stacked, newest last, in the observation's first dimension. Only that one is used.

    >>> from tensordict import TensorDict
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
        refuse_if((((x < 0) | (x > 1)) & x.isfinite()).any(), message)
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
