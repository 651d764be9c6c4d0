"""200 random faults in one job, which `make soak` runs. `FLEXOR_TEST_SEED` chooses them."""

import os
import random
import signal
from collections import Counter

import psutil
import pytest
from harness import SCRIPTS, manifest, wait_for
from harness.processes import is_alive, signal_tree

FAULTS = {"kill a worker": 120, "terminate a worker": 20, "stop a worker": 20, "kill a pod": 20, "evict a pod": 20}
WARM_UP = 40


def resources_held(pid):
    """The processes, descriptors, threads and memory of a process and all below it."""
    held = Counter()
    root = psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        held["processes"] += 1
        if process.name().startswith("flexor"):
            held["descriptors"] += process.num_fds()
            held["threads"] += process.num_threads()
            held["MiB"] += process.memory_info().rss / 2**20
    return held


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_two_hundred_faults_leave_the_right_weights_and_nothing_else(local, trail):
    faults = list(Counter(FAULTS).elements())
    draw = random.Random(os.environ.get("FLEXOR_TEST_SEED", 0))
    draw.shuffle(faults)
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}, "maxRestarts": 1000, "maxRepeats": 1000}
    job = local(manifest(["python", SCRIPTS / "saver.py"], replicas=3, spec=spec))
    workers = trail.round(3)
    measured = []

    # The first pod only ever loses workers, so that its agent lives through every round.
    first_pod = workers[0]["pod"]
    for count, fault in enumerate(faults, start=1):
        trail.steps_pass(workers, draw.randint(1, 4))
        victim = draw.choice([it for it in workers if "worker" in fault or it["pod"] != first_pod])
        if fault == "kill a pod":
            signal_tree(job.pods[victim["pod"]], signal.SIGKILL)
        elif fault == "evict a pod":
            os.kill(job.pods[victim["pod"]], signal.SIGTERM)
        else:
            os.kill(victim["pid"], {"k": signal.SIGKILL, "t": signal.SIGTERM, "s": signal.SIGSTOP}[fault[0]])
        before = workers
        workers = trail.round(3, after=before)
        assert not any(is_alive(worker["pid"]) for worker in before)
        assert workers[0]["step"] >= before[0]["step"], f"fault {count} ({fault}) lost a whole round"
        if count in (WARM_UP, len(faults)):
            trail.steps_pass(workers, 20)
            wait_for(lambda: len(job.pods) == 3, "the replaced pods to go")
            owner = psutil.Process(job.pid)
            mine = {"owner's descriptors": owner.num_fds(), "owner's MiB": owner.memory_info().rss / 2**20}
            measured.append(
                {**resources_held(job.pods[first_pod]), **mine, "all processes": resources_held(job.pid)["processes"]}
            )

    print("held after", WARM_UP, "and after", len(faults), "faults:", *measured, sep="\n")
    everyone = [process.pid for process in psutil.Process(job.pid).children(recursive=True)]
    trail.finish()
    assert job.code() == 0 and job.status["round"] == len(faults) + 1
    trail.assert_trained_as_if_undisturbed()
    assert not any(map(is_alive, everyone))
    for name, early in measured[0].items():
        assert measured[1][name] <= early + (0 if "processes" in name else 8), name
