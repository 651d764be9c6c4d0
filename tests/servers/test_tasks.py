"""Parameter-server jobs under `flexor local`: what each fault restarts, and that no record is lost to it."""

import os
import signal

import pytest
from harness import SCRIPTS, condition, manifest, pool_of, reasons, wait_for
from harness.processes import is_alive, signal_tree
from harness.servers import Tasks, with_servers


@pytest.fixture
def start(local, trail):
    def start(*arguments, replicas=2, spec=None, **pools):
        spec = {"heartbeatTimeout": "3s", **(spec or {})}
        job = manifest(["python", SCRIPTS / "task.py", *arguments], replicas=replicas, spec=spec)
        return local(with_servers(job, **pools)), Tasks(trail)

    return start


def charges(job):
    return [(incident["reason"], incident["charged"]) for incident in job.status["incidents"]]


def test_each_fault_restarts_only_what_it_must_and_loses_no_record(start, trail):
    job, tasks = start(evaluator={})
    tasks.started(2, ps=1, worker=2, chief=1, evaluator=1)
    cluster = tasks.latest("chief")["cluster"]
    assert {role: len(all) for role, all in cluster.items()} == {"ps": 1, "worker": 2, "chief": 1}
    assert tasks.latest("evaluator")["cluster"].items() > cluster.items()

    os.kill(tasks.latest("worker", 1)["pid"], signal.SIGKILL)
    tasks.started(2, worker=1)
    signal_tree(job.pods[tasks.latest("worker")["pod"]], signal.SIGKILL)
    tasks.started(2, worker=1)
    os.kill(tasks.latest("evaluator")["pid"], signal.SIGKILL)
    tasks.started(2, evaluator=1)
    os.kill(tasks.latest("ps")["pid"], signal.SIGKILL)
    tasks.started(2, ps=1, chief=1)
    signal_tree(job.pods[tasks.latest("ps")["pod"]], signal.SIGKILL)
    tasks.started(2, ps=1, chief=1)
    trail.plant("crash", tasks.latest("chief")["pod"])
    tasks.started(2, chief=1)

    assert tasks.finish() == [] and job.code() == 0
    assert tasks.latest("chief")["cluster"] == cluster, "addresses are stable"
    failed = "WorkerFailed"
    lost = "PodLost"
    assert charges(job) == [
        (failed, False),
        (lost, False),
        (failed, False),
        (failed, True),
        (lost, False),
        (failed, True),
    ]
    assert "chief 0 exited with code 1" in job.status["incidents"][-1]["message"]
    assert job.status["step"] == trail.wait("done")["size"] // 10 and job.status["round"] == 4


def test_a_new_size_and_an_evicted_server_let_the_chief_save_first(start, trail):
    job, tasks = start()
    tasks.started(2, ps=1, worker=2, chief=1)
    job.scale(3)
    tasks.started(3, worker=1, chief=1)
    job.scale(1)
    tasks.started(1, chief=1)
    wait_for(lambda: len(job.pods) == 3, "two workers to go")
    job.manifest["spec"]["replicaSpecs"]["ps"]["replicas"] = 2
    job.save()
    tasks.started(1, ps=1, chief=1)
    assert reasons(job.status) == [] and len(tasks.latest("chief")["cluster"]["ps"]) == 2

    os.kill(job.pods[tasks.latest("ps")["pod"]], signal.SIGTERM)
    tasks.started(1, ps=1, chief=1)
    assert tasks.finish() == [] and job.code() == 0
    assert charges(job) == [("PodLeft", False)] and len(trail.events("saved_to_stop")) == 4


def test_a_chief_that_starts_over_gets_every_record_again_and_an_edit_lets_it_save(start, trail):
    job, tasks = start()
    tasks.started(2, ps=1, worker=2, chief=1)
    chief = tasks.latest("chief")["pid"]
    os.kill(chief, signal.SIGSTOP)
    (trail.folder / "saved.json").unlink()
    os.kill(chief, signal.SIGKILL)
    tasks.started(2, chief=1)

    pool_of(job.manifest)["template"]["spec"]["containers"][0]["env"] = [{"name": "EDITED", "value": "1"}]
    job.save()
    tasks.started(2, worker=2, chief=1)
    assert tasks.finish() == [] and job.code() == 0 and len(trail.events("saved_to_stop")) == 1


def test_a_worker_that_is_stopped_or_deadlocked_is_ended(start, trail):
    job, tasks = start()
    tasks.started(2, ps=1, worker=2, chief=1)
    stopped = tasks.latest("worker")["pid"]
    os.kill(stopped, signal.SIGSTOP)
    tasks.started(2, worker=1)
    trail.plant("deadlock", tasks.latest("worker", 1)["pod"])
    tasks.started(2, worker=1)
    assert tasks.finish() == [] and job.code() == 0
    assert charges(job) == [("WorkerHung", False)] * 2 and not is_alive(stopped)


def test_a_pod_that_falls_silent_restarts_the_chief_whose_calls_to_it_would_hang(start):
    job, tasks = start()
    tasks.started(2, ps=1, worker=2, chief=1)
    silent = job.pods[tasks.latest("worker")["pod"]]
    signal_tree(silent, signal.SIGSTOP)
    wait_for(lambda: reasons(job.status) == ["PodLost"], "the loss")
    signal_tree(silent, signal.SIGKILL)  # On one machine it holds the port of its replacement.
    wait_for(lambda: job.status["round"] == 2, "a new round")
    tasks.train(2)
    assert tasks.finish() == [] and job.code() == 0


def test_a_shard_that_keeps_killing_workers_ends_the_job_with_its_range(start):
    job, _ = start("--poison=123")
    assert job.code() == 1
    failed = condition(job.status, "Failed")
    assert failed["reason"] == "PoisonedShard" and "records 120 to 129 have failed 3 times" in failed["message"]


def test_a_poisoned_shard_is_skipped_if_the_script_says_so(start):
    job, tasks = start("--poison=123", "--skip-poisoned")
    wait_for(lambda: "skipping a shard: records 120 to 129" in job.log, "the skip")
    assert tasks.finish() == list(range(120, 130)) and job.code() == 0
    assert reasons(job.status) == ["WorkerFailed"] * 3


@pytest.mark.parametrize(
    ("command", "spec", "words"),
    [
        (["no-such-program"], {}, "cannot run `no-such-program`"),
        (["sleep", "600"], {"hangTimeout": "2s"}, "no task has done anything for 2s"),
    ],
)
def test_a_job_that_cannot_train_fails_and_says_why(local, command, spec, words):
    job = local(with_servers(manifest(command, spec={"maxRestarts": 1, **spec})))
    assert job.code() == 1 and words in condition(job.status, "Failed")["message"]
