"""Flexor in DLRover's place."""

from harness import condition, wait_for
from harness.manifests import in_dlrovers_terms

GROUP = "elastic.iml.github.io"
SLEEPER = ["python", "sleeper.py"]


def earlier_definition(kind):
    """Stands in for DLRover's: the same names, no schema to speak of, and not Helm's."""
    plural = f"{kind.lower()}s"
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1alpha1", "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**version, "schema": {"openAPIV3Schema": schema}}],
        },
    }


def their_pod(pool, like):
    labels = {"elasticjob.dlrover/name": "running", "elasticjob.dlrover/replica-type": pool}
    spec = {**like.pod_spec, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pool, "labels": labels}, "spec": spec}


def test_dlrovers_jobs_stay_finished_are_left_to_their_master_or_else_start(job, trail, operator, namespace):
    phases = {"done": "Succeeded", "failed": "Failed", "running": "Scaling", "abandoned": "Created"}
    jobs = {name: job(["python", "teller.py"], name=name, replicas=1) for name in phases}
    theirs = {"conditions": [], "replicaStatuses": {"worker": {"active": 1}}}
    definitions = [earlier_definition(kind) for kind in ("ElasticJob", "ScalePlan")]
    names = [f"crd/{it['metadata']['name']}" for it in definitions]

    operator.helm("uninstall", "flexor", "--wait")
    try:
        wait_for(lambda: not operator.get("pods"), "the operator to go")
        operator.kubectl("delete", *names)
        operator.apply(*definitions)
        operator.kubectl("wait", "--for=condition=Established", *names)
        for name, phase in phases.items():
            in_dlrovers_terms(jobs[name].manifest)
            jobs[name].apply().set_status(phase=phase, status=theirs)
        namespace.apply(their_pod("dlrover-master", job(SLEEPER)), their_pod("worker", job(["sleep", "600"])))
    finally:
        operator.install("--take-ownership", "--force-conflicts")

    [worker] = trail.round(1)
    assert worker["pod"] == "abandoned-edljob-worker-0" and worker["env"]["FOR_ALL"] == "1"
    ignored = jobs["abandoned"].wait_for_reason("SettingsIgnored", "NoEffect")
    assert all(f"{field} has no effect" in ignored for field in ("dlrover-master", "brainService", "restartCount"))
    assert "spec.suspend" in jobs["abandoned"].scale(0, check=False).stderr
    removal = [
        "patch",
        "ej/abandoned",
        "--type=json",
        "-p",
        '[{"op": "remove", "path": "/spec/replicaSpecs/worker/replicas"}]',
    ]
    assert "keep replicas" in namespace.kubectl(*removal, check=False).stderr
    assert {"phase": "Scaling", "conditions": []}.items() <= jobs["running"].status.items()

    trail.finish()
    assert condition(jobs["abandoned"].wait_for_phase("Succeeded"), "Succeeded")
    jobs["running"].wait_for_phase("Succeeded")
    assert namespace.get("pod", "worker")["spec"]["activeDeadlineSeconds"] == 1
    assert [jobs[name].status["phase"] for name in ("done", "failed")] == ["Succeeded", "Failed"]
    assert all(each.status["status"] == theirs for each in jobs.values())
    assert {pod["metadata"]["name"] for pod in namespace.get("pods")} == {"dlrover-master", "worker", worker["pod"]}
