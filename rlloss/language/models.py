"""How a model is called: without dropout, with its checkpointing, and on sequences that are padded on the right."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlloss.batch.context import Context
from rlloss.functional.ranks import is_alone, rank_count
from rlloss.language.tokens import SequenceKeys, attention, is_at_hand, known_ids, to_front
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, Keys, Renamable, accepted


def sharded_modules(model: nn.Module) -> list[Any]:
    """The modules that FSDP2's ``fully_shard`` has been applied to."""
    return [module for module in walk(model) if hasattr(type(module), "reshard")]


@contextmanager
def _checkpointing(modules: list[nn.Module]) -> Iterator[None]:
    """Hugging Face's layers heed ``gradient_checkpointing_enable`` only in training mode, which has dropout."""
    kind = getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", ())
    layers: list[Any] = [x for x in modules if isinstance(x, kind) and x.gradient_checkpointing]
    patches = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer, patch in zip(layers, patches, strict=True):
            del layer.forward
            if patch is not None:
                layer.forward = patch


@contextmanager
def _unpacked() -> Iterator[None]:
    """Hugging Face's models wait for the device to see whether a row holds several sequences, and ours never do."""
    masks, threads = sys.modules.get("transformers.masking_utils"), {threading.get_ident()}
    scope, name = {} if masks is None else vars(masks), "find_packed_sequence_indices"
    if (usual := scope.get(name)) is None:
        yield
        return
    scope[name] = lambda *args: None if threading.get_ident() in threads else usual(*args)
    try:
        yield
    finally:
        threads.clear()  # Another thread's block may put this stand-in back.
        scope[name] = usual


def _positions(model: Any) -> int | None:
    """Rotary positions go on beyond the config's limit. A table ends there, and may have two rows for padding."""
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    for name, table in model.named_modules() if isinstance(limit, int) else ():
        is_table = isinstance(table, nn.Embedding) and name.endswith(("wpe", "embed_positions", "position_embeddings"))
        if is_table and table.num_embeddings - limit in (0, 2):
            return limit if table.padding_idx is None else table.num_embeddings - table.padding_idx - 1
    return None


class SequenceModel(Renamable, nn.Module):
    """Holds a ``model`` of token ids, and keeps it in evaluation mode."""

    _AcceptedKeys = SequenceKeys
    #: How many tokens the model can read, if it has a table of positions.
    positions: int | None = None

    def __init__(self, model: Any, keys: Keys | None) -> None:
        super().__init__()
        if hasattr(model, "tokens_key"):  # TorchRL's wrapper.
            model = model.model
        if not isinstance(model, nn.Module) or isinstance(model, SequenceModel):
            raise TypeError(
                f"{type(self).__name__} takes a model, such as Hugging Face's, not a {type(model).__name__}."
            )
        self.model: Any = model.eval()
        takes = inspect.signature(model.forward).parameters.values()
        caches = hasattr(model, "config") and any(x.name == "use_cache" or x.kind is x.VAR_KEYWORD for x in takes)
        self._options = {"use_cache": False} if caches else {}
        self._start_keys(keys)
        #: How many token ids the model takes.
        self.vocabulary = self._embedding().num_embeddings
        self.positions = _positions(model)
        if self._embedding().weight.is_meta:
            raise ValueError(f"{type(self).__name__} tries the model at once, so load its weights first.")

    def _embedding(self) -> Any:
        named = getattr(self.model, "get_input_embeddings", None)
        for module in walk(self.model if named is None else named()):
            if isinstance(module, nn.Embedding):
                return module
        raise TypeError(f"{type(self.model).__name__} has no nn.Embedding, so it is no model of token ids.")

    @property
    def in_keys(self) -> list[Key]:
        return [getattr(self.tensor_keys, name) for name in accepted(self)]

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.model.eval()
        return self

    def _call(self, ids: Tensor, **options: Any) -> Any:
        """The model's ``logits``."""
        modules = walk(self.model)
        if any(module.training for module in modules):
            self.model.eval()  # For good: checkpointing repeats the pass later, and must get the same numbers.
        if torch.compiler.is_compiling():
            output = self.model(ids, **self._options, **options)
        else:
            with _unpacked(), _checkpointing(modules if torch.is_grad_enabled() else []):
                output = self.model(ids, **self._options, **options)
        for module in () if torch.is_grad_enabled() else sharded_modules(self.model):
            module.reshard()  # The root waits for a backward pass, and until then hides the optimiser's parameters.
        return output.logits if hasattr(output, "logits") else output

    def _try(self, ids: list[list[int]]) -> Tensor:
        with torch.no_grad():
            return self._call(torch.tensor(ids, device=self._embedding().weight.device))

    def _check_causal(self) -> Tensor:
        """Refuse a model that sees later tokens. Returns its output for one sequence of two."""
        last = self.vocabulary - 1
        one, other = self._try([[0, last // 2]]), self._try([[0, last]])
        if not isinstance(one, Tensor) or one.ndim < 2 or one.shape[1] < 2:
            raise TypeError(
                f"{type(self).__name__} needs a model with an output for each token, and {type(self.model).__name__} "
                "has none. Load it with AutoModelForCausalLM, or a value with AutoModelForTokenClassification."
            )
        before, after = (x[0, -2].float().nan_to_num(0.0, 0.0, 0.0) for x in (one, other))
        if (before - after).abs().max() > 100 * torch.finfo(one.dtype).eps * before.abs().max() + 1e-6:
            raise TypeError(f"{type(self.model).__name__} sees the tokens that follow. Use a causal model.")
        return one

    def _check_ranks(self, ctx: Context) -> None:
        if ctx.owner is None or not torch.is_grad_enabled() or not sharded_modules(self.model):
            return
        if is_alone():  # As when a refused call is repeated to word the message.
            raise ValueError("A sharded model cannot run on one rank alone.")
        if rank_count() == 1 and torch.distributed.get_world_size() > 1:
            raise RuntimeError(
                "The model is sharded over several ranks, and each would divide by its own count of tokens. Make the "
                "call inside `with rlloss.functional.across_ranks():`."
            )

    def _inputs(self, ctx: Context, *, fill: int = 0, without_last: bool = False) -> Tensor:
        """The sequences with all their padding on the right, ``[N, L]``.

        A causal model then needs neither a mask nor position ids, so it cannot count the padding as tokens.
        """
        self._check_ranks(ctx)
        real = attention(ctx, self.tensor_keys)
        ids = to_front(known_ids(ctx, self.tensor_keys.input_ids, real, self.vocabulary), real, fill)
        length = int(real.sum(-1).max()) if is_at_hand(real) and real.numel() else real.shape[-1]
        if self.positions is not None and length > (most := self.positions + without_last):
            ctx.refuse(
                real.sum(-1) > most, f"A sequence is longer than the model's {self.positions} positions. Shorten it."
            )
            length = most  # A position out of range would bring a GPU down.
        return ids.reshape(-1, ids.shape[-1])[:, : max(1, length - without_last)]


def before_tokens(output: Tensor, real: Tensor, length: int, rows: Tensor | None = None) -> Tensor:
    """What a model gave just before each token, ``[N * T, ...]``, or before the tokens ``rows`` of those.

    ``output`` is for ``length`` inputs without padding in front, though a soft prompt may have gone before them.
    """
    real, total = real.reshape(len(output), -1), output.shape[1]
    position = (real.cumsum(-1) - 2).clamp(0, length - 1) + (total - length)
    index = (position + total * torch.arange(len(output), device=real.device).unsqueeze(-1)).flatten()
    return output.flatten(0, 1).index_select(0, index if rows is None else index[rows])
