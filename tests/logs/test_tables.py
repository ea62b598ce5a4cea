import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from rlloss.cli import main
from rlloss.data import LogError, load_log
from rlloss.logs import tables

HEADER = "Time,Batch,Temperature,Door,Power,Profit"
ROWS = [
    f"2026-01-13 08:{i}0:00,{'ab'[i // 3]},{x}.5,{i % 2},{i},-{i}.25" for i, x in enumerate([0, 1, 2, 100, 101, 102])
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
ROLES = {"observations": ["Temperature"], "exogenous": ["Door"], "actions": ["Power"], "episodes": ["Batch"]}
EXPECTED = {
    "observation": [0.5, 1.5, 100.5, 101.5],
    ("next", "observation"): [1.5, 2.5, 101.5, 102.5],
    "exogenous": [0, 1, 1, 0],
    ("next", "exogenous"): [1, 0, 0, 1],
    "action": [0, 1, 3, 4],
    ("next", "reward"): [0 - 0.25, -1.25, -3.25, -4.25],
    ("next", "truncated"): [0, 1, 0, 1],
    ("next", "done"): [0, 1, 0, 1],
    ("next", "terminated"): [0] * 4,
}


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(text, roles=(), **options):
        (path := tmp_path / "plant [1].csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_log(path, columns={**ROLES, "rewards": ["Profit"], "time": ["Time"], **dict(roles)}, **options)

    (tmp_path / "plant 1.csv").write_text("what a pattern would match")
    return saved_and_loaded


def plain(log):
    return {key: x.flatten().tolist() for key, x in log.items(True, True)}


SAME = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", "),
    "capitals": CLEAN.replace(HEADER, HEADER.upper()),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "details above": "Exported on Monday\n\n" + CLEAN,
    "bare separators": CLEAN + ",,,,,\n,,,,,\n",
    "shuffled": "\n".join([HEADER, *(ROWS[i] for i in (4, 1, 5, 0, 3, 2))]),
    "interleaved": "\n".join([HEADER, *(f"{i % 3}{ROWS[i][19:]}" for i in (0, 3, 1, 4, 2, 5))]),
    "clock times": CLEAN.replace("2026-01-13 ", ""),
    "words for flags": "\n".join(
        [HEADER, *(r.replace(".5,0,", ".5,FALSE,").replace(".5,1,", ".5,TRUE,") for r in ROWS)]
    ),
}


@pytest.mark.parametrize("form", SAME)
def test_a_table_as_people_save_it_gives_the_clean_result(form, load):
    assert plain(load(SAME[form])) == EXPECTED


def test_a_decimal_comma_is_read_only_when_asked_for(load):
    text = CLEAN.replace(",", ";").replace(".", ",")
    assert plain(load(text, decimal_comma=True)) == EXPECTED
    with pytest.raises(LogError, match=r"'Temperature' holds '0,5' in row 0.*--decimal-comma"):
        load(text)
    with pytest.raises(LogError, match=r"'Temperature' holds '0\.5' in row 0"):
        load(CLEAN, decimal_comma=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("101.5", ""), "'Temperature' is empty in row 4"),
        (CLEAN.replace("101.5", "#DIV/0!"), "'Temperature' holds '#DIV/0!' in row 4"),
        (CLEAN.replace("101.5", "NaN"), "'Temperature' holds nan in row 4"),
        (CLEAN + "Total,,309,3,15,-16.5\n", "'Batch' is empty in row 6.*totals"),
        (CLEAN.replace(HEADER, HEADER + "\nUTC,,K,,kW,EUR"), "'Temperature' holds 'K' in row 0"),
        (CLEAN.replace("2026-01-13", "13/01/26"), "'Time' holds '13/01/26 08:00:00' in row 0"),
        (CLEAN + ROWS[1], "'Time' is the same in rows 1 and 6"),
        (CLEAN.replace("Door", "Gate"), "no column 'Door'. The columns are .'Time'"),
        ("Report,,,,,\n" + CLEAN, "remove the lines above its header"),
        ("\n".join([HEADER + ",Power", *(row + ",9" for row in ROWS)]), "Several columns are named 'Power'"),
        (CLEAN.replace("Profit", "Profit,\u00b0C").replace(".25", ".25,1").encode("latin-1"), "Save it as UTF-8"),
        (HEADER, "no rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_column_and_row(text, message, load, monkeypatch):
    monkeypatch.setattr(tables, "ROWS_AT_ONCE", 4)
    with pytest.raises(LogError, match=message):
        load(text)


def test_a_late_fraction_is_not_rounded(load):
    rows = [f"{i},a,{i},0,1,0" for i in range(30_000)]
    assert load("\n".join([HEADER, *rows, "30000,a,0.25,0,1,0"]))["next", "observation"][-1] == 0.25


def test_no_transition_crosses_a_gap_in_time(load):
    text = "\n".join([HEADER, *(f"{time},a,{time},0,1,0" for time in (0, 1, 2, 7, 8, 9))])
    with pytest.warns(UserWarning, match="1 gap"):
        assert load(text)["observation"].flatten().tolist() == [0, 1, 7, 8]
    assert len(load(text, {"time": [], "episodes": []})) == 5


def test_a_function_stands_in_for_the_reward_and_reads_names(load):
    def reward(state, action, next_state):
        return next_state["temperature"] - state[..., 0] + 10 * state["Door"] + 100 * action["Power"]

    assert load(CLEAN, {"rewards": []}, reward=reward)["next", "reward"].flatten().tolist() == [1, 111, 311, 401]
    with pytest.raises(LogError, match=r"no column 'rewards'.*--reward"):
        load(CLEAN, {"rewards": []})


def test_parquet_gives_the_same_and_may_hold_lists(tmp_path):
    table = pyarrow.csv.read_csv(pa.py_buffer(CLEAN.encode()))
    table = table.append_column("Both", [[[i, -i] for i in range(6)]])
    pyarrow.parquet.write_table(table, path := tmp_path / "log")
    roles = {**ROLES, "rewards": "Profit", "time": "Time"}
    assert plain(load_log(path, columns=roles)) == EXPECTED
    wide = load_log(path, columns=roles | {"observations": ["Both", "Temperature"]})["observation"]
    assert torch.equal(wide[1], torch.tensor([1, -1, 1.5]))


def test_inspect_shows_what_was_understood(tmp_path, capsys):
    (tmp_path / "log.csv").write_text(CLEAN)
    command = ["inspect", str(tmp_path / "log.csv"), "--columns", *(f"{role}={x[0]}" for role, x in ROLES.items())]
    assert main(command) == main([*command, "rewards=Profit"]) == 0
    shown = capsys.readouterr().out
    lines = ["exogenous: Door", "not read: Time, Profit", "2 row(s) left out", "Episodes: 2", "length: 2 to 2"]
    assert [x for x in [*lines, "Rewards: none", "return: -7.5 to -1.5", "Power: 0 to 4"] if x not in shown] == []
    assert main([*command, "weather=Door"]) == 1
    assert "'weather' is no role" in capsys.readouterr().err
