"""Samples, log-probabilities, entropies and divergences of any policy distribution.

Log-probabilities, entropies and divergences are summed over the action's own dimensions and over the components of a
composite action, which leaves ``[*batch, *agents]``.
"""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CompositeDistribution
from torch import Tensor
from torch import distributions as D
from torchrl.modules import Delta, MaskedCategorical, OneHotCategorical, TanhDelta, TanhNormal, TruncatedNormal
from torchrl.modules.distributions.utils import has_analytic_entropy, has_analytic_kl

from rlloss.functional.gradients import stop_gradient
from rlloss.functional.shapes import widen
from rlloss.networks.distributions import MARGIN, Gaussian, TanhGaussian, gaussian_kl, tanh_gaussian_kl
from rlloss.plumbing.entries import map_leaves


def map_tensors(fn: Callable[[Tensor], Tensor], x: Any) -> Any:
    """A copy of ``x`` with ``fn`` applied to the tensors in it, inside containers and distributions too."""
    if isinstance(x, Tensor):
        return fn(x)
    if isinstance(x, TensorDictBase):
        return map_leaves(lambda _, leaf: fn(leaf), x)
    if isinstance(x, dict):
        return {name: map_tensors(fn, item) for name, item in x.items()}
    if type(x) in (tuple, list):
        return type(x)([map_tensors(fn, item) for item in x])
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return type(x)(*[map_tensors(fn, item) for item in x])
    if x is None or isinstance(x, (bool, int, float, str, tuple, torch.dtype)):
        return x
    is_dataclass = hasattr(type(x), "__dataclass_fields__")
    if is_dataclass and torch.compiler.is_compiling():
        names = list(type(x).__dataclass_fields__)  # Dynamo 2.11 cannot read the __dict__ of what it has made.
    elif type(x) in (Gaussian, TanhGaussian) and torch.compiler.is_compiling():
        names = list(x.attributes)
    elif isinstance(x, D.Distribution) or (is_dataclass and hasattr(x, "__dict__")):
        names = list(x.__dict__.keys())
    else:
        return x
    mapped = object.__new__(type(x))
    for name in names:
        object.__setattr__(mapped, name, map_tensors(fn, getattr(x, name)))
    return mapped


def over_action_vectors(dist: Any, batch_dims: int) -> D.Distribution:
    """Read the last dimension of an elementwise distribution, such as a bare ``Normal``, as one action."""
    if isinstance(dist, CompositeDistribution):
        dist.dists = {name: over_action_vectors(part, batch_dims) for name, part in dist.dists.items()}
    elif not dist.event_shape and len(dist.batch_shape) > batch_dims and not isinstance(dist, D.Categorical):
        return D.Independent(dist, 1, validate_args=False)
    return dist


def _base(dist: Any) -> Any:
    return _base(dist.base_dist) if type(dist) is D.Independent else dist


def is_reparameterized(dist: Any) -> bool:
    """Whether samples carry the true gradient. A relaxed or straight-through discrete sample does not."""
    if isinstance(dist, CompositeDistribution):
        return all(is_reparameterized(part) for part in dist.dists.values())
    return dist.has_rsample and not isinstance(_base(dist), D.Categorical | D.OneHotCategorical | D.Bernoulli)


def check_reparameterized(dist: Any, user: str) -> None:
    if not is_reparameterized(dist):
        parts = dist.dists.values() if isinstance(dist, CompositeDistribution) else [dist]
        name = next(type(_base(part)).__name__ for part in parts if not is_reparameterized(part))
        raise TypeError(
            f"{user} differentiates through the action, so it needs a continuous, reparameterised distribution, and "
            f"the actor gives {name}. For discrete actions use a likelihood-ratio term such as ClippedSurrogateLoss."
        )


def add_components(scores: list[Tensor]) -> Tensor:
    """Add the log-probabilities of a composite action's components, over the dimensions that they all have."""
    ndim = min(score.ndim for score in scores)
    flat = [score.flatten(ndim).sum(-1) if score.ndim > ndim else score for score in scores]
    return sum(flat[1:], flat[0])


def draw(dist: Any) -> tuple[Any, Tensor | None]:
    """An action, reparameterised if possible, and its log-probability; ``None`` for a point mass."""
    if isinstance(dist, TanhGaussian):
        return dist.draw()
    if isinstance(dist, CompositeDistribution):
        draws = {name: draw(part) for name, part in dist.dists.items()}
        scores = [score for _, score in draws.values() if score is not None]
        actions = TensorDict({name: action for name, (action, _) in draws.items()}, dist.batch_shape)
        return actions, add_components(scores) if scores else None
    if isinstance(_base(dist), Delta | TanhDelta):
        return dist.rsample(), None
    if not is_reparameterized(dist):
        action = stop_gradient(dist.sample())
    elif hasattr(type(dist), "rsample_and_log_prob"):
        action, score = dist.rsample_and_log_prob()
        return action, widen(score)
    else:
        action = dist.rsample()
    return action, log_prob(dist, action)


def _is_one_hot(dist: Any) -> bool:
    return isinstance(dist, OneHotCategorical) or (isinstance(dist, D.Categorical) and "OneHot" in type(dist).__name__)


def choices_of(dist: Any) -> int | None:
    """How many actions a distribution over indices has."""
    base = _base(dist)
    if not isinstance(base, D.Categorical) or _is_one_hot(base):
        return None
    return getattr(base, "num_samples", None) or base.param_shape[-1]


