"""Trains the GPT on three local pods, and meanwhile kills a worker, removes a pod and adds one."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import yaml

HERE = Path(__file__).parent
STEPS = 600


class Demo:
    def __init__(self, folder: Path) -> None:
        self.manifest_file = folder / "job.yaml"
        self.status_file = folder / "status.json"
        self.manifest = yaml.safe_load((HERE / "job.yaml").read_text())
        self.manifest["spec"]["checkpoint"]["path"] = str(folder / "checkpoints")
        self.pool = self.manifest["spec"]["replicaSpecs"]["worker"]
        command = ["python", str(HERE / "train_loop.py"), f"--steps={STEPS}", "--log-every=50"]
        self.pool["template"]["spec"]["containers"][0]["command"] = command
        self.scale(3)

    def scale(self, replicas: int) -> None:
        self.pool["replicas"] = replicas
        staged = self.manifest_file.with_suffix(".new")
        staged.write_text(yaml.safe_dump(self.manifest))
        staged.replace(self.manifest_file)

    def kill_a_worker(self) -> None:
        pod = psutil.Process(max(json.loads(self.status_file.read_text())["pods"].values()))
        worker = next(child for child in pod.children(recursive=True) if child.name().startswith("python"))
        os.kill(worker.pid, signal.SIGKILL)

    def run(self) -> Iterator[str]:
        """Yield the lines of the job's output."""
        flexor = Path(sys.executable).with_name("flexor")
        command = [flexor, "local", self.manifest_file, "--status-file", self.status_file]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
            assert job.stdout
            try:
                yield from job.stdout
            except BaseException:
                job.terminate()
                raise
        if job.returncode:
            raise SystemExit("The job has failed.")


def main(folder: Path) -> None:
    demo = Demo(folder)
    script: list[tuple[int, str, Callable[[], None]]] = [
        (50, "kill a worker", demo.kill_a_worker),
        (100, "remove a pod", lambda: demo.scale(2)),
        (150, "add a pod", lambda: demo.scale(3)),
    ]
    losses = []
    costs = []
    pending = ""
    redone = ""
    for line in demo.run():
        if not line.startswith("[rank"):  # The survivors' tracebacks, which only say that a peer has gone.
            print(line, end="")
        if found := re.search(r"unsaved steps: (\d+)", line):
            redone = found[1]
        elif found := re.search(r"training resumed after (.*)", line):
            costs.append((pending, found[1], redone))
            pending = ""
        elif found := re.match(r"step (\d+) +loss (\S+)", line):
            losses.append(found[2])
            if script and not pending and int(found[1]) >= script[0][0]:
                _, pending, act = script.pop(0)
                print(f"\n>>> {pending}\n")
                act()

    print(f"\n{'event':<16}{'no step for':>12}{'steps redone':>14}")
    for event, downtime, steps in costs:
        print(f"{event:<16}{downtime:>12}{steps:>14}")
    goodput = json.loads(demo.status_file.read_text())["status"]["goodput"]
    print(f"\nThe loss fell from {losses[0]} to {losses[-1]} in {STEPS} steps, with a goodput of {goodput:.0%}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
