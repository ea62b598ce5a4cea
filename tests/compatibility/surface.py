"""The public surface, as plain data."""

import dataclasses
import importlib
import inspect
import json

from rlloss.recipes import parts
from rlloss.recipes.catalog import RECIPES, recipe_module
from tests.compatibility.runs import STORED

PACKAGES = [
    "",
    ".functional",
    ".modules",
    ".data",
    ".optim",
    ".testing",
    ".plots",
    ".recipes",
    ".training",
    ".extending",
    ".language",
    *(f".recipes.parts.{name}" for name in parts.__all__),
]


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    return getattr(value, "__name__", None) or repr(value)


def signature(fn):
    """``["name=default", ...]``, with ``*`` before the keyword-only ones."""
    words = []
    for parameter in inspect.signature(fn).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = _default(parameter.default)
        words += [] if parameter.name == "self" else [stars + parameter.name + (f"={default}" if default else "")]
    return words


def _is_exported(kind):
    packages = [importlib.import_module("rlloss" + suffix) for suffix in PACKAGES]
    return any(getattr(package, name) is kind for package in packages for name in package.__all__)


def _of_class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("rlloss")]
    if any("__init__" in vars(base) for base in ours):
        yield name, signature(kind.__init__)
    else:
        yield name, list(getattr(kind, "_fields", ()))
    # Methods that come from an exported class are pinned there.
    owners = [base for base in ours if base is kind or not _is_exported(base)]
    members = {attribute: member for base in reversed(owners) for attribute, member in vars(base).items()}
    for attribute, member in members.items():
        member = getattr(kind, attribute) if inspect.isfunction(member) else None
        documented = inspect.isfunction(member) and member.__doc__ and member.__module__.startswith("rlloss")
        if documented and not attribute.startswith("_"):
            yield f"{name}.{attribute}", signature(member)
    if hasattr(kind, "_AcceptedKeys"):
        yield f"{name} keys", ["*", *(f"{f.name}={f.default!r}" for f in dataclasses.fields(kind._AcceptedKeys))]


def surface():
    """The arguments of each export and of its documented methods, the keys of each loss, and each recipe's flags."""
    found = {}
    for package in (importlib.import_module("rlloss" + suffix) for suffix in PACKAGES):
        for export in package.__all__:
            name, item = f"{package.__name__}.{export}", getattr(package, export)
            found |= (
                dict(_of_class(name, item))
                if inspect.isclass(item)
                else {name: signature(item) if inspect.isfunction(item) else []}
            )
    for recipe in RECIPES:
        # A recipe's defaults may be tuned further; its flags and presets stay.
        config = recipe_module(recipe).Config
        found[f"rlloss train {recipe}"] = ["*", *(f"{field.name}=..." for field in dataclasses.fields(config))]
        found[f"rlloss train {recipe} --preset"] = ["*", *(f"{name}=..." for name in config.presets)]
    return found


def stored_signatures():
    """What each recording added or extended, oldest first."""
    paths = [STORED / "signatures.json", *sorted((STORED / "signatures").glob("*.json"))]
    return [json.loads(path.read_text()) for path in paths]


def breaks(stored, current):
    """Why a call written against the ``stored`` arguments might fail with the ``current`` ones."""
    if stored == ["*args", "**kwargs"]:  # It passed them on, and promised nothing of its own.
        return []
    positional = next((i for i, word in enumerate(stored) if word.startswith("*")), len(stored))
    reasons = ["the positional arguments differ"] if current[:positional] != stored[:positional] else []
    reasons += [f"{word} is gone or has another default" for word in stored[positional:] if word not in [*current, "*"]]
    return reasons + [f"{word} is new and required" for word in current if word not in stored and word.isidentifier()]
