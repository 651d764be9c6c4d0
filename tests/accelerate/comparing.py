"""Compares what the ranks of `cases.py` report with one plain process."""

import functools
import json
import warnings

import pytest
import torch

from . import cases


def undivided(case):
    """The same case with no strategy."""
    return _run(json.dumps({key: case[key] for key in ("run", "model", "config", "steps", "freezes") if key in case}))


def distance(ranks, expected):
    """The greatest difference of a weight. Between them, the ranks must have every parameter under its own name."""
    assert {name for rank in ranks for name in rank["weights"]} == expected["weights"].keys()
    pairs = [(weight, expected["weights"][name]) for rank in ranks for name, weight in rank["weights"].items()]
    return torch.stack([(ours - theirs).abs().max() for ours, theirs in pairs]).max().item()


def assert_matches(ranks, expected, tolerance=1e-5):
    print(f"greatest difference of a weight: {distance(ranks, expected):.1e}")
    assert distance(ranks, expected) <= tolerance
    for rank in ranks:
        for key in expected.keys() & {"losses", "norms"}:
            assert rank[key] == pytest.approx(expected[key][-len(rank[key]) :], rel=tolerance), key
        if "evaluation" in expected:
            assert rank["evaluation"] == pytest.approx(expected["evaluation"], rel=tolerance)


@functools.cache
def _run(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return cases.run(json.loads(case))
