"""Stops that wait until the state is safe, and what status says of the steps that were lost all the same."""

import signal
import time

import pytest
from harness import SCRIPTS, condition, manifest, pool_of, reasons, wait_for
from harness.processes import signal_tree

from .stored import steps_in

SAVER = SCRIPTS / "saver.py"
GRACE = 2
PERSIST = "elastic.iml.github.io/persist"


class Storage:
    """A checkpoint folder that a test can put out of order."""

    def __init__(self, folder):
        self.path = folder / "saved"
        self._aside = folder / "aside"

    def fail(self):
        self.path.mkdir(exist_ok=True)
        self.path.rename(self._aside)
        self.path.touch()

    def mend(self):
        self.path.unlink()
        self._aside.rename(self.path)


@pytest.fixture
def storage(trail):
    return Storage(trail.folder)


@pytest.fixture
def job(local, storage):
    def start(replicas, minimum=1, **spec):
        spec["checkpoint"] = {"path": str(storage.path)}
        pod = {"terminationGracePeriodSeconds": GRACE}
        document = manifest(["python", SAVER], replicas=replicas, pool={"minReplicas": minimum}, spec=spec, pod=pod)
        return local(document, gated=True)

    return start


def reached(trail, workers, event="saved"):
    return min(
        max(each["step"] for each in trail.events(event, round=worker["round"], rank=worker["rank"]))
        for worker in workers
    )


def resume_of(job, workers):
    def find():
        return [each for each in job.status.get("resumes", []) if each["round"] == workers[0]["round"]]

    return wait_for(find, "status to say where the round resumed")[0]


def outlast_the_grace_period(job, reason, workers):
    """Wait until the job has been held up for longer than its pods would have had, and see that they are there."""
    wait_for(lambda: condition(job.status, "Storing"), "the wait")
    time.sleep(GRACE + 0.5)
    storing = condition(job.status, "Storing")
    assert storing["reason"] == reason and "To give up" in storing["message"]
    assert {each["pod"] for each in workers} <= job.pods.keys()


def test_an_edit_loses_nothing_to_storage_that_fails_and_a_suspension_and_the_end_wait_for_it(job, trail, storage):
    training = job(1)
    first = trail.round(1)
    trail.steps_pass(first, 3)

    storage.fail()
    pool_of(training.manifest)["template"]["spec"]["containers"][0]["env"] = [{"name": "EDITED", "value": "1"}]
    training.save()
    second = trail.round(1, after=first)
    assert resume_of(training, second)["step"] == reached(trail, first)

    training.manifest["spec"]["suspend"] = True
    training.save()
    outlast_the_grace_period(training, "BeforeSuspending", second)
    assert training.status["phase"] != "Suspended"
    storage.mend()
    wait_for(lambda: training.status["phase"] == "Suspended", "the suspension")
    assert training.status["storedStep"] == reached(trail, second)
    training.manifest["spec"]["suspend"] = False
    training.save()
    third = trail.round(1, after=second)
    resume = resume_of(training, third)
    assert (resume["step"], resume["source"]) == (reached(trail, second), "Storage")

    storage.fail()
    trail.finish()
    outlast_the_grace_period(training, "BeforeEnding", third)
    storage.mend()
    assert training.code() == 0 and reasons(training.status) == [] and not condition(training.status, "Storing")
    assert steps_in(storage.path)[-1] == training.status["step"] == trail.wait("done")["step"]
    trail.assert_trained_as_if_undisturbed()


