"""The supervised stages before offline SAC. Each owns a range of the run's updates, so a resume finds its place."""

from collections.abc import Callable, Iterator

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import rlloss
from rlloss.recipes.parts.offline.config import Config
from rlloss.recipes.parts.offline.data import split
from rlloss.training.early_stopping import EarlyStopping
from rlloss.training.run import Run

CHECK_EVERY = 100
MOST_CHECKED_ROWS = 5000


class Schedule:
    """Hands out consecutive ranges of the run's updates."""

    def __init__(self, run: Run) -> None:
        self.run, self.end = run, 0

    def stage(self, updates: int) -> Iterator[int]:
        """The updates of the next stage, counted from 0, that are still to be made."""
        start, self.end = self.end, self.end + updates
        if self.run.frames < self.end:
            for frames in self.run.steps(self.end):
                yield frames - start - 1

    def skip_rest(self) -> None:
        self.run.frames = self.end


def draw(rows: TensorDictBase, count: int) -> TensorDictBase:
    return rows[torch.randint(len(rows), (count,), device=rows.device)]


class Fit:
    """Minimises ``loss`` on most of ``rows`` until it stops improving on the rest, and keeps the best weights.

    Args:
        name: The prefix of its metrics and of its entries in a checkpoint.
        loss: What to minimise.
        network: What it trains.
        rows: The data.
    """

    def __init__(
        self, run: Run, config: Config, name: str, loss: rlloss.Loss, network: nn.Module, rows: TensorDictBase
    ) -> None:
        self.run, self.config, self.name, self.loss = run, config, name, loss
        self.rows, self.checked = split(rows, min(0.1, MOST_CHECKED_ROWS / len(rows)), config.seed)
        is_model, parameters = isinstance(loss, rlloss.ModelLikelihoodLoss), loss.trained_parameters()
        if is_model and config.bootstrap:
            generator = torch.Generator().manual_seed(config.seed)
            ones = torch.ones(len(self.rows), getattr(network, "members", 1), device="cpu")
            self.rows["member_weight"] = torch.poisson(ones, generator).to(run.device)
        if is_model and config.weight_decay:
            groups = {
                "weights": [p for p in parameters if p.ndim > 2],
                "bounds": [p for p in parameters if p.ndim <= 2],
            }
            self.optimizer = run.adam(groups, config.fit_lr, decoupled_weight_decay=True)
            self.optimizer.param_groups[0]["weight_decay"] = config.weight_decay
        else:
            self.optimizer = run.adam(parameters, config.fit_lr)
        self.stopping = EarlyStopping(network, config.patience, getattr(network, "members", 1))
        self.components = {name: loss, f"{name}_optimizer": self.optimizer, f"{name}_stopping": self.stopping}

    def _held_out_loss(self) -> Tensor:
        if isinstance(self.loss, rlloss.ModelLikelihoodLoss):
            return self.loss.member_nll(self.checked)
        return rlloss.total(self.loss.diagnostics(self.checked))

    def train(self, schedule: Schedule, updates: int, then: Callable[[Tensor], None]) -> None:
        """``then`` gets the best held-out losses, within the last update so that no checkpoint comes between."""
        run = self.run
        fit = run.update(self.loss, self.optimizer, tau=None, prefix=f"{self.name}/")
        for update in schedule.stage(updates):
            for group in self.optimizer.param_groups:
                rate = self.config.fit_lr * (1 - update / updates)
                group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
            fit(draw(self.rows, self.config.batch_size))
            last = update == updates - 1
            if last or (update + 1) % CHECK_EVERY == 0:
                held_out = self._held_out_loss()
                run.record({f"{self.name}/held_out": held_out.mean()})
                if self.stopping.should_stop(held_out) or last:
                    self.stopping.restore()
                    then(self.stopping.best_loss)
                    schedule.skip_rest()


def step(run: Run, name: str, loss: rlloss.Loss, optimizer: torch.optim.Optimizer, batch: TensorDictBase) -> None:
    """One eager update, whose metrics are recorded under ``name``."""
    out = rlloss.Update(loss, optimizer, tau=None)(batch)
    run.record({f"{name}/{key}": value for key, value in out.items()})
