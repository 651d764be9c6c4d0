"""Shards in all-reduce jobs."""

import signal

from harness import SCRIPTS, condition, manifest, reasons
from harness.processes import signal_tree

SCRIPT = ["python", SCRIPTS / "sharded.py"]


def test_no_record_is_skipped_through_a_crash_a_resize_and_the_loss_of_the_queues_pod(local, trail):
    job = local(manifest([*SCRIPT, "--records=1500"], replicas=2, pool={"minReplicas": 1}))
    first = trail.round(2)
    trail.steps_pass(first, 12)
    trail.plant("crash", first[1]["pod"])
    second = trail.round(2, after=first)
    job.scale(3)
    third = trail.round(3, after=second)
    trail.steps_pass(third, 12)
    signal_tree(job.pods[third[0]["pod"]], signal.SIGKILL)

    assert job.code() == 0 and reasons(job.status) == ["WorkerFailed", "PodLost"]
    counts = trail.wait("done")["counts"]
    assert min(counts) == 2
    assert sum(counts) - 2 * 1500 <= 10 * (2 + 2 + 3 + 3), "a restart repeats at most one shard for each rank"


def test_a_shard_that_keeps_failing_ends_the_job_with_its_range(local):
    job = local(manifest([*SCRIPT, "--poison=123"], replicas=2))
    assert job.code() == 1
    failed = condition(job.status, "Failed")
    assert failed["reason"] == "PoisonedShard" and "records 120 to 129 have failed 2 times" in failed["message"]
    assert "DataLoader worker" in failed["message"]


def test_only_the_poisoned_shard_is_skipped_if_the_script_says_so(local, trail):
    job = local(manifest([*SCRIPT, "--poison=123", "--skip-poisoned"], replicas=2))
    assert job.code() == 0 and reasons(job.status) == ["WorkerFailed"] * 2
    assert [index for index, count in enumerate(trail.wait("done")["counts"]) if count < 2] == list(range(120, 130))


def test_a_rank_that_gets_no_shard_at_all_keeps_step(local, trail):
    job = local(manifest([*SCRIPT, "--records=10"], replicas=3))
    assert job.code() == 0 and [each["counts"] for each in trail.events("done")] == [[2] * 10] * 3
