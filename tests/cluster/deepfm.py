"""DeepFM with real TensorFlow on real Kubernetes. It trains twice, so `make test-deepfm` runs it."""

import shutil

import pytest
from harness import ROOT, reasons, scale_plan, wait_for
from harness.servers import TENSORFLOW, deepfm, result_in, with_servers

#: Kills the task of the pod that it runs in, which is the child of that pod's first process.
KILL = """if True:
    import os, pathlib
    for status in pathlib.Path("/proc").glob("[0-9]*/status"):
        if "\\nPPid:\\t1\\n" in status.read_text():
            os.kill(int(status.parent.name), 9)
            break
"""


@pytest.mark.timeout(1500)
def test_it_survives_a_killed_worker_and_server_grows_by_a_plan_and_learns_the_same(cluster, job, trail, namespace):
    example = shutil.copytree(ROOT / "examples" / "deepfm", trail.folder / "deepfm")
    arguments = deepfm(trail.folder, "--epochs=3", "--save-seconds=3", example=example, records=600_000)
    python = TENSORFLOW if cluster.python_folders else "python"

    def start(name):
        image = {} if cluster.python_folders else {"image": cluster.tensorflow_image()}
        training = job([python, *arguments, f"--checkpoints={name}"], name=name, replicas=2, **image)
        with_servers(training.manifest)
        return training.apply()

    def pod(training, role):
        return next(name for name in training.pods() if f"-{role}-" in name)

    def log(training, role="chief"):
        return namespace.kubectl("logs", pod(training, role)).stdout

    def trains(training, **fields):
        step = training.wait_for_phase("Running", **fields)["step"]
        training.wait_until(lambda status: status["step"] > step + 5, "more shards")

    def result(training):
        training.wait_until(lambda status: status["phase"] == "Succeeded", "its end", seconds=600)
        return result_in(log(training))

    calm = result(start("calm"))

    training = start("rough")
    trains(training, round=1, worldSize=2)
    worker = pod(training, "worker")
    namespace.kubectl("exec", worker, "--", python, "-c", KILL)
    wait_for(lambda: namespace.kubectl("logs", worker).stdout.count("Started server") == 2, "the worker's return")
    trains(training, round=1)

    namespace.kubectl("exec", pod(training, "ps"), "--", python, "-c", KILL)
    trains(training, round=2)

    namespace.apply(scale_plan(ownerJob="rough", replicaResourceSpecs={"worker": {"replicas": 3}}))
    trains(training, round=3, worldSize=3)
    assert namespace.get("scaleplan", "plan")["status"]["phase"] == "Succeeded"

    rough = result(training)
    print(f"undisturbed: {calm}\nthrough faults: {rough}")
    assert reasons(training.status) == ["WorkerFailed"] * 2 and log(training).count("resumed from") == 2
    assert calm["skipped"] == calm["repeated"] == rough["skipped"] == 0
    assert calm["auc"] > 0.75 and rough["auc"] == pytest.approx(calm["auc"], abs=0.01)
