import gzip
import unicodedata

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


def lines(rows, header=HEADER):
    return "\n".join([header, *rows]) + "\n"


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
NOTED = [row + note for row, note in zip(ROWS, [",ok", "", "", ',"a, b\nc"', ',5" pipe', ""], strict=True)]
LABELLED = CLEAN.replace(",a,", ",T\u00fcr,").replace(",b,", ",T\u00f6r,")
SAME = {
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2).replace("25\n", "25\r", 1),
    "a line of spaces": lines([*ROWS[:2], "  ", *ROWS[2:]]),
    "title": "Power and profit in 2026,,,,,\n,,,,,\n" + CLEAN,
    "details that name a column": "Batch,a and b\nTime,2026\n\n" + CLEAN,
    "remarks": "# Exported: 2026\n# By: a logger\n" + lines([*ROWS[:2], "# restarted", *ROWS[2:]]),
    "code fence": f"```csv\n{CLEAN}```\n",
    "numpy's header": "# " + CLEAN,
    "units": lines(["UTC,,K,,kW,1/h", ",,Avg,Smp,Avg,Tot", *ROWS]),
    "groups above the names": "Time,Batch,Sensors,,Control,\n" + lines(ROWS, ",,Temperature,Door,Power,Profit"),
    "R's row names": lines(f'"{i + 1}",{row}' for i, row in enumerate(ROWS)),
    "pandas' index": lines((f"{i},{row}" for i, row in enumerate(ROWS)), "," + HEADER),
    "short rows": lines(NOTED, HEADER + ",Note"),
    "a long note": lines([ROWS[0] + "," + "x" * 200_000, *ROWS[1:]], HEADER + ",Note"),
    "separators after the rows": lines(row + "," for row in ROWS),
    "cp1252": LABELLED.encode("cp1252"),
    "cp1251": CLEAN.replace(",a,", ",\u0436,").replace(",b,", ",\u0449,").encode("cp1251"),
    "utf-16": LABELLED.replace(",", "\t").encode("utf-16"),
    "a label with its accent apart": LABELLED.replace("\u00fc", unicodedata.normalize("NFD", "\u00fc"), 1),
    "a label with a no-break space": CLEAN.replace(",a,", ",a\u00a01,", 1).replace(",a,", ",a 1,"),
    "decimal commas": GERMAN,
    "decimal commas and a line of spaces": GERMAN.replace("\n", "\n \n", 2),
    "typographic minus": CLEAN.replace(",-", ",\u2212"),
    "negatives in brackets": CLEAN.replace(",-", ",(").replace(".25", ".25)"),
    "trailing minus": CLEAN.replace(",-", ",").replace(".25", ".25-"),
    "clean": CLEAN,
    "the header again": lines([*ROWS[:2], HEADER, *ROWS[2:]]),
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


def test_a_compressed_table_is_read(tmp_path):
    (path := tmp_path / "log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert plain(load_log(path, columns={**ROLES, "rewards": "Profit"})) == EXPECTED


def test_names_keep_their_accents_and_doubled_ones_take_their_group(load):
    text = CLEAN.replace("Temperature", "Temp\u00e9rature (\u00b0C)").encode("cp1252")
    assert plain(load(text, {"observations": "Temp\u00e9rature (\u00b0C)"})) == EXPECTED
    text = ",,Inlet,,Outlet,\n" + lines(ROWS, "Time,Batch,Value,Door,Value,Profit")
    assert plain(load(text, {"observations": "Inlet Value", "actions": "Outlet Value"})) == EXPECTED


def powers(load, cells, other="1", **options):
    rows = [f"{i};a;{i};0;{cell};0;{other}" for i, cell in enumerate([*cells, "0"])]
    return load(lines(rows, HEADER.replace(",", ";") + ";Other"), **options)["action"].flatten().tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,250", "1,250.5"], [1250, 1250.5]),
        (["1,250", "1,250,000"], [1250, 1_250_000]),
        (["1,250", "0,250"], [1.25, 0.25]),
        (["1.250", "1.250,5"], [1250, 1250.5]),
        (["1.250", "2.500"], [1.25, 2.5]),
        (["1\u00a0250,5", "-1,5E3"], [1250.5, -1500]),
        (["1'250.5", "1 250"], [1250.5, 1250]),
        (["1.250"] * 9 + ["2,5"], [1250] * 9 + [2.5]),
    ],
)
def test_any_cell_may_settle_the_decimal_mark(cells, expected, load, monkeypatch):
    monkeypatch.setattr(tables, "ROWS_AT_ONCE", 4)
    monkeypatch.setattr(tables, "FIRST_LINES", 4)
    assert powers(load, cells) == expected


def test_a_comma_that_could_be_either_needs_the_flag(load):
    with pytest.raises(LogError, match=r"'Power' holds '1,250' in row 1.*decimals or thousands.*--decimal-comma"):
        powers(load, ["7", "1,250"])
    assert powers(load, ["7", "1,250"], decimal_comma=True) == [7, 1.25]
    assert powers(load, ["7", "1.250"], other="20,5") == [7, 1250]
    assert powers(load, ["7.5", "1.250"], other="1,2") == [7.5, 1.25]
    with pytest.raises(LogError, match=r"'Temperature' holds '0\.5' in row 0.*--decimal-comma"):
        load(CLEAN, decimal_comma=True)


