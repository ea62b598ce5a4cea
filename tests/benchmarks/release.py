"""The files of the last release, from this repository's history."""

import io
import subprocess
import tarfile
from pathlib import Path

RELEASE = "9920116"


def unpack(folder, *paths):
    """Write ``paths`` as they were released into ``folder``, and return it."""
    archive = subprocess.check_output(["git", "archive", RELEASE, *paths], cwd=Path(__file__).parents[2])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return Path(folder)
