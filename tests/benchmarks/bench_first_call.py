"""The time until SAC's update is compiled, beside the last release's, each in a new process and on all cores.

An empty cache lacks Inductor's precompiled header too, which it keeps in the folder for temporary files.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

from tests.benchmarks.bench_compiled import build
from tests.benchmarks.bench_release import ROOT
from tests.benchmarks.release import RELEASE, unpack

TARGET = 0.6


def serve(device):
    torch.set_num_threads(1)
    update, start = build("sac", 64, device, True)["rlloss"][1], time.perf_counter()
    for _ in range(3):
        update()
    print(time.perf_counter() - start)


def seconds(place, cache, device):
    code = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve(sys.argv[2])"
    caches = dict.fromkeys(["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR"], cache)
    output = subprocess.check_output([sys.executable, "-c", code, ROOT, device], cwd=place, env=os.environ | caches)
    return float(output.splitlines()[-1])


def run(device):
    with tempfile.TemporaryDirectory() as folder:
        times = {}
        for name, place in {RELEASE: unpack(folder, "rlloss"), "this checkout": ROOT}.items():
            cache = tempfile.mkdtemp(dir=folder)
            times[name] = cold, warm = seconds(place, cache, device), seconds(place, cache, device)
            print(f"  {name:<16}{cold:>6.1f} s with an empty cache, {warm:.1f} s after", flush=True)
    share = times["this checkout"][0] / times[RELEASE][0]
    print(f"  {share:.2f} of the release's time, target {TARGET} {'met' if share <= TARGET else 'MISSED'}")
