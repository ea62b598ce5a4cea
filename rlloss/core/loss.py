"""The base of every loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rlloss import migrations
from rlloss.batch.context import Context, context_for
from rlloss.batch.pieces import piece_of
from rlloss.batch.stored_outputs import detach_stored
from rlloss.core import ddp
from rlloss.core.broadcasts import checked_terms
from rlloss.core.calling import LossMeta
from rlloss.core.description import describe
from rlloss.core.literal_keys import literal_keys
from rlloss.core.reduction import TD_ERROR, Reduction, Terms, check_reduction, priority, reduce_term
from rlloss.core.renaming import rename_below
from rlloss.core.settings import hand_on, set_estimator
from rlloss.core.target_updaters import TargetUpdaters, is_torchrls
from rlloss.networks.noise import let_noise_learn
from rlloss.networks.targets import follow
from rlloss.plumbing.coefficients import Tunable
from rlloss.plumbing.devices import gpus_of
from rlloss.plumbing.draws import PrivateDraws
from rlloss.plumbing.entries import new_batch, put, scratch
from rlloss.plumbing.faults import Flag
from rlloss.plumbing.freezing import keeping_statistics, walk
from rlloss.plumbing.keys import Key, Keys, Renamable, accepted, unique
from rlloss.plumbing.modes import training_modes
from rlloss.plumbing.tables import Text
from rlloss.plumbing.torchrl_internals import LossBase, drop_target_reminder

Routes = Mapping[str, Sequence[nn.Module]]
# They count when they are there, so they are no `in_keys`.
OPTIONAL_KEYS = ("priority", "priority_weight", "action_mask")


class Loss(Renamable, Tunable, TargetUpdaters, LossBase, metaclass=LossMeta):
    """A TorchRL ``LossModule`` made from per-row terms. A subclass writes :meth:`terms` and :meth:`trains`.

    A call returns a ``TensorDict`` of objectives (``loss_*``) and detached metrics. It writes nothing into the batch
    but ``td_error``, if a term gives one and the batch is not locked, and a world model's ``fresh_belief``. Called
    with keyword tensors instead, such as ``observation=`` and ``next_reward=``, it returns the objectives as a tuple.

    Args:
        reduction: ``"mean"`` or ``"sum"`` over the valid rows, or ``"none"`` for ``[*batch]`` with zero on masked
            rows. Further dimensions are always averaged, and so are metrics unless it is ``"none"``.
        keys: Other names for the batch's entries, as for :meth:`set_keys`.

    >>> class ActionPenalty(Loss):
    ...     def __init__(self, actor):
    ...         super().__init__()
    ...         self.actor = actor
    ...
    ...     def terms(self, ctx):
    ...         action, _ = ctx.sample(self.actor)
    ...         return {"loss_penalty": action.square().sum(-1)}
    ...
    ...     def trains(self):
    ...         return {"loss_penalty": [self.actor]}
    """

    @dataclass
    class _AcceptedKeys:
        priority: Key = "td_error"
        priority_weight: Key = "priority_weight"

    #: Set by a term that learns from the observation after a termination, which most terms must ignore.
    reads_final_observation = False

    if not TYPE_CHECKING:
        # LossModule adapts these to its functional parameters; plain submodules need the originals.
        named_parameters = nn.Module.named_parameters
        __getattr__ = nn.Module.__getattr__
        __repr__ = nn.Module.__repr__

    def __init__(self, *, reduction: Reduction = "mean", keys: Keys | None = None) -> None:
        super().__init__()
        drop_target_reminder(self)
        self._initial_keys = dict(keys or {})
        self.reduction = check_reduction(reduction)

    def __setattr__(self, name: str, value: Any) -> None:
        built = "_modules" in self.__dict__ and "_initial_keys" not in self.__dict__
        if not (built and not hasattr(self, name) and hand_on(self, name, value)):
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.pickled_module(type(self), state))

    def terms(self, ctx: Context) -> Terms:
        """Tensors ``[*batch, ...]`` by name: objectives if it starts with ``loss_``, and otherwise metrics.

        A term may instead be a scalar from ``ctx.mean``, or a :class:`~rlloss.Masked` pair. One named ``td_error``
        becomes the rows' replay priority.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement terms(ctx).")

    def trains(self) -> Routes:
        """The modules that each objective's gradient reaches."""
        raise NotImplementedError(f"{type(self).__name__} must implement trains(), as in {{'loss_x': [self.actor]}}.")

    def diagnose(self, ctx: Context) -> Terms:
        """Metrics that cost too much for every update, and that only :meth:`diagnostics` computes."""
        return {}

    def differentiates(self, component: nn.Module) -> bool:
        """Whether a gradient passes through the results of ``component``, which may otherwise keep no graph."""
        return _any_differentiates(self, component)

    def reads(self) -> list[Key]:
        """The entries read from the batch itself; by default, this loss's own keys that no network of it writes.

        Keys that :meth:`terms` spells out, as in ``ctx["advantage"]``, count without it.
        """
        written = [key for child in self.children() for key in getattr(child, "out_keys", ())]
        own = [getattr(self.tensor_keys, name) for name in accepted(self) if name not in OPTIONAL_KEYS]
        return [key for key in own if key is not None and key not in written]

    @property
    def in_keys(self) -> list[Key]:
        """The entries that the networks and the terms read. Optional ones, such as masks, are not listed."""
        networks = [key for child in self.children() for key in getattr(child, "in_keys", ())]
        return unique([*networks, *self.reads(), *self._spelled_out()])

    def _spelled_out(self) -> list[Key]:
        return [key for kind in type(self).__mro__ if "terms" in vars(kind) for key in literal_keys(kind.terms)]  # type: ignore[attr-defined]

    @property
    def out_keys(self) -> list[Key]:
        """The objectives."""
        try:
            return list(self.trains())
        except NotImplementedError:
            return []

    def context(self, batch: TensorDictBase) -> Context:
        """The view of ``batch`` that a call would pass to :meth:`terms`."""
        ctx = context_for(self, batch)
        if ctx.shape.numel() == 0:
            raise ValueError(
                f"{type(self).__name__} got an empty batch, of shape {list(ctx.shape)}. Collect data first."
            )
        ctx.reduction = check_reduction(self.reduction)
        detach_stored(ctx, self)
        let_noise_learn(self)
        if (piece := piece_of(ctx)) is not None:
            piece.as_read = scratch(ctx.batch)
        return ctx

    def priority_weight(self, ctx: Context) -> Tensor | None:
        """The rows' importance weights from a prioritized buffer, ``[*batch]``, if the batch has them."""
        key = self.tensor_keys.priority_weight
        weight = ctx.get(key) if self.use_prioritized_weights else None
        if weight is None:
            return None
        return ctx.as_column(key, weight.detach(), weight.new_empty((*ctx.shape, 1))).squeeze(-1)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        with Flag(type(self).__name__) as flag:
            ctx = self.context(tensordict)
            terms = checked_terms(self, ctx)
        return self._output(tensordict, ctx, dict(terms), flag)

    def _output(self, tensordict: TensorDictBase, ctx: Context, terms: dict[str, Any], flag: Flag) -> TensorDict:
        ctx.forget()
        error: Any = terms.pop(TD_ERROR, None)
        weight = self.priority_weight(ctx)
        output = flag.spoil({name: reduce_term(ctx, name, term, weight) for name, term in terms.items()})
        ddp.touch_parameters(self, output)
        if error is not None:
            ctx.write(self.tensor_keys.priority, priority(ctx, error))
        for key, x in () if tensordict.is_locked else ctx.written.items():
            if x.shape == tensordict.batch_size:
                put(tensordict, key, x)
            else:
                tensordict.set(key, x)
        result = new_batch({}, tensordict.batch_size if ctx.reduction == "none" else torch.Size())
        for name, x in output.items():
            put(result, name, x)
        return result

    def diagnostics(self, batch: TensorDictBase) -> TensorDict:
        """The means of all terms, and the further metrics of :meth:`diagnose`, as detached scalars.

        Call it when you log. It leaves the batch, the running statistics and the random state as they were.
        """
        flag = Flag(type(self).__name__)
        with flag, torch.no_grad(), PrivateDraws(gpus_of(self)), training_modes(), keeping_statistics(self):
            ctx = self.context(batch)
            ctx.reduction = "mean"
            terms = {**self.terms(ctx), **self.diagnose(ctx)}
            terms.pop(TD_ERROR, None)
            weight = self.priority_weight(ctx)
            means = {name: reduce_term(ctx, name, term, weight) for name, term in terms.items()}
        return TensorDict(flag.spoil(means))

    def trained_parameters(self) -> list[nn.Parameter]:
        """The parameters that some objective reaches, each once: what to give an optimiser."""
        modules = [module for route in self.trains().values() for module in route]
        return list(dict.fromkeys(p for module in modules for p in module.parameters() if p.requires_grad))

    def update_targets(self, tau: float) -> None:
        """A soft update of every target below this loss: ``target <- (1 - tau) * target + tau * source``.

        Weights and batch norm's statistics are Polyak-averaged, and other buffers, such as a normaliser's, are copied.
        A :class:`~rlloss.Target` with a ``tau`` or ``every`` of its own keeps to those.
        """
        if not self._move_targets(tau):
            raise ValueError(f"{type(self).__name__} holds no Target, so update_targets has nothing to move.")

    def describe(self) -> Text:
        """One screen on this loss: its parts, weights, coefficients and estimators, who trains what, and the keys.

        Print it, or let a notebook show it as a table.
        """
        return describe(self)

    def make_value_estimator(self, value_type: Any = None, **settings: Any) -> Any:
        """As in TorchRL, for a loss with one estimator: set its ``gamma`` or ``lmbda``, or put another in its place."""
        if set_estimator(self, value_type, settings):
            return self
        return super().make_value_estimator(value_type, **settings)  # type: ignore[misc]

    def set_keys(self, **keys: Key | None) -> None:
        """Rename entries, as in ``set_keys(action=("agents", "action"))``, in every part and estimator that has them.

        ``None`` restores a default.
        """
        rename_below(self, keys)

    def reset_parameters_recursive(self) -> None:
        """Initialise the trained networks anew, and set their targets to them."""
        trained = set(ddp.learning_parameters(self))
        for module in walk(self):
            if is_torchrls(module):
                cast(Any, module).reset_parameters_recursive()
            elif hasattr(type(module), "reset_parameters") and not trained.isdisjoint(module.parameters()):
                cast(Any, module).reset_parameters()
        follow(self._target_pairs(), 1.0)

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        return ddp.ignored_parameters(self)


def _any_differentiates(holder: nn.Module, component: nn.Module) -> bool:
    return any(
        child.differentiates(component) if isinstance(child, Loss) else _any_differentiates(child, component)
        for child in holder.children()
    )
