"""Time contenders in turn, so that a change in the machine's load hits them all alike."""

import os
import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile


def _seconds(fn, calls, device, clock=time.perf_counter):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()
    start = clock()
    for _ in range(calls):
        fn()
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()
    return (clock() - start) / calls


def race(contenders, device="cpu", *, rounds=9, round_seconds=0.05, warmup=2, clock=time.perf_counter):
    """The seconds of one call in each round, by name. ``contenders`` maps names to functions without arguments."""
    calls = {}
    for name, fn in contenders.items():
        for _ in range(warmup):
            fn()
        calls[name] = max(1, round(round_seconds / _seconds(fn, 1, device)))
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, fn in contenders.items():
            times[name].append(_seconds(fn, calls[name], device, clock))
    return times


def speedup(times, name, peer):
    """How many times as fast as ``peer`` the contender is: the median over the rounds, and its two quartiles."""
    ratios = [theirs / ours for ours, theirs in zip(times[name], times[peer], strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return median, low, high


def peak_memory(fn, device="cpu"):
    """The most bytes that PyTorch holds during one call, beyond what it held before."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fn()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        fn()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def kept_memory(update):
    """The bytes that a compiled update keeps between calls for its batch and its intermediate results."""
    graph = list(update._traced.traced.graphs)[-1]
    return (
        sum(x.nbytes for x in (graph.captured.memory, *graph.captured.inputs))
        if hasattr(graph.captured, "memory")
        else 0
    )


def report(title, times, peer, *, targets=None, memory=None):
    """Print each contender's median time, its speed as a multiple of the peer's, and whether it meets its target."""
    print(f"\n{title}")
    for name, seconds in times.items():
        median, low, high = speedup(times, name, peer)
        line = f"  {name:<28}{statistics.median(seconds) * 1e3:>10.3f} ms {median:>7.2f}x [{low:.2f}, {high:.2f}]"
        if memory and name in memory:
            line += f" {memory[name] / 2**20:>8.2f} MiB"
        if targets and name in targets:
            line += f"  target {targets[name]:g}x {'met' if median >= targets[name] else 'MISSED'}"
        print(line, flush=True)
