"""Trains a GPT on three nodes on loopback with a fault every 30 s, under Flexor, torchrun, DLRover and torchft.

Goodput is the time spent on steps that were kept, over all the time, as node a sees it. Saves are no part of a step,
and nor is whatever a step takes beyond twice the median, which is a wait for a lost peer.
"""

import argparse
import itertools
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from run import BIN, LAUNCHERS, Job

ROOT = Path(__file__).parents[2]
FAULT_EVERY_S = 30
#: A node that is killed is started again after this long, and a silent one after the second.
DOWN_S = (1, 15)
#: The steps between saves. Flexor chooses its own, and torchft copies the state from a peer.
SAVE_EVERY = {"flexor": 0, "torchrun": 8, "dlrover": 4, "torchft": 0}
SCENARIOS = {"a killed worker, a killed node": ("worker", "node"), "a silent node": ("silence",)}
#: DLRover's agent kills processes that look like its workers, and names its memory alike on every node.
APART = 'mkdir -p /tmp/ckpt_sock; mount -t tmpfs none /tmp/ckpt_sock; mount -t tmpfs none /dev/shm; "$@"; true'


class Step(NamedTuple):
    index: int
    micro_batches: int
    began: float
    ended: float


class Training(Job):
    def __init__(self, system: str, folder: Path, save_every: int) -> None:
        super().__init__(system, folder)
        self._save_every = save_every
        self._address = f"127.0.0.1:{self.port}"
        paths = [ROOT / "examples" / "gpt", *([BIN.parent / system] if system in ("dlrover", "torchft") else [])]
        if system == "flexor":  # Installed, as in a pod. The standby leaves an editable package to each new worker.
            paths.append(shutil.copytree(ROOT / "python" / "flexor", folder / "site-packages" / "flexor").parent)
        self._env = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
        self._env["GLOO_SOCKET_IFNAME"] = "lo"

    def start_all(self) -> None:
        """No system's rendezvous is ever lost: it is on node a, or in a process of its own."""
        if self.launcher == "dlrover":
            flags = ["--platform=local", "--job_name=gpt", "--node_num=3", f"--port={self.port}"]
            self._spawn("host", [sys.executable, "-m", "dlrover.python.master.main", *flags], {})
        elif self.launcher == "torchft":
            flags = ["--min_replicas=2", "--join_timeout_ms=1000", "--quorum_tick_ms=10", "--heartbeat_timeout_ms=1000"]
            self._spawn("host", [BIN.parent / "torchft/bin/torchft_lighthouse", f"--bind={self._address}", *flags], {})
        self.start("a")
        self.wait(
            lambda: any(
                it.laddr.port == self.port for node in self.nodes for it in self.family(node)[0].net_connections()
            )
        )
        self.start("b")
        self.start("c")
        self.wait(lambda: all(len(self.logged(node)) >= 10 for node in "abc"))

    def start(self, node: str) -> None:
        script = [Path(__file__).with_name("goodput_train.py"), self.launcher, self.folder, node, self._save_every]
        elastic = ["--nnodes=2:3", "--max-restarts=100"]
        if self.launcher == "torchft":
            again = ["sh", "-c", 'while true; do "$@"; done', "sh", sys.executable]
            self._spawn(node, [*again, *script], {"TORCHFT_LIGHTHOUSE": f"http://{self._address}"})
        elif self.launcher == "dlrover":
            apart = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "sh", "-c", APART, "sh"]
            flags = [*elastic, "--monitor-interval=1", "--rdzv-conf=lastcall_timeout=1", "--local-addr=127.0.0.1"]
            rank = str("abc".index(node))
            env = {"DLROVER_MASTER_ADDR": self._address, "ELASTIC_JOB_NAME": "gpt", "POD_IP": "127.0.0.1"}
            env |= {"NODE_RANK": rank, "NODE_ID": rank, "NODE_NUM": "3"}
            self._spawn(node, [*apart, sys.executable, "-m", "dlrover.trainer.torch.main", *flags, *script], env)
        else:
            command, env = LAUNCHERS[self.launcher]
            self._spawn(
                node, [*command, *elastic, "--rdzv-backend=c10d", f"--rdzv-endpoint={self._address}", *script], env
            )

    def strike(self, fault: str) -> None:
        if fault == "worker":
            (self.folder / "kill.c").touch()
            return
        self.signal("c", signal.SIGSTOP if fault == "silence" else signal.SIGKILL)
        time.sleep(DOWN_S[fault == "silence"])
        if fault == "silence":
            self.signal("c", signal.SIGKILL)
        self.start("c")

    def logged(self, node: str) -> list[Step]:
        rows = (line.split() for line in (self.folder / "steps").read_text().split("\n")[:-1])
        return [Step(int(row[1]), int(row[2]), float(row[3]), float(row[4])) for row in rows if row[0] == node]

    def _spawn(self, name: str, command: list[object], env: dict[str, str]) -> None:
        with (self.folder / f"{name}.log").open("a") as log:
            variables = {**os.environ, **self._env, **env}
            self.nodes[name] = subprocess.Popen(list(map(str, command)), env=variables, stdout=log, stderr=log)


def measure(job: Training, faults: list[str]) -> str:
    """Each fault comes early in its 30 s, so that its whole cost is in them."""
    job.start_all()
    began = time.time()
    for number, fault in enumerate(faults):
        time.sleep(max(0, began + number * FAULT_EVERY_S + 2 - time.time()))
        job.strike(fault)
    time.sleep(max(0, began + len(faults) * FAULT_EVERY_S - time.time()))
    seconds = time.time() - began
    steps = job.logged("a")
    if (job.folder / "kill.c").exists():
        return "a worker was not there to be killed"

    kept: list[Step] = []
    for step in steps:
        kept = [*itertools.takewhile(lambda it: it.index < step.index, kept), step]  # noqa: B023
    kept = [step for step in kept if step.began >= began]
    usual = statistics.median(step.ended - step.began for step in steps)
    goodput = sum(min(step.ended - step.began, 2 * usual) for step in kept) / seconds
    return f"{goodput:.1%}, {sum(step.micro_batches for step in kept) / seconds:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=12, help="in each row")
    parser.add_argument("--only", choices=SAVE_EVERY, nargs="+", default=list(SAVE_EVERY))
    parser.add_argument("--save-every", type=int, help="steps between the saves of torchrun and DLRover")
    parser.add_argument("--rows", type=int, default=len(SCENARIOS), help="run only the first so many")
    parser.add_argument("--logs", type=Path, help="keep each run's files in this folder")
    args = parser.parse_args()

    print(f"| goodput, micro-batches a second | {' | '.join(args.only)} |\n|---{'|--:' * len(args.only)}|")
    for name, kinds in list(SCENARIOS.items())[: args.rows]:
        faults = list(itertools.islice(itertools.cycle(kinds), args.faults))
        cells = []
        for system in args.only:
            with tempfile.TemporaryDirectory() as temporary:
                folder = Path(tempfile.mkdtemp(prefix=f"{system}-", dir=args.logs or temporary))
                job = Training(system, folder, args.save_every or SAVE_EVERY[system])
                try:
                    cells.append(measure(job, faults))
                except TimeoutError:
                    cells.append("it did not start")
                finally:
                    for node in list(job.nodes):
                        job.signal(node, signal.SIGKILL)
            print(f"{system}, {name}: {cells[-1]}", file=sys.stderr)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
