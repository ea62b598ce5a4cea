"""The ``rlloss`` command. It imports nothing heavy until there is work to do."""

import sys
from collections.abc import Sequence

from rlloss.recipes.catalog import RECIPES

USAGE = "\n".join(
    [
        "usage: rlloss train RECIPE --env ID [--frames N] [--seed S] [--out DIR] [--preset NAME] [--resume] ...",
        "       rlloss evaluate DIR [--env ID] [--episodes N] [--recipe FILE] [--video FILE] ...",
        "       rlloss compare DIR [DIR ...] [--picture FILE] [--metric NAME]",
        "       rlloss export DIR FILE.onnx|FILE.pt2 [--recipe FILE]",
        "       rlloss inspect LOG [--columns ROLE=NAME,NAME ...] [--reward MODULE:FUNCTION]",
        "",
        "recipes (rlloss train RECIPE --help lists the flags of one):",
        *(f"  {name:<12} {about}" for name, about in RECIPES.items()),
        f"  {'FILE.py':<12} a recipe of your own, by its file or its module's name",
    ]
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    word, *rest = list(sys.argv[1:] if arguments is None else arguments) or [""]
    if word not in ("evaluate", "compare", "export", "inspect") and not (
        word == "train" and rest and rest[0][:1] not in "-"
    ):
        asked = not {"-h", "--help"}.isdisjoint([word, *rest])
        print(USAGE, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    if "" not in sys.path:
        sys.path.append("")  # As under `python -m`, import paths in flags may name a file in this folder.
    try:
        from rlloss.cli.commands import carry_out

        return carry_out(word, rest)
    except KeyboardInterrupt as stop:
        print(f"rlloss: {stop if str(stop) else 'Interrupted.'}", file=sys.stderr)
        return 130
