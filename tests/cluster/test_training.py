"""Jobs that train on a real cluster, through faults and resizes."""

import re
import sys

import pytest
import torch
from harness import condition, flexor, reasons, wait_for
from harness.kubernetes import ONE_TO_A_NODE

TRAINER = ["python", "trainer.py"]


@pytest.mark.soak
def test_the_gpt_survives_a_deleted_pod_and_a_dead_node_and_follows_kubectl_scale(cluster, operator, job, trail):
    arguments = ["--steps=3000", "--width=16", "--layers=1", "--context=16", "--batch=12", "--log-every=100"]
    # The example as it is, slowed by a pause in each step for as long as the test has more to do to it.
    (trail.folder / "gpt" / "paced.py").write_text(
        "import os, time, train\n"
        "sample = train.sample\n"
        "train.sample = lambda *arguments: (os.path.exists('finish') or time.sleep(0.1), sample(*arguments))[1]\n"
        "train.main()\n"
    )
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}, "maxRestarts": 0}
    gpt = job(["python", "gpt/paced.py", *arguments], replicas=3, pool={"minReplicas": 2}, spec=spec, pod=ONE_TO_A_NODE)
    gpt.apply()

    def trains_on(size, after):
        status = gpt.wait_until(lambda it: it["round"] > after["round"] and it["worldSize"] == size, f"{size} workers")
        return gpt.wait_until(lambda it: it["step"] > status["step"] + 20 and it["phase"] == "Running", "more steps")

    status = trains_on(3, {"round": 0})
    deleted = next(iter(gpt.pods()))
    gpt.namespace.kubectl("delete", "pod", deleted, "--wait=false")
    status = trains_on(3, status)

    leader = operator.leader()["spec"]["nodeName"]
    lost, node = next(
        (name, pod["spec"]["nodeName"]) for name, pod in gpt.pods().items() if pod["spec"]["nodeName"] != leader
    )
    cluster.kill_node(node)
    try:
        status = trains_on(2, status)
    finally:
        cluster.start_node(node)
    status = trains_on(3, status)

    gpt.scale(2)
    status = trains_on(2, status)
    assert "below minReplicas" in gpt.scale(1, check=False).stderr
    gpt.scale(3)
    trains_on(3, status)
    trail.finish()

    status = gpt.wait_for_phase("Succeeded")
    assert [(each["reason"], each["pod"]) for each in status["incidents"]] == [("PodLeft", deleted), ("PodLost", lost)]
    assert (status["step"], status["restarts"]) == (3000, 0) and 0 < status["goodput"] < 1
    assert re.search(r"job +Succeeded +3 +\d+ +3000", gpt.namespace.kubectl("get", "ej").stdout)

    undisturbed = trail.folder / "undisturbed"
    result = flexor("run", trail.folder / "gpt" / "train.py", *arguments, f"--checkpoint-dir={undisturbed}")
    assert result.returncode == 0, result.stderr
    ours, theirs = (torch.load(folder / "gpt.pt") for folder in (trail.folder / "saved", undisturbed))
    assert ours["step"] == theirs["step"] == 3000
    # Sums in another order drift apart in fp32, so the two are compared by what they have learned.
    assert abs(loss_of(ours, trail) - loss_of(theirs, trail)) < 0.02 and loss_of(ours, trail) < 2.5


def loss_of(state, trail):
    sys.path.insert(0, str(trail.folder / "gpt"))
    import train

    model = train.GPT(context=16, width=16, layers=1)
    model.load_state_dict(state["model"])
    batch = train.sample(train.read_text(None, 16), step=0, batch=4096, context=16)
    return torch.nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).item()


def test_a_dlrover_run_job_with_no_dlrover_loses_a_pod_as_one_incident(operator, job, trail):
    line = (
        "! python -c 'import dlrover' && dlrover-run --network-check --nnodes=2:$NODE_NUM --max_restarts=0 trainer.py"
    )
    training = job(["bash", "-c", line], replicas=3, pod={"restartPolicy": "Always"}).apply()
    first = trail.round(3)
    survivors = {worker["pod"] for worker in first[1:]}

    with operator.newcomers_held():
        training.namespace.kubectl("delete", "pod", first[0]["pod"])
        second = trail.round(2, after=first)
    third = trail.round(3, after=second)
    trail.finish()

    status = training.wait_for_phase("Succeeded")
    assert {worker["pod"] for worker in second} == survivors and third[2]["pod"] == "job-edljob-worker-3"
    assert reasons(status) == ["PodLeft"] and status["round"] == 3
    wait_for(lambda: "Succeeded" in training.events(), "the last event")
    asides = ("SettingsIgnored", "TrainingResumed", "Unschedulable")
    rounds = [reason for reason in training.events() if reason not in asides]
    assert rounds == ["RoundStarted", "PodLeft", "RoundStarted", "Resized", "RoundStarted", "Succeeded"]
    assert "restartPolicy" in condition(status, "SettingsIgnored")["message"]
    assert all("passed a health check" in training.namespace.kubectl("logs", it["pod"]).stdout for it in third)
    trail.assert_trained_as_if_undisturbed()
    trail.assert_no_save_was_cut()


