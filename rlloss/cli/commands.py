"""What each word of the ``rlloss`` command does."""

import dataclasses
import itertools
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import tyro

from rlloss._extras import MissingExtraError
from rlloss.compiler.recorder import TraceError
from rlloss.logs.describing import describe
from rlloss.logs.loading import open_log
from rlloss.recipes.catalog import RECIPES, recipe_module
from rlloss.recipes.exporting import export_run
from rlloss.recipes.loading import evaluate_run
from rlloss.recipes.parts.offline.data import log_errors, relabel, spaces_of
from rlloss.recipes.parts.offline.log_config import parse_columns
from rlloss.training.comparison import group_runs, plot_groups, score_table
from rlloss.training.config import RunError, check_fields
from rlloss.training.files import read_json
from rlloss.training.folders import folder_of, stored_config
from rlloss.training.functions import load_function

PICTURES = (".png", ".jpg", ".jpeg", ".pdf", ".svg", ".svgz", ".eps", ".ps", ".tif", ".tiff", ".webp")


def _take(name: str, flags: Sequence[str]) -> tuple[list[str] | None, list[str]]:
    """The values of the flag ``name``, and the other flags."""
    flags = [part for flag in flags for part in (flag.split("=", 1) if flag.startswith(f"{name}=") else [flag])]
    if name not in flags:
        return None, flags
    at = flags.index(name)
    values = list(itertools.takewhile(lambda flag: not flag.startswith("--"), flags[at + 1 :]))
    return values, flags[:at] + flags[at + 1 + len(values) :]


def _score(result: dict[str, Any], episodes: int) -> str:
    if "eval_return_mean" not in result:
        return "not measured, for lack of --env"
    digits = 1 if abs(result["eval_return_mean"]) >= 10 else 2
    score = f"{result['eval_return_mean']:.{digits}f} +/- {result['eval_return_std']:.{digits}f}"
    sampled = " (with a sampled latent state; an export takes its mode)" if result.get("eval_samples_state") else ""
    if (prior := result.get("eval_prior_return_mean")) is not None:
        sampled = f" (with planning; an export holds the prior, which scores {prior:.1f})"
    return f"{score} over {episodes} episodes{sampled}"


def _defaults(kind: Any, preset: list[str] | None, earlier: list[str] | None) -> Any:
    if earlier is None:
        return kind() if preset is None else kind.preset(" ".join(preset))
    if preset is not None or len(earlier) != 1:
        raise RunError("--from takes one run's folder or config.json, and does not go with --preset.")
    path = Path(earlier[0]) / "config.json" if Path(earlier[0]).is_dir() else Path(earlier[0])
    if "config" not in (stored := read_json(path)):
        raise RunError(f"{path} is not the config.json of a run.")
    return dataclasses.replace(kind.from_json(stored["config"]), out=None, resume=False)


def train(name: str, flags: Sequence[str]) -> None:
    recipe, label = recipe_module(name), Path(name).name.removesuffix(".py")
    check_fields(recipe.Config)
    preset, flags = _take("--preset", flags)
    earlier, flags = _take("--from", flags)
    seeds, flags = (None, flags) if hasattr(recipe.Config, "seeds") else _take("--seeds", flags)
    if seeds is not None and not (seeds and all(seed.isdecimal() for seed in seeds)):
        raise RunError("--seeds takes whole numbers, as in --seeds 0 1 2.")
    about = (
        f"{RECIPES.get(name, name)}. Presets, for --preset NAME: {', '.join(recipe.Config.presets) or 'none'}. "
        "--from RUN starts from an earlier run's settings, and --seeds 0 1 2 makes a run for each."
    )

    def parse(default: Any) -> Any:
        if default.compile is None:  # Either flag gives the same from both defaults.
            off, on = (parse(dataclasses.replace(default, compile=x)) for x in (False, True))
            return on if on.compile == off.compile else dataclasses.replace(on, compile=None)
        return tyro.cli(recipe.Config, args=flags, default=default, prog=f"rlloss train {name}", description=about)

    given, folders = parse(_defaults(recipe.Config, preset, earlier)), []

    def folder_for(seed: int) -> Path:
        folder = folder_of(label, dataclasses.replace(given, seed=seed))
        return folder / f"seed{seed}" if seeds and given.out else folder

    def stored(folder: Path) -> Any:
        """The flags that are not repeated keep the run's values."""
        return parse(stored_config(folder, name if name in RECIPES else None, recipe.Config))

    numbers = [given.seed] if seeds is None else [int(seed) for seed in seeds]
    siblings = [*map(folder_for, numbers), *(sorted(Path(given.out).glob("seed*")) if given.out else ())]
    started = [folder for folder in siblings if (folder / "config.json").exists()]
    for seed in numbers:
        config, folder = dataclasses.replace(given, seed=seed), folder_for(seed)
        if given.resume and seeds and started and folder not in started:  # The command stopped before this seed's turn.
            config = dataclasses.replace(stored(started[0]), seed=seed, resume=False)
        elif given.resume:
            config = stored(folder)
        summary = recipe.train(dataclasses.replace(config, out=folder))
        if summary is None:
            raise RunError(f"train(config) of {name} returned nothing. End it with return run.finish(policy).")
        folders.append(folder)
        if os.environ.get("RANK", "0") == "0":
            what = "Estimated return, in a learned model" if summary.get("eval_is_estimate") else "Return"
            if "initial_return_mean" in summary:
                print(f"Before training: {summary['initial_return_mean']:.2f}.")
            print(f"{what}: {_score(summary, summary['eval_episodes'])}, after {summary['wall_seconds']:.0f} s.")
            print(f"The run is in {folder}" + "".join(f"\nPicture: {path}" for path in sorted(folder.glob("*.png"))))
    if len(folders) > 1 and os.environ.get("RANK", "0") == "0":
        print(score_table(group_runs(folders)))


