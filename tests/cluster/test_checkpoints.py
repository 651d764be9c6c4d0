"""Snapshots in real pods: across nodes, and under a memory limit."""

import json

import torch
from harness import condition, flexor, reasons, wait_for
from harness.kubernetes import ONE_TO_A_NODE


def test_the_gpt_ends_as_if_undisturbed_after_a_kill_a_dead_node_resizes_and_a_suspension(
    cluster, operator, job, trail
):
    script = ["gpt.py", "--style=fsdp", "--samples=800"]
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}}
    gpt = job(["python", *script, "--gated"], replicas=3, pool={"minReplicas": 1}, spec=spec, pod=ONE_TO_A_NODE).apply()
    workers = trail.round(3, event="resume")
    redone = []

    def reached(workers):
        return max(it["step"] for it in [*workers, *trail.events("step", round=workers[0]["round"])])

    def train():
        goal = reached(workers) + 5
        (trail.folder / "allowed.new").write_text(str(goal))
        (trail.folder / "allowed.new").replace(trail.folder / "allowed")
        trail.wait("step", step=goal, round=workers[0]["round"])

    def resumes_on(size):
        nonlocal workers
        before = workers
        workers = trail.round(size, after=workers, event="resume")
        redone.append(reached(before) - workers[0]["step"])
        train()

    train()
    gpt.namespace.kubectl("exec", workers[1]["pod"], "--", "sh", "-c", f"kill -9 {workers[1]['pid']}", check=False)
    resumes_on(3)

    leader = operator.leader()["spec"]["nodeName"]
    node = next(pod["spec"]["nodeName"] for pod in gpt.pods().values() if pod["spec"]["nodeName"] != leader)
    cluster.kill_node(node)
    try:
        resumes_on(2)
    finally:
        cluster.start_node(node)
    resumes_on(3)
    gpt.scale(1)
    resumes_on(1)

    gpt.patch(suspend=True)
    gpt.wait_for_phase("Suspended")
    gpt.patch(suspend=False)
    resumes_on(1)
    trail.finish()

    status = gpt.wait_for_phase("Succeeded")
    assert reasons(status) == ["WorkerFailed", "PodLost"] and status["step"] == status["storedStep"] == 100
    assert max(redone[:2]) <= 2 and redone[2:] == [0, 0, 0]

    ours = torch.load(trail.folder / "weights.pt")
    alone = flexor("run", trail.folder / "gpt.py", "--samples=800", env={"TRAIL": str(trail.folder)})
    assert alone.returncode == 0, alone.stderr
    torch.testing.assert_close(ours, torch.load(trail.folder / "weights.pt"), rtol=0, atol=1e-5)


def test_a_state_that_a_pods_memory_cannot_hold_twice_goes_to_storage_and_nothing_is_killed(job, trail):
    path = trail.folder / "saved"
    spec = {"checkpoint": {"path": str(path), "keep": 1}, "maxRestarts": 0}
    training = job(["python", "saver.py", "--ballast-mib=500"], spec=spec, resources={"limits": {"memory": "1200Mi"}})
    training.apply()

    message = training.wait_for_reason("CheckpointsDegraded", "OutOfMemory")
    assert "straight to storage" in message and "Raise the pod's memory limit" in message
    wait_for(lambda: training.status.get("storedStep", 0) >= 2, "a second checkpoint")
    trail.finish()

    status = training.wait_for_phase("Succeeded")
    assert status["incidents"] == [] and condition(status, "Succeeded")["status"] == "True"
    [stored] = json.loads(flexor("checkpoint", "list", path, "--json").stdout)
    assert stored["step"] == trail.wait("done")["step"] and flexor("checkpoint", "verify", path).returncode == 0
    trail.assert_trained_as_if_undisturbed()


def test_snapshots_give_way_to_an_evaluation_that_fits_in_the_limit(job, trail):
    spec = {"checkpoint": {"path": str(trail.folder / "saved"), "keep": 1}, "maxRestarts": 0}
    command = ["python", "saver.py", "--ballast-mib=400", "--evaluation-mib=900"]
    # PyTorch and the standby take 300 to 500 MiB. Two snapshots then fit beside the state, or the evaluation does.
    training = job(command, spec=spec, resources={"limits": {"memory": "2100Mi"}}).apply()
    workers = trail.round(1)
    trail.steps_pass(workers, 4)
    assert not condition(training.status, "CheckpointsDegraded") and "storedStep" not in training.status
    trail.plant("evaluate", workers[0]["pod"])
    wait_for(lambda: trail.events("evaluated") or training.status["incidents"], "the evaluation")
    assert training.status["incidents"] == []
    training.wait_for_reason("CheckpointsDegraded", "OutOfMemory")
    trail.finish()
    assert training.wait_for_phase("Succeeded")["storedStep"] == trail.wait("done")["step"]
    trail.assert_trained_as_if_undisturbed()
