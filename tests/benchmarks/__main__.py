"""Run the benchmarks: python -m tests.benchmarks [--device cuda] [TOPIC ...]"""

import argparse
import importlib
import logging
import platform
from pathlib import Path

import torch
import torchrl

topics = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
parser = argparse.ArgumentParser(description="Time rlloss and its peers in turn, on one CPU thread or on a GPU.")
parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"any of {', '.join(topics)}; by default all")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()
if unknown := set(arguments.topics) - set(topics):
    parser.error(f"there is no topic {unknown.pop()!r}")

logging.getLogger("torchrl").setLevel(logging.WARNING)
torch.set_num_threads(1)
hardware = torch.cuda.get_device_name(arguments.device) if "cuda" in arguments.device else platform.machine()
print(f"torch {torch.__version__}, torchrl {torchrl.__version__}, {hardware}; median and [quartiles] over the rounds")
for topic in arguments.topics or topics:
    torch.manual_seed(0)
    print(f"\n=== {topic}")
    importlib.import_module(f"tests.benchmarks.bench_{topic}").run(arguments.device)
