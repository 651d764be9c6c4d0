"""Recovery in place in real pods."""

import runpy

import torch
from harness import SCRIPTS, reasons
from harness.kubernetes import ONE_TO_A_NODE


def test_one_worker_outlives_a_kill_an_eviction_and_a_shrink_and_a_suspension_loses_no_step(job, trail):
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}}
    command = ["python", "resizable.py", "--exact", "--sleep=0.1", "--snapshot-every=1000000"]
    training = job(command, replicas=3, pool={"minReplicas": 1}, spec=spec, pod=ONE_TO_A_NODE).apply()
    workers = trail.round(3)
    survivor = workers[2]

    trail.plant("after-commit", workers[0]["pod"])
    workers = trail.round(3, after=workers)
    training.namespace.kubectl("delete", "pod", workers[0]["pod"], "--wait=false")
    workers = trail.round(3, after=workers)
    assert (workers[0]["pod"], workers[0]["pid"]) == (survivor["pod"], survivor["pid"])
    training.scale(2)
    workers = trail.round(2, after=workers)
    trail.steps_pass(workers, 3)

    training.patch(suspend=True)
    status = training.wait_for_phase("Suspended")
    reached = max(step["step"] for step in trail.events("step"))
    assert all(resume.get("inPlace") for resume in status["resumes"] if resume["round"] > survivor["round"])
    trail.finish()
    training.patch(suspend=False)
    status = training.wait_for_phase("Succeeded")
    assert reasons(status) == ["WorkerFailed", "PodLeft"]
    assert status["resumes"][-1].items() >= {"step": reached, "source": "Storage", "lostSteps": 0}.items()

    weights, state = torch.load(trail.folder / "result.pt")
    expected = runpy.run_path(str(SCRIPTS / "resizable.py"))["train"]("plain", True, status["step"])
    torch.testing.assert_close((weights, state), expected, rtol=0, atol=0)