def action_shape(dist: Any) -> tuple[int, ...]:
    one_hot = _is_one_hot(dist)
    return (
        *dist.batch_shape,
        *((getattr(dist, "num_samples", None) or dist.param_shape[-1],) if one_hot else dist.event_shape),
    )


def as_action(dist: Any, stored: Tensor) -> Tensor:
    """A stored action in a dtype that ``dist.log_prob`` takes, and off a bound where its density has no value."""
    if isinstance(dist, Gaussian | TanhGaussian):
        return stored
    base = _base(dist)
    if isinstance(base, D.Categorical):
        return stored.long().contiguous()
    stored = stored if stored.is_floating_point() else stored.float()
    if isinstance(base, D.Beta):
        return stored.clamp(MARGIN, 1 - MARGIN)
    if isinstance(dist, TruncatedNormal):
        return stored.clamp(dist.low, dist.high)
    ends = _tanh_ends(base, stored, MARGIN)
    return stored if ends is None else stored.clamp(*ends)


def _tanh_ends(base: Any, like: Tensor, margin: float) -> tuple[Tensor, Tensor] | None:
    """The range of a distribution with a ``TanhTransform``, without so many half-ranges at either end."""
    kinds = [type(transform) for transform in getattr(base, "transforms", ())]
    if D.TanhTransform not in kinds:
        return None
    ends = [torch.full_like(like, margin - 1), torch.full_like(like, 1 - margin)]
    for transform in base.transforms[kinds.index(D.TanhTransform) + 1 :]:
        ends = [transform(end) for end in ends]
    return torch.minimum(*ends), torch.maximum(*ends)


def bounds_of(dist: Any, action: Tensor) -> tuple[Any, Any] | None:
    """The range of a distribution that moves a stored action into it, and ``None`` for any other."""
    if isinstance(dist, Gaussian) or not action.is_floating_point():
        return None
    if isinstance(dist, TanhGaussian | TanhNormal | TruncatedNormal):
        return dist.low, dist.high
    return (0.0, 1.0) if isinstance(base := _base(dist), D.Beta) else _tanh_ends(base, action, 0.0)


def log_prob(dist: Any, action: Any) -> Tensor:
    if isinstance(dist, CompositeDistribution):
        return add_components([log_prob(part, action.get(name)) for name, part in dist.dists.items()])
    score = dist.log_prob(action)
    return score if widen(score) is score else _widened(dist).log_prob(_widened(action))


def _widened(x: Any) -> Any:
    """Half precision would round a log-probability by more than a ratio is allowed to move."""
    return map_tensors(lambda leaf: widen(leaf) if leaf.is_floating_point() else leaf, x)


def has_entropy(dist: Any) -> bool:
    """Whether :func:`entropy` needs no sample."""
    if isinstance(dist, CompositeDistribution):
        return all(has_entropy(part) for part in dist.dists.values())
    return not isinstance(dist, TanhGaussian) and (isinstance(dist, Gaussian) or has_analytic_entropy(dist))


def entropy(dist: Any) -> Tensor:
    """The closed form where there is one, and otherwise ``-log_prob`` of a sample, with an unbiased gradient."""
    if isinstance(dist, CompositeDistribution):
        return add_components([entropy(part) for part in dist.dists.values()])
    if isinstance(dist, MaskedCategorical):  # Its own gives NaN for padded indices.
        logits = widen(dist.logits)
        return -(logits.exp() * logits.masked_fill(logits.isneginf(), 0.0)).sum(-1)
    if has_entropy(dist):
        return widen(dist.entropy())
    score = draw(dist)[1]
    if score is None:
        raise TypeError(f"{type(dist).__name__} is a point mass, which has no entropy.")
    if is_reparameterized(dist):
        return -score
    held = stop_gradient(score)
    return -held * (score - held).exp()  # The sample carries no gradient, so its likelihood ratio does.


def _categorical_kl(p: Any, q: Any) -> Tensor:
    # PyTorch's rule gives a NaN gradient where both forbid an action.
    log_p, log_q = widen(p.logits), widen(q.logits)
    forbidden = log_p.isneginf()
    return (log_p.exp() * (log_p.masked_fill(forbidden, 0) - log_q.masked_fill(forbidden, 0))).sum(-1)


def closed_form_kl(p: Any, q: Any) -> Tensor | None:
    """``KL(p || q)``, or ``None`` if it has to be sampled."""
    if isinstance(p, CompositeDistribution) and isinstance(q, CompositeDistribution):
        parts = [closed_form_kl(part, q.dists[name]) for name, part in p.dists.items()]
        return None if any(part is None for part in parts) else add_components(parts)  # type: ignore[arg-type]
    if type(p) is type(q) and type(p) in (Gaussian, TanhGaussian):
        return gaussian_kl(p, q) if type(p) is Gaussian else tanh_gaussian_kl(p, q)
    if isinstance(p, D.Categorical) and isinstance(q, D.Categorical):
        return _categorical_kl(p, q)
    if isinstance(p, D.TransformedDistribution) and isinstance(q, D.TransformedDistribution):
        return None  # PyTorch's rule compares the transforms, which waits for the device and may then refuse.
    return widen(D.kl_divergence(p, q)) if has_analytic_kl(p, q) else None
