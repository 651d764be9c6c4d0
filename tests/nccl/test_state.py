"""What a checkpoint promises to hold, it holds when the state is on a GPU and the ranks meet over NCCL."""

import torch
from harness import manifest, reasons
from torch.testing import assert_close

from .jobs import SCRIPTS, assert_ran_on_the_backend, lose_a_pod_for_good


def test_exact_keeps_the_bits_through_an_unfreezing_a_lost_pod_and_a_break(run, local, trail):
    calm = run(SCRIPTS / "eventful.py", "calm")
    job = local(manifest(["python", SCRIPTS / "eventful.py", "doze"], replicas=3, pool={"minReplicas": 2}))
    lose_a_pod_for_good(job, trail.wait("fault")["pod"])

    assert calm.code() == 0 and job.code() == 0 and reasons(job.status) == ["PodLost"]
    assert_ran_on_the_backend(trail)
    assert min(each["step"] for each in trail.events("forward", size=2)) >= 5, "it resumes from a snapshot"
    expected = torch.load(trail.folder / "calm.0.pt")
    assert expected["steps"] == 11
    for each in trail.events("done"):
        assert_close(torch.load(trail.folder / f"doze.{each['rank']}.pt"), expected, rtol=0, atol=0)


def test_one_element_that_differs_between_ranks_comes_back_to_each(local, trail):
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}}
    job = local(manifest(["python", SCRIPTS / "owning.py"], replicas=2, spec=spec))

    assert job.code() == 0 and reasons(job.status) == ["WorkerFailed"]
    assert len(trail.events("fault")) == 1 and len(trail.events("done")) == 2
    assert_ran_on_the_backend(trail)
