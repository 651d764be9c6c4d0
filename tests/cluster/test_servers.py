"""Parameter-server jobs on real Kubernetes, with Services for addresses. `deepfm.py` has one with TensorFlow."""

from harness import reasons, wait_for
from harness.servers import Tasks, with_servers


def test_a_job_outlives_its_pods_and_the_operator_and_a_server_comes_back_larger(job, trail, operator, namespace):
    training = job(["python", "task.py"], replicas=2, resources={"limits": {"memory": "200Mi"}})
    tasks = Tasks(trail)
    with_servers(training.manifest)
    training.apply()
    tasks.started(2, ps=1, worker=2, chief=1)
    cluster = tasks.latest("chief")["cluster"]
    addresses = {f"{service['spec']['clusterIP']}:2222" for service in namespace.get("services")}
    assert addresses == {address for all in cluster.values() for address in all} and len(addresses) == 4

    namespace.kubectl("delete", "pod", tasks.latest("worker")["pod"], "--wait=false")
    tasks.started(2, worker=1)
    training.wait_until(reasons, "the incident")

    operator.kubectl("delete", "pods", "--all")
    operator.kubectl("rollout", "status", "deployment/flexor")
    step = training.status["step"]
    training.wait_until(lambda status: status["step"] > step, "the new operator's count of shards")
    tasks.started(2)

    trail.plant("feast", tasks.latest("ps")["pod"])
    tasks.started(2, ps=1, chief=1)
    larger = tasks.latest("ps")["pod"]
    assert training.pods()[larger]["spec"]["containers"][0]["resources"]["limits"] == {"memory": "400Mi"}
    trail.plant("feast", larger)
    trail.wait("fed", pod=larger)

    assert tasks.finish() == [] and tasks.latest("chief")["cluster"] == cluster
    status = training.wait_for_phase("Succeeded")
    assert reasons(status) == ["PodLeft", "OutOfMemory"] and status["restarts"] == 0
    wait_for(lambda: not namespace.get("services"), "the addresses to be freed")