def evaluate(
    run: Path,
    /,
    env: str | None = None,
    episodes: int = 100,
    seed: int = 0,
    device: str = "cpu",
    recipe: str | None = None,
    video: Path | None = None,
    eval_steps: int | None = None,
) -> None:
    """Score a run's saved policy on fresh episodes, without exploration.

    Args:
        run: The run's folder.
        env: The environment; by default the one it trained on.
        episodes: How many episodes to average.
        seed: Chooses the episodes.
        device: Where the policy runs.
        recipe: The file or module of the recipe, if it is your own.
        video: An .mp4 or .gif file to write the first episode to.
        eval_steps: The most steps of an episode, or 0 for the environment's time limit; by default the run's.
    """
    options: dict[str, Any] = {"device": device, "recipe": recipe, "video": video, "eval_steps": eval_steps}
    result = evaluate_run(run, env=env, episodes=episodes, seed=seed, **options)
    print(f"Return: {_score(result, episodes)}.")
    if "frames" in result:
        print(f"The policy is from frame {result['frames']}.")


def export(run: Path, file: Path, /, recipe: str | None = None) -> None:
    """Write a run's policy as a file that runs without rlloss.

    Args:
        run: The run's folder.
        file: The file to write: .onnx for ONNX, or .pt2 for torch.export.
        recipe: The file or module of the recipe, if it is your own.
    """
    print(f"Wrote {file}, which takes: {', '.join(export_run(run, file, recipe=recipe))}.")


def compare(runs: list[Path], /, picture: Path = Path("comparison.png"), metric: str = "return") -> None:
    """Print the final scores of runs, grouped by their settings, and draw their curves.

    Args:
        runs: Folders of runs, or folders that hold them.
        picture: The file to draw in.
        metric: What to draw, such as eval_return.
    """
    if picture.suffix.lower() not in PICTURES:
        raise RunError(f"--picture must end in one of {', '.join(PICTURES)}, unlike {picture}.")
    print(score_table(groups := group_runs(runs)))
    plot_groups(groups, metric).savefig(picture)
    print(f"Picture: {picture}")


def inspect(
    log: Path, /, columns: tuple[str, ...] = (), reward: str = "", decimal_comma: bool = False, time_limit: int = 0
) -> None:
    """Show what rlloss understands of a log.

    Args:
        log: The log, as for --data.
        columns: The log's own names, as in observations=Heat,Flow actions=Power episodes=Batch, or as one JSON object.
            The other roles are rewards, next_observations, terminals, timeouts, dones, exogenous (what comes from
            outside, such as the weather), time (a regular clock, which sorts the rows) and order (which only sorts).
        reward: reward(state, action, next_state), as module:function.
        decimal_comma: Read 1,234 in a table as 1.234, where no cell settles the decimal mark.
        time_limit: If one flag marks both kinds of ending: episodes of this many steps are truncated.
    """
    with log_errors():
        found = open_log(log, parse_columns(columns), decimal_comma, time_limit=time_limit)
    if function := load_function("reward", reward, spaces_of(found), torch.device("cpu")):
        relabel(found.rows, function)
    print(describe(found))


def carry_out(word: str, arguments: list[str]) -> int:
    """Run one word of the command, and return its exit status."""
    usual = warnings.formatwarning
    # On a line of its own, since a progress bar leaves its line open.
    warnings.formatwarning = lambda message, *_, **__: f"\nrlloss: warning: {message}\n"
    try:
        if word == "train":
            train(arguments[0], arguments[1:])
        else:
            function: Any = {"evaluate": evaluate, "export": export, "compare": compare, "inspect": inspect}[word]
            tyro.cli(function, args=arguments, prog=f"rlloss {word}")
    except (RunError, TraceError, MissingExtraError, OSError, torch.OutOfMemoryError) as error:
        print(f"rlloss: {error}", file=sys.stderr)
        return 1
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):  # The CPU has no OutOfMemoryError.
            raise
        print(f"rlloss: Out of memory. Lower the networks' sizes or the batch's. {error}", file=sys.stderr)
        return 1
    finally:
        warnings.formatwarning = usual
    return 0
