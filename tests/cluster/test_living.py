"""Living with a job: edits, the logs of pods that are gone, the host's network, and memory that runs out."""

from harness import condition, reasons, wait_for
from harness.kubernetes import ONE_TO_A_NODE


def test_a_wrong_edit_harms_nothing_and_a_right_one_replaces_the_pods_of_a_full_cluster_at_once(operator, job, trail):
    size = len(operator.schedulable_nodes())
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}, "maxRestarts": 0}
    training = job(["python", "saver.py"], replicas=size, spec=spec, pod=ONE_TO_A_NODE).apply()
    first = trail.round(size)

    training.pod_spec["nodeSelector"] = {"flexor.test/absent": "true"}
    training.apply().wait_for_reason("PodsReady", "Unschedulable")
    trail.steps_pass(first, 30)
    del training.pod_spec["nodeSelector"]
    training.pod_spec["containers"][0]["args"] = ["--steps=999999"]
    training.apply()
    second = trail.round(size, after=first)
    trail.finish()

    status = training.wait_for_phase("Succeeded")
    assert status["incidents"] == [] and status["round"] == 2
    assert second[0]["step"] == 1 + max(each["step"] for each in trail.events("saved", round=1))
    trail.assert_trained_as_if_undisturbed()
    former = {pod["name"]: pod["lastLines"] for pod in status["formerPods"]}
    assert former.keys().isdisjoint(training.pods())
    assert all("round 1: starting ranks" in former[worker["pod"]] for worker in first)


def test_an_edit_of_a_job_with_no_storage_waits_for_room_for_one_pod_and_loses_no_step(operator, job, trail, gpu):
    fields = gpu(maxRestarts=0)
    [resource] = fields["resources"]["limits"]
    fields["resources"]["limits"][resource] = 2
    in_memory = [{"name": "FLEXOR_CHECKPOINT_PATH", "value": "memory://job"}]
    training = job(["python", "saver.py"], replicas=3, pool={"processesPerPod": 1}, env=in_memory, **fields).apply()
    first = trail.round(3)
    trail.steps_pass(first, 5)

    training.pod_spec["containers"][0]["args"] = ["--steps=999999"]
    assert "Make room" in training.apply().wait_for_reason("Resizing", "WaitingForRoom")
    trail.steps_pass(first, 30)
    operator.advertise(operator.schedulable_nodes()[0], resource, "4")
    second = trail.round(3, after=first)
    trail.finish()

    status = training.wait_for_phase("Succeeded")
    assert status["incidents"] == [] and status["round"] == 2 and not condition(status, "Resizing")
    assert second[0]["step"] == 1 + max(each["step"] for each in trail.events("saved", round=1))
    trail.assert_trained_as_if_undisturbed()


def test_two_jobs_on_the_hosts_network_share_a_node(operator, job, trail):
    (trail.folder / "sum.py").write_text(
        "import flexor, os, time, torch, trail\n"
        "flexor.init()\n"
        "torch.distributed.all_reduce(total := torch.tensor(len(os.environ['ELASTIC_JOB_NAME'])))\n"
        "trail.record('sum', total=total.item())\n"
        "while not trail.is_told_to_finish(): time.sleep(0.1)\n"
    )
    pod = {"hostNetwork": True, "nodeName": operator.schedulable_nodes()[0]}
    jobs = [job(["python", "sum.py"], name=name, replicas=2, pod=pod).apply() for name in ("one", "other")]
    wait_for(lambda: len(trail.events("sum")) == 4, "both jobs to run")
    trail.finish()
    assert [each.wait_for_phase("Succeeded")["incidents"] for each in jobs] == [[], []]
    assert sorted(each["total"] for each in trail.events("sum")) == [6, 6, 10, 10]


def test_a_pod_that_runs_out_of_memory_is_replaced_by_a_larger_one(job, trail):
    command = ["python", "trainer.py", "--steps=30", "--feast-mib=1000"]
    limits = {"limits": {"memory": "1Gi"}}
    training = job(command, replicas=2, spec={"maxRestarts": 0}, resources=limits).apply()
    status = training.wait_for_phase("Succeeded")

    starved, fed = trail.events("feast")
    [incident] = status["incidents"]
    assert reasons(status) == ["OutOfMemory"] and incident["pod"] == starved["pod"] and not incident["charged"]
    assert training.pods()[fed["pod"]]["spec"]["containers"][0]["resources"]["limits"] == {"memory": "2Gi"}
    trail.assert_trained_as_if_undisturbed()
