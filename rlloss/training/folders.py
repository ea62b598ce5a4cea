"""Which folder a run uses, and whether it may."""

import re
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rlloss.migrations import former_settings
from rlloss.training.config import ADJUSTABLE, LEARNED_WITH, RunConfig, RunError, flag
from rlloss.training.files import read_json, read_tensors, write_json

#: The folder, inside a run's, of a language model.
MODEL = "model"
_RESULTS = ("policy.pt", "summary.json", "experience.npz", "curve.png")
_RUN_FILES = ("config.json", "checkpoint.pt", "metrics", *_RESULTS)


def folder_of(recipe: str, config: RunConfig) -> Path:
    if config.out is not None:
        return Path(config.out)
    return Path("runs") / re.sub(r"[^\w.-]", "_", "-".join(filter(None, [recipe, config.env, f"seed{config.seed}"])))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other commands out of ``folder``. If it is still empty afterwards, it leaves no trace."""
    if folder.exists() and not folder.is_dir():
        raise RunError(f"{folder} is a file. Choose another --out.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise RunError(f"Another command is running in {folder}. Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()
        if not any((folder / name).exists() for name in _RUN_FILES):
            (folder / ".lock").unlink(missing_ok=True)
            with suppress(OSError):
                for path in made:
                    path.rmdir()


def is_built_in(config: type[RunConfig]) -> bool:
    return config.__module__.startswith("rlloss.")


def stored_config(folder: Path, recipe: str | None, kind: type[RunConfig]) -> RunConfig:
    """The settings of the run in ``folder``, which must be one of ``recipe`` if that is given."""
    if not (folder / "config.json").exists():
        raise RunError(f"There is no run to resume in {folder}. Name its folder with --out, or leave --resume out.")
    stored = read_json(folder / "config.json")
    if recipe not in (None, stored["recipe"]):
        raise RunError(f"{folder} holds a run of {stored['recipe']}, not of {recipe}.")
    if not stored.get("built_in", True) and is_built_in(kind):
        raise RunError(f"{folder} holds a run of a recipe of your own. Name its file in place of {recipe}.")
    return kind.from_json(stored["config"])


def has_progress(folder: Path) -> bool:
    """Whether the folder holds anything that a new start would lose."""
    if any((folder / name).exists() for name in _RESULTS):
        return True
    return (folder / "checkpoint.pt").exists() and read_tensors(folder / "checkpoint.pt")["frames"] > 0


def check_folder(folder: Path, recipe: str, config: RunConfig) -> None:
    """Refuse to overwrite a run, or to resume one with other settings."""
    if not config.resume:
        if has_progress(folder):
            raise RunError(f"{folder} already holds a run. Continue it with --resume, or choose another --out.")
        return
    before = stored_config(folder, recipe, type(config)).to_json()
    for name, value in {**former_settings(recipe), **config.former}.items():
        if name in before and before[name] == value and getattr(config, name) == getattr(type(config), name):
            setattr(config, name, value)
            warnings.warn(f"The run in {folder} has {flag(name)} {value}, and goes on with that.", stacklevel=2)
    for name, value in config.to_json().items():
        if name not in ADJUSTABLE | set(config.adjustable) and before[name] != value:
            raise RunError(f"The run in {folder} has {flag(name)} {before[name]}, and cannot go on with {value}.")


def check_label(folder: Path, config: RunConfig, frames: int) -> None:
    """Refuse to file a run that has trained no further, since ``frames``, under settings that it never had."""
    before, now = stored_config(folder, None, type(config)).to_json(), config.to_json()
    ends_early = not (folder / "summary.json").exists() and frames <= config.frames
    for name in (*LEARNED_WITH, *(name for name in config.adjustable if name not in config.scoring)):
        if before[name] != now[name] and not (name == "frames" and ends_early):
            raise RunError(
                f"The run in {folder} has trained with {flag(name)} {before[name]}, and --frames {config.frames} "
                f"leaves nothing to train with {now[name]}. Raise --frames by a batch or more, or start another run."
            )


def identity(folder: Path, resumes: bool) -> str:
    """A random name, which a run keeps when it is resumed or copied."""
    return (resumes and read_json(folder / "config.json").get("id")) or uuid.uuid4().hex


def write_label(folder: Path, recipe: str, config: RunConfig, run_id: str) -> None:
    """Write ``config.json``. The run is unfinished from then on."""
    (folder / "summary.json").unlink(missing_ok=True)
    about = {"recipe": recipe, "id": run_id, "built_in": is_built_in(type(config)), "config": config.to_json()}
    write_json(folder / "config.json", about)
