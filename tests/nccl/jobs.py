"""What the tests on NCCL share."""

import functools
import os
import signal
from pathlib import Path

import pytest
import torch

SCRIPTS = Path(__file__).with_name("scripts")
IS_ON_GLOO = os.environ.get("FLEXOR_TEST_GLOO") == "1"

needs_a_gpu = pytest.mark.skipif(IS_ON_GLOO, reason="gloo has nothing like it")


@functools.cache
def has_a_gpu():
    return torch.cuda.is_available()


def assert_ran_on_the_backend(trail):
    """NCCL's own recorder has seen each worker's collectives."""
    assert {each["used_nccl"] for each in trail.events("done")} == {not IS_ON_GLOO}


def lose_a_pod_for_good(job, pod):
    """Without the shrink, a replacement might join before the others' first step."""
    pods = job.pods
    os.kill(pods[pod], signal.SIGKILL)
    job.scale(len(pods) - 1)


def finish(job, trail):
    """End a job that runs `summing.py`, and return its incidents."""
    trail.finish()
    assert job.code() == 0
    trail.assert_trained_as_if_undisturbed()
    assert_ran_on_the_backend(trail)
    return job.status["incidents"]
