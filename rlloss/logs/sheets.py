"""Which lines of a CSV file are its header, and which are its rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain, islice, takewhile, zip_longest
from pathlib import Path
from typing import NamedTuple

from rlloss._extras import require
from rlloss.logs.errors import CUT_OFF, LogError
from rlloss.logs.limits import check_columns

#: The header is among this many lines, and among as many characters as the widest table's first lines take.
FIRST_LINES, _FIRST_CHARACTERS = 200, 1 << 22
_SAMPLE = 1 << 16
# Windows' other code pages cannot be told from cp1252 by the few words of a table.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_VALUE = re.compile(r"\s*(\W{0,2}\d(?!/[^\W\d])|(true|false|nan|-?inf)\s*$)", re.IGNORECASE)


class Sheet(NamedTuple):
    """Each cell's name, what separates them, how many rows of units were passed over, and whether rows hold quotes."""

    names: list[str]
    separator: str
    units: int
    quoted: bool


def _names(row: list[str], above: list[str]) -> list[str]:
    """The names in ``row``. Where one is blank or doubled, the row above may hold it, or its group's name."""
    counts = Counter(row)
    tops = (above + [""] * len(row))[: max(len(row), len(above))]
    groups: Iterable[str] = accumulate(tops, lambda left, own: own or left)
    return [
        (f"{group} {name}".strip() if counts[name] > 1 else name) if name else top
        for name, top, group in zip_longest(row, tops, groups, fillvalue="")
    ]


def _has_values(row: list[str]) -> bool:
    return any(map(_VALUE.match, row))


def _row_names(lines: list[str], rows: list[list[str]], width: int, separator: str) -> list[str]:
    """A blank name for the column of quoted row numbers, above which R writes none."""
    longer = [row for row in rows if any(row[width:])]
    if not longer:
        return []
    numbered = sum(bool(re.match(rf'"\d+"{re.escape(separator)}(?:.*{re.escape(separator)})?[^"]', x)) for x in lines)
    if numbered >= len(rows) and {len(row) for row in rows} == {width + 1}:
        return [""]
    raise LogError(
        f"Row {rows.index(longer[0])} has {len(longer[0])} cells, and the header has {width}. Name every column, and "
        f"put a cell that holds {separator!r} in quotes."
    )


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module's limit on a cell is the whole process's, and lower than DuckDB's on a line."""
    limit = csv.field_size_limit(_FIRST_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _parse(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Rows of cells, and the line after each."""
    reader, rows, ends = csv.reader(lines, delimiter=separator, skipinitialspace=True), [], []
    for row in reader:
        check_columns(len(row))
        rows.append([cell.strip() for cell in row])
        ends.append(reader.line_num)
    return rows, ends


def _check_last_line(body: Path, separator: str, cells: int) -> None:
    """Short rows are filled up, which would hide that the file ends in the middle of one."""
    with body.open("rb") as file:
        file.seek(max(0, body.stat().st_size - _FIRST_CHARACTERS))
        last = file.read().rpartition(b"\n")[2].decode(errors="replace")
    row = next(csv.reader([last], delimiter=separator), [])
    if len(row) < cells and _has_values(row) and '"' not in last:
        raise LogError(f"Its last line ends after {len(row)} of {cells} cells. {CUT_OFF}")


@_long_cells()
def copy_rows(path: Path, body: Path, recognised: Callable[[list[str]], int]) -> Sheet:
    """Write the lines below the header to ``body``, in UTF-8 and with one kind of line end.

    The header is the first row with the most names that are ``recognised``.
    """
    arrow, chardet, clevercsv = (require(name, "offline") for name in ("pyarrow", "chardet", "clevercsv"))
    with arrow.input_stream(path) as file:
        encoding = chardet.detect(file.read(_SAMPLE), include_encodings=_ENCODINGS)["encoding"]
    # Escapes keep two labels apart, whatever their bytes.
    with io.TextIOWrapper(arrow.input_stream(path), encoding or "utf-8", "backslashreplace") as text:
        head = io.StringIO(text.read(_FIRST_CHARACTERS))
        lines = list(islice(head, FIRST_LINES))
        sample = "".join(lines)[:_SAMPLE].replace("\0", "")
        sample = re.sub(r'([^,;\t|"\n]{200})[^,;\t|"\n]+', r"\1", sample)  # It takes long over a long cell.
        dialect = clevercsv.Sniffer().sniff(sample, delimiters=",;\t|")
        separator = (dialect and dialect.delimiter) or ","
        rows, ends = _parse(lines, separator)
        headers = [_names(row, above) for row, above in zip(rows, [[], *rows], strict=False)]
        if not headers:
            raise LogError("The file is empty.")
        top = max(range(len(rows)), key=lambda i: (recognised(headers[i]), not _has_values(rows[i]), -i))
        if not recognised(headers[top]):  # The error that follows should list the likeliest names.
            top = max(range(len(rows)), key=lambda i: sum(map(bool, rows[i])))
        units = list(takewhile(lambda row: not _has_values(row), rows[top + 1 :]))
        start = top + 1 + (len(units) if sum(map(any, units)) <= 3 else 0)
        # The sample may end within its last row.
        below = [row for row in rows[start : max(start + 1, len(rows) - 1)] if any(row[1:])]
        names = headers[top]
        if recognised(names) and below:
            spaced = [f"{separator} " in lines[end - 1] for end in (ends[top], ends[min(start, len(ends) - 1)])]
            if spaced == [True, False] and any(names[max(map(len, below)) :]):
                raise LogError(
                    f"The header has more cells than any row. Put a name that holds {separator!r} in quotes."
                )
            names = _row_names(lines[ends[start - 1] :], below, len(names), separator) + names
        quoted = False
        with body.open("w", encoding="utf-8", newline="") as file:
            for part in chain(lines[ends[start - 1] :], [head.read()], iter(lambda: text.read(1 << 20), "")):
                quoted |= '"' in part
                file.write(part)
    _check_last_line(body, separator, min(map(len, below), default=0))
    # DuckDB drops all that follows a quote which is never closed, unless it meets another, as in this remark.
    with body.open("ab") as file:
        file.write(b'\n"#"\n')
    return Sheet([name.removeprefix("# ") for name in names], separator, sum(map(any, rows[top + 1 : start])), quoted)
