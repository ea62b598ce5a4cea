"""The largest logs that are read, checked before any of their values are."""

from rlloss.logs.errors import LogError

MOST_COLUMNS = 16_384
MOST_LEVELS = 16


def check_columns(count: int) -> None:
    if count > MOST_COLUMNS:
        raise LogError(
            f"It has more than {MOST_COLUMNS:,} columns, which is the limit. Store each vector as one array, in an "
            ".npz or Parquet file."
        )


def check_levels(name: str, levels: int) -> None:
    if levels > MOST_LEVELS:
        raise LogError(f"{name[:60]!r} is nested more than {MOST_LEVELS} levels deep, which is the limit. Flatten it.")
