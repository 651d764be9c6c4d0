"""The operator's own life: its chart, its restarts, its endpoints."""

import base64
import json
import re
import shutil

from harness import ROOT, reasons, wait_for

CRD = "elasticjobs.elastic.iml.github.io"


def reconciles(operator):
    metrics = operator.fetch(operator.leader(), "/metrics")
    return int(re.search(r'flexor_reconciles_total\{result="ok"} (\d+)', metrics)[1])


def test_training_goes_on_through_a_restart_and_an_uninstall_and_recoveries_wait(operator, job, trail):
    training = job(["python", "trainer.py"], replicas=2).apply()
    first = trail.round(2)
    training.wait_for_phase("Running")

    operator.kubectl("delete", "pods", "--all")
    step = len(trail.events("step", rank=0))
    training.wait_until(lambda status: status["step"] > step + 20, "the new leader to count steps")
    assert len(trail.events("start")) == 2 and training.status["incidents"] == []

    address = operator.get("service", "flexor")["spec"]["clusterIP"]
    operator.helm("uninstall", "flexor", "--wait")
    try:
        wait_for(lambda: not operator.get("pods"), "the operator to go")
        trail.steps_pass(first, 150)  # Longer than the heartbeat timeout.
        assert training.status["phase"] == "Running"
        trail.plant("crash", first[1]["pod"])
        trail.wait("crash")
    finally:
        operator.install()
    assert operator.get("service", "flexor")["spec"]["clusterIP"] != address

    # The kubelet refreshes a pod's Secrets within a minute or two, and at once when the pod changes.
    secret = lambda: training.namespace.get("secrets")[0]["data"]["address"]  # noqa: E731
    wait_for(lambda: not base64.b64decode(secret()).decode().startswith(f"{address}:"), "the new address")
    training.namespace.kubectl("annotate", "pods", "--all", "refresh=now")
    second = trail.round(2, after=first)
    trail.finish()

    status = training.wait_for_phase("Succeeded")
    assert [worker["pod"] for worker in second] == [worker["pod"] for worker in first]
    assert reasons(status) == ["WorkerFailed"]
    trail.assert_trained_as_if_undisturbed()


def test_both_replicas_are_ready_and_only_the_jobs_own_token_opens_its_coordinator(operator, job, trail):
    sleeping = job(["python", "sleeper.py"]).apply()
    [worker] = trail.round(1, event="start")
    leader = operator.leader()
    [follower] = [pod for pod in operator.pods() if pod["metadata"]["name"] != leader["metadata"]["name"]]
    assert operator.fetch(follower, "/readyz") == operator.fetch(leader, "/healthz") == "ok"
    assert "flexor_leader 0" in operator.fetch(follower, "/metrics")
    assert 'flexor_events_total{reason="RoundStarted"}' in wait_for(
        lambda: sleeping.events() and operator.fetch(leader, "/metrics"), "an event"
    )

    (trail.folder / "knock.py").write_text(
        """
import os, socket, ssl, sys
address, version, token = sys.argv[1:]
folder = os.environ["FLEXOR_CREDENTIALS_DIR"]
token = open(f"{folder}/token").read() if token == "own" else token
context = ssl.create_default_context(cafile=f"{folder}/ca.crt")
context.verify_flags = ssl.VERIFY_DEFAULT
with context.wrap_socket(socket.create_connection((address, 8443)), server_hostname="flexor-operator") as stream:
    stream.sendall(
        f"GET /{version}/jobs/{os.environ['FLEXOR_JOB_UID']} HTTP/1.1\\r\\n"
        f"Host: a\\r\\nAuthorization: Bearer {token}\\r\\n"
        "Connection: Upgrade\\r\\nUpgrade: websocket\\r\\nSec-WebSocket-Version: 13\\r\\n"
        "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\\r\\n\\r\\n".encode()
    )
    print(stream.recv(4096).decode())
"""
    )

    def knock(pod, version, token):
        command = ["python", "knock.py", pod["status"]["podIP"], version, token]
        return sleeping.namespace.kubectl("exec", worker["pod"], "--", *command).stdout

    assert " 101 " in knock(leader, "v2", "own")
    assert " 401 " in knock(leader, "v2", "0" * 64)
    assert " 426 " in knock(leader, "v1", "own")
    assert f"location: //{leader['status']['podIP']}:8443/" in knock(follower, "v2", "own")


def test_status_is_not_written_while_nothing_changes(operator, job):
    sleeping = job(["python", "sleeper.py"], replicas=2).apply()
    sleeping.wait_for_phase("Running", replicas=2)
    version = lambda: sleeping.namespace.get("elasticjob", "job")["metadata"]["resourceVersion"]  # noqa: E731
    sleeping.wait_for_reason("PodsReady", "AllJoined")
    before = version()
    passes = reconciles(operator)
    wait_for(lambda: reconciles(operator) >= passes + 4, "more reconciliations")
    assert version() == before


def test_the_chart_upgrades_its_crd_or_leaves_it_to_others(operator, tmp_path):
    chart = shutil.copytree(ROOT / "charts" / "flexor", tmp_path / "flexor")
    crd = chart / "files" / "elasticjobs.yaml"
    crd.write_text(crd.read_text().replace("name: Goodput", "name: Upgraded"))
    try:
        operator.install(chart=chart)
        assert "Upgraded" in json.dumps(operator.get("crd", CRD)["spec"])
        operator.install("--set=crds.install=false")
        assert "Upgraded" in json.dumps(operator.get("crd", CRD)["spec"])
    finally:
        operator.install("--set=crds.install=true")


def test_the_plain_manifests_pass_kubectl_apply(operator):
    renamed = (ROOT / "deploy" / "crds.yaml").read_text().replace("elastic.iml.github.io", "copy.flexor.test")
    assert operator.kubectl("apply", "-f", "-", input=renamed).stderr == ""
    operator.kubectl("delete", "crd", "elasticjobs.copy.flexor.test", "scaleplans.copy.flexor.test")
    operator.kubectl("apply", "--dry-run=server", "-f", ROOT / "deploy" / "operator.yaml")
