"""Jobs that want the same room, and ScalePlans."""

import pytest
from harness import condition, reasons, scale_plan, wait_for

SLEEPER = ["python", "sleeper.py"]
TRAINER = ["python", "trainer.py"]


def placed(job):
    return [pod for pod in job.pods().values() if "nodeName" in pod["spec"]]


def outcome(namespace, name, labels=None, **spec):
    """Apply a plan, and return its status once it has ended."""
    plan = scale_plan(name, **spec)
    if labels:
        plan["metadata"]["labels"] = labels
    namespace.apply(plan)

    def ended():
        status = namespace.get("scaleplan", name).get("status", {})
        return "finishTime" in status and status

    return wait_for(ended, f"the end of {name}", 180)


def test_two_jobs_that_each_hold_half_of_what_they_need_run_one_after_the_other(job, trail, gpu, operator, namespace):
    first = job(SLEEPER, name="first", replicas=4, **gpu(priority=1))
    second = job(SLEEPER, name="second", replicas=4, **gpu())
    # Plain pods hold the room that the first job is not to get, until the second is there to take it.
    holders = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"holder-{n}"}} for n in range(3)]
    namespace.apply(*({**it, "spec": {**first.pod_spec, "terminationGracePeriodSeconds": 1}} for it in holders))
    wait_for(lambda: all("nodeName" in pod["spec"] for pod in namespace.get("pods")), "the holders")
    first.apply()
    wait_for(lambda: len(placed(first)) == 3, "half of the cluster for the first")
    second.apply()
    wait_for(lambda: len(first.pods()) == len(second.pods()) == 4, "the rest of their pods")

    operator.kubectl("scale", "deployment/flexor", "--replicas=0")
    try:
        wait_for(lambda: not operator.get("pods"), "the operator to go")
        namespace.kubectl("delete", "pod", *(name for name, it in first.pods().items() if "nodeName" not in it["spec"]))
        namespace.kubectl("delete", "pods", *(it["metadata"]["name"] for it in holders))
        wait_for(lambda: len(placed(first)) == len(placed(second)) == 3, "the deadlock")
    finally:
        operator.install()

    first.wait_for_phase("Running", worldSize=4)
    wait_for(lambda: "Queued" in second.events(), "the second to say that it gave way")
    assert second.status["phase"] == "Pending"
    trail.finish()
    assert first.wait_for_phase("Succeeded")["incidents"] == second.wait_for_phase("Succeeded")["incidents"] == []


def test_scale_plans_resize_migrate_and_remove_with_no_fault_and_bad_ones_fail(job, trail, namespace):
    namespace.apply(scale_plan("orphan", ownerJob="nobody"), scale_plan("for-no-job", ownerJob=None))
    training = job(TRAINER, pool={"maxReplicas": 3, "autoScale": False}).apply()
    [first] = trail.round(1)
    label = {"elasticjob.dlrover/name": "job"}
    refused = outcome(namespace, "too-large", label, ownerJob=None, replicaResourceSpecs={"worker": {"replicas": 4}})
    assert refused["phase"] == "Failed" and "may have 1 to 3" in refused["message"]

    grown = outcome(namespace, "grow", replicaResourceSpecs={"worker": {"replicas": 2}}, psHosts=["a:1"])
    assert grown["phase"] == "Succeeded" and "psHosts has no effect" in grown["message"]
    pair = trail.round(2)
    nodes = {name: pod["spec"]["nodeName"] for name, pod in training.pods().items()}

    assert outcome(namespace, "move", migratePods=[{"name": first["pod"]}])["phase"] == "Succeeded"
    stayer, newcomer = moved = trail.round(2, after=pair)
    assert stayer["pod"] == pair[1]["pod"] and moved[0]["round"] == pair[0]["round"] + 1, "it never trained on one"
    assert training.pods()[newcomer["pod"]]["spec"]["nodeName"] != nodes[first["pod"]]

    change = {"removePods": [{"name": stayer["pod"]}]}
    assert outcome(namespace, "remove", **change)["phase"] == "Succeeded"
    [alone] = trail.round(1, after=moved)
    assert alone["pod"] == newcomer["pod"]

    change = {"replicaResourceSpecs": {"worker": {"resource": {"memory": "2Gi"}}}}
    assert outcome(namespace, "enlarge", **change)["phase"] == "Succeeded"
    [larger] = trail.round(1, after=[alone])
    assert training.pods()[larger["pod"]]["spec"]["containers"][0]["resources"]["limits"] == {"memory": "2Gi"}

    trail.finish()
    status = training.wait_for_phase("Succeeded")
    assert reasons(status) == [] and status["round"] == 5
    assert namespace.get("elasticjob", "job")["metadata"]["generation"] == 1, "the spec is never written"
    assert "no ElasticJob nobody" in outcome(namespace, "orphan", ownerJob="nobody")["message"]
    assert "names no job" in outcome(namespace, "for-no-job", ownerJob=None)["message"]
    assert outcome(namespace, "late", **change)["message"] == "the job has ended"
    trail.assert_trained_as_if_undisturbed()


def test_a_job_in_a_queue_has_what_volcano_or_kueue_looks_for(job, namespace):
    if any(it["spec"]["group"].endswith(("volcano.sh", "kueue.x-k8s.io")) for it in namespace.get("crds")):
        pytest.skip("this test plays Volcano and Kueue itself, and the cluster has a real one")

    def queued(scheduler):
        spec = {"queue": {"scheduler": scheduler, "name": "team"}}
        pod = {"schedulingGates": [{"name": "example.com/hold"}]}
        return job(SLEEPER, name=scheduler.lower(), replicas=3, pool={"minReplicas": 2}, spec=spec, pod=pod).apply()

    def pods(job):
        wait_for(lambda: len(job.pods()) == 3, "three pods")
        return [pod for _, pod in sorted(job.pods().items())]

    kueue = queued("Kueue")
    labels = [pod["metadata"]["labels"] for pod in pods(kueue)]
    assert [it["kueue.x-k8s.io/queue-name"] for it in labels] == ["team"] * 3
    assert ["kueue.x-k8s.io/pod-group-name" in it for it in labels] == [True, True, False]
    assert pods(kueue)[0]["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "2"

    volcano = queued("Volcano")
    wait_for(lambda: "install Volcano" in condition(volcano.status, "PodsReady").get("message", ""), "the advice")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podgroups.scheduling.volcano.sh"},
        "spec": {
            "group": "scheduling.volcano.sh",
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
        },
    }
    namespace.apply(definition)
    try:
        [(scheduler, name)] = {
            (pod["spec"]["schedulerName"], pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"])
            for pod in pods(volcano)
        }
        assert scheduler == "volcano"
        assert namespace.get("podgroups.scheduling.volcano.sh", name)["spec"] == {"minMember": 2, "queue": "team"}
    finally:
        namespace.kubectl("delete", "crd", definition["metadata"]["name"])
