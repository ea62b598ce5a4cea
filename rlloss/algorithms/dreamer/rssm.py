"""The recurrent state-space model.

TorchRL's ``RSSMPriorV3`` rounds to float32 inside, and has neither the 2023 cell nor its learned initial state.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rlloss._torch import loop_step
from rlloss.algorithms.dreamer.action_codes import ActionCode
from rlloss.algorithms.dreamer.networks import (
    DreamerMLP,
    Version,
    check_version,
    hidden_layer,
    initialize,
    linear,
    norm,
)
from rlloss.functional.categorical import draw_one_hot, mixed_softmax
from rlloss.functional.shapes import widen
from rlloss.plumbing.coefficients import check_range


def _tanh(x: Tensor) -> Tensor:
    if x.is_cpu and x.numel() > 4096:  # PyTorch's CPU kernel can take several times as long as its sigmoid.
        return (x + x).sigmoid() * 2 - 1
    return x.tanh()


def _gate(belief: Tensor, reset: Tensor, candidate: Tensor, update: Tensor) -> Tensor:
    candidate = _tanh(reset.sigmoid() * candidate)
    return torch.lerp(belief.to(candidate.dtype), candidate, (update - 1).sigmoid())


class _DenseCore(nn.Module):
    def __init__(self, belief: int, state: int, action: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(*hidden_layer(state + action, width, "2023"))
        self.gates = nn.Sequential(linear(belief + width, 3 * belief, bias=False), norm(3 * belief, "2023"))

    def forward(self, belief: Tensor, state: Tensor, action: Tensor) -> Tensor:
        embedded = self.embed(torch.cat([state, action], -1))
        return _gate(belief, *widen(self.gates(torch.cat([belief, embedded], -1))).chunk(3, -1))


class _BlockLinear(nn.Module):
    """A block-diagonal layer, from ``[..., blocks, inputs]`` to ``[..., blocks, outputs]``."""

    def __init__(self, blocks: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(blocks, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(blocks, 1, outputs))
        initialize(self.weight, blocks * inputs)

    def forward(self, x: Tensor) -> Tensor:
        y = torch.baddbmm(self.bias, x.reshape(-1, *x.shape[-2:]).transpose(0, 1), self.weight)
        return y.transpose(0, 1).reshape(*x.shape[:-1], -1)


class _BlockCore(nn.Module):
    def __init__(self, belief: int, state: int, action: int, width: int, blocks: int) -> None:
        super().__init__()
        if blocks < 1 or belief % blocks:
            raise ValueError(f"belief_size must be a multiple of blocks, and they are {belief} and {blocks}.")
        self.blocks, size = blocks, belief // blocks
        self.embed = nn.ModuleList(nn.Sequential(*hidden_layer(n, width, "2025")) for n in (belief, state, action))
        # Every block reads its own slice of the belief and all three embeddings, which need not be repeated.
        self.own = _BlockLinear(blocks, size, size)
        self.shared = linear(3 * width, belief, bias=False)
        for weight in (self.own.weight, self.shared.weight):
            initialize(weight, belief + 3 * width * blocks)
        self.activate = nn.Sequential(norm(belief, "2025"), nn.SiLU())
        self.gates = _BlockLinear(blocks, size, 3 * size)

    def forward(self, belief: Tensor, state: Tensor, action: Tensor) -> Tensor:
        embedded = torch.cat([embed(x) for embed, x in zip(self.embed, (belief, state, action), strict=True)], -1)
        belief = belief.unflatten(-1, (self.blocks, -1))
        hidden = self.activate(self.own(belief).flatten(-2) + self.shared(embedded))
        return _gate(belief, *widen(self.gates(hidden.view_as(belief))).chunk(3, -1)).flatten(-2)


class RSSM(nn.Module):
    """DreamerV3's latent dynamics: a deterministic belief ``h``, and a state ``z`` of one-hot groups::

        h[t] = core(h[t - 1], z[t - 1], a[t - 1])
        prior[t] = P(h[t])        posterior[t] = Q(h[t], embedding[t])

    The heads and the actor read the latent ``concat(h, z)``, of size ``latent_size``.

    Args:
        action_spec: The spec of one action: a continuous vector, a ``Categorical`` or a ``OneHot``.
        embedding_size: The size of the encoder's output.
        belief_size: The size of ``h``.
        width: The size of the hidden layers.
        groups: The number of categorical variables in ``z``.
        classes: The number of classes of each.
        unimix: The share of each distribution that is uniform.
        version: ``"2023"`` has a dense cell with LayerNorm and a learned initial state. ``"2025"`` has a
            block-diagonal cell with RMSNorm, a prior of two layers, and starts from zeros.
        blocks: The number of blocks in the ``"2025"`` cell.

    >>> from torchrl.data import Categorical
    >>> RSSM(Categorical(2), 16, belief_size=32, width=16, groups=4, classes=8).latent_size
    64
    """

    def __init__(
        self,
        action_spec: Any,
        embedding_size: int,
        *,
        belief_size: int = 512,
        width: int = 512,
        groups: int = 32,
        classes: int = 32,
        unimix: float = 0.01,
        version: Version = "2023",
        blocks: int = 8,
    ) -> None:
        super().__init__()
        check_version(version)
        self.action_code = ActionCode(action_spec)
        self.embedding_size, self.belief_size, self.groups, self.classes = embedding_size, belief_size, groups, classes
        self.latent_size = belief_size + groups * classes
        self.unimix = check_range("unimix", unimix, 0, 1)
        sizes = (belief_size, groups * classes, self.action_code.size, width)
        original = version == "2023"
        self.core = _DenseCore(*sizes) if original else _BlockCore(*sizes, blocks)
        self.initial_belief = nn.Parameter(torch.zeros(belief_size)) if original else None
        self.prior_head = DreamerMLP(belief_size, sizes[1], width=width, depth=1 if original else 2, version=version)
        # One layer over the belief and the embedding, split so that the embedding's half runs outside the recursion.
        self.from_belief = linear(belief_size, width, bias=False)
        self.from_embedding = linear(embedding_size, width, bias=not original)
        for layer in (self.from_belief, self.from_embedding):
            initialize(layer.weight, belief_size + embedding_size)
        self.posterior_head = nn.Sequential(norm(width, version), nn.SiLU(), linear(width, sizes[1]))
        self.action_code.to(self.from_belief.weight.device)  # The spec may be on another device.

    def _probs(self, logits: Tensor) -> Tensor:
        return mixed_softmax(logits.unflatten(-1, (self.groups, self.classes)), self.unimix)

    def prior(self, belief: Tensor) -> Tensor:
        """The probabilities of ``z`` before the observation is seen, ``[..., groups, classes]``."""
        return self._probs(self.prior_head(belief))

    def _posterior(self, belief: Tensor, evidence: Tensor) -> Tensor:
        return self._probs(self.posterior_head(self.from_belief(belief) + evidence))

    def posterior(self, belief: Tensor, embedding: Tensor) -> Tensor:
        """The probabilities of ``z`` once it is seen, ``[..., groups, classes]``."""
        return self._posterior(belief, self.from_embedding(embedding))

    def forward(self, belief: Tensor, state: Tensor, action: Tensor) -> Tensor:
        """The next belief. ``state`` is the flattened ``z``, and ``action`` is one-hot or lies in [-1, 1]."""
        return self.core(belief, state, action.to(belief.dtype))

    def first_belief(self) -> Tensor:
        """The belief at an episode's first step, ``[belief_size]``: one step from the initial state, without action."""
        zeros = self.from_belief.weight.new_zeros
        if self.initial_belief is None:
            belief, state = zeros(self.belief_size), zeros(self.groups * self.classes)
        else:
            belief = self.initial_belief.tanh()
            state = draw_one_hot(self.prior(belief), mode=True, straight_through=False).flatten().to(belief.dtype)
        return self(belief, state, zeros(self.action_code.size))

    def imagine(
        self, latent: Tensor, action: Tensor, *, mode: bool = False, straight_through: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The next latent, with ``z`` a sample or the ``mode`` of the prior, and that prior."""
        belief = self(*latent.split([self.belief_size, self.groups * self.classes], -1), action)
        prior = self.prior(belief)
        state = draw_one_hot(prior, mode=mode, straight_through=straight_through)
        return torch.cat([belief, state.flatten(-2)], -1).to(latent.dtype), prior

    def observe(self, embedding: Tensor, action: Tensor, first: Tensor, restart: Tensor) -> tuple[Tensor, ...]:
        """Filter a sequence of arrival steps.

        Args:
            embedding: The encoded observations, ``[*batch, steps, embedding_size]``.
            action: The actions that led to them, ``[*batch, steps, size]``.
            first: Where a sequence starts, ``[*batch, steps]``. Step 0 always does.
            restart: The beliefs there, ``[*batch, steps, belief_size]``.

        Returns:
            The beliefs, the flattened straight-through samples of ``z``, and the posterior probabilities.
        """
        beliefs: list[Tensor] = []
        states: list[Tensor] = []
        posteriors = []
        inputs = (self.from_embedding(embedding), action, first.unsqueeze(-1), restart)
        for evidence, taken, starts, fresh in zip(*(x.unbind(-2) for x in inputs), strict=True):
            with loop_step():
                belief = torch.where(starts, fresh, self(beliefs[-1], states[-1], taken)) if beliefs else fresh
                beliefs.append(belief)
                posteriors.append(self._posterior(belief, evidence))
                states.append(draw_one_hot(posteriors[-1]).flatten(-2))
        return torch.stack(beliefs, -2), torch.stack(states, -2), torch.stack(posteriors, -3)
