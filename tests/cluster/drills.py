"""Faults of nodes, of the operator and of Kubernetes itself. They wait out real timeouts, so `make drills` runs them.

They reach into nodes and the network, which only the cluster of `scripts/cluster.sh` allows.
"""

import contextlib
import signal
import time
from pathlib import Path

import psutil
import pytest
from harness import clusters, reasons, wait_for
from harness.kubernetes import ONE_TO_A_NODE

TRAINER = ["python", "trainer.py"]


@pytest.fixture(autouse=True)
def _own_cluster_only(cluster):
    if not isinstance(cluster, clusters.Namespaces):
        clusters.unavailable("the drills need the cluster of scripts/cluster.sh")


@pytest.fixture
def saver(job, trail):
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}, "maxRestarts": 0}
    return job(["python", "saver.py"], replicas=3, pool={"minReplicas": 2}, spec=spec, pod=ONE_TO_A_NODE).apply()


def processes_of(pod):
    def is_in_it(process):
        with contextlib.suppress(OSError):
            return pod["metadata"]["uid"] in Path(f"/proc/{process.pid}/cgroup").read_text()

    return list(filter(is_in_it, psutil.process_iter()))


@contextlib.contextmanager
def no_api_server(cluster, for_whom=""):
    rules = f"table ip outage {{ chain in {{ type filter hook input priority 0; {for_whom} tcp dport 6443 drop; }}; }}"
    cluster.run("nft", "-f", "-", input=rules)
    try:
        yield
    finally:
        cluster.run("nft", "delete", "table", "ip", "outage")


def beside_no_operator_leader(operator, training):
    leader = operator.leader()["spec"]["nodeName"]
    return next(
        (name, it["spec"]["nodeName"]) for name, it in training.pods().items() if it["spec"]["nodeName"] != leader
    )


def finish(training, trail):
    trail.finish()
    status = training.wait_for_phase("Succeeded")
    trail.assert_trained_as_if_undisturbed()
    return [(incident["reason"], incident.get("pod")) for incident in status["incidents"]]


def test_training_goes_on_while_the_api_server_is_away_for_a_minute(cluster, job, trail):
    training = job(TRAINER, replicas=2).apply()
    first = trail.round(2)
    training.wait_for_phase("Running")
    with no_api_server(cluster):
        back = time.monotonic() + 60
        while time.monotonic() < back:
            trail.steps_pass(first, 20)
        assert len(trail.events("start")) == 2
        trail.plant("crash", first[1]["pod"])
        trail.wait("crash")
    second = trail.round(2, after=first)

    assert [worker["pod"] for worker in second] == [worker["pod"] for worker in first]
    assert finish(training, trail) == [("WorkerFailed", first[1]["pod"])]


def test_a_leader_that_loses_the_api_server_gives_its_agents_up(cluster, operator, job, trail):
    training = job(TRAINER, replicas=2).apply()
    first = trail.round(2)
    training.wait_for_phase("Running")
    deposed = operator.leader()
    began = time.time()
    with no_api_server(cluster, f"ip saddr {deposed['status']['podIP']}"):
        wait_for(lambda: operator.leader()["metadata"]["uid"] != deposed["metadata"]["uid"], "another leader")
        wait_for(lambda: "flexor_agents 2" in operator.fetch(operator.leader(), "/metrics"), "the agents")
        print(f"failover: {time.time() - began:.1f} s")
        assert "flexor_leader 0" in operator.fetch(deposed, "/metrics") and len(trail.events("start")) == 2

        trail.plant("crash", first[0]["pod"])
        assert trail.round(2, after=first)[0]["round"] > 100, "a round that the deposed leader had not reserved"
    assert finish(training, trail) == [("WorkerFailed", first[0]["pod"])]


