"""The GPT with dropout, under real agents, through kills and resizes. `FLEXOR_TEST_SEED` draws other ones."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from harness import SCRIPTS, Trail, flexor, manifest, reasons, wait_for
from harness.processes import is_alive, signal_tree

from .toy import Toy

#: Two epochs of 60 steps, of which the last is short. An event takes up to 5 steps, and each resize one more.
SAMPLES = 477
EPOCHS = 2
STEPS = 120
GPT = [SCRIPTS / "gpt.py", f"--samples={SAMPLES}", f"--epochs={EPOCHS}"]

EVENTS = Counter(kill_a_worker=9, kill_a_pod=3, evict_a_pod=1, shrink=4, grow=3)
FIRST_PODS = 3
MOST_PODS = 4


def draw_events(draw):
    """Each event with the number of pods after it. A lost pod's snapshot needs a peer to outlive it."""
    while True:
        events = []
        pods = FIRST_PODS
        for name in draw.sample(list(EVENTS.elements()), EVENTS.total()):
            choices = {"shrink": range(1, pods), "grow": range(pods + 1, min(pods + 2, MOST_PODS) + 1)}.get(
                name, [pods]
            )
            if not choices or (pods == 1 and name.endswith("pod")):
                break
            pods = draw.choice(choices)
            events.append((name, pods))
        early = Counter(name for name, _ in events[:8])  # These are sure to fall in the first epoch.
        if len(events) == EVENTS.total() and has_a_crash_and_two_resizes(early):
            return events


def has_a_crash_and_two_resizes(events):
    return events["kill_a_worker"] >= 1 and events["shrink"] + events["grow"] >= 2


class Ordeal:
    """Does things to a gated job. Each method checks that its event took effect, and waits for the job to recover."""

    def __init__(self, job, trail, draw):
        self.job = job
        self.trail = trail
        self.draw = draw
        self.workers = trail.round(FIRST_PODS, event="resume")
        #: For each round that has ended: its cause, and how many finished steps the next one did not start with.
        self.costs = []

    def train(self):
        """Take two steps, and return at some point of the next three."""
        goal = self._reached(self.workers[0]["round"]) + 2
        self._allow(goal)
        last = self.trail.wait("step", round=self.workers[0]["round"], step=goal)
        self._allow(goal + 3)
        time.sleep(self.draw.uniform(0, 3) * last["seconds"])

    def kill_a_worker(self, pods):
        os.kill(self.draw.choice(self.workers)["pid"], signal.SIGKILL)
        self._resumes("fault", pods)

    def kill_a_pod(self, pods):
        self._lose_a_pod("fault", pods, lambda agent: signal_tree(agent, signal.SIGKILL))

    def evict_a_pod(self, pods):
        self._lose_a_pod("plan", pods, lambda agent: os.kill(agent, signal.SIGTERM))

    def shrink(self, pods):
        self.job.scale(pods)
        self._resumes("plan", pods)
        wait_for(lambda: len(self.job.pods) == pods, "the other pods to go")

    def grow(self, pods):
        self.job.scale(pods)
        self._resumes("plan", pods)

    def _lose_a_pod(self, cause, pods, end):
        """The survivors go on, and later a replacement joins them."""
        pod = self.draw.choice(self.workers)["pod"]
        end(self.job.pods[pod])
        self._resumes(cause, pods)
        wait_for(lambda: pod not in self.job.pods, "the lost pod to go")

    def _resumes(self, cause, pods):
        before = self.workers
        self.workers = self.trail.round(pods, after=self.workers, event="resume")
        assert not any(is_alive(worker["pid"]) for worker in before)
        rounds = [each for each in first_steps(self.trail) if each[0] >= before[0]["round"]]
        for (ended, _), (_, first) in itertools.pairwise(rounds):
            self.costs.append((cause if ended == before[0]["round"] else "plan", self._reached(ended) - first))

    def _reached(self, number):
        return max(each["step"] for event in ("resume", "step") for each in self.trail.events(event, round=number))

    def _allow(self, steps):
        (self.trail.folder / "allowed.new").write_text(str(steps))
        (self.trail.folder / "allowed.new").replace(self.trail.folder / "allowed")


def first_steps(trail):
    """Each round, with the step that its ranks resumed from."""
    rounds = sorted({(each["round"], each["step"]) for each in trail.events("resume")})
    assert len(dict(rounds)) == len(rounds), "the ranks of a round disagree"
    return rounds


def kept_steps(trail):
    """The reports of the steps that no later round went back on, by step."""
    kept = {}
    for number, first in first_steps(trail):
        kept = {step: reports for step, reports in kept.items() if step <= first}
        for report in trail.events("step", round=number):
            kept.setdefault(report["step"], []).append(report)
    return kept


def assert_each_sample_counted_once(trail):
    reports = [report for reports in kept_steps(trail).values() for report in reports]
    for epoch in range(EPOCHS):
        samples = [sample for report in reports if report["epoch"] == epoch for sample in report["samples"]]
        assert sorted(samples) == list(range(SAMPLES))


