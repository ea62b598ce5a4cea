"""CSV and Parquet files, which DuckDB reads."""

import glob
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlloss._extras import require
from rlloss.logs import times
from rlloss.logs.columns import TIMES, Block
from rlloss.logs.errors import CUT_OFF, LogError
from rlloss.logs.limits import check_columns, check_levels
from rlloss.logs.numbers import numbers, settled_mark
from rlloss.logs.sheets import FIRST_LINES, copy_rows

ROWS_AT_ONCE = 16_384
_SETTINGS = {"threads": 1, "autoinstall_known_extensions": False}
_A_TIME = "a number, or a time such as 2024-01-31 08:00:00, was expected. Rows that are in order need no time."
_A_LABEL = "every row needs its episode. Fill in merged cells, and remove any row of totals."
_EXPECTED = {"time": _A_TIME, "order": _A_TIME, "episodes": _A_LABEL}


class _UnknownMark(Exception):
    """A cell has a comma, and the decimal mark is not yet known."""


def _literal(path: Path) -> str:
    return glob.escape(str(path.resolve()))


class Table:
    """A file's columns, of which the wanted ones are read in one pass.

    Attributes:
        names: The columns' names.
        left_out: How many rows are no steps, by reason.
    """

    def __init__(self, decimal_comma: bool = False) -> None:
        self._duckdb, self._arrow = require("duckdb", "offline"), require("pyarrow", "offline")
        self._compute = require("pyarrow.compute", "offline")
        self._mark = "," if decimal_comma else None
        self._held = ExitStack()
        self._connection = self._held.enter_context(self._duckdb.connect(config=_SETTINGS))
        self._connection.execute("SET TimeZone = 'UTC'")
        # In a notebook without widgets the bar is off, and setting it raises.
        if self._connection.sql("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
            self._connection.execute("SET enable_progress_bar = false")
        self.names, self.left_out = list[str](), dict[str, int]()
        self._separator, self._spelled_out = ",", set[str]()
        self._reading = self._held.enter_context(ExitStack())

    def open_parquet(self, files: Sequence[Path]) -> None:
        schema = require("pyarrow.parquet", "offline").read_metadata(files[0]).schema
        check_columns(len(schema))
        for column in map(schema.column, range(len(schema))):
            check_levels(column.path.partition(".")[0], column.path.count(".") - column.max_repetition_level)
        with self._plain_errors():
            rows = self._connection.read_parquet(list(map(_literal, files)), hive_partitioning=False)
            self._keep(rows, rows.columns)

    def open_csv(self, path: Path, recognised: Callable[[list[str]], int]) -> None:
        body = Path(self._held.enter_context(tempfile.TemporaryDirectory()), "rows.csv")
        try:
            sheet = copy_rows(path, body, recognised)
        except OSError as error:
            raise LogError(f"It cannot be copied to {body.parent.parent}, where it is read ({error}).") from error
        self._separator, self.left_out = sheet.separator, {"they hold units or names, and no values": sheet.units}
        # As text: types that are guessed from the first rows would round a later 0.5 to a whole number.
        cells = {f"c{i}": "VARCHAR" for i in range(len(sheet.names))}
        dialect = {"sep": sheet.separator, "quotechar": '"', "escapechar": '"', "null_padding": True, "header": False}
        # Only the serial scanner takes line ends within quotes beside short rows, but it keeps the file in memory.
        scanner = {"parallel": not sheet.quoted, "buffer_size": 1 << 22}
        options = {"auto_detect": False, "hive_partitioning": False, **scanner}
        first, *others = cells or ["c0"]
        # Blank rows are no steps, nor is a remark or a code fence on a line of its own.
        filled = [f"nullif(trim({cell}), '')" for cell in others]
        filled += [f"regexp_extract({first}, '^\\s*[^\\s#`]')"]
        with self._plain_errors():
            rows = self._connection.read_csv(_literal(body), columns=cells or {first: "VARCHAR"}, **dialect, **options)
            names = [name or f"column{i}" for i, name in enumerate(sheet.names or [""])]
            self._keep(rows.filter(f"coalesce({', '.join(filled)}) <> ''"), names)

    def _keep(self, rows: Any, names: list[str]) -> None:
        self._rows, self.names = rows, list(dict.fromkeys(names))
        self._counts = Counter(name.strip().lower() for name in names)
        self._cells = {name: f"#{i + 1}" for i, name in enumerate(names)}
        self._kinds = dict(zip(names, map(str, rows.types), strict=True))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def count(self) -> int:
        return self._rows.count("*").fetchall()[0][0]

    def close(self) -> None:
        self._held.close()

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._duckdb.Error, OSError) as error:
            # What follows this word is advice on DuckDB's own options.
            cause = " ".join(str(error).partition("Possible")[0].split())
            advice = "No row may have more cells than the header, and each quote must be closed."
            advice = f"Lines are counted below the header. {advice}" if "CSV" in cause else CUT_OFF
            raise LogError(f"It cannot be read as a table ({cause[:300]}). {advice}") from error

    def _expression(self, role: str, name: str) -> str:
        if self._counts[name.strip().lower()] > 1:
            raise LogError(f"Several columns are named {name!r}. Rename all but one.")
        cell, kind = self._cells[name], self._kinds[name]
        if role == "episodes":
            # Labels that look alike are one episode.
            label = f"nfc_normalize(trim(replace({cell}::VARCHAR, chr(160), ' ')))"
            return f"CASE WHEN {cell} IS NOT NULL THEN (hash({label}) >> 12)::DOUBLE END"
        if kind.startswith(("STRUCT", "MAP", "BLOB")):
            raise LogError(f"{name!r} holds {kind[:60]} values, and numbers or lists of them were expected.")
        if kind.endswith("]"):
            return f"{cell}::FLOAT{'[]' * kind.count('[')}"
        if role in TIMES and kind.startswith(("TIMESTAMP", "DATE", "INTERVAL")):
            return f"epoch({cell})"
        return f"{cell}::VARCHAR" if kind.startswith(("VARCHAR", "TIME")) else f"TRY_CAST({cell} AS DOUBLE)"

    def _batches(self, expressions: Sequence[str], rows: int | None = None, start: int = 0) -> Any:
        self._reading.close()  # A connection serves one query at a time.
        query = self._rows.select(", ".join(f"{expression} AS e{i}" for i, expression in enumerate(expressions)))
        query = query if rows is None else query.limit(rows, start)
        return self._reading.enter_context(query.to_arrow_reader(ROWS_AT_ONCE))

    def _refuse(self, role: str, name: str, row: int) -> None:
        cell, *later = self._batches([f"{self._cells[name]}::VARCHAR"], 2, row).read_all().column(0).to_pylist()
        advice = "a number was expected."
        if cell is None and not later:
            advice += " That is the last row: remove it if it holds totals or a note, or was cut off."
        elif cell is None:
            advice += " Fill it in, or remove the row and name a column for 'time', so that the gap is seen."
        elif cell.strip() == name:
            advice += " The header is repeated there. Remove it, or name a column for 'time' so that a restart is seen."
        elif self._mark and numbers(self._arrow.array([cell]), "," if self._mark == "." else ".").null_count == 0:
            advice = f"the decimal mark is {self._mark!r}, as other cells or --decimal-comma say. Use one throughout."
        found = "is empty" if cell is None else f"holds {cell[:80]!r}"
        raise LogError(
            f"{name!r} {found} in row {row}, counted from 0 below the header, and {_EXPECTED.get(role, advice)}"
        )

    def _find_mark(self, names: Sequence[str], rows: int | None = None) -> str | None:
        """The decimal mark, if one of these columns' cells settles it."""
        texts = [self._cells[name] for name in names if self._kinds[name] == "VARCHAR"]
        if not texts:
            return None
        for batch in self._batches(texts, rows):
            if mark := settled_mark(self._arrow.concat_arrays(batch.columns)):
                return mark
        return None

    def _parsed(self, name: str, cells: Any, start: int) -> Any:
        if self._mark != "," and name not in self._spelled_out:
            with suppress(self._arrow.ArrowInvalid):
                return self._compute.ascii_trim_whitespace(cells).cast("double")
            self._spelled_out.add(name)
        found = numbers(cells, self._mark or ".")
        if self._mark is None:
            either = self._compute.or_(found.is_valid(), numbers(cells, ",").is_valid())
            row = self._compute.and_kleene(either, self._compute.match_substring(cells, ",")).index(True).as_py()
            if row >= 0:
                raise _UnknownMark(f"{name!r} holds {cells[row].as_py()!r} in row {start + row}")
        return found

    def _values(self, role: str, name: str, cells: Any, start: int) -> np.ndarray:
        """One batch of a column, as ``[rows, width]``."""
        rows = len(cells)
        if self._arrow.types.is_string(cells.type):
            cells = self._parsed(name, cells, start)
        # Nothing reads what follows a termination, and other gaps there are reported later.
        if cells.null_count and not role.startswith("next_"):
            self._refuse(role, name, start + cells.is_null().index(True).as_py())
        while hasattr(cells, "value_lengths"):
            widths = cells.value_lengths().to_numpy(zero_copy_only=False)
            if not widths.all() or (widths != widths[0]).any():
                row = start + ((widths != widths[0]) | (widths == 0)).argmax() * rows // len(widths)
                raise LogError(f"{name!r} holds a list that is empty or of another length in row {row}.")
            cells = cells.flatten()
        return cells.to_numpy(zero_copy_only=False).reshape(rows, -1)

    def _time(self, role: str, name: str, cells: Any, blocks: dict[str, Block]) -> np.ndarray:
        """The seconds in a column of text."""
        if cells.null_count:
            self._refuse(role, name, cells.is_null().index(True).as_py())
        self._reading.close()
        time, period = times.seconds(name, cells, self._connection)
        if np.isnan(time).any():
            self._refuse(role, name, int(np.isnan(time).argmax()))
        if not period:
            return time
        labels = blocks["episodes"].values if "episodes" in blocks else np.zeros((len(time), 1))
        return times.past_midnight(name, time, labels.view(f"V{labels[0].nbytes}")[:, 0], period)

    def _is_written_time(self, role: str, names: Sequence[str]) -> bool:
        if role not in TIMES or len(names) > 1 or self._kinds[names[0]] not in ("VARCHAR", "TIME"):
            return False
        first = self._batches([self._expression(role, names[0])], 1).read_all().column(0).combine_chunks()
        return all(numbers(first, mark).null_count for mark in ".,")

    def _joined(self, role: str, names: Sequence[str]) -> Sequence[str]:
        """A date and a clock time in two columns, as one."""
        if role not in TIMES or len(names) != 2:
            return names
        name, cell = " ".join(names), " || ' ' || ".join(f"{self._cells[name]}::VARCHAR" for name in names)
        if ":" not in str(self._batches([cell], 1).read_all().column(0).to_pylist()):
            return names
        self._cells[name], self._kinds[name] = f"({cell})", "VARCHAR"
        return [name]

    def _drop_headers(self, names: Sequence[str]) -> None:
        """A logger that appends to a file may write its header again."""
        cells = [f"trim({self._cells[name]})" for name in names]
        texts = [str(self._duckdb.ConstantExpression(name)) for name in names]
        differs = f"[{', '.join(cells)}] IS DISTINCT FROM [{', '.join(texts)}]"
        self._rows = self._rows.filter(
            f"CASE WHEN contains({self._cells[names[0]]}, {texts[0]}) THEN {differs} ELSE true END"
        )

    def _blocks(self, roles: Mapping[str, Sequence[str]], written: Sequence[str]) -> dict[str, Block]:
        """Times that are ``written`` out stay text until their column is whole, since any cell may settle its order."""
        chunks: dict[str, list[Any]] = {role: [] for role in roles}
        layouts: dict[str, Any] = {}
        start = 0
        for batch in self._batches([self._expression(role, name) for role, names in roles.items() for name in names]):
            cells = iter(batch.columns)
            for role, names in roles.items():
                if role in written:
                    chunks[role].append(self._arrow.concat_arrays([next(cells)]))  # A copy frees the batch.
                    continue
                parts = [self._values(role, name, next(cells), start) for name in names]
                layout = tuple((name, x.shape[1]) for name, x in zip(names, parts, strict=True))
                if changed := set(layout) - set(layouts.setdefault(role, layout)):
                    raise LogError(f"{min(changed)[0]!r} holds a list of another length in row {start}.")
                chunks[role].append(np.concatenate(parts, 1, dtype="f8" if role in _EXPECTED else "f4"))
            start += len(batch)
        if not start:
            raise LogError("The table has no rows.")
        blocks = {role: Block(np.concatenate(chunks.pop(role)), layout) for role, layout in layouts.items()}
        for role in written:
            time = self._time(role, name := roles[role][0], self._arrow.chunked_array(chunks.pop(role)), blocks)
            blocks[role] = Block(time[:, None], ((name, 1),))
        return {role: blocks[role] for role in roles}

    def read(self, roles: Mapping[str, Sequence[str]]) -> dict[str, Block]:
        with self._plain_errors(), np.errstate(over="ignore"):
            wanted = [name for names in roles.values() for name in names]
            if "time" in roles and all(self._kinds[name] == "VARCHAR" for name in wanted):
                self._drop_headers(wanted)
            roles = {role: self._joined(role, names) for role, names in roles.items()}
            written = [role for role, names in roles.items() if self._is_written_time(role, names)]
            amounts = [name for role, names in roles.items() if role not in ("episodes", *written) for name in names]
            self._mark = self._mark or self._find_mark(amounts, FIRST_LINES)
            # 1.200 is more than a thousand beside 20,5, even if that is in a column that is not read.
            if not self._mark and self._separator != "," and self._find_mark(self.names, FIRST_LINES) == ",":
                self._mark = self._find_mark(amounts) or ","
            try:
                return self._blocks(roles, written)
            except _UnknownMark as cell:
                if (mark := self._find_mark(amounts)) is None:
                    raise LogError(
                        f"{cell}, and no cell shows whether the comma marks decimals or thousands. Pass "
                        "--decimal-comma, or save the table without separators of thousands."
                    ) from None
                self._mark = mark
            return self._blocks(roles, written)