def test_a_recovery_survives_the_death_of_the_leader(operator, job, trail):
    training = job([*TRAINER, "--handler-seconds=5"], replicas=2, spec={"faultGrace": "10s"}).apply()
    first = trail.round(2)
    training.wait_for_phase("Running")
    leader = operator.leader()
    [victim] = [process for process in processes_of(leader) if process.name() == "flexor"]

    # Its peer's handler holds the recovery open.
    [worker] = [it for it in processes_of(training.pods()[first[0]["pod"]]) if is_worker(it, first[0])]
    worker.suspend()
    trail.wait("handler_begin")
    victim.kill()
    trail.round(2, after=first)
    assert finish(training, trail) == [("WorkerHung", first[0]["pod"])]
    assert not victim.is_running() and training.status["restarts"] == 1


def is_worker(process, worker):
    ids = next(
        line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if line.startswith("NSpid")
    )
    return int(ids.split()[-1]) == worker["pid"]


def test_a_partitioned_node_is_left_out_and_a_drained_one_hands_over(cluster, operator, saver, trail):
    first = trail.round(3)
    trail.steps_pass(first, 5)
    lost, node = beside_no_operator_leader(operator, saver)
    cluster.partition(node)
    try:
        second = trail.round(2, after=first)
    finally:
        cluster.heal(node)
    third = trail.round(3, after=second)

    evicted, node = beside_no_operator_leader(operator, saver)
    try:
        saver.namespace.kubectl("drain", node, "--pod-selector=elasticjob.dlrover/name=job", "--delete-emptydir-data")
        fourth = trail.round(2, after=third)
    finally:
        saver.namespace.kubectl("uncordon", node)
    assert fourth[0]["step"] == 1 + max(each["step"] for each in trail.events("saved", round=third[0]["round"]))
    assert finish(saver, trail) == [("PodLost", lost), ("Evicted", evicted)]


def test_a_frozen_worker_a_skipped_collective_a_slow_rank_and_a_preemption_are_each_named(job, trail):
    training = job(TRAINER, replicas=3, spec={"excludeStraggler": True}, resources={"limits": {"nvidia.com/gpu": 1}})
    training.apply()
    first = trail.round(3)
    [worker] = [it for it in processes_of(training.pods()[first[1]["pod"]]) if is_worker(it, first[1])]
    worker.suspend()
    second = trail.round(3, after=first)
    trail.plant("stray", second[2]["pod"])
    third = trail.round(3, after=second)

    slow = third[1]["pod"]
    node = training.pods()[third[1]["pod"]]["spec"]["nodeName"]
    trail.plant("limp", slow)
    fourth = trail.round(3, after=third)
    assert training.pods()[fourth[2]["pod"]]["spec"]["nodeName"] != node
    assert [it["name"] for it in training.status["avoidedNodes"]] == [node]

    # It needs both devices of a node, of which one pod of the job has one.
    nodes = {name: pod["spec"]["nodeName"] for name, pod in training.pods().items() if name != slow}
    victim = next(name for name, at in nodes.items() if list(nodes.values()).count(at) == 1)
    main = {"name": "main", "image": "localhost/busybox:1", "command": ["sleep", "2"]}
    urgent = {"priorityClassName": "system-cluster-critical", "restartPolicy": "Never"}
    urgent["containers"] = [{**main, "resources": {"limits": {"nvidia.com/gpu": 2}}}]
    urgent["nodeSelector"] = {"kubernetes.io/hostname": nodes[victim]}
    training.namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "urgent"}, "spec": urgent})
    trail.round(3, after=fourth)

    causes = [("WorkerHung", first[1]["pod"]), ("WorkerHung", second[2]["pod"]), ("Straggler", slow)]
    assert finish(training, trail) == [*causes, ("Preempted", victim)]
    messages = [incident["message"] for incident in training.status["incidents"]]
    assert "rank 1 was stopped" in messages[0] and "barrier on rank 2" in messages[1] and "rank 1 works" in messages[2]


