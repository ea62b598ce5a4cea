"""Files that are either whole or absent, carry a format version, and hold nothing that runs when it is read."""

import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from rlloss.migrations import FORMAT_VERSION, run_file
from rlloss.training.config import RunError


def write_atomically(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """Write beside ``path`` and rename, so that a kill at any moment leaves the old file or the new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save fails again as it closes.
        if not isinstance(cause, OSError):
            raise
        raise RunError(f"{path} cannot be written, and stays as it was: {cause.strerror or cause}.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n"
    write_atomically(path, lambda file: file.write(text.encode()))


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, lambda file: torch.save({"format_version": FORMAT_VERSION, **content}, file))


def _read(path: Path, parse: Callable[[], Any]) -> dict[str, Any]:
    if not path.is_file():
        raise RunError(f"{path} does not exist.")
    try:
        content = parse()
        version = int(content["format_version"])
    except Exception as error:
        raise RunError(f"{path} is damaged, or was not written by rlloss ({type(error).__name__}).") from error
    if version > FORMAT_VERSION:
        raise RunError(
            f"{path} has format version {version}, and this rlloss reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return run_file(content)


def read_json(path: Path) -> dict[str, Any]:
    return _read(path, lambda: json.loads(path.read_text()))


def read_tensors(path: Path) -> dict[str, Any]:
    def parse() -> Any:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums.
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)

    return _read(path, parse)
