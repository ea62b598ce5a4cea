"""Other kinds of network for ensembles. Each is built and called as :class:`EnsembleMLP` is."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from rlloss.networks.ensembles import Backbone, EnsembleLinear


def _normalized(x: Tensor) -> Tensor:
    return layer_norm(x, x.shape[-1:])


def _per_token(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x.flatten(1, 2)).unflatten(1, x.shape[1:3])


def _block(width: int, inner: int, members: int, activation: Callable[[], nn.Module]) -> nn.Sequential:
    return nn.Sequential(EnsembleLinear(width, inner, members), activation(), EnsembleLinear(inner, width, members))


class ResidualMLP(Backbone):
    """A residual MLP: a block ``x + MLP(LayerNorm(x))`` per entry of ``hidden``. The first sets the width of ``x``.

    >>> ResidualMLP(3, 2, members=5, hidden=(8, 8))(torch.zeros(4, 3)).shape
    torch.Size([4, 5, 2])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        members: int = 2,
        hidden: Sequence[int] = (256, 256),
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__(in_features, out_features, members)
        self.first = EnsembleLinear(in_features, hidden[0], members)
        self.blocks = nn.ModuleList(_block(hidden[0], inner, members, activation) for inner in hidden)
        self.last = EnsembleLinear(hidden[0], out_features or 1, members)

    def compute(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = x + block(_normalized(x))
        return self.last(x)


class FeatureTransformer(Backbone):
    """A transformer in which each input number is a token, and one more token gives the output.

    It has one block per entry of ``hidden``, which is the width of that block's MLP. A token has ``width``
    numbers, which ``heads`` heads of attention share.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        members: int = 2,
        hidden: Sequence[int] = (64, 64),
        activation: Callable[[], nn.Module] = nn.ReLU,
        width: int = 32,
        heads: int = 4,
    ) -> None:
        super().__init__(in_features, out_features, members)
        if width % heads:
            raise ValueError(f"width must be a multiple of heads, and they are {width} and {heads}.")
        self.heads = heads
        self.scale, self.shift = (nn.Parameter(torch.randn(members, 1, 1 + in_features, width) / 2) for _ in range(2))
        self.queries = nn.ModuleList(EnsembleLinear(width, 3 * width, members) for _ in hidden)
        self.mixers = nn.ModuleList(EnsembleLinear(width, width, members) for _ in hidden)
        self.blocks = nn.ModuleList(_block(width, inner, members, activation) for inner in hidden)
        self.last = EnsembleLinear(width, out_features or 1, members)

    def compute(self, x: Tensor) -> Tensor:
        x = pad(x, (1, 0)).unsqueeze(-1) * self.scale + self.shift
        for queries, mixer, block in zip(self.queries, self.mixers, self.blocks, strict=True):
            q, k, v = _per_token(queries, _normalized(x)).unflatten(-1, (3, self.heads, -1)).transpose(2, 4).unbind(3)
            attended = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
            x = x + _per_token(mixer, attended.transpose(2, 3).flatten(-2))
            x = x + _per_token(block, _normalized(x))
        return self.last(x[:, :, 0])


class TemporalConvolution(Backbone):
    """Causal convolutions over a history of ``steps`` steps of ``step_size`` numbers each, the newest last.

    Each layer joins pairs of neighbours, so that its reach doubles, until one position has seen the whole history.
    That and any inputs after the history, such as an action, go to an MLP. The convolutions have ``hidden[0]``
    channels.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        steps: int,
        step_size: int,
        members: int = 2,
        hidden: Sequence[int] = (64, 64),
        activation: Callable[[], nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__(in_features, out_features, members)
        if steps < 2 or steps * step_size > in_features:
            raise ValueError(f"{in_features} inputs must hold 2 or more steps, unlike {steps} of size {step_size}.")
        self.steps, self.step_size = steps, step_size
        sizes = [step_size] + [hidden[0]] * ((steps - 1).bit_length() - 1)
        self.convolutions = nn.ModuleList(
            nn.Sequential(EnsembleLinear(2 * size, hidden[0], members), activation()) for size in sizes
        )
        widths = [hidden[0] + in_features - (steps - 1) * step_size, *hidden[1:]]
        self.head = nn.Sequential()
        for before, after in zip(widths, hidden[1:], strict=False):
            self.head.extend([EnsembleLinear(before, after, members), activation()])
        self.head.append(EnsembleLinear(widths[-1], out_features or 1, members))

    def compute(self, x: Tensor) -> Tensor:
        history = x[..., : self.steps * self.step_size].unflatten(-1, (self.steps, -1))
        for convolution in self.convolutions:
            pairs = pad(history, (0, 0, history.shape[2] % 2, 0)).unflatten(2, (-1, 2)).flatten(-2)
            history = _per_token(convolution, pairs)
        return self.head(torch.cat([history[:, :, 0], x[..., (self.steps - 1) * self.step_size :]], -1))