def test_a_node_that_fails_a_health_check_is_avoided_by_other_jobs_under_another_operator(operator, job, trail):
    bad = operator.schedulable_nodes()[0]
    line = f"[ $FLEXOR_NODE_NAME = {bad} ] && export GLOO_SOCKET_IFNAME=absent; torchrun --network-check trainer.py"
    training = job(["bash", "-c", line], replicas=3, pool={"minReplicas": 2}, pod=ONE_TO_A_NODE).apply()
    try:
        trail.round(2)
        training.wait_for_reason("PodsReady", "Unschedulable")
        assert [reason for reason, _ in finish(training, trail)] == ["CheckFailed"]
        assert training.status["incidents"][0]["node"] == bad

        operator.kubectl("delete", "pods", "--all")
        pinned = job(["python", "sleeper.py"], name="pinned", pod={"nodeSelector": {"kubernetes.io/hostname": bad}})
        pinned.apply().wait_for_reason("PodsReady", "Unschedulable")
    finally:
        operator.kubectl("delete", "configmap", "flexor-bad-nodes", "--ignore-not-found")
    pinned.wait_for_phase("Succeeded")


def test_an_upgrade_to_one_namespace_with_network_policies_restarts_no_training(operator, namespace, job, trail):
    training = job(TRAINER, replicas=2).apply()
    first = trail.round(2)

    def may(verb, resource, where):
        account = f"--as=system:serviceaccount:{operator.name}:flexor"
        return namespace.kubectl("auth", "can-i", verb, resource, account, "-n", where, check=False).returncode == 0

    try:
        operator.install(f"--set=watchNamespace={namespace.name},networkPolicy.enabled=true")
        [policy] = wait_for(lambda: namespace.get("networkpolicies"), "the job's policy")
        assert policy["spec"]["ingress"] == [{"from": [{"podSelector": policy["spec"]["podSelector"]}]}]
        assert may("create", "pods", namespace.name) and not may("create", "pods", "default")
        assert not may("get", "secrets", namespace.name) and not may("list", "nodes", "default")
        trail.steps_pass(first, 20)
        assert len(trail.events("start")) == 2

        namespace.kubectl("delete", "pod", first[0]["pod"])
        trail.round(2, after=first)
        assert finish(training, trail) == [("PodLeft", first[0]["pod"])]
    finally:
        operator.install("--reset-values")


def test_a_pod_whose_agent_is_frozen_is_left_out_and_replaced(job, trail):
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}, "maxRestarts": 0}
    training = job(["python", "saver.py"], replicas=2, spec=spec).apply()
    first = trail.round(2)
    frozen = first[1]["pod"]
    agents = [it for it in processes_of(training.pods()[frozen]) if Path(it.exe()).name == "flexor"]
    for agent in agents:
        agent.send_signal(signal.SIGSTOP)

    second = trail.round(2, after=first)
    assert agents and frozen not in [worker["pod"] for worker in second]
    assert training.pods()[frozen]["status"]["phase"] == "Running"
    wait_for(lambda: "deletionTimestamp" in training.pods()[frozen]["metadata"], "the frozen pod to be deleted")
    assert finish(training, trail) == [("PodLost", frozen)]


def test_a_pod_that_a_finalizer_holds_is_replaced_under_a_new_name(job, trail):
    training = job(TRAINER, replicas=2).apply()
    first = trail.round(2)
    held = first[0]["pod"]

    def set_finalizers(names):
        training.namespace.kubectl(
            "patch", "pod", held, "--type=merge", "-p", f'{{"metadata": {{"finalizers": {names}}}}}'
        )

    set_finalizers('["flexor.test/hold"]')
    try:
        training.namespace.kubectl("delete", "pod", held, "--wait=false")
        assert trail.round(2, after=first)[1]["pod"] == "job-edljob-worker-2" and held in training.pods()
    finally:
        set_finalizers("null")
    assert finish(training, trail) == [("PodLeft", held)]


def test_thirty_of_thirty_two_pods_are_replaced_together_as_one_incident(job, trail):
    training = job(["python", "sleeper.py"], replicas=32, spec={"maxRestarts": 0}).apply()
    first = trail.round(32, event="start")
    training.namespace.kubectl("delete", "pod", *(worker["pod"] for worker in first[2:]), "--wait=false")
    second = trail.round(32, after=first, event="start")

    assert {worker["pod"] for worker in first} & {worker["pod"] for worker in second} == {it["pod"] for it in first[:2]}
    status = training.wait_for_phase("Running", round=second[0]["round"])
    assert reasons(status) == ["PodLeft"] and status["nextPodId"] == 62
