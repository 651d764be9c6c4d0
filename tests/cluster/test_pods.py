"""Injection under strict policies, the end of a job, and what status says of bad input."""

import json

from harness import condition, wait_for
from harness.manifests import INVALID, VALID

SLEEPER = ["python", "sleeper.py"]


def test_the_api_server_reaches_the_verdicts_of_flexor_validate(namespace):
    def submit(manifest):
        return namespace.kubectl("apply", "--dry-run=server", "-f", "-", input=json.dumps(manifest), check=False)

    for name, manifest in VALID.items():
        result = submit(manifest)
        assert (result.returncode, result.stderr) == (0, ""), name
    for name, (manifest, field, advice) in INVALID.items():
        result = submit(manifest)
        assert result.returncode == 1 and field in result.stderr and advice in result.stderr, (name, result.stderr)
    assert (
        "Scaling below it is refused" in namespace.kubectl("explain", "elasticjob.spec.replicaSpecs.minReplicas").stdout
    )


def test_injection_meets_the_restricted_level_and_a_quota_as_any_user_on_a_read_only_root(namespace, job, trail):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted")
    namespace.kubectl("create", "quota", "two-pods", "--hard=limits.cpu=2,limits.memory=4Gi,requests.cpu=200m")
    namespace.kubectl(
        "create",
        "secret",
        "docker-registry",
        "pull",
        "--docker-username=a",
        "--docker-password=b",
        "--docker-server=localhost",
    )
    security = {"runAsUser": 12345, "runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    training = job(
        ["python", "trainer.py"],
        replicas=3,
        pool={"minReplicas": 2},
        pod={
            "securityContext": security,
            "imagePullSecrets": [{"name": "pull"}],
            "automountServiceAccountToken": False,
        },
        securityContext={
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        },
        resources={"limits": {"cpu": 1, "memory": "2Gi"}, "requests": {"cpu": 0.1, "memory": "256Mi"}},
    )
    for volume in training.pod_spec["volumes"]:  # The level forbids a hostPath, but not a claim on one.
        name = f"{namespace.name}-{volume['name']}"
        size = {"storage": "1Gi"}
        common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        disk = {**common, "capacity": size, "hostPath": volume.pop("hostPath")}
        claim = {**common, "resources": {"requests": size}, "volumeName": name}
        namespace.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": disk},
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": claim},
        )
        volume["persistentVolumeClaim"] = {"claimName": name}
    namespace.kubectl("wait", "--for=jsonpath={.status.phase}=Bound", "pvc", "--all", "--timeout=60s")
    training.apply()

    workers = trail.round(2)
    assert "exceeded quota: two-pods" in training.wait_for_reason("PodsReady", "QuotaExceeded")
    assert "cold" not in namespace.kubectl("logs", workers[0]["pod"]).stdout
    trail.finish()
    training.wait_for_phase("Succeeded")
    trail.assert_trained_as_if_undisturbed()


def test_a_sidecar_that_never_exits_is_stopped_and_the_logs_stay_until_the_ttl(cluster, job, trail):
    training = job(["python", "-c", "print('trained')"], replicas=2, pod={"terminationGracePeriodSeconds": 1})
    [main] = training.pod_spec["containers"]
    training.pod_spec["containers"].insert(0, {**main, "name": "sidecar", "command": ["sleep", "infinity"]})
    training.apply().wait_for_phase("Succeeded")

    def are_freed():
        return all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in training.pods().values())

    wait_for(are_freed, "the sidecars to be stopped")
    assert "trained" in training.namespace.kubectl("logs", "job-edljob-worker-0", "-c", "main").stdout
    assert training.status["phase"] == "Succeeded"

    training.patch(ttlSecondsAfterFinished=1)
    wait_for(lambda: not training.namespace.get("elasticjobs,pods,secrets"), "the job and all that it owns to go")


def test_a_job_fails_at_its_deadline_and_its_pods_stop(job, trail):
    sleeping = job(SLEEPER).apply()
    trail.round(1, event="start")
    sleeping.patch(activeDeadlineSeconds=1)
    assert condition(sleeping.wait_for_phase("Failed"), "Failed")["reason"] == "DeadlineExceeded"
    wait_for(lambda: [pod["status"]["phase"] for pod in sleeping.pods().values()] == ["Failed"], "the pod to stop")

    sleeping.patch(activeDeadlineSeconds=10**6)
    wait_for(lambda: sleeping.status["observedGeneration"] == 3, "the edit to be seen")
    assert sleeping.status["phase"] == "Failed"


def test_bad_jobs_say_what_is_wrong_and_do_not_stall_a_good_one(job, trail):
    (trail.folder / "bug.py").write_text("def load():\n    raise KeyError('no such column')\nload()\n")
    once = {"maxRestarts": 1}
    absent = job(SLEEPER, name="image", image="localhost/absent:1").apply()
    refused = job(SLEEPER, name="refused", pod={"serviceAccountName": "absent"}).apply()
    idle = job(["sleep", "infinity"], name="idle", spec={"startWait": "1s"}).apply()
    failing = {
        "KeyError: 'no such column'": job(["python", "bug.py"], name="bug", replicas=2, spec=once).apply(),
        "can't open file": job(["python", "absent.py"], name="script", spec=once).apply(),
        "cannot run `./absent.sh`": job(["./absent.sh"], name="launcher", spec=once).apply(),
        "without calling torchrun": job(["sh", "-c", "true"], name="never", spec=once).apply(),
    }
    job(["python", "-c", "pass"], name="good").apply().wait_for_phase("Succeeded")

    assert "localhost/absent:1" in absent.wait_for_reason("PodsReady", "ImageUnavailable")
    assert 'serviceaccount "absent" not found' in refused.wait_for_reason("PodsReady", "PodRefused")
    assert "launch: worker" in idle.wait_for_reason("PodsReady", "NotJoined")
    for words, each in failing.items():
        status = each.wait_for_phase("Failed")
        assert words in condition(status, "Failed")["message"] and len(status["incidents"]) == 2, status

    absent.pod_spec["containers"][0]["image"] = absent.namespace.cluster.torch_image
    absent.apply().wait_for_phase("Running")
