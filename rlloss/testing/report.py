"""What a check that did not fail has to say."""

from dataclasses import dataclass, field
from typing import Any

from rlloss.plumbing.tables import Text


class NotApplicable(Exception):
    """A law found nothing to look at."""


def need(condition: Any, reason: str) -> None:
    """End the present law, which then counts neither as held nor as broken, unless ``condition`` holds."""
    if not condition:
        raise NotApplicable(reason)


@dataclass(repr=False)
class Report:
    """Which checks held, and which did not apply. It prints as a table.

    Attributes:
        held: The names of those that looked at something, and found it right.
        not_applied: Why each of the others had nothing to look at, or was left out.
    """

    held: list[str] = field(default_factory=list)
    not_applied: dict[str, str] = field(default_factory=dict)

    def _text(self) -> Text:
        held = f"Held: {', '.join(self.held) or 'nothing'}."
        reasons: dict[str, list[str]] = {}
        for name, reason in self.not_applied.items():
            reasons.setdefault(reason, []).append(name)
        rows = [[", ".join(names), reason] for reason, names in reasons.items()]
        return Text.of(held, [["Did not apply", "Because"], *rows]) if rows else Text.of(held)

    def __repr__(self) -> str:
        return str(self._text())

    def _repr_html_(self) -> str:
        return self._text()._repr_html_()
