"""Resizable Loops under real agents: the survivors of a fault or a resize keep their processes, and the result."""

import os
import random
import time
from collections import Counter

import psutil
import pytest
import torch
from harness import reasons, wait_for

from .in_place import IN_A_JOIN, IN_A_RECOVERY, IN_A_STEP, ResizableJob


def test_a_survivor_outlives_faults_at_every_point_of_a_step_a_recovery_and_a_join_with_the_same_bits(local, trail):
    run = ResizableJob(local, trail, "--exact")
    survivor = run.workers[2]

    def others():
        return [worker["rank"] for worker in run.workers if worker["pid"] != survivor["pid"]]

    for point in IN_A_STEP:
        run.kill_at(point, others()[0])
    assert run.workers[0]["pid"] == survivor["pid"], "rank 0 goes to the oldest survivor"
    for point in IN_A_RECOVERY:
        run.kill_in_recovery(point, *others())
    for point in IN_A_JOIN:
        run.kill_joiner(point, others()[0])
    run.freeze_pod(others()[0])
    assert reasons(run.job.status)[-1] == "PodLost"
    run.kill_pod(others()[0])
    run.scale(2)
    assert run.last_resume().items() >= {"inPlace": True, "lostSteps": 0}.items()
    run.finish()

    steps = [step for step in run.steps() if step["pid"] == survivor["pid"]]
    assert sorted(step["step"] for step in steps) == list(range(1, run.job.status["step"] + 1))
    assert any(step["retries"] for step in steps)
    assert all(resume.get("inPlace") for resume in run.job.status["resumes"])


def test_ddp_goes_on_in_place_unless_that_is_unsafe_and_then_status_says_why(local, trail):
    run = ResizableJob(local, trail, "--snapshot-every=1000000", minimum=2)
    kept = run.workers[1]["pid"]
    run.kill_at("in-batch", 0)
    run.evict(2)
    assert run.workers[0]["pid"] == kept and run.last_resume()["inPlace"]

    number = run.workers[0]["round"]
    trail.plant("evaluate", run.workers[0]["pod"])
    trail.wait("evaluated")
    assert max(step["round"] for step in run.steps()) == number, "a rank that is busy for 3 s is not silent"

    def restart_reason(fault):
        pids = run.pids()
        fault()
        assert not pids & run.pids()
        resumes = lambda: [it for it in run.job.status.get("resumes", []) if it["round"] > number]  # noqa: E731
        return wait_for(lambda: [it["whyRestarted"] for it in resumes() if "whyRestarted" in it], "the reason")[-1]

    def corrupt():
        trail.plant("corrupt", run.workers[0]["pod"])
        wait_for(lambda: not list(trail.folder.glob("corrupt.*")), "the corruption")
        run.kill_at("after-commit", 2)

    assert "`state`" in (why := restart_reason(corrupt)) or "differ in ended" in why
    number = run.workers[0]["round"]
    assert "needs 2 pods" in restart_reason(lambda: run.kill_in_recovery("before-meeting", 0, 1))
    number = run.workers[0]["round"]
    (trail.folder / "refuse-joiners").touch()
    assert "did not get as far as the Loop" in restart_reason(lambda: run.kill(0))
    assert "ValueError: no joiners" in run.job.log
    run.finish(tolerance=1e-4)


def test_a_script_with_collectives_of_its_own_never_gets_a_wrong_result_from_one(local, trail):
    run = ResizableJob(local, trail, "--exact", "--style=plain", "--reports", pods=2)
    kept = run.workers[1]["pid"]
    run.kill_at("in-batch", 0)
    assert kept not in run.pids()
    assert "runs a collective other than a barrier" in run.last_resume()["whyRestarted"]
    run.kill_at("after-commit", 1)
    run.finish()
    assert reasons(run.job.status) == ["WorkerFailed"] * 2
    assert all("SIGKILL" in incident["message"] for incident in run.job.status["incidents"])


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_a_thousand_faults_change_no_bit_and_leak_nothing(local, trail):
    draw = random.Random(os.environ.get("FLEXOR_TEST_SEED", 0))
    run = ResizableJob(local, trail, "--exact", "--sleep=0.005")
    elder = run.workers[0]
    kinds = Counter()
    first_pid = elder["pid"]
    early = None
    wanted = int(os.environ.get("FLEXOR_TEST_FAULTS", 1000))
    while (count := kinds.total()) < wanted:
        # One worker is spared for as long as it lasts, so that leaks add up in it.
        elder = next((it for it in run.workers if it["pid"] == elder["pid"]), run.workers[0])
        first, second = draw.sample([it["rank"] for it in run.workers if it is not elder], 2)
        weights = {"anywhere": 40, "step": 30, "recovery": 14, "join": 14, "pod": 1, "silence": 1}
        [kind] = draw.choices(list(weights), list(weights.values()))
        kinds[kind] += 2 if kind in ("recovery", "join") else 1
        time.sleep(draw.uniform(0, 0.03))
        match kind:
            case "anywhere":
                run.kill(first)
            case "step":
                run.kill_at(draw.choice(IN_A_STEP), first)
            case "recovery":
                run.kill_in_recovery(draw.choice(IN_A_RECOVERY), first, second)
            case "join":
                run.kill_joiner(draw.choice(IN_A_JOIN), first)
            case "pod":
                run.kill_pod(first)
            case "silence":
                run.freeze_pod(first)
        if not early and count >= 20:
            early = usage_at_rest(trail, elder["pid"])

    assert elder["pid"] == first_pid, "no worker has lasted, so leaks cannot be seen"
    late = usage_at_rest(trail, first_pid)
    allowed = [[fds + 8, threads + 2, mebibytes + 48] for fds, threads, mebibytes in early]
    run.finish()
    restarts = run.job.log.count("resumes step")
    print(dict(kinds), "restarts:", restarts, "steps:", run.job.status["step"], "usage:", early, "to", late)
    assert restarts <= 0.05 * wanted
    assert (torch.tensor(late) <= torch.tensor(allowed)).all()


def usage_at_rest(trail, pid):
    """The descriptors, threads and MiB of a worker, and of its agent."""
    time.sleep(3)  # The group for snapshots connects at a round's first.
    (trail.folder / "rest").touch()
    # Tokio ends a thread that has had no work for 10 s. One that connects to a dead pod tries several times for 30 s.
    time.sleep(120)
    worker = psutil.Process(pid)
    usage = [[it.num_fds(), it.num_threads(), it.memory_info().rss >> 20] for it in (worker, worker.parent())]
    (trail.folder / "rest").unlink()
    return usage
