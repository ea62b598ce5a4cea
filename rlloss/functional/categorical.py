"""Groups of categorical variables, as probabilities ``[..., groups, classes]``."""

import torch
from torch import Tensor

from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import widen


def mixed_softmax(logits: Tensor, unimix: float) -> Tensor:
    """``(1 - unimix) * softmax(logits) + unimix / classes``, in at least float32."""
    logits, classes = widen(logits), logits.shape[-1]
    if logits.is_cpu and classes < 16:
        # The CPU kernel vectorises along the last dimension, and takes ten times as long if that is short.
        probs = logits.movedim(-1, 0).softmax(0).movedim(0, -1).contiguous()
    else:
        probs = logits.softmax(-1)
    return probs * (1 - unimix) + unimix / classes


def draw_one_hot(probs: Tensor, *, mode: bool = False, straight_through: bool = True) -> Tensor:
    """A one-hot sample of ``probs``, or its ``mode``: with the gradient of ``probs``, or as a constant."""
    constant = probs.detach()
    if mode:
        index = constant.argmax(-1, keepdim=True)
    else:
        uniform = torch.rand((*probs.shape[:-1], 1), dtype=probs.dtype, device=probs.device)
        index = torch.searchsorted(constant.cumsum(-1), uniform, right=True).clamp_max(probs.shape[-1] - 1)
    sample = torch.zeros_like(constant).scatter_(-1, index, 1.0)
    # p + (1 - p) and p + (0 - p) round to exactly 1 and 0.
    return probs + stop_gradient(sample - constant) if straight_through else stop_gradient(sample)


def _log(probs: Tensor) -> Tensor:
    return probs.clamp_min(torch.finfo(probs.dtype).tiny).log()


def categorical_kl(p: Tensor, q: Tensor) -> Tensor:
    """``KL(p || q)``, summed over the groups."""
    return (p * (_log(p) - _log(q))).sum((-2, -1))


def categorical_entropy(probs: Tensor) -> Tensor:
    """The entropy, summed over the groups."""
    return -(probs * _log(probs)).sum((-2, -1))
