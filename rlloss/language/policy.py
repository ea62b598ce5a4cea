"""A causal language model as a policy over tokens."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlloss.batch.context import Context
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.statistics import select
from rlloss.language.logits import KL, Entropy, Logits, LogProb, Statistic
from rlloss.language.models import SequenceModel, before_tokens, sharded_modules
from rlloss.language.output_layer import before_logits, scale_and_cap
from rlloss.language.tokens import Batch, TokenKeys, attention, completion, is_at_hand, known_ids, on_batch
from rlloss.plumbing.coefficients import check_count, check_positive, check_range
from rlloss.plumbing.keys import Keys
from rlloss.plumbing.names import suggesting


class TokenPolicy(SequenceModel):
    """Log-probabilities, entropies and KL divergences of a causal model, for each token of the completions.

    Its methods take a batch, or a term's ``ctx``, where all terms share one pass of the model. Their results are
    ``[*batch, T]`` in at least float32, aligned with the token that they describe, and zero outside the completion.
    It puts the model in evaluation mode and leaves it so, so that dropout moves no ratio.

    Args:
        model: A Hugging Face causal model, with or without PEFT, or TorchRL's ``TransformersWrapper``. A model of
            your own maps ids ``[N, T]`` to logits, and names its last ``nn.Linear`` in ``get_output_embeddings()``.
        temperature: Divides the logits. It must be the one that the completions were sampled at.
        chunk_size: For how many tokens logits exist at once. ``None`` takes the model's own logits, for all tokens.
        keys: Other names for ``input_ids``, ``attention_mask`` and ``completion_mask``.
    """

    _AcceptedKeys = TokenKeys

    @suggesting
    def __init__(
        self, model: nn.Module, temperature: float = 1.0, *, chunk_size: int | None = 512, keys: Keys | None = None
    ) -> None:
        super().__init__(model, keys)
        self.temperature = check_positive("temperature", temperature)
        self.chunk_size = None if chunk_size is None else check_count("chunk_size", chunk_size)
        self._check_causal()
        self._scale_and_cap = None if chunk_size is None else scale_and_cap(self.model, lambda: self._try([[0]]))

    def extra_repr(self) -> str:
        return f"temperature={self.temperature:g}, chunk_size={self.chunk_size}"

    def mask(self, batch: Batch) -> Tensor:
        """Which tokens count, for :class:`~rlloss.Masked`."""
        return completion(batch, self.tensor_keys) if isinstance(batch, Context) else on_batch(self, batch, self.mask)

    def log_probs(self, batch: Batch) -> Tensor:
        """The log-probability of each token, given those before it."""
        return on_batch(self, batch, self._log_probs)

    def entropy(self, batch: Batch) -> Tensor:
        """The entropy of the distribution that each token was drawn from."""
        return on_batch(self, batch, self._entropy)

    def kl(self, batch: Batch, other: "TokenPolicy", *, forward: bool = False) -> Tensor:
        """The exact KL(self || other), or KL(other || self) if ``forward``. ``other`` gets no gradient."""
        return on_batch(self, batch, self._kl, other, forward)

    def reference(self) -> "TokenPolicy":
        """A policy that stays as it is: a PEFT model with its adapter off, or otherwise a copy of the model."""
        if hasattr(self.model, "disable_adapter"):
            _check_base_is_whole(self.model)
            return Reference(self, self.model, without_adapter=True)
        if sharded_modules(self.model):
            raise TypeError("A sharded model cannot be copied. Make the reference before you call fully_shard.")
        return Reference(self, copy.deepcopy(self.model).requires_grad_(False))

    def _rows(self, ctx: Context) -> Tensor | None:
        """The positions, among all ``N * T``, that get logits; ``None`` for all."""
        mask = self.mask(ctx)
        return mask.flatten().nonzero().squeeze(-1) if is_at_hand(mask) else None

    def _logits(self, ctx: Context) -> Logits:
        rows, real = ctx.once(self._rows, ctx), attention(ctx, self.tensor_keys)
        ids = self._inputs(ctx, without_last=True)
        if self._scale_and_cap is None or torch.compiler.is_compiling():  # Dynamo cannot follow a new hook.
            logits = Logits(self._call(ids))
        else:
            logits = Logits(*before_logits(self.model, lambda: self._call(ids)), *self._scale_and_cap)
        logits.hidden = before_tokens(logits.hidden, real, ids.shape[1], rows)
        return logits.at_temperature(check_positive("temperature", self.temperature))

    def _reduce(self, ctx: Context, statistic: Statistic) -> Tensor:
        mask, rows = self.mask(ctx), ctx.once(self._rows, ctx)
        x = ctx.once(self._logits, ctx).reduce(statistic, self.chunk_size)
        return select((x if rows is None else x.new_zeros(mask.numel()).scatter(0, rows, x)).view(mask.shape), mask)

    def _log_probs(self, ctx: Context) -> Tensor:
        rows, vocabulary = ctx.once(self._rows, ctx), ctx.once(self._logits, ctx).vocabulary
        tokens = known_ids(ctx, self.tensor_keys.input_ids, self.mask(ctx), vocabulary).flatten()
        return self._reduce(ctx, LogProb(tokens if rows is None else tokens[rows]))

    def _entropy(self, ctx: Context) -> Tensor:
        return self._reduce(ctx, Entropy())

    def _kl(self, ctx: Context, other: "TokenPolicy", forward: bool) -> Tensor:
        own, theirs = ctx.once(self._logits, ctx), ctx.once(other._logits, ctx)
        if own.vocabulary != theirs.vocabulary or self.in_keys != other.in_keys:
            raise ValueError(
                f"An exact KL needs one vocabulary and one set of keys. The models have {own.vocabulary} and "
                f"{theirs.vocabulary} tokens, and read {self.in_keys} and {other.in_keys}. If they share a tokenizer, "
                "resize_token_embeddings makes them equal."
            )
        weight, bias = (None if x is None else stop_gradient(x) for x in (theirs.weight, theirs.bias))
        constant = Logits(stop_gradient(theirs.hidden), weight, bias, theirs.scale, theirs.cap)
        return self._reduce(ctx, KL(constant, forward))


def _check_base_is_whole(model: Any) -> None:
    for config in model.peft_config.values():
        start = str(getattr(config, "init_lora_weights", ""))
        if start.lower().startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
            raise ValueError(
                f"init_lora_weights={start!r} moves weights into the adapter, so the model without "
                "its adapter is not the one you started from. Pass copy.deepcopy(model) as the reference."
            )


@contextmanager
def _adapter_off(model: Any) -> Iterator[None]:
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    for name in (name for name, _ in trained if model.peft_config.keys().isdisjoint(name.split("."))):
        raise ValueError(
            f"{name} is trained and belongs to no adapter, so the model without its adapter would drift. Freeze it, or "
            "pass a copy of the model as the reference."
        )
    flags = [(p, p.requires_grad) for p in model.parameters()]
    try:
        with model.disable_adapter():
            yield
    finally:
        for p, flag in flags:  # PEFT unfreezes the whole adapter.
            p.requires_grad_(flag)


class Reference(TokenPolicy):
    """A policy that keeps no graph, with the settings of the policy ``like``."""

    def __init__(self, like: TokenPolicy, model: nn.Module, *, without_adapter: bool = False) -> None:
        self.without_adapter = without_adapter
        super().__init__(model, like.temperature, chunk_size=like.chunk_size, keys=vars(like.tensor_keys))

    def _call(self, ids: Tensor, **options: Any) -> Any:
        if not self.without_adapter:
            return super()._call(ids, **options)
        with _adapter_off(self.model):
            return super()._call(ids, **options)

    def _logits(self, ctx: Context) -> Logits:
        with torch.no_grad():
            return super()._logits(ctx)

    def _reduce(self, ctx: Context, statistic: Statistic) -> Tensor:
        with torch.no_grad():
            return stop_gradient(super()._reduce(ctx, statistic))


def check_policy(policy: Any) -> TokenPolicy:
    if not isinstance(policy, TokenPolicy) or isinstance(policy, Reference):
        raise TypeError(f"policy must be a TokenPolicy(model) that can learn, not a {type(policy).__name__}.")
    return policy


def as_constant(policy: TokenPolicy, other: nn.Module, role: str) -> Reference:
    """A model or a policy as one without a graph. One that would move with ``policy`` is refused."""
    check_policy(policy)
    if not isinstance(other, Reference):
        other = Reference(other, other.model) if isinstance(other, TokenPolicy) else Reference(policy, other)
    trained = {p for p in policy.parameters() if p.requires_grad}
    if not other.without_adapter and not trained.isdisjoint(other.parameters()):
        raise ValueError(
            f"The {role} shares weights that the policy trains, so it would drift. Use policy.reference()."
        )
    return other


def as_reference(policy: TokenPolicy, other: nn.Module) -> Reference:
    reference = as_constant(policy, other, "reference")
    if reference.temperature != policy.temperature:
        raise ValueError(
            f"The policy's temperature is {policy.temperature:g} and the reference's {reference.temperature:g}, so "
            "equal weights would seem to differ. Give them the same, or use policy.reference()."
        )
    return reference


def check_beta(beta: float, reference: nn.Module | None) -> None:
    if check_range("beta", beta) and reference is None:
        raise ValueError(f"beta={beta:g} weighs the KL to a reference, and there is none. Pass policy.reference().")
