"""RMS normalisation. PyTorch has no fused backward for it on the CPU, where it took a fifth of a Dreamer update."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlloss._torch import tracing, under_transform


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        ctx.eps = eps
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is wanted, and the saved scale has no graph.
            scale = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
            unit, weighted = x * scale, grad * weight
            to_x = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
            return to_x, (grad * unit).reshape(-1, len(weight)).sum(0), None
        # LayerNorm's kernel with a mean of zero differs only by the gradient through that mean, which is added back.
        to_x, to_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, ctx.needs_input_grad[1], False]
        )
        return to_x.add_(torch.inner(grad, weight).unsqueeze(-1) * scale, alpha=1 / len(weight)), to_weight, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """``weight * x / sqrt(mean(x^2) + eps)`` over the last dimension, in the dtype of ``weight``."""
    x = x.to(weight.dtype)
    plain = x.is_cpu and x.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")
    if tracing() or not plain or under_transform():
        return functional.rms_norm(x, weight.shape, weight, eps)
    return _RMSNorm.apply(x, weight, eps)
