"""What is done about a failure: the user's rules, bugs that repeat, health checks, stragglers and spares."""

import os
import signal

import pytest
from harness import SCRIPTS, condition, manifest, reasons, wait_for

TRAINER = SCRIPTS / "trainer.py"


def test_the_users_rules_retry_replace_and_fail(local, trail, script):
    worker = script(f"""
        import os, sys
        sys.path.insert(0, {str(SCRIPTS)!r})
        import trail

        trail.record("start")
        turn = int(os.environ["FLEXOR_ROUND"])
        print("$(touch injected) Xid", 77 + turn, file=sys.stderr)
        if turn == 2:
            raise OSError
        sys.exit(75 if turn == 1 else 3)
    """)
    rules = [
        {"exitCodes": [75], "action": "Retry"},
        {"logPattern": "Xid (74|79)$", "action": "ReplacePod"},
        {"exitCodes": [2, 3], "logPattern": "Xid", "action": "FailJob"},
    ]
    job = local(manifest(["python", worker], spec={"failureRules": rules, "maxRestarts": 5}))
    assert job.code() == 1 and condition(job.status, "Failed")["reason"] == "FailureRule"
    assert [each["pod"][-1] for each in trail.events("start")] == ["0", "0", "1"]
    assert job.status["restarts"] == 0 and not (trail.folder / "injected").exists()


def test_a_bug_that_strikes_at_the_same_step_ends_the_job_early(local, script):
    worker = script("""
        import torch
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
        for _ in range(3):
            optimizer.step()
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    """)
    job = local(manifest(["python", worker], spec={"maxRestarts": 100}))
    assert job.code() == 1 and condition(job.status, "Failed")["reason"] == "ErrorRepeats"
    assert reasons(job.status) == ["DeviceOutOfMemory"] * 3


@pytest.mark.parametrize("standby", ["1", "0"], ids=["warm", "cold"])
def test_a_pod_that_fails_its_health_check_is_replaced_before_it_trains(local, trail, standby):
    line = f"[ $NODE_ID = 1 ] && export GLOO_SOCKET_IFNAME=absent; dlrover-run --network-check {TRAINER} --steps=3"
    job = local(manifest(["bash", "-c", line], replicas=2, env=[{"name": "FLEXOR_STANDBY", "value": standby}]))
    assert job.code() == 0
    [incident] = job.status["incidents"]
    assert (incident["reason"], incident["pod"], incident["charged"]) == ("CheckFailed", "job-edljob-worker-1", False)
    assert "absent" in incident["message"] and job.status["round"] == 1
    trail.assert_trained_as_if_undisturbed()


def test_a_slow_rank_is_named_and_replaced_between_steps(local, trail):
    job = local(manifest(["python", TRAINER], replicas=3, spec={"excludeStraggler": True, "maxRestarts": 0}))
    first = trail.round(3)
    trail.plant("limp", first[1]["pod"])
    assert "rank 1 works" in wait_for(lambda: condition(job.status, "Straggling"), "the report")["message"]
    second = trail.round(3, after=first)
    wait_for(lambda: first[1]["pod"] not in job.pods, "the slow pod to go")
    trail.finish()

    assert job.code() == 0 and first[1]["pod"] not in [worker["pod"] for worker in second]
    assert [(it["reason"], it["pod"]) for it in job.status["incidents"]] == [("Straggler", first[1]["pod"])]
    trail.assert_trained_as_if_undisturbed()
    trail.assert_no_save_was_cut()


def test_a_spare_steps_in_and_an_edit_replaces_all_pods_as_one_resize(local, trail):
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}, "maxRestarts": 0}
    job = local(manifest(["python", SCRIPTS / "saver.py"], replicas=2, pool={"spares": 1}, spec=spec))
    first = trail.round(2)
    [spare] = job.pods.keys() - {worker["pod"] for worker in first}
    trail.steps_pass(first, 5)
    os.kill(job.pods[first[0]["pod"]], signal.SIGKILL)
    second = trail.round(2, after=first)
    assert second[1]["pod"] == spare
    wait_for(lambda: len(job.pods) == 3, "another spare")

    old = set(job.pods)
    job.manifest["spec"]["replicaSpecs"]["worker"]["template"]["spec"]["containers"][0]["args"] = ["--steps=999999"]
    job.save()
    third = trail.round(2, after=second)
    wait_for(lambda: old.isdisjoint(job.pods), "the old pods to go")
    trail.finish()

    assert job.code() == 0 and reasons(job.status) == ["PodLost"] and job.status["round"] == 3
    assert old.isdisjoint(worker["pod"] for worker in third)
    assert third[0]["step"] == 1 + max(each["step"] for each in trail.events("saved", round=second[0]["round"]))
    trail.assert_trained_as_if_undisturbed()