def distance(one, other):
    ours, theirs = (torch.load(trail.folder / "weights.pt") for trail in (one, other))
    assert ours.keys() == theirs.keys()
    return torch.cat([(ours[name] - theirs[name]).flatten() for name in ours]).abs().max().item()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """One process, with no wrapper and no checkpoint."""
    trail = Trail(tmp_path_factory.mktemp("undisturbed"))
    run = flexor("run", *GPT, "--exact", env={"TRAIL": str(trail.folder)})
    assert run.returncode == 0, run.stderr
    steps = trail.events("step")
    assert len(steps) == STEPS and steps[-1]["loss"] < steps[0]["loss"] - 2
    return trail


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        pytest.param(["--style=ddp"], 1e-5, marks=pytest.mark.soak),
        pytest.param(["--style=fsdp"], 1e-5, marks=pytest.mark.soak),
        (["--style=ddp", "--exact"], 0),
    ],
    ids=["ddp", "fsdp", "exact"],
)
def test_twenty_kills_and_resizes_change_neither_the_samples_nor_the_weights(
    local, trail, undisturbed, flags, tolerance
):
    draw = random.Random(f"{os.environ.get('FLEXOR_TEST_SEED', 0)} {flags}")
    events = draw_events(draw)
    print("events:", events)
    spec = {"maxRestarts": EVENTS["kill_a_worker"], "checkpoint": {"path": str(trail.folder / "saved")}}
    job = local(manifest(["python", *GPT, *flags, "--gated"], replicas=FIRST_PODS, pool={"minReplicas": 1}, spec=spec))

    ordeal = Ordeal(job, trail, draw)
    in_the_first_epoch = Counter()
    for name, pods in events:
        ordeal.train()
        getattr(ordeal, name)(pods)
        in_the_first_epoch[name] += ordeal.workers[0]["step"] < STEPS // EPOCHS
    trail.finish()
    assert job.code() == 0
    print("steps redone:", ordeal.costs, "distance:", distance(trail, undisturbed))

    incidents = {"kill_a_worker": "WorkerFailed", "kill_a_pod": "PodLost", "evict_a_pod": "PodLeft"}
    assert reasons(job.status) == [incidents[name] for name, _ in events if name in incidents]
    assert job.status["step"] == STEPS
    assert all(0 <= redone <= (2 if cause == "fault" else 0) for cause, redone in ordeal.costs)
    assert has_a_crash_and_two_resizes(in_the_first_epoch)
    assert_each_sample_counted_once(trail)
    assert distance(trail, undisturbed) <= tolerance


def test_with_no_path_a_stopped_loop_and_the_next_one_outlive_a_kill_in_memory(tmp_path):
    script = Path(__file__).with_name("stages.py")
    run = flexor("run", "--nproc-per-node=2", "--max-restarts=1", script, tmp_path)
    assert run.returncode == 0 and "SIGKILL" in run.stderr, run.stderr
    expected = Toy(steps=3), Toy(steps=6, seed=1)
    for toy in expected:
        toy.train()
    for rank in range(2):
        result = torch.load(tmp_path / f"{rank}.pt")
        assert result["steps"] in ([3, 4, 5], [4, 5])
        torch.testing.assert_close(result["weights"], [toy.model.weight for toy in expected])
    assert torch.load(tmp_path / "0.pt")["taken"] == 6


def test_s3_two_calls_of_torchrun_in_one_command_both_train(local, trail):
    (trail.folder / "seed.py").write_text("""
import sys, flexor, torch
torch.manual_seed(int(sys.argv[1]))
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
for step in flexor.Loop(model, optimizer, torch.ones(2, 1), global_batch=2, micro_batch=2, steps=1):
    step.run(lambda model, batch: model(batch).sum())
    print("trained", sys.argv[1])
""")
    command = ["bash", "-ec", "for seed in 1 2; do torchrun seed.py $seed; done"]
    job = local(manifest(command, spec={"checkpoint": {"path": str(trail.folder / "saved")}}))
    assert job.code() == 0 and "trained 1" in job.log and "trained 2" in job.log


def test_a_restart_that_loads_more_state_later_reports_the_step_that_it_resumed(tmp_path):
    (tmp_path / "train.py").write_text("""
import os, flexor, torch
model = torch.nn.Linear(1, 1)
model.updates = 0
optimizer = torch.optim.SGD(model.parameters())
loop = flexor.Loop(model, optimizer, torch.ones(2, 1), global_batch=2, micro_batch=2, steps=3, checkpoint="saved")
for step in loop:
    step.run(lambda model, batch: model(batch).sum())
    optimizer.step()
    model.updates += 1
    if step.index == int(os.environ["LAST"]):
        loop.stop()
print("updates", model.updates)
""")
    runs = [flexor("run", "train.py", env={"LAST": last}, cwd=tmp_path) for last in "12"]
    assert "updates 3" in runs[1].stdout and "resumes step 2 " in runs[1].stderr, runs[1].stderr
