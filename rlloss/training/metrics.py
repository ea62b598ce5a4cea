"""Metrics that stay on the device until they are written."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchrl.record import CSVLogger
from torchrl.record.loggers import get_logger

from rlloss._extras import require
from rlloss.core.reduction import is_objective
from rlloss.plumbing.faults import check_faults
from rlloss.training.config import RunError
from rlloss.training.files import write_atomically


class Metrics:
    """Averages what is recorded between two writes, and writes it to ``metrics/scalars/NAME.csv``."""

    def __init__(self) -> None:
        self._pending: dict[str, list[Any]] = defaultdict(list)
        self._loggers: list[Any] = []

    def open(
        self, folder: Path, frames: int, *, tensorboard: bool, logger: str = "", run_id: str | None = None
    ) -> None:
        """Start writing, after dropping what a killed run logged beyond its checkpoint at ``frames``.

        Weights & Biases goes on with the run of the same ``run_id``.
        """
        for path in (folder / "metrics").rglob("*.csv"):
            lines = path.read_text().splitlines(keepends=True)
            kept = "".join(line for line in lines if line.endswith("\n") and int(line.split(",")[0]) <= frames).encode()
            write_atomically(path, lambda file, kept=kept: file.write(kept))  # type: ignore[misc]
        self._loggers = [CSVLogger("metrics", log_dir=str(folder))]
        if tensorboard:
            require("tensorboard", "tensorboard")
            from torchrl.record import TensorboardLogger

            self._loggers.append(TensorboardLogger("tensorboard", log_dir=str(folder)))
        if logger:
            try:
                self._loggers.append(get_logger(logger, str(folder / logger), folder.name, wandb_kwargs={"id": run_id}))
            except (ImportError, NotImplementedError) as error:
                raise RunError(f"--logger {logger} cannot be used: {error}") from error

    def record(self, metrics: Mapping[str, Any], calls: int = 1) -> None:
        """``metrics`` may be the means of so many ``calls``."""
        for name, value in metrics.items():
            self._pending[name] += [value.detach() if getattr(value, "requires_grad", False) else value] * calls

    def write(self, frames: int) -> dict[str, float]:
        """Write the means, read back from the device in one transfer. A non-finite loss is an error."""
        check_faults()
        pending, self._pending = self._pending, defaultdict(list)
        on_device = {name: torch.stack(xs).float().mean() for name, xs in pending.items() if isinstance(xs[0], Tensor)}
        means = {name: sum(xs) / len(xs) for name, xs in pending.items() if name not in on_device}
        if on_device:
            device = next((x.device for x in on_device.values() if not x.is_cpu), None)
            means.update(zip(on_device, torch.stack([x.to(device) for x in on_device.values()]).tolist(), strict=True))
        for logger in self._loggers:
            for name, mean in means.items():
                logger.log_scalar(name, mean, step=frames)
        for name, mean in means.items():
            if is_objective(name.rpartition("/")[2]) and not math.isfinite(mean):
                raise RunError(
                    f"The loss is not finite: {name} is {mean} at frame {frames}. The last checkpoint is from before "
                    "that. Try a lower learning rate, or smaller rewards and observations."
                )
        return means

    def close(self) -> None:
        for logger in self._loggers:
            if close := getattr(logger.experiment, "finish", None) or getattr(logger.experiment, "close", None):
                close()
        self._loggers = []
