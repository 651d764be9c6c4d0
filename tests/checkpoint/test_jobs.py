"""Snapshots among the agents of a job, through faults and resizes."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness import SCRIPTS, condition, flexor, manifest, reasons, wait_for
from harness.processes import free_port, listening_sockets, signal_tree

from .stored import break_folder, file_of, steps_in

SAVER = SCRIPTS / "saver.py"


@pytest.fixture
def saved(trail):
    return trail.folder / "saved"


@pytest.fixture
def job(local, saved):
    def start(replicas, *arguments, minimum=1, spec=None, **checkpoint):
        spec = {"checkpoint": {"path": str(saved), **checkpoint}, **(spec or {})}
        document = manifest(["python", SAVER, *arguments], replicas=replicas, pool={"minReplicas": minimum}, spec=spec)
        return local(document, gated=True)

    return start


def reached(trail, workers, event="step"):
    return max(each["step"] for each in trail.events(event, round=workers[0]["round"]))


def resumed_at(trail, workers):
    [step] = {each["step"] for each in trail.events("loaded", round=workers[0]["round"])}
    return step


def persist(trail, job, workers):
    """Have the script ask for a checkpoint, and return its step."""
    trail.plant("persist", workers[0]["pod"])
    step = trail.wait("saved", persist=True, round=workers[0]["round"])["step"]
    wait_for(lambda: job.status.get("storedStep") == step, "the checkpoint")
    return step


def finish(trail, job, path):
    trail.finish()
    assert job.code() == 0
    trail.assert_trained_as_if_undisturbed()
    assert steps_in(path)[-1] == job.status["storedStep"] == trail.events("done")[0]["step"]


def test_when_one_pod_lacks_a_step_all_ranks_resume_from_the_one_before(job, trail, saved):
    training = job(3)
    first = trail.round(3)
    trail.steps_pass(first, 3)
    trail.plant("die-in-save", first[1]["pod"])
    lacking = trail.wait("die-in-save")["step"]
    second = trail.round(3, after=first)

    assert {each["rank"] for each in trail.events("saved", round=first[0]["round"], step=lacking)} == {0, 2}
    assert resumed_at(trail, second) == lacking - 1
    finish(trail, training, saved)


def test_a_lost_pods_part_comes_from_a_peer_and_else_from_storage(job, trail, saved):
    training = job(3)
    first = trail.round(3)
    trail.steps_pass(first, 5)
    assert steps_in(saved) == []
    with training.newcomers_held():
        signal_tree(training.pods[first[0]["pod"]], signal.SIGKILL)
        second = trail.round(2, after=first)
    assert reached(trail, first) - 2 <= resumed_at(trail, second)

    # A part and its replica go together.
    third = trail.round(3, after=second)
    stored = persist(trail, training, third)
    trail.steps_pass(third, 5)
    pids = training.pods
    with training.newcomers_held():
        for how in (signal.SIGSTOP, signal.SIGKILL):
            for worker in third[:2]:
                signal_tree(pids[worker["pod"]], how)
        assert resumed_at(trail, trail.round(1, after=third)) == stored
    finish(trail, training, saved)


def test_going_from_eight_pods_to_two_loses_no_save_and_needs_no_storage(job, trail, saved):
    training = job(8, minimum=2)
    first = trail.round(8)
    trail.steps_pass(first, 3)
    break_folder(saved)
    training.scale(2)
    second = trail.round(2, after=first)
    assert resumed_at(trail, second) == reached(trail, first, "saved") >= reached(trail, first) - 1

    degraded = wait_for(lambda: condition(training.status, "CheckpointsDegraded"), "the condition")
    assert degraded["reason"] == "NotPersisted" and str(saved) in degraded["message"]
    saved.unlink()
    finish(trail, training, saved)
    assert not condition(training.status, "CheckpointsDegraded") and reasons(training.status) == []


def test_pods_that_come_back_from_a_partition_commit_nothing_of_their_old_round(job, trail, bucket, link):
    training = job(4, minimum=2, spec={"heartbeatTimeout": "2s"}, path=bucket, keep=100)
    first = trail.round(4)
    persist(trail, training, first)

    # Ranks 0 and 2 hold every part between them, and are cut off just as they are about to commit.
    link.hold()
    trail.plant("persist", first[0]["pod"])
    wait_for(lambda: trail.events("saved", persist=True, rank=0)[1:], "the second request")
    abandoned = trail.events("saved", persist=True, rank=0)[1]["step"]
    trail.steps_pass(first, 5)
    cut_off = [training.pods[first[rank]["pod"]] for rank in (0, 2)]
    with training.newcomers_held():
        for pid in cut_off:
            signal_tree(pid, signal.SIGSTOP)
        link.release()
        second = trail.round(2, after=first)
    resumed = resumed_at(trail, second)
    wait_for(lambda: resumed in steps_in(bucket), "the survivors' checkpoint")
    assert resumed > abandoned

    for pid in cut_off:
        signal_tree(pid, signal.SIGCONT)
    trail.round(4, after=second)
    finish(trail, training, bucket)
    steps = steps_in(bucket)
    assert abandoned not in steps and steps == sorted(steps) and flexor("checkpoint", "verify", bucket).returncode == 0


def test_a_second_job_on_the_path_of_a_live_one_is_refused_and_the_first_goes_on_from_its_own(job, run, trail, saved):
    training = job(2, persistEvery="1s")
    first = trail.round(2)
    wait_for(lambda: training.status.get("storedStep"), "a checkpoint")
    intruder = "import flexor, sys; flexor.Checkpointer(sys.argv[1]).save(10**6, {'weight': 1}, persist=True)"
    second = run("--max-restarts=0", "--no-python", sys.executable, "-c", intruder, saved, name="second")
    assert second.code() == 1 and "is in use by another job" in second.log

    os.kill(first[0]["pid"], signal.SIGKILL)
    assert reached(trail, first) - 2 <= resumed_at(trail, trail.round(2, after=first)) <= reached(trail, first)
    finish(trail, training, saved)


def test_a_job_that_waits_for_the_pod_of_rank_0_stores_its_snapshot_meanwhile(node, trail, saved, monkeypatch):
    monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(saved))
    nodes = {name: node(name, "--nnodes=2", SAVER) for name in "ab"}
    first = trail.round(2)
    trail.steps_pass(first, 3)
    signal_tree(nodes[first[0]["pod"]].pid, signal.SIGKILL)
    [stored] = wait_for(lambda: steps_in(saved), "a checkpoint")
    assert stored >= reached(trail, first) - 2


def test_agents_commit_among_themselves_while_the_coordinator_is_away(job, trail, saved):
    training = job(2, persistEvery="1s")
    first = trail.round(2)
    training.send_signal(signal.SIGSTOP)
    trail.steps_pass(first, 2)
    step = reached(trail, first)
    wait_for(lambda: any(stored > step for stored in steps_in(saved)), "a checkpoint")
    training.send_signal(signal.SIGCONT)
    finish(trail, training, saved)


def test_suspending_stores_the_last_save_and_resume_from_goes_back(job, trail, saved):
    def set_suspend(suspend, **checkpoint):
        training.manifest["spec"]["suspend"] = suspend
        training.manifest["spec"]["checkpoint"] |= checkpoint
        training.save()

    training = job(2)
    first = trail.round(2)
    early = persist(trail, training, first)
    trail.steps_pass(first, 5)
    set_suspend(True)
    wait_for(lambda: not training.pods, "the pods to go")
    assert steps_in(saved) == [early, reached(trail, first, "saved")]

    set_suspend(False, resumeFrom=early)
    second = trail.round(2, after=first)
    assert resumed_at(trail, second) == early
    trail.steps_pass(second, 4)
    os.kill(second[0]["pid"], signal.SIGKILL)
    assert resumed_at(trail, trail.round(2, after=second)) > early
    finish(trail, training, saved)


def test_replicas_are_dropped_before_a_pods_own_snapshots(job, trail, saved):
    training = job(2, "--ballast-mib=8", "--max-memory-mib=10")
    trail.steps_pass(trail.round(2), 10)
    degraded = wait_for(lambda: condition(training.status, "CheckpointsDegraded"), "the condition")
    assert degraded["reason"] == "NotReplicated" and "short of memory" in degraded["message"]
    assert steps_in(saved) == [], "nothing has had to go straight to storage"
    finish(trail, training, saved)


def test_a_job_whose_checkpoints_are_all_damaged_fails_and_does_not_start_from_zero(job, trail, saved):
    assert job(1, "--steps=2").code() == 0
    os.truncate(file_of(saved, 2), 100)
    training = job(1, spec={"maxRestarts": 0})
    assert training.code() == 1 and len(trail.events("loaded")) == 1
    assert "every checkpoint in" in condition(training.status, "Failed")["message"]


def test_the_agent_supplies_the_package_to_a_python_that_lacks_it(run, trail, saved):
    environment = trail.folder / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    # PyTorch, without the .pth file through which this environment has Flexor.
    packages = next(Path(sys.prefix).glob("lib/*/site-packages"))
    next(environment.glob("lib/*/site-packages")).joinpath("torch.pth").write_text(str(packages))
    python = environment / "bin" / "python"
    assert subprocess.run([python, "-c", "import flexor"], capture_output=True).returncode

    node = run("--no-python", python, SAVER, "--steps=2", env={"FLEXOR_CHECKPOINT_PATH": str(saved)})
    assert node.code() == 0 and steps_in(saved) == [2]
    assert trail.wait("loaded")["package"].startswith(str(trail.folder))


def test_the_same_script_saves_and_resumes_under_torchrun_and_plain_python(trail, saved):
    env = {**os.environ, "TRAIL": str(trail.folder), "FLEXOR_CHECKPOINT_PATH": str(saved)}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, SAVER, "--steps=3"], env=env, check=True, timeout=180)
    assert steps_in(saved) == [3]

    (trail.folder / "events.jsonl").unlink()
    subprocess.run([sys.executable, SAVER, "--steps=5"], env=env, check=True, timeout=180)
    assert trail.wait("loaded")["step"] == 3 and steps_in(saved) == [3, 5]
    trail.assert_trained_as_if_undisturbed()


def test_an_agent_that_was_out_of_file_descriptors_for_a_moment_serves_the_next_round(job, trail, saved):
    training = job(1)
    [worker] = first = trail.round(1)
    trail.wait("saved")
    os.kill(worker["pid"], signal.SIGSTOP)  # A save would need descriptors too.
    agent = psutil.Process(worker["pid"]).parent()
    listening = listening_sockets(agent)
    assert len(listening) >= 4, "for the worker channel, the keeper, stack samples and the beacon"

    limits = agent.rlimit(psutil.RLIMIT_NOFILE)
    agent.rlimit(psutil.RLIMIT_NOFILE, (0, limits[1]))
    for family, kind, address in listening:
        with socket.socket(family, kind) as caller:
            caller.connect(address)
    time.sleep(0.5)  # For it to try to accept them.
    agent.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert listening_sockets(agent) >= listening

    os.kill(worker["pid"], signal.SIGKILL)
    assert resumed_at(trail, trail.round(1, after=first)) >= reached(trail, first, "saved")
    finish(trail, training, saved)
    assert training.status["step"] == trail.wait("done")["step"]
