"""Numbers in a table's cells of text."""

from typing import Any

from rlloss._extras import require

_SPACES = r"[ \x{a0}\x{202f}\x{2009}'\x{2019}]"
_SPELLINGS = {
    r"^[\x{2212}\x{2013}]": "-",
    r"^\(([\d.,].*)\)$": r"-\1",
    r"^([\d.,].*)-$": r"-\1",
    r"(?i)^true$": "1",
    r"(?i)^false$": "0",
}


def numbers(cells: Any, mark: str) -> Any:
    """Arrow's doubles for its strings, given the decimal mark. A cell that holds no such number becomes null."""
    arrow, compute = require("pyarrow", "offline"), require("pyarrow.compute", "offline")
    codes = cells.dictionary_encode()
    text = compute.utf8_trim_whitespace(codes.dictionary)
    for written, plain in _SPELLINGS.items():
        text = compute.replace_substring_regex(text, written, plain)
    group = rf"(?:{_SPACES}|[{',' if mark == '.' else '.'}])"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)"
    number = rf"(?i)^[-+]?(?:(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?|nan|inf|infinity)$"
    text = compute.if_else(compute.match_substring_regex(text, number), text, None)
    text = compute.replace_substring(compute.replace_substring_regex(text, group, ""), mark, ".")
    return text.cast(arrow.float64()).take(codes.indices)


def settled_mark(cells: Any) -> str | None:
    """The decimal mark of the first cell that is a number with only one of the two, unlike 12 and 1,234."""
    compute = require("pyarrow.compute", "offline")
    point, comma = (numbers(cells, mark).is_valid() for mark in ".,")
    first = compute.not_equal(point, comma).index(True).as_py()
    return None if first < 0 else "." if point[first].as_py() else ","
