"""Copies of networks that move only when told to."""

from rlloss.networks.targets import Pair, Target, follow


class Snapshot(Target):
    """A copy without gradients that ``update_targets`` and TorchRL's updaters pass over."""

    def pairs(self) -> list[Pair]:
        return []

    def refresh(self) -> None:
        """Copy the source as it is now."""
        follow(super().pairs(), 1.0)
