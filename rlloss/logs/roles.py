"""Which of a file's columns has which role."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from rlloss.logs.columns import BREAKS, TIMES
from rlloss.logs.errors import LogError

# For each role, groups of names in order of preference, in lower case and without separators or a plural s.
_STEP = {
    "observations": (["observation", "ob"], ["state"]),
    "actions": (["action", "act"],),
    "rewards": (["nextreward"], ["reward", "rew"]),
    "next_observations": (["nextobservation", "nextob", "observationsnext", "obsnext"], ["nextstate"]),
}
FLAGS = {
    "terminals": ["terminal", "terminated", "termination"],
    "timeouts": ["timeout", "truncated", "truncation"],
    "dones": ["done"],
}
ROLES = (*_STEP, *FLAGS, "exogenous", "episodes", *TIMES)
_ENCODING = "If those names are garbled, save the file as UTF-8."
_MOST_LISTED = 60


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def missing(what: str, present: Iterable[str], advice: str = "") -> LogError:
    names = [name for name in present if name != BREAKS]
    if len(names) == 1:
        advice += " A table's cells are separated by commas, semicolons, tabs or bars."
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    listed = [name[:80] for name in names[:_MOST_LISTED]]
    return LogError(f"There is no column {what!r}. The columns are {listed}{more}. {advice}".strip())


def recogniser(columns: Mapping[str, str | Sequence[str]]) -> Callable[[list[str]], int]:
    """A function that counts the given and the usual names in a row, which tells a header from a title."""
    given = {_plain(name) for names in columns.values() for name in ([names] if isinstance(names, str) else names)}
    usual = {name for groups in (*_STEP.values(), FLAGS.values()) for group in groups for name in group}
    return lambda row: sum(name in given or name.removesuffix("s") in usual for name in set(map(_plain, row)) - {""})


def _usual(role: str, groups: Iterable[list[str]], present: list[str]) -> list[str]:
    for group in groups:
        found = [name for name in present if _plain(name).removesuffix("s") in group]
        if len(found) > 1:
            raise LogError(f"Both {found[0]!r} and {found[1]!r} could be the {role}. Name one with --columns.")
        if found:
            return found
    return []


def _speller(present: list[str]) -> Callable[[str], str | None]:
    """A function that gives the file's own spelling of a name."""
    ways: list[tuple[Callable[[str], str], dict[str, str]]] = []
    for simplify in (str, lambda text: text.strip().lower(), _plain):
        counts = Counter(map(simplify, present))
        ways.append((simplify, {key: name for name in present if counts[key := simplify(name)] == 1}))
    return lambda name: next((names[simplify(name)] for simplify, names in ways if simplify(name) in names), None)


def _given(columns: Mapping[str, str | Sequence[str]], present: list[str]) -> dict[str, list[str]]:
    roles: dict[str, list[str]] = {}
    spelled = _speller(present)
    for role, names in columns.items():
        if role not in ROLES:
            raise LogError(f"{role!r} is no role. The roles are {', '.join(ROLES)}.")
        roles[role] = []
        for name in [names] if isinstance(names, str) else names:
            if (found := spelled(name)) is None:
                raise missing(name, present, "" if "".join(present).isascii() else _ENCODING)
            roles[role].append(found)
    if roles.get("time") and roles.get("order"):
        raise LogError("Both 'time' and 'order' sort the rows. Name one of them.")
    inputs = Counter(name for role in ("observations", "exogenous", "actions") for name in roles.get(role, []))
    if twice := [name for name, count in inputs.items() if count > 1]:
        raise LogError(f"{twice[0]!r} is named twice. A column is one of an observation, exogenous or an action.")
    return roles


def match(
    present: list[str], given: Mapping[str, str | Sequence[str]], own: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    """The names of each role that the file has. ``given`` overrides its format's ``own``, and those the usual names."""
    chosen = _given(given, present)
    named = {name for role, names in chosen.items() if role in FLAGS for name in names}
    columns = {role: list(names) for role, names in own.items() if named.isdisjoint(names)}
    if chosen.get("order"):
        columns.pop("time", None)
    apart = {name for role in ("exogenous", "actions") for name in chosen.get(role, [])}
    if "observations" in columns:
        columns["observations"] = [name for name in columns["observations"] if name not in apart]
    columns |= chosen
    roles = dict(columns)
    taken = {name for role, names in roles.items() if role not in ("episodes", *TIMES) for name in names}
    free = [name for name in present if name not in taken]
    if {"rewards", "next_rewards"} <= set(free):  # A whole transition one step on, which is not this one.
        free = [name for name in free if not re.match("next_(rew|term|time|trunc|done)", name)]
    spelled = _speller(free)
    for role, following in (("observations", "next_observations"), ("exogenous", "next_exogenous")):
        twins = [spelled(f"next_{name}") for name in roles.get(role, [])]
        if twins and all(twins):
            roles.setdefault(following, [twin for twin in twins if twin])
        elif twins and (len(twins) > 1 or not _usual(role, _STEP["observations"], roles[role])):
            roles.setdefault(following, [])
    roles |= {role: _usual(role, groups, free) for role, groups in _STEP.items() if role not in roles}
    # TorchRL has flags at the root too, and they describe the step before.
    for prefix in ("next", ""):
        open_roles = {role: group for role, group in FLAGS.items() if role not in columns}
        roles |= {role: _usual(role, [[prefix + name for name in group]], free) for role, group in open_roles.items()}
        if any(roles[role] for role in open_roles):
            break
    if own and not (roles["terminals"] or roles["timeouts"] or chosen.get("dones")):
        roles["dones"] = []  # The format's one flag was declined, and its episodes' ends are known.
    # d3rlpy marks every episode's last row.
    roles[BREAKS] = [BREAKS] if BREAKS in present else _usual("ends", [["episodeterminal"]], free)
    for role in ("observations", "actions"):
        if not roles[role]:
            raise missing(role, present, f"Say which they are, as in --columns {role}=NAME,NAME.")
    return {role: names for role, names in roles.items() if names}
