"""The brain on real Kubernetes, with simulated GPUs. Each size must be timed, so `make test-sizing` runs these."""

from harness import reasons, scale_plan, wait_for
from harness.kubernetes import ONE_TO_A_NODE
from harness.servers import Tasks, with_servers

SCALES = ["python", "trainer.py", "--work-seconds=1.2"]
UP_TO_SIX = {"maxReplicas": 6}


def sizing(status):
    return status.get("sizing", {}).get("worker", {})


def sizes(job):
    return [decision["replicas"] for decision in sizing(job.status)["decisions"]]


def rests(job, size, words):
    def is_there(status):
        return status.get("worldSize") == sizing(status).get("replicas") == size and words in sizing(status)["reason"]

    return job.wait_until(is_there, f"{size} pods and {words!r}", seconds=400)


def trains_on(job, since, seconds):
    goal = since["usage"]["podSeconds"] + seconds * since["worldSize"]
    return job.wait_until(lambda status: status["usage"]["podSeconds"] >= goal, f"{seconds} s of training")


def test_a_job_grows_makes_room_grows_back_and_is_rerun_from_its_profile(job, trail, gpu, operator, namespace):
    first = job(SCALES, pool=UP_TO_SIX, **gpu()).apply()
    usage = trains_on(first, rests(first, 6, "the most"), 25)["usage"]
    assert sizes(first) == [1, 2, 4, 6] and "x the speed" in sizing(first.status)["decisions"][-1]["reason"]
    assert usage["mebibytes"] > 50 and usage["millicores"] > 0

    second = job(["python", "sleeper.py"], name="second", replicas=4, **gpu()).apply()
    second.wait_for_phase("Running", worldSize=4)
    rests(first, 2, "the room is taken")
    namespace.kubectl("delete", "elasticjob", "second")
    rests(first, 6, "the most")
    assert sizes(first) == [1, 2, 4, 6, 2, 6]

    first.scale(3)
    trains_on(first, rests(first, 3, "it was scaled"), 25)
    trail.finish()
    assert reasons(first.wait_for_phase("Succeeded")) == [] and sizes(first)[-2:] == [6, 3]
    trail.assert_trained_as_if_undisturbed()

    stored = lambda: str(operator.get("configmaps", "-l", "app.kubernetes.io/managed-by=flexor"))  # noqa: E731
    wait_for(lambda: f'"steps":{first.status["step"]}' in stored(), "the profile")
    operator.kubectl("delete", "pods", "--all")
    (trail.folder / "finish").unlink()
    rerun = job(SCALES, name="rerun", pool=UP_TO_SIX, **gpu()).apply()
    [start] = sizing(rerun.wait_for_phase("Running", worldSize=6))["decisions"]
    assert start["reason"] == "starts at 6, by a profile of sizes up to 6"
    for pod in rerun.pods().values():
        assert int(pod["spec"]["containers"][0]["resources"]["requests"]["memory"].removesuffix("Mi")) > 50


def test_a_job_that_gets_no_faster_stops_growing(job, trail, gpu):
    flat = job(["python", "trainer.py", "--pause-seconds=0.4"], pool=UP_TO_SIX, **gpu()).apply()
    trains_on(flat, rests(flat, 1, "would have only"), 40)
    assert sizes(flat) == [1, 2, 1]


def test_advice_changes_nothing(job, trail, gpu):
    advised = job(SCALES, pool=UP_TO_SIX, **gpu(optimizeMode="advise")).apply()
    status = advised.wait_until(lambda status: sizing(status).get("advisedReplicas") == 2, "advice")
    assert sizing(status)["reason"].startswith("advice: it grows from 1 to 2")
    trains_on(advised, status, 10)
    assert len(advised.pods()) == 1 and sizes(advised) == []


def test_a_job_whose_pods_repel_each_other_gives_up_those_that_find_no_node(job, trail, gpu):
    spread = job(SCALES, replicas=5, pool={"minReplicas": 1, **UP_TO_SIX}, pod=ONE_TO_A_NODE, **gpu()).apply()
    rests(spread, 3, "the scheduler has found no place")
    wait_for(lambda: len(spread.pods()) == 3, "the pending pods to go")


def test_a_parameter_server_job_with_no_sizes_gains_workers_and_its_hot_server_is_enlarged(job, trail):
    limits = {"resourceLimits": {"cpu": "2", "memory": "4Gi"}}
    training = job(["python", "task.py", "--server-seconds=0.004"], replicas=None, spec=limits)
    tasks = Tasks(trail)
    with_servers(training.manifest, None)
    training.apply()
    tasks.started(2, ps=1, worker=2, chief=1)
    requests = lambda pod: training.pods()[pod]["spec"]["containers"][0]["resources"]["requests"]  # noqa: E731
    assert requests(tasks.latest("ps")["pod"]) == {"cpu": "250m", "memory": "512Mi"}

    grown = training.wait_until(lambda status: sizing(status)["replicas"] > 2, "more workers")
    assert "since the servers are at most" in sizing(grown)["reason"]
    workers = sizing(grown)["replicas"]
    tasks.started(workers, worker=workers - 2, chief=1)

    namespace = training.namespace
    namespace.apply(scale_plan(replicaResourceSpecs={"worker": {"replicas": 5}}))
    training.wait_until(lambda _: "ServerEnlarged" in training.events(), "a larger server", seconds=300)
    wait_for(lambda: len(trail.events("start", role="ps")) == 2, "the new server")
    assert requests(tasks.latest("ps")["pod"])["cpu"] == "500m"
    tasks.train(5)
    assert tasks.finish() == [] and reasons(training.wait_for_phase("Succeeded")) == []
