"""Reading large CSV logs with this checkout and with the last release, each read in a new process.

RLLOSS_ROUNDS is the number of reads of each file, of which the median is shown.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb

from tests.benchmarks.release import RELEASE, unpack

SIZES = (1_000_000, 10_000_000)
MOST_SLOWER = 1.2
STEPS = "round(20 + sin(i / 50), 4) AS Temperature, round(50 + 9 * cos(i / 70), 3) AS Humidity"
STEPS += ", round(sin(3 * i), 4) AS Power, round(cos(7 * i), 4) AS Reward"
ROLES = {"observations": ["Temperature", "Humidity"], "actions": "Power"}
TABLES = {
    "numbers and flags": (f"{STEPS}, (i % 1000 = 999)::INT AS terminal, 0 AS timeout", ROLES),
    "dates and labels": (
        f"TIMESTAMP '2024-01-01' + to_seconds(i) AS Time, 'run ' || i // 1000 AS Batch, {STEPS}",
        ROLES | {"time": "Time", "episodes": "Batch"},
    ),
}
# The small file loads the libraries, whose import is no part of a read.
READ = """
import resource, time
from rlloss.data import load_log
load_log({small!r}, columns={roles!r})
wall, cpu = time.perf_counter(), time.process_time()
log = load_log({path!r}, columns={roles!r})
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
print(wall, cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, len(log))
"""


def write(path, columns, rows):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.sql(f"SELECT {columns} FROM range({rows}) AS steps(i)").write_csv(str(path))
    return str(path)


def read(packages, code):
    """Wall seconds, CPU seconds, peak MiB and transitions, by package."""
    found = {name: [] for name in packages}
    for _ in range(int(os.environ.get("RLLOSS_ROUNDS", 3))):
        for name, place in packages.items():
            found[name].append(map(float, subprocess.check_output([sys.executable, "-c", code], cwd=place).split()))
    return {name: [statistics.median(x) for x in zip(*rounds, strict=True)] for name, rounds in found.items()}


def run(device):
    with tempfile.TemporaryDirectory() as folder:
        packages = {RELEASE: unpack(folder, "rlloss"), "this checkout": Path(__file__).parents[2]}
        for title, (columns, roles) in TABLES.items():
            small, per_row = write(Path(folder, "small.csv"), columns, 100), []
            for rows in SIZES:
                path = write(Path(folder, "log.csv"), columns, rows)
                found = read(packages, READ.format(small=small, path=path, roles=roles))
                print(f"\n{title}: {rows:,} rows, {os.path.getsize(path) / 2**20:,.0f} MiB")
                for name, (wall, cpu, peak, steps) in found.items():
                    print(f"  {name:<16}{wall:>7.2f} s wall{cpu:>7.2f} s CPU{peak:>7,.0f} MiB{steps:>12,.0f} steps")
                wall, cpu = (found["this checkout"][i] / found[RELEASE][i] for i in (0, 1))
                verdict = f"target {MOST_SLOWER:g}x {'met' if cpu <= MOST_SLOWER else 'MISSED'}"
                print(f"  {wall:.2f}x the wall time, {cpu:.2f}x the CPU time; {verdict}", flush=True)
                per_row.append(found["this checkout"][1] / rows)
            print(f"  a row takes {per_row[-1] / per_row[0]:.2f}x the CPU time that it does among {SIZES[0]:,}")
