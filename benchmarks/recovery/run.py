"""Times faults and joins under Flexor's defaults and under tuned torchrun, on three nodes of one worker on loopback.

The cost of an event is the time from it to the first step of the next round. For a join it is the pause between
the last step at the old size and the first at the new. Both include one step of 50 ms.

"in-place" is Flexor with a resizable Loop. Its step on two nodes takes 100 ms, since the global batch stays the same.
"""

import argparse
import contextlib
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

BIN = Path(sys.executable).parent
LAUNCHERS = {
    "flexor": ([str(BIN / "flexor"), "run"], {}),
    "in-place": ([str(BIN / "flexor"), "run"], {}),
    "torchrun": (
        [str(BIN / "torchrun"), "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"],
        {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
    ),
}
EVENTS = ("worker killed", "node killed", "pause for a join", "node silent")
TIMEOUT_S = 120
#: The steps that a round takes before the next event.
SETTLE_STEPS = 60
MIB = 1 << 20


class Step(NamedTuple):
    time: float
    node: str
    pid: int
    size: int
    #: It tells apart the rounds of a worker that outlives them.
    round: int

    @property
    def generation(self) -> tuple[int, int]:
        return self.pid, self.round


class Job:
    def __init__(self, launcher: str, folder: Path) -> None:
        self.launcher = launcher
        self.folder = folder
        self.nodes: dict[str, subprocess.Popen[bytes]] = {}
        with socket.create_server(("127.0.0.1", 0)) as server:
            self.port = server.getsockname()[1]
        (folder / "steps").touch()

    def start(self, node: str) -> None:
        command, env = LAUNCHERS[self.launcher]
        flags = ["--nnodes=2:3", "--max-restarts=100", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}"]
        name = "train_resizable.py" if self.launcher == "in-place" else "train.py"
        script = [str(Path(__file__).with_name(name)), str(self.folder), node]
        env = {**os.environ, **env, "OMP_NUM_THREADS": "1", "TMPDIR": str(self.folder)}
        with (self.folder / f"{node}.log").open("a") as log:
            self.nodes[node] = subprocess.Popen([*command, *flags, *script], env=env, stdout=log, stderr=log)

    def family(self, node: str) -> list[psutil.Process]:
        root = psutil.Process(self.nodes[node].pid)
        return [root, *root.children(recursive=True)]

    def signal(self, node: str, number: int) -> float:
        family = self.family(node)
        now = time.time()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        if number == signal.SIGKILL:
            self.nodes.pop(node).wait()
        return now

    def steps(self, node: str = "a") -> list[Step]:
        rows = (line.split() for line in (self.folder / "steps").read_text().split("\n")[:-1])
        return [Step(float(at), name, *map(int, numbers)) for at, name, *numbers in rows if name == node]

    def next_round(self, size: int, after: float = 0) -> Step:
        """Wait until a new round has settled at `size`, and return its first step."""
        old = {step.generation for step in self.steps() if step.time <= after}

        def settled() -> bool:
            steps = self.steps()
            latest = [step for step in steps if step.generation == steps[-1].generation]
            return sum(step.generation not in old and step.size == size for step in latest) >= SETTLE_STEPS

        self.wait(settled)
        return next(step for step in self.steps() if step.generation not in old and step.size == size)

    def wait(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.5)

    def is_listening(self) -> bool:
        return any(each.laddr.port == self.port for each in self.family("a")[0].net_connections())

    def memory(self) -> dict[str, float]:
        agent, *others = self.family("b")
        found = {"launcher": agent.memory_info().rss / MIB}
        for standby in (each.memory_full_info() for each in others if each.name() == "flexor-standby"):
            found |= {"standby": standby.rss / MIB, "standby, not shared": standby.uss / MIB}
        return found


def measure(job: Job, results: dict[str, list[float]]) -> None:
    def note(name: str, value: float) -> None:
        results.setdefault(name, []).append(value)

    job.start("a")
    job.wait(job.is_listening)  # Node a hosts the rendezvous, whose loss torchrun does not survive.
    job.start("b")
    job.start("c")
    job.next_round(3)

    os.kill(job.steps("c")[-1].pid, signal.SIGKILL)
    began = time.time()
    first = job.next_round(3, began)
    if job.launcher == "in-place":  # The survivors have gone on before the worker is back.
        first = next(step for step in job.steps() if step.time > began and step.size == 2)
    note("worker killed", first.time - began)

    began = job.signal("c", signal.SIGKILL)
    note("node killed", job.next_round(2, began).time - began)

    job.start("c")
    first = job.next_round(3, time.time())
    note("pause for a join", first.time - max(step.time for step in job.steps() if step.time < first.time))
    for name, size in job.memory().items():
        note(name, size)

    began = job.signal("c", signal.SIGSTOP)
    note("node silent", job.next_round(2, began).time - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=LAUNCHERS, help="leave the other launchers out")
    args = parser.parse_args()

    results: dict[str, dict[str, list[float]]] = {name: {} for name in LAUNCHERS if args.only in (None, name)}
    for repeat in range(args.repeats):
        for launcher, found in results.items():
            print(f"run {repeat + 1} of {args.repeats}: {launcher}", file=sys.stderr)
            with tempfile.TemporaryDirectory() as folder:
                job = Job(launcher, Path(folder))
                try:
                    measure(job, found)
                except TimeoutError:
                    print(f"{launcher} did not recover within {TIMEOUT_S} s", file=sys.stderr)
                finally:
                    for node in list(job.nodes):
                        job.signal(node, signal.SIGKILL)

    def cell(values: list[float] | None, digits: int) -> str:
        if not values:
            return ""
        median, minimum, maximum = (f"{of(values):.{digits}f}" for of in (statistics.median, min, max))
        return f"{median} ({minimum}-{maximum}, n={len(values)})"

    print(f"| median (range) | {' | '.join(results)} | torchrun to flexor |\n|---{'|--:' * (len(results) + 1)}|")
    for name in (*EVENTS, "launcher", "standby", "standby, not shared"):
        columns = [found.get(name) for found in results.values()]
        medians = [statistics.median(values) for values in columns if values]
        ratio = f"{medians[-1] / medians[0]:.1f}x" if len(medians) == len(LAUNCHERS) else ""
        unit, digits = ("s", 2) if name in EVENTS else ("MiB", 0)
        print(f"| {name}, {unit} | {' | '.join(cell(values, digits) for values in columns)} | {ratio} |")


if __name__ == "__main__":
    main()
