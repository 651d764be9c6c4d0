"""Hang detection: workers that hang, and workers that only seem to."""

import os
import signal

import pytest
from harness import SCRIPTS, condition, manifest, reasons, wait_for

TRAINER = SCRIPTS / "trainer.py"


@pytest.fixture
def job(local, trail):
    os.mkfifo(trail.folder / "alarm")
    return lambda *arguments, **spec: local(manifest(["python", TRAINER, *arguments], replicas=3, spec=spec))


def finish(job, trail):
    trail.finish()
    assert job.code() == 0
    trail.assert_trained_as_if_undisturbed()
    return job.status["incidents"]


def test_a_stopped_process_and_mismatched_collectives_do_not_wait_for_the_timeout(job, trail):
    training = job(hangTimeout="0s")
    first = trail.round(3)
    os.kill(first[1]["pid"], signal.SIGSTOP)
    second = trail.round(3, after=first)
    trail.plant("stray", second[2]["pod"])
    trail.wait("stray")
    trail.round(3, after=second)

    stopped, mismatched = finish(training, trail)
    assert reasons(training.status) == ["WorkerHung"] * 2 and training.status["restarts"] == 2
    assert stopped["pod"] == first[1]["pod"] and "rank 1 was stopped by a signal" in stopped["message"]
    assert mismatched["pod"] == second[2]["pod"]
    assert "barrier on rank 2, but broadcast of 1 elements on ranks 0-1" in mismatched["message"]


def test_a_silent_phase_is_reported_with_its_rank_and_stacks_and_left_alone(job, trail):
    training = job()
    first = trail.round(3)
    trail.plant("doze", first[1]["pod"])
    message = wait_for(lambda: condition(training.status, "Stalled"), "the report")["message"]
    headline, late, *waiting = message.split("\nrank")
    assert headline.endswith("the others wait for rank 1")
    assert late.startswith(" 1:") and " in doze\n" in late
    assert waiting and all("trainer.py" in stack and "torch/" in stack for stack in waiting)

    (trail.folder / "alarm").write_text("")
    wait_for(lambda: not condition(training.status, "Stalled"), "the report to end")
    assert finish(training, trail) == [] and len(trail.events("start")) == 3


def test_a_long_evaluation_outlasts_the_timeout_and_a_rank_that_stands_still_does_not(job, trail):
    training = job("--evaluate-seconds=12", hangTimeout="3s")
    first = trail.round(3)
    trail.plant("evaluate", first[0]["pod"])
    trail.wait("evaluate")
    trail.steps_pass(first, 3)

    trail.plant("doze", first[2]["pod"])
    trail.round(3, after=first)
    [incident] = finish(training, trail)
    assert (incident["reason"], incident["pod"]) == ("WorkerHung", first[2]["pod"])
    assert "nothing has moved for 3s, and the others wait for rank 2" in incident["message"]
