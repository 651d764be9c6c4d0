"""What the tests of recovery in place share: a job of `scripts/resizable.py`, and faults to put it through."""

import json
import os
import runpy
import signal

import torch
from harness import SCRIPTS, manifest, wait_for
from harness.processes import signal_tree

SCRIPT = SCRIPTS / "resizable.py"
#: The faults that one worker meets in an ordinary step.
IN_A_STEP = [
    "in-batch",
    "before-commit",
    "after-commit",
    "before-step-end",
    "after-step-end",
    "before-snapshot",
    "after-snapshot",
]
#: Those that a survivor meets in a recovery, and those that a joiner meets.
IN_A_RECOVERY = ["before-meeting", "after-meeting", "before-settling", "after-settling"]
IN_A_JOIN = ["before-receiving", "before-settling", "after-settling"]


class ResizableJob:
    """Each fault returns once it has fired, and the job has stepped at its full size again."""

    def __init__(self, local, trail, *flags, pods=3, minimum=1):
        spec = {"maxRestarts": 10_000, "maxRepeats": 5, "checkpoint": {"path": str(trail.folder / "saved")}}
        pool = {"minReplicas": minimum}
        self.job = local(manifest(["python", SCRIPT, *flags], replicas=pods, pool=pool, spec=spec))
        self.trail = trail
        self.flags = flags
        self.size = pods
        self.events = []
        self._offset = 0
        self._rounds = {}
        self.workers = []
        self.settle()

    def settle(self, size=None):
        """Wait for a newer round, in which each of `size` ranks has taken three steps."""
        size = size or self.size
        latest = self.workers[0]["round"] if self.workers else 0

        def find():
            self._read()
            number = max(self._rounds, default=0)
            ranks = self._rounds.get(number, {})
            has_stepped = len(ranks) == size and all(len(it) >= 3 and it[0]["size"] == size for it in ranks.values())
            return number > latest and has_stepped and [ranks[rank][-1] for rank in range(size)]

        self.workers = wait_for(lambda: self.job.poll() is not None or find(), f"{size} ranks after round {latest}")
        assert self.job.poll() is None, self.job.log[-4000:]

    def pids(self):
        return {worker["pid"] for worker in self.workers}

    def kill(self, rank):
        os.kill(self.workers[rank]["pid"], signal.SIGKILL)
        self.settle()

    def kill_at(self, point, rank):
        self._plant_and_wait(point, rank, lambda: None)

    def kill_in_recovery(self, point, first, second):
        self._plant_and_wait(point, second, lambda: os.kill(self.workers[first]["pid"], signal.SIGKILL))

    def kill_joiner(self, point, rank):
        self.kill_in_recovery(point, rank, rank)

    def kill_pod(self, rank):
        signal_tree(self.job.pods[self.workers[rank]["pod"]], signal.SIGKILL)
        self.settle()

    def evict(self, rank):
        os.kill(self.job.pods[self.workers[rank]["pod"]], signal.SIGTERM)
        self.settle()

    def freeze_pod(self, rank):
        """It is thawed once the others have gone on without it."""
        agent = self.job.pods[self.workers[rank]["pod"]]
        signal_tree(agent, signal.SIGSTOP)
        try:
            self.settle(self.size - 1)
        finally:
            signal_tree(agent, signal.SIGCONT)
        self.settle()

    def scale(self, pods):
        self.size = pods
        self.job.scale(pods)
        self.settle()

    def last_resume(self):
        """What status says of the current round."""
        number = self.workers[0]["round"]
        return wait_for(lambda: [it for it in self.job.status.get("resumes", []) if it["round"] == number], "status")[0]

    def finish(self, tolerance=0):
        """End the job, and compare its result with that of one process that nothing has disturbed."""
        self.trail.finish()
        assert self.job.code() == 0, self.job.log[-4000:]
        self._read()
        weights, state = torch.load(self.trail.folder / "result.pt")
        steps = state["begun"]
        assert self.job.status["step"] == steps
        expected, _ = runpy.run_path(str(SCRIPT))["train"]("plain", "--exact" in self.flags, steps)
        assert state == {"begun": steps, "attempts": steps, "ended": [steps], "sum": steps}
        torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)

    def _plant_and_wait(self, point, rank, provoke):
        fired = lambda: sum(each["event"] == "fault" for each in self._read())  # noqa: E731
        before = fired()
        self.trail.plant(point, self.workers[rank]["pod"])
        provoke()
        wait_for(lambda: fired() > before, f"the fault {point}")
        fault = next(each for each in reversed(self.events) if each["event"] == "fault")
        self.workers = [{"round": max(fault["round"], self.workers[0]["round"])}]
        self.settle()

    def _read(self):
        """Only the new lines, since a soak writes very many."""
        path = self.trail.folder / "events.jsonl"
        path.touch()
        with path.open("rb") as log:
            log.seek(self._offset)
            lines = log.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        for event in map(json.loads, lines):
            if event["event"] == "step":
                self._rounds.setdefault(event["round"], {}).setdefault(event["rank"], []).append(event)
            else:
                self.events.append(event)
        return self.events

    def steps(self):
        self._read()
        return [step for ranks in self._rounds.values() for steps in ranks.values() for step in steps]
