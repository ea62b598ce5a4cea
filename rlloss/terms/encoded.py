"""One encoder in front of all the parts of a loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlloss.batch import n_steps
from rlloss.batch.context import Context
from rlloss.batch.episodes import EpisodeKeys, read_terminated
from rlloss.core.compose import Compose
from rlloss.core.estimator import Estimator
from rlloss.core.loss import Loss, Routes
from rlloss.core.reduction import TD_ERROR, Reduction, Terms, is_objective, objectives, priority
from rlloss.core.schedule import is_resting, parts_by_path
from rlloss.core.torchrl_parts import terms_of
from rlloss.functional.gradients import stop_gradient
from rlloss.functional.statistics import select
from rlloss.plumbing.calls import call, check_keyed
from rlloss.plumbing.entries import fetch, scratch
from rlloss.plumbing.freezing import walk
from rlloss.plumbing.keys import Key, Keys, accepted, as_path, under_next, unique
from rlloss.plumbing.names import nearest


def _only_adds_up(loss: Any) -> bool:
    return isinstance(loss, Compose) and type(loss).terms is Compose.terms and type(loss).forward is Loss.forward


class Encoded(Compose):
    """``loss`` on the outputs of ``encoder``, which runs once on the rows and once on their successors.

    It has the parts, weights and outputs of ``loss``, whose networks read what the encoder writes. Target networks
    read the same features: the encoder has no target. To act, run ``TensorDictSequential(encoder, actor)``.
    Methods of ``loss`` itself, such as MPO's ``duals``, stay with it, and do not run the encoder.

    Args:
        loss: A composition, such as :class:`~rlloss.SACLoss`.
        encoder: A module that reads and writes a TensorDict.
        trained_by: The parts whose gradients reach the encoder, one of an inner composition as ``"sac.qvalue"``. All
            others get constants.
        augment: A module, such as :class:`~rlloss.modules.RandomShift`, that changes the encoder's inputs, for the
            rows and for their successors apart. The parts see the entries as they are stored.
    """

    def __init__(
        self,
        loss: Compose,
        encoder: nn.Module,
        trained_by: Sequence[str] = ("qvalue",),
        augment: nn.Module | None = None,
        *,
        reduction: Reduction = "mean",
        keys: Keys | None = None,
    ) -> None:
        if not _only_adds_up(loss):
            raise TypeError(f"Encoded takes a plain Compose. Make this {type(loss).__name__} a part of one.")
        super().__init__(dict(loss.parts.items()), reduction=reduction, keys=keys)
        self.weights = loss.weights
        self.encoder: Any = check_keyed("encoder", encoder)
        self.augment: Any = None if augment is None else check_keyed("augment", augment)
        self.trained_by = (trained_by,) if isinstance(trained_by, str) else tuple(trained_by)
        self._as_last_read = self._features()
        self._check()

    def _check(self) -> None:
        parts = parts_by_path(self)
        for path in self.trained_by:
            if path not in parts:
                raise ValueError(f"trained_by names {path!r}.{nearest(path, parts)} The parts are {list(parts)}.")
            for outer in (name for name in parts if path.startswith(f"{name}.") and not _only_adds_up(parts[name])):
                raise ValueError(f"{outer!r} has terms of its own, so trained_by can name it only as a whole.")
        if not self._as_last_read[0]:
            raise ValueError(f"The encoder writes {list(self.encoder.out_keys)}, which no part reads.")
        if self.augment is not None and not set(self.augment.out_keys) <= set(self.encoder.in_keys):
            raise ValueError(
                f"augment changes {list(self.augment.out_keys)}, and the encoder reads {list(self.encoder.in_keys)}. "
                "Give augment those in_keys."
            )
        own = set(self.encoder.parameters())
        for name, part in self.parts.items():
            if not own.isdisjoint(part.parameters()):
                raise ValueError(f"The part {name!r} holds the encoder. Build its networks on the encoder's outputs.")

    def _features(self) -> tuple[list[Key], bool]:
        """What the encoder writes and a part reads, and whether one reads it of the successors too."""
        read = super().in_keys
        written = [key for key in self.encoder.out_keys if as_path(key)[0] != "next"]
        features = [key for key in written if key in read or under_next(key) in read]
        return features, any(under_next(key) in read for key in features)

    @property
    def in_keys(self) -> list[Key]:
        inputs, (features, looks_ahead) = list(self.encoder.in_keys), self._features()
        written: list[Key] = [*features, *map(under_next, features)]
        others = [key for key in super().in_keys if key not in written]
        return unique([*inputs, *(map(under_next, inputs) if looks_ahead else ()), *others])

    def _encode(self, td: TensorDictBase, keys: list[Key]) -> dict[Key, Tensor]:
        td = scratch(td) if self.augment is None else call(self.augment, scratch(td))
        td = call(self.encoder, td)
        return {key: fetch(td, key) for key in keys}

    def _next_entries(self, ctx: Context, features: list[Key]) -> dict[Key, Tensor]:
        """The successors' features, and the flags of n-step rows, which augmented features could not prove."""
        holders: list[Any] = [module for module in walk(self) if "traj_ids" in accepted(module)]
        keys, inputs = holders[0].tensor_keys if holders else EpisodeKeys(), self.encoder.in_keys
        if self.reads_final_observation:
            after = ctx.following(inputs, keys)
            found = self._encode(after.batch, features)
            # A final observation that is not finite stays so, for the part that must leave it out.
            kept: Any = after.mask
            kept = kept if ctx.mask is None else kept | ~ctx.mask
            found = {key: select(x, kept, torch.nan) if x.is_floating_point() else x for key, x in found.items()}
        else:
            found = self._encode(ctx.successors(inputs, keys), features)
        if ctx.get(keys.steps_to_next_obs) is not None:
            found[keys.terminated] = terminated = read_terminated(ctx, keys)
            for estimator in (x for x in holders if isinstance(x, Estimator)):
                n_steps.discount(ctx, keys, estimator.gamma, terminated)  # For its checks.
        return {under_next(key): x for key, x in found.items()}

    def _views(self, ctx: Context) -> tuple[Context, Context]:
        """The batch with the features as constants, and with their gradient."""
        if not torch.compiler.is_compiling() and (now := self._features()) != self._as_last_read:
            self._as_last_read = now  # For torch.compile, which cannot trace the search.
        features, looks_ahead = self._as_last_read
        entries = self._next_entries(ctx, features) if looks_ahead else {}
        entries |= self._encode(ctx.batch, features)
        views = ctx.replacing({key: stop_gradient(x) for key, x in entries.items()}), ctx.replacing(entries)
        views[0].reduction = views[1].reduction = ctx.reduction
        return views

    def _over_parts(self, loss: Compose, prefix: str, visit: Callable[[Any, bool], Any], join: Any, rests: Any) -> Any:
        """``join(loss, results by name)``, from ``visit(part, trains the encoder)`` for the parts below ``loss``."""
        results = {}
        for name, part in loss.parts.items():
            path = prefix + name
            if rests(loss, name):
                continue
            if path not in self.trained_by and any(each.startswith(f"{path}.") for each in self.trained_by):
                results[name] = self._over_parts(part, f"{path}.", visit, join, rests)  # type: ignore[arg-type]
            else:
                results[name] = visit(part, path in self.trained_by)
        return join(loss, results)

    def terms(self, ctx: Context) -> Terms:
        views = self._views(ctx)

        def join(loss: Compose, results: dict[str, dict[str, Any]]) -> Terms:
            errors = [priority(ctx, terms.pop(TD_ERROR)) for terms in results.values() if TD_ERROR in terms]
            for name, terms in results.items():
                terms |= {key: loss.weights.scale(name, x) for key, x in terms.items() if is_objective(key)}
            return loss._gather(results) | ({TD_ERROR: torch.stack(errors, -1)} if errors else {})

        terms = self._over_parts(
            self, "", lambda part, trains: dict(terms_of(part, views[int(trains)])), join, is_resting
        )
        for view in views:
            view.forget()
            for key, x in view.written.items():
                ctx.write(key, x)
        return terms

    def diagnose(self, ctx: Context) -> Terms:
        return super().diagnose(self._views(ctx)[0])

    def trains(self) -> Routes:
        def routes(part: Any, trains: bool) -> dict[str, Any]:
            own: Mapping[str, Any] = part.trains() if isinstance(part, Loss) else {}
            encoder = [self.encoder] if trains else []
            return dict.fromkeys(objectives(part.out_keys)) | {name: [*route, *encoder] for name, route in own.items()}

        gathered = self._over_parts(self, "", routes, Compose._gather, lambda *_: False)
        return {name: route for name, route in gathered.items() if route is not None}

    def trained_parameters(self) -> list[nn.Parameter]:
        own = [p for p in self.encoder.parameters() if p.requires_grad and self.trained_by]
        return [*super().trained_parameters(), *own]
