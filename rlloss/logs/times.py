"""Dates, clock times and timestamps, as seconds."""

import datetime as dt
import re
from contextlib import suppress
from typing import Any

import numpy as np

from rlloss._extras import require
from rlloss.logs.errors import LogError

_DAY = 86_400
_CLOCK = r"(?:^|[T\s,_-])(\d+:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*([AP]M)?\s*(Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?"
_ORDERS = (("day", "month", "year"), ("month", "day", "year"), ("year", "month", "day"))
_NO_YEAR = dt.datetime(4, 1, 1)
# A year of two digits would pass for one of the first century.
_ISO = r"SELECT CASE WHEN regexp_matches(cell, '^\s*\d{4}\D') THEN epoch(TRY_CAST(cell AS TIMESTAMPTZ)) END FROM cells"
_DURATION = "SELECT epoch(TRY_CAST(cell AS INTERVAL)) FROM cells"
# Excel shows a time with fractions of a second as 59:50.0, and saves what it shows.
_MINUTES = "SELECT epoch(TRY_CAST('0:' || replace(trim(cell), ',', '.') AS INTERVAL)) FROM cells"
_PARTS = rf"""
SELECT trim(regexp_replace(text, '{_CLOCK}', ' ')) AS date, CASE WHEN part.clock = '' THEN 0 ELSE
    CASE part.half WHEN '' THEN since ELSE since % 43200 + 43200 * (part.half = 'PM')::INT END
    + epoch(TRY_CAST('1970-01-01 00:00:00' || regexp_replace(part.zone, '^[A-Z]+', '') AS TIMESTAMPTZ)) END AS clock
FROM (
    SELECT regexp_replace(upper(trim(replace(cell, chr(8239), ' '))), '^(\d{{4}})(\d\d)(\d\d)', '\1-\2-\3') AS dated,
        regexp_replace(regexp_replace(dated, '(\d{{4}} \d\d?)\.(\d\d)$', '\1:\2'),
            '(\d{{4}} \d\d?)\.(\d\d)\.(\d\d)', '\1:\2:\3') AS colons,
        regexp_replace(colons, '[T_ ](\d\d)(\d\d)(\d\d)', ' \1:\2:\3') AS text,
        regexp_extract(text, '{_CLOCK}', ['clock', 'half', 'zone']) AS part,
        epoch(TRY_CAST(replace(part['clock'], ',', '.') AS INTERVAL)) AS since
    FROM cells
)"""


def _days(dates: list[str], order: tuple[str, ...]) -> list[dt.datetime]:
    """The dates with their fields in one order, as far as it fits them."""
    parse, found = require("dateutil.parser", "offline").parse, []
    with suppress(ValueError, OverflowError):
        for date in dates:
            day = parse(date, default=_NO_YEAR, ignoretz=True, dayfirst=order[0] == "day", yearfirst=order[0] == "year")
            # dateutil takes the order as a wish, and would read 13/02 and 02/14 in one column.
            fields = (getattr(day, field) % 100 for field in order)
            if day.year == _NO_YEAR.year or not all(int(x) % 100 in fields for x in re.findall(r"\d+", date)):
                break
            found.append(day)
    return found


def _midnights(name: str, dates: list[str]) -> np.ndarray:
    """The start of each date in the order that fits all of them, or NaN from the first that none fits."""
    readings = [_days(dates, order) for order in _ORDERS]
    fitted = max(map(len, readings))
    if fitted < len(dates):
        return np.where(np.arange(len(dates)) < fitted, 0.0, np.nan)
    readings = [days for days in readings if len(days) == fitted]
    # Of three pairs of digits, the year is the one that changes least.
    years = [len({day.year for day in days}) for days in readings]
    readings = [days for days, count in zip(readings, years, strict=True) if count == min(years)]
    seconds = np.array([[(day - days[0]).total_seconds() for day in days] for days in readings])
    if (seconds != seconds[0]).any():
        raise LogError(
            f"{name!r} holds dates such as {dates[0]!r} and {dates[-1]!r}, and none shows whether the day or the "
            "month comes first. Write them as 2024-01-31, or name no column for 'time' if the rows are in order."
        )
    return seconds[0]


def seconds(name: str, cells: Any, connection: Any) -> tuple[np.ndarray, int]:
    """Seconds from some start for Arrow's strings, with NaN for what is no time, and after how many they start over."""
    connection.register("cells", require("pyarrow", "offline").table({"cell": cells}))
    first = cells[0].as_py().strip()
    for form, query, period in (
        (r"-?[\d.]+ ?(days?( .*)?|hr?|min|sec|m?s)", _DURATION, 0),
        (r"\d\d?:\d\d[.,]\d+", _MINUTES, 3600),
    ):
        if re.fullmatch(form, first):
            return np.array(connection.sql(query).to_arrow_table().column(0), float).copy(), period
    if re.match(r"\d{4}\D", first):
        found = connection.sql(_ISO).to_arrow_table().column(0)
        if not found.null_count:
            return np.array(found).copy(), 0
    parts = connection.sql(_PARTS).to_arrow_table()
    dates, clock = parts["date"].combine_chunks().dictionary_encode(), np.array(parts["clock"], float)
    if (distinct := dates.dictionary.to_pylist())[0] == "":
        return np.where(dates.indices.to_numpy() == 0, clock, np.nan), _DAY
    return _midnights(name, distinct)[dates.indices.to_numpy()] + clock, 0


def past_midnight(name: str, clock: np.ndarray, episodes: np.ndarray, period: int) -> np.ndarray:
    """Clock times that go on rising past midnight, or the full hour. Only the order of the rows tells which it is."""
    _, firsts, which = np.unique(episodes, return_index=True, return_inverse=True)
    order = np.argsort(which, kind="stable")
    steps, within = np.diff(clock[order]), np.diff(which[order]) == 0
    direction = -1 if np.sign(steps[within]).sum() < 0 else 1  # Some exports begin with the newest row.
    back = within & (direction * steps < 0)
    if (unclear := back & ((abs(steps) <= period / 2) | (clock.max() >= period))).any():
        raise LogError(
            f"{name!r} turns back in row {order[unclear.argmax() + 1]}, which without a date could be another day or "
            "a row out of order. Add the dates, or name the column that tells the days apart as 'episodes'."
        )
    time = np.empty_like(clock)
    time[order] = clock[order] + direction * period * np.append(0, back.cumsum())
    # Episodes keep the file's order.
    starts = np.full(len(firsts), np.inf)
    np.minimum.at(starts, which, time)
    return time - starts[which] + direction * firsts[which]


def from_stamps(time: np.ndarray) -> np.ndarray:
    """Seconds, if every number spells a date such as 20240311 or 20240311220000, and otherwise the numbers."""
    digits = len(str(int(time.flat[0])))
    if digits not in (8, 10, 12, 14) or (digits < 14 and (time % 1).any()):
        return time
    date, clock = np.divmod(time * 10 ** (14 - digits), 10**6)
    year, month, day = (x.astype(int) for x in (date // 10**4, date // 100 % 100, date % 100))
    hour, minute, second = clock // 10**4, clock // 100 % 100, clock % 100
    ranges = ((year, 1900, 2100), (month, 1, 13), (day, 1, 32), (hour, 0, 25), (minute, 0, 60), (second, 0, 60))
    if not all(low <= x.min() and x.max() < high for x, low, high in ranges):
        return time
    days = ((year - 1970) * 12 + month - 1).astype("M8[M]").astype("M8[D]").astype(int) + day - 1
    return days * _DAY + hour * 3600 + minute * 60 + second
