"""Observations on the scales that a world model's networks see."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlloss.functional.two_hot import symexp, symlog
from rlloss.modules.calls import call, fetch, put
from rlloss.modules.keys import Key, MissingKeyError

EMBEDDING = "embedding"


def is_image(x: Any, batch_dims: int) -> bool:
    """Whether a tensor or a spec has three dimensions of its own, or is a ``uint8`` matrix."""
    return len(x.shape) - batch_dims >= (2 if x.dtype == torch.uint8 else 3)


def to_model_space(x: Tensor, batch_dims: int, dtype: torch.dtype) -> Tensor:
    """An image in [0, 1], or anything else after ``symlog`` and with at least one dimension of its own."""
    if is_image(x, batch_dims):
        return x.to(dtype) / 255 if x.dtype == torch.uint8 else x.to(dtype)
    return symlog((x.unsqueeze(-1) if x.ndim == batch_dims else x).to(dtype))


def from_model_space(x: Tensor, stored: Tensor, batch_dims: int) -> Tensor:
    """A prediction of observations such as ``stored``: an image in [0, 1], or a vector in its own units."""
    return x.clamp(0, 1) if is_image(stored, batch_dims) else symexp(x)


def embed(encoder: Any, observations: Mapping[Key, Tensor], shape: torch.Size, size: int) -> Tensor:
    """What ``encoder`` writes at or under ``"embedding"``, joined into ``[*shape, size]``."""
    td = TensorDict._new_unsafe({}, shape)
    for key, x in observations.items():
        put(td, key, x)
    td = call(encoder, td)
    parts = [fetch(td, key) for key in encoder.out_keys if key == EMBEDDING or key[0] == EMBEDDING]
    if not parts:
        raise MissingKeyError(
            f"The encoder writes {list(encoder.out_keys)}. It must write {EMBEDDING!r}, or entries under that key."
        )
    embedding = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    if embedding.shape != (*shape, size):
        raise ValueError(
            f"The embedding has shape {list(embedding.shape)}, and the RSSM's embedding_size asks for {[*shape, size]}."
        )
    return embedding