def test_a_job_trains_on_the_pods_that_fit_and_says_why_it_lacks_the_rest(operator, job, trail):
    nodes = operator.schedulable_nodes()
    spec = {"startWait": "1h"}
    training = job(TRAINER, replicas=len(nodes) + 1, pool={"minReplicas": 2}, pod=ONE_TO_A_NODE, spec=spec).apply()

    trail.round(len(nodes))
    message = training.wait_for_reason("PodsReady", "Unschedulable")
    assert f"{len(nodes)} of {len(nodes) + 1} pods" in message and "anti-affinity" in message
    trail.finish()

    training.wait_for_phase("Succeeded")
    wait_for(lambda: len(training.pods()) == len(nodes), "the pod that never ran to be deleted")
    trail.assert_trained_as_if_undisturbed()


def test_a_job_trains_and_recovers_with_no_dns_and_no_hosts_file(job, trail):
    (trail.folder / "hosts").touch()
    (trail.folder / "check.py").write_text(
        "import socket\n"
        "try:\n    socket.gethostbyname(socket.gethostname())\n"
        "except OSError:\n    import trainer\n"
        "else:\n    raise SystemExit('names resolve')\n"
    )
    pod = {
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
        "volumes": [{"name": "hosts", "hostPath": {"path": str(trail.folder / "hosts")}}],
        **ONE_TO_A_NODE,
    }
    mounts = [{"name": "hosts", "mountPath": "/etc/hosts"}]
    training = job(["python", "check.py"], replicas=2, pod=pod, volumeMounts=mounts).apply()
    first = trail.round(2)
    trail.plant("crash", first[1]["pod"])
    trail.round(2, after=first)
    trail.finish()

    assert reasons(training.wait_for_phase("Succeeded")) == ["WorkerFailed"]
    trail.assert_trained_as_if_undisturbed()


def test_a_handler_that_needs_forty_of_the_sixty_seconds_of_grace_finishes(job, trail):
    command = ["bash", "-c", "torchrun trainer.py --handler-seconds=40 | cat; echo the shell is not waited for"]
    training = job(command, pod={"terminationGracePeriodSeconds": 60}).apply()
    [worker] = trail.round(1)

    training.namespace.kubectl("delete", "pod", worker["pod"], "--wait=false")
    began, ended = (trail.wait(event, pod=worker["pod"]) for event in ("handler_begin", "handler_end"))
    replacement = trail.round(1, after=[worker])
    assert ended["time"] - began["time"] >= 40 and replacement[0]["time"] > ended["time"]
    assert training.wait_for_phase("Running", round=2)["restarts"] == 0, "the handler's exit 0 is no success"


def test_data_loader_workers_have_room_in_shared_memory(job, trail):
    (trail.folder / "loader.py").write_text(
        "import torch\n"
        "samples = [torch.ones(25_000_000)] * 4\n"
        "loader = torch.utils.data.DataLoader(samples, num_workers=2)\n"
        "assert sum(batch.numel() for batch in loader) == 100_000_000\n"
    )
    job(["python", "loader.py"], spec={"maxRestarts": 0}).apply().wait_for_phase("Succeeded")


def test_a_suspended_job_has_no_pods_and_resumes_where_it_was(job, trail):
    training = job(TRAINER, replicas=2, spec={"suspend": True}).apply()
    training.wait_for_phase("Suspended")
    assert training.pods() == {}

    training.patch(suspend=False)
    first = trail.round(2)
    training.patch(suspend=True)
    assert "startTime" not in training.wait_for_phase("Suspended")
    wait_for(lambda: not training.pods(), "the pods to go")
    training.patch(suspend=False)
    assert trail.round(2, after=first)[0]["step"] > 1
    trail.finish()

    assert training.wait_for_phase("Succeeded")["incidents"] == []
    trail.assert_trained_as_if_undisturbed()
    trail.assert_no_save_was_cut()