def test_totals_without_a_label_are_refused(load):
    text = lines([*(f"{i},a,{20 + i},0,{i},0" for i in range(8)), "Summe,,188,0,28,0"])
    with pytest.raises(LogError, match="Row 8 holds the sums"):
        load(text, {"time": [], "episodes": []})


def test_a_row_with_too_many_cells_is_refused_wherever_it_is(load):
    rows = [f"{i},a,{i},0,1,0" for i in range(400)]
    with pytest.raises(LogError, match="No row may have more cells than the header"):
        load(lines([*rows, "400,a,20,5,0,1,0"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("101.5", ""), "'Temperature' is empty in row 4"),
        (CLEAN.replace("101.5", "#DIV/0!"), "'Temperature' holds '#DIV/0!' in row 4"),
        (CLEAN.replace("101.5", "NaN"), "'Temperature' holds nan in row 4"),
        (CLEAN + "Total,,309,3,15,-16.5\n", "'Batch' is empty in row 6.*totals"),
        (CLEAN + "Total,,,,15,-16.5\n", "'Temperature' is empty in row 6.*totals"),
        (CLEAN.replace("101.5", "10\u00b2"), "'Temperature' holds '10\u00b2' in row 4"),
        (GERMAN.replace("101,5", "101.5"), "'Temperature' holds '101.5' in row 4.*decimal mark is ','"),
        (CLEAN.replace("101.5", "101,5"), "Row 4 has 7 cells, and the header has 6"),
        (lines(f"{i},{row}" for i, row in enumerate(ROWS)), "Row 0 has 7 cells, and the header has 6"),
        (CLEAN.replace(",4,-4.25", ""), "'Power' is empty in row 4"),
        (lines([row + ",ok" for row in ROWS], HEADER + ",Note")[:-5], "last line ends after 6 of 7 cells.*cut off"),
        (lines([*ROWS[:4], ROWS[4] + ',"open', ROWS[5]], HEADER + ",Note"), "each quote must be closed"),
        (CLEAN.replace("2026-01-13 08:20:00", "soon"), "'Time' holds 'soon' in row 2"),
        (CLEAN + ROWS[1], "'Time' is the same in rows 1 and 6"),
        (CLEAN.replace("Door", "Gate"), "no column 'Door'. The columns are .'Time'"),
        ("\n".join([HEADER + ",Power", *(row + ",9" for row in ROWS)]), "Several columns are named 'Power'"),
        (CLEAN.replace("Door", "\u0414\u0432\u0435\u0440\u044c").encode("cp1251"), "save the file as UTF-8"),
        (CLEAN.replace("Time,", "Time, UTC,"), "header has more cells than any row"),
        (CLEAN.replace(",", " "), "separated by commas, semicolons, tabs or bars"),
        (HEADER, "no rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_column_and_row(text, message, load, monkeypatch):
    monkeypatch.setattr(tables, "ROWS_AT_ONCE", 4)
    with pytest.raises(LogError, match=message):
        load(text)


def test_a_repeated_header_needs_a_clock_and_the_same_order(load):
    with pytest.raises(LogError, match=r"row 2.*The header is repeated"):
        load(lines([*ROWS[:2], HEADER, *ROWS[2:]]), {"time": []})
    with pytest.raises(LogError, match="'Temperature' holds 'Temperature' in row 2"):
        load(lines([*ROWS[:2], HEADER.replace("Door,Power", "Power,Door"), *ROWS[2:]]))


def test_a_date_and_a_clock_time_in_two_columns(load):
    rows = [row.replace("2026-01-13 ", "01/13/2026,") for row in ROWS[::-1]]
    assert plain(load(lines(rows, "Date," + HEADER), {"time": ["Date", "Time"]})) == EXPECTED
    with pytest.raises(LogError, match="one number per row"):
        load(CLEAN, {"time": ["Door", "Power"]})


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


def test_lists_of_lists_are_flattened_unless_they_are_ragged(tmp_path):
    def actions(cells):
        pyarrow.parquet.write_table(pa.table({"obs": [0.0, 1, 2], "act": cells, "rew": [0.0] * 3}), tmp_path / "log")
        return load_log(tmp_path / "log", columns={"terminals": []})["action"].tolist()

    cells = [[[i, 2], [3, 4]] for i in range(3)]
    fixed = pa.array(cells, pa.list_(pa.list_(pa.float32(), 2), 2))
    assert actions(cells) == actions(fixed) == [[0, 2, 3, 4], [1, 2, 3, 4]]
    with pytest.raises(LogError, match=r"'act' holds a list .* of another length in row 2"):
        actions([*cells[:2], [[1, 2], [3]]])
    with pytest.raises(LogError, match=r"'act' holds STRUCT.*numbers or lists of them"):
        actions([{"x": 1}] * 3)


def test_inspect_shows_what_was_understood(tmp_path, capsys):
    (tmp_path / "log.csv").write_text(CLEAN)
    command = ["inspect", str(tmp_path / "log.csv"), "--columns", *(f"{role}={x[0]}" for role, x in ROLES.items())]
    assert main(command) == main([*command, "rewards=Profit"]) == 0
    shown = capsys.readouterr().out
    lines = ["exogenous: Door", "not read: Time, Profit", "2 row(s) left out", "Episodes: 2", "length: 2 to 2"]
    assert [x for x in [*lines, "Rewards: none", "return: -7.5 to -1.5", "Power: 0 to 4"] if x not in shown] == []
    assert main([*command, "weather=Door"]) == 1
    assert "'weather' is no role" in capsys.readouterr().err
