"""Timing on the device. Contenders take turns, so that they meet the same clocks and temperature."""

import random
import statistics

import torch


def cold_seconds(contenders, repeats=15):
    """Median device time of one call on a flushed L2 cache. The host runs ahead, so its overhead is not counted."""
    flush = torch.empty(1 << 27, dtype=torch.uint8, device="cuda")

    def prepare():
        torch.cuda._sleep(1_500_000)
        flush.zero_()

    return _medians(contenders, repeats, prepare, dict.fromkeys(contenders, 1))


def sustained_seconds(contenders, window=0.1, rounds=7):
    """Median time for a call among ``window`` seconds of them back to back, as in training. A slow host shows here."""
    once = _medians(contenders, 1, torch.cuda.synchronize, dict.fromkeys(contenders, 1))
    calls = {name: round(window / seconds) + 1 for name, seconds in once.items()}
    return _medians(contenders, rounds, torch.cuda.synchronize, calls)


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def describe_machine():
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def _medians(contenders, rounds, prepare, calls):
    events = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds + 1):  # the first warms up
        # A card at its power limit swings its clock, and a fixed order could fall in step with that.
        for name, function in order.sample(list(contenders.items()), len(contenders)):
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            prepare()
            start.record()
            for _ in range(calls[name]):
                function()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs[1:]) / 1e3 / calls[name]
        for name, pairs in events.items()
    }