def test_storage_that_hangs_is_named_and_a_suspension_waits_for_it_and_loses_nothing(local, trail, bucket, link):
    spec = {"checkpoint": {"path": bucket, "persistEvery": "1s"}}
    training = local(manifest(["python", SAVER], spec=spec, pod={"terminationGracePeriodSeconds": GRACE}))
    first = trail.round(1)
    wait_for(lambda: training.status.get("storedStep"), "a checkpoint")

    link.hold()
    wait_for(link.stalled.is_set, "a request to hang")
    degraded = wait_for(lambda: condition(training.status, "CheckpointsDegraded"), "the condition")
    assert degraded["reason"] == "NotPersisted" and bucket in degraded["message"]
    wait_for(lambda: training.status.get("unstoredSince"), "the time that the alert counts from")
    trail.steps_pass(first, 3)

    training.manifest["spec"]["suspend"] = True
    training.save()
    outlast_the_grace_period(training, "BeforeSuspending", first)
    last = reached(trail, first)
    assert training.status["phase"] != "Suspended" and training.status["storedStep"] < last
    link.release()
    wait_for(lambda: training.status["phase"] == "Suspended", "the suspension")
    assert training.status["storedStep"] == steps_in(bucket)[-1] == last and "unstoredSince" not in training.status

    training.manifest["spec"]["suspend"] = False
    training.save()
    resume = resume_of(training, trail.round(1, after=first))
    assert (resume["step"], resume["source"]) == (last, "Storage")
    trail.finish()
    assert training.code() == 0 and not condition(training.status, "CheckpointsDegraded")
    assert reasons(training.status) == []
    trail.assert_trained_as_if_undisturbed()


def test_a_job_that_fails_stores_what_its_pods_hold_before_they_go(job, trail, storage):
    training = job(1, maxRestarts=0)
    first = trail.round(1)
    trail.steps_pass(first, 3)
    storage.fail()
    signal_tree(first[0]["pid"], signal.SIGKILL)
    outlast_the_grace_period(training, "BeforeEnding", first)
    storage.mend()
    assert training.code() == 1 and training.status["storedStep"] == steps_in(storage.path)[-1] >= reached(trail, first)


def test_a_signal_ends_the_wait_and_a_job_whose_result_is_lost_does_not_succeed(job, trail, storage):
    training = job(1)
    first = trail.round(1)
    trail.steps_pass(first, 3)
    storage.fail()
    trail.finish()
    wait_for(lambda: condition(training.status, "Storing"), "the wait")
    training.send_signal(signal.SIGTERM)
    assert training.code() == 1 and condition(training.status, "Failed")["reason"] == "SnapshotLost"
    assert "terminationGracePeriodSeconds ran out before" in training.log


def test_a_pod_that_sits_out_serves_its_replica_and_a_true_loss_is_counted_with_both_pods(job, trail, storage):
    training = job(4, minimum=2, sizeUnit=2)
    first = trail.round(4)
    training.manifest["metadata"]["annotations"] = {PERSIST: "now"}
    trail.steps_pass(first, 3)
    training.save()
    asked = wait_for(lambda: training.status.get("lastPersist"), "the answer")
    assert asked["request"] == "now" and steps_in(storage.path) == [asked["step"]]
    assert wait_for(lambda: training.status.get("storedTime"), "its time")

    # Each pod's replica is with the next, and of three survivors the last sits out.
    trail.steps_pass(first, 10)
    with training.newcomers_held():
        signal_tree(training.pods[first[2]["pod"]], signal.SIGKILL)
        second = trail.round(2, after=first)
    resume = resume_of(training, second)
    assert resume["source"] == "Memory" and resume["step"] >= reached(trail, first) - 1

    third = trail.round(4, after=second)
    trail.steps_pass(third, 20)
    both = [third[1]["pod"], third[2]["pod"]]
    with training.newcomers_held():
        for how in (signal.SIGSTOP, signal.SIGKILL):
            for pid in [pid for pod, pid in training.pods.items() if pod in both]:
                signal_tree(pid, how)
        fourth = trail.round(2, after=third)
    resume = resume_of(training, fourth)
    [resumed] = {each["step"] for each in trail.events("loaded", round=fourth[0]["round"])}
    lost = max(each["step"] for each in trail.events("step", round=third[0]["round"])) - resumed
    [incident] = [each for each in training.status["incidents"] if each.get("lostPods")]
    assert (resume["source"], resume["step"]) == ("Storage", resumed) and incident["lostPods"] == both
    assert 19 <= lost - 1 <= incident["lostSteps"] == resume["lostSteps"] <= lost

    trail.finish()
    assert training.code() == 0 and training.status["step"] == trail.wait("done")["step"]
    trail.assert_trained_as_if_undisturbed()
