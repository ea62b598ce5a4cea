"""Tables and sentences, as plain text for a terminal and as HTML for a notebook."""

import html
import textwrap
from collections.abc import Sequence
from typing import Self, TypeAlias

#: A sentence, or a table whose first row is its header.
Block: TypeAlias = str | Sequence[Sequence[str]]

WIDTH, WIDEST_CELL = 120, 44


def _plain(block: Block) -> str:
    if isinstance(block, str):
        return textwrap.fill(block, WIDTH, subsequent_indent="  ", break_long_words=False)
    cells = [[textwrap.wrap(x, WIDEST_CELL, break_long_words=False) or [""] for x in row] for row in block]
    rows = [[x[i] if i < len(x) else "" for x in row] for row in cells for i in range(max(map(len, row)))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(max(map(len, cells[0])), ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _html(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{html.escape(block)}</p>"
    tags = ["th", *["td"] * (len(block) - 1)]
    rows = [
        "".join(f'<{tag} style="text-align: left">{html.escape(x)}</{tag}>' for x in row)
        for tag, row in zip(tags, block, strict=True)
    ]
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


class Text(str):
    """A string, which a notebook shows as tables."""

    _html = ""

    @classmethod
    def of(cls, *blocks: Block) -> Self:
        text = cls("\n\n".join(map(_plain, blocks)))
        text._html = "\n".join(map(_html, blocks))
        return text

    def __repr__(self) -> str:
        return str.__str__(self)

    def _repr_html_(self) -> str:
        return self._html
