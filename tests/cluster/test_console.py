"""The command line, the monitoring and what the image and the chart bring along, on real jobs."""

import contextlib
import itertools
import json
import os
import pty
import re
import subprocess
import sys

from harness import FLEXOR, scale_plan, wait_for
from harness.monitoring import Prometheus

#: It runs where the dashboard does, which may be another network namespace than the tests'.
FETCH = """if True:
    import sys, urllib.request as web
    request = web.Request(sys.argv[1], headers={"Authorization": f"Bearer {sys.argv[2]}"})
    print(web.build_opener(web.ProxyHandler({})).open(request).read().decode())
"""


def test_someone_on_call_can_see_and_steer_a_job(cluster, job, trail, namespace):
    def flexor(*arguments, check=True):
        result = cluster.run(FLEXOR, *arguments, "-n", namespace.name, check=check)
        return result.stdout + result.stderr

    training = job(["python", "trainer.py"], replicas=2, pool={"minReplicas": 1}, spec={"totalSteps": 10**6}).apply()
    first = trail.round(2)
    trail.plant("crash", first[1]["pod"])
    second = trail.round(2, after=first)
    training.wait_until(lambda status: "usage" in status, "a reading of the speed")

    assert re.search(r"job +Running +2 +\d+/1000000 +[\d.]+/s +\S+ +[\d.]+% +1 ", flexor("list"))
    assert re.search(rf"{namespace.name} +job ", flexor("list", "-A"))
    assert json.loads(flexor("status", "elasticjob/job", "-o", "json"))["status"]["worldSize"] == 2
    assert re.search(r"Ends +in about .*Goodput .* to WorkerFailed.* down, ", flexor("status", "job"), re.S)
    assert "it has job" in flexor("status", "jbo", check=False)

    lines = flexor("logs", "job", "--timestamps").splitlines()
    assert [it[:24] for it in lines] == sorted(it[:24] for it in lines)
    assert {it.split()[1] for it in lines} == {"[worker-0]", "[worker-1]"}
    cause = flexor("logs", "job", "--incident")
    assert "[worker-1] " in cause and "[worker-0] " not in cause and "WorkerFailed at " in cause
    stacks = json.loads(flexor("stacks", "job", "-o", "json"))
    assert sorted(rank for stack in stacks for rank in stack["ranks"]) == [0, 1]
    assert all(stack["frames"][0].count("trainer.py:") for stack in stacks)
    trail.steps_pass(second, 5)

    flexor("scale", "job", "--replicas=1")
    third = trail.round(1, after=second)
    assert "flexor suspend job" in flexor("scale", "job", "--replicas=0", check=False)
    flexor("suspend", "job")
    wait_for(lambda: not training.pods(), "its pods to go")
    flexor("resume", "job")
    trail.round(1, after=third)
    trail.finish()
    assert "training has succeeded" in flexor("status", "job", "--watch").rpartition("/job: ")[2]
    assert "starting ranks 0 to 0" in flexor("logs", "job", "--follow")
    assert "has ended" in flexor("suspend", "job", check=False)
    trail.assert_trained_as_if_undisturbed()
    sizes = [size for size, _ in itertools.groupby(moment["workers"] for moment in training.status["timeline"])]
    assert sizes[0] == 2 and sizes[-4:] == [1, 0, 1, 0]


