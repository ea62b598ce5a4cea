"""Times as people write them. Each row's observation is its place in time."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from rlloss.data import LogError, load_log

pytestmark = pytest.mark.filterwarnings("error")
START = dt.datetime(2024, 2, 28, 6)


@pytest.fixture
def steps(tmp_path):
    def read(times, order=None, role="time", labels=None):
        rows = [f"{time};{i};1;0;{labels[i] if labels else 0}" for i, time in enumerate(times)]
        rows = [rows[i] for i in order or range(len(rows))]
        (tmp_path / "log.csv").write_text("\n".join(["Time;obs;act;rew;Run", *rows]), "utf-8")
        log = load_log(tmp_path / "log.csv", columns={role: "Time", "episodes": "Run"})
        assert (log["next", "observation"] == log["observation"] + 1).all()
        return log["observation"].flatten().tolist()

    return read


def written(layout, hours=6, rows=12, start=START):
    return [(start + dt.timedelta(hours=hours * i)).strftime(layout) for i in range(rows)]


@pytest.mark.parametrize(
    "layout",
    [
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M %p",
        "%m/%d/%y, %I:%M:%S\u202f%p",
        "%d.%m.%y %H:%M",
        "%y-%m-%d %H:%M",
        "%d.%m.%Y %H:%M:%S,250",
        "%d.%m.%Y %H.%M",
        "%d.%m.%Y %H.%M.%S",
        "%d-%b-%Y %H:%M",
        "%A, %B %d, %Y %H:%M",
        "%a %b %d %H:%M:%S %Y",
        "%dth %B %Y %H:%M",
        "%H:%M %d/%m/%Y",
        "%Y/%m/%d %H:%M",
        "%Y.%m.%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S+01:00",
        "%Y%m%d %H:%M",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%d_%H%M%S",
        "%Y%m%d%H%M%S",
        "%Y%m%d%H%M",
        "%Y%m%d%H",
    ],
)
def test_dates_sort_the_rows_and_leave_no_false_gap(layout, steps):
    assert steps(written(layout), [5, 11, 0, 3, 8, 1, 10, 2, 7, 4, 9, 6]) == list(range(11))


@pytest.mark.parametrize("layout", ["%d/%m/%Y", "%Y%m%d", "%b %d %Y"])
def test_days_without_a_clock(layout, steps):
    assert steps(written(layout, 24, 4), [3, 0, 2, 1]) == [0, 1, 2]


def test_an_offset_carries_the_clock_over_a_change_to_summer_time(steps):
    times = ["00:00 +01:00", "01:00 +01:00", "03:00 +02:00", "04:00 +02:00"]
    assert steps([f"31.03.2024 {time}" for time in times]) == [0, 1, 2]


def test_an_hour_that_passes_twice_is_not_shuffled(steps):
    def times(late):
        minutes = [*range(0, 180, 10), *range(120, 240, 10)]
        return [f"2024-10-27 {x // 60:02}:{x % 60:02}:{late * (i > 17):02}" for i, x in enumerate(minutes)]

    with pytest.raises(LogError, match=r"goes back an hour in row 18.*summer time"):
        steps(times(1))
    with pytest.raises(LogError, match=r"the same in rows 12 and 18.*summer time"):
        steps(times(0))


@pytest.mark.parametrize(
    "times",
    [
        ["0 days 23:59:59", "0 days 23:59:59.500000", "1 days 00:00:00", "1 days 00:00:00.500000"],
        ["0 sec", "0.5 sec", "1 sec", "1.5 sec"],
        ["0 hr", "0.25 hr", "0.5 hr", "0.75 hr"],
        ["59:59.0", "59:59.5", "00:00.0", "00:00.5"],
    ],
)
def test_durations_as_pandas_matlab_and_excel_write_them(times, steps):
    assert steps(times, [3, 2, 1, 0]) == [0, 1, 2]


def test_the_order_of_day_and_month_is_never_guessed(steps):
    with pytest.raises(LogError, match=r"'01/02/2024' and '03/02/2024'.*whether the day or the month comes first"):
        steps(written("%d/%m/%Y %H:%M", start=dt.datetime(2024, 2, 1)))
    with pytest.raises(LogError, match="'Time' holds '02/14/2024' in row 1"):
        steps(["13/02/2024", "02/14/2024"])
    with pytest.raises(LogError, match="'Time' holds 'Dec 31' in row 0"):
        steps(["Dec 31", "Jan 1"])
    assert steps(written("%d/%m/%Y %H:%M", 1, 4, dt.datetime(2024, 2, 1))) == [0, 1, 2]  # Either order gives this.


@pytest.mark.parametrize("layout", ["%H:%M:%S", "%I:%M %p"])
@pytest.mark.parametrize("order", [range(60), range(59, -1, -1)])
def test_clock_times_go_on_past_midnight(layout, order, steps):
    assert steps(written(layout, 1, 60), order) == list(range(59))


def test_each_episode_has_its_own_midnight(steps):
    times = ["23:00", "00:00", "01:00", "08:00", "09:00", "08:00", "09:00"]
    assert steps(times, labels="aaabbcc") == [0, 1, 3, 5]
    assert steps(["23:00:00", "24:00:00", "25:00:00"]) == [0, 1]
    with pytest.raises(LogError, match=r"'Time' turns back in row 5.*Add the dates"):
        steps(times)


def test_an_uneven_clock_only_sorts_when_asked_to(steps):
    times = [0, 1, 5, 7, 20, 20.5]
    with pytest.raises(LogError, match=r"'Time' rises unevenly, from 0.5 to 13.*'order'"):
        steps(times)
    assert steps(times, [2, 0, 5, 1, 4, 3], "order") == [0, 1, 2, 3, 4]


def test_stamps_in_an_array_and_times_in_parquet(tmp_path):
    columns = {"obs": np.arange(6.0), "act": np.ones(6), "rew": np.ones(6)}
    np.savez(tmp_path / "log.npz", **columns, at=np.array(written("%Y%m%d%H%M%S", rows=6), np.int64))
    assert len(load_log(tmp_path / "log.npz", columns={"time": "at"})) == 5
    times = [START + dt.timedelta(hours=6 * i) for i in range(6)]
    for cells in (times, [time.time() for time in times], [time - START for time in times]):
        pyarrow.parquet.write_table(pa.table({**columns, "at": cells}), tmp_path / "log")
        assert load_log(tmp_path / "log", columns={"time": "at"})["observation"].flatten().tolist() == [0, 1, 2, 3, 4]