def test_a_watch_and_the_dashboard_follow_a_job_that_is_scaled_back_to_its_spec(cluster, job, trail, namespace):
    here = ["-n", namespace.name]
    seen = trail.folder / "seen"

    def shows(pattern):
        return wait_for(lambda: re.search(pattern, seen.read_text(), re.S), pattern)

    with (
        seen.open("a") as output,
        cluster.running(FLEXOR, "list", "--watch", *here, stdout=output),
        cluster.running(FLEXOR, "dashboard", "-A", stdout=output),
    ):
        root, key = shows(r"(http://\S+)\?key=(\w+)").groups()
        shows("NAME +PHASE")
        training = job(["python", "sleeper.py"]).apply()
        shows(r"job +Running +1 ")
        namespace.apply(scale_plan(replicaResourceSpecs={"worker": {"replicas": 2}}))
        shows(r"job +Running +2 ")
        scaled = cluster.run(FLEXOR, "scale", "job", "--replicas=1", *here).stdout
        plan = re.search(r"by the ScalePlan (\S+)", scaled)[1]
        shows(r"job +Running +2 .*job +Running +1 ")
        namespace.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", f"scaleplan/{plan}", "--timeout=120s")

        def fetch(path):
            return json.loads(cluster.run(sys.executable, "-c", FETCH, root + path, key).stdout)

        assert (namespace.name, "job") in [(it["namespace"], it["name"]) for it in fetch("jobs")]
        [pool] = fetch(f"jobs/{namespace.name}/job")["pools"]
        assert [it["replicas"] for it in pool["decisions"]] == [2, 1] and plan in pool["reason"]
        assert any(pod == "worker-0" and "starting ranks" in it for pod, it in fetch(f"jobs/{namespace.name}/job/log"))

        namespace.kubectl("delete", "elasticjob", training.name)
        shows(r"job +Deleted")
    wait_for(lambda: not namespace.get("scaleplan", plan), "the plan to go with its job")


def test_submit_runs_a_command_and_shows_a_terminal_its_progress_until_it_ends(cluster, namespace):
    image = "localhost/busybox:1" if cluster.python_folders else cluster.torch_image
    submit = [FLEXOR, "submit", "-n", namespace.name, f"--image={image}", "--name=short", "--wait", "--"]
    submit += ["sh", "-c", "torchrun --no-python false"]
    screen, terminal = pty.openpty()
    with cluster.running("env", "TERM=xterm", *submit, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        drawn = b""
        with open(screen, "rb", buffering=0) as screen, contextlib.suppress(OSError):  # It ends with EIO.
            while more := screen.read(4096):
                drawn += more
        assert b"short: Failed" in process.stdout.read() and process.wait() == 1
    assert "░ step 0: " in drawn.decode() and b"the job has failed" in drawn
    assert "there is a job short already" in cluster.run(*submit, check=False).stderr


def test_pods_get_the_kernels_and_the_chart_passes_its_own_test(job, trail, operator):
    source = """if True:
        import sys
        sys.path = [it for it in sys.path if not it.endswith("/python") or "/.flexor/" in it]
        import trail
        from flexor.kernels import _library
        trail.record("library", path=_library.load()._name)
    """
    job(["python", "-c", source]).apply().wait_for_phase("Succeeded")
    assert trail.wait("library")["path"].startswith("/.flexor/")
    assert "Succeeded" in operator.helm("test", "flexor").stdout


def test_a_real_prometheus_takes_the_alerts_and_finds_data_for_each_panel(job, trail, operator, namespace, tmp_path):
    checkpoint = {"path": "checkpoints", "persistEvery": "1s"}
    with contextlib.closing(Prometheus(operator, tmp_path)) as prometheus:
        job(["python", "gpt/train_loop.py", "--steps=100000"], spec={"checkpoint": checkpoint}).apply()
        job(["python", "-c", "raise SystemExit(1)"], name="broken", spec={"maxRestarts": 0}).apply()
        job(["python", "sleeper.py"], name="stuck", pod={"nodeSelector": {"no": "such"}}).apply()
        for query in prometheus.panels:
            query = query.replace("$namespace", namespace.name).replace("$job", "job")
            wait_for(lambda: prometheus.values(query), query)  # noqa: B023

        def alerts():
            mine = (it["labels"] for it in prometheus.get("alerts")["alerts"])
            return {(it["alertname"], it.get("job_name")) for it in mine if it.get("job_namespace") == namespace.name}

        expected = {("FlexorJobFailed", "broken"), ("FlexorJobHasTrouble", "stuck")}
        wait_for(lambda: alerts() >= expected, "the alerts")
        [group] = prometheus.get("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"} and group["rules"][0]["state"] == "inactive"
        for name in ("stored_timestamp_seconds", "persist_interval_seconds"):
            wait_for(lambda: prometheus.values(f'flexor_job_{name}{{job_name="job"}}'), name)  # noqa: B023
        namespace.kubectl("delete", "elasticjob", "broken")
        wait_for(lambda: not prometheus.values('flexor_job_step{job_name="broken"}'), "its series to go")
