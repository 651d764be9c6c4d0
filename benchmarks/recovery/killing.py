"""Runs a script under a launcher, kills its worker, and times the next step. The script takes `--curve=FILE`."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # Or torchrun's next worker would find the last one's keys.
}


class Point(NamedTuple):
    """A line of the script's --curve."""

    step: int
    loss: float
    workers: int
    time: float
    pid: int


class Kill(NamedTuple):
    time: float
    seconds: float
    steps_redone: int


class Run:
    """The script under one launcher. Leaving its `with` ends whatever is left of it."""

    def __init__(self, name: str, command: Sequence[str], folder: Path, deadline: float) -> None:
        self.name = name
        self._deadline = deadline
        self._curve = folder / f"{name}.jsonl"
        self.log = folder / f"{name}.log"
        self._curve.touch()
        self.kills: list[Kill] = []
        print(f"training: {name}", file=sys.stderr, flush=True)
        with self.log.open("w") as log:
            self._process = subprocess.Popen([*command, f"--curve={self._curve}"], stdout=log, stderr=log)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            root = psutil.Process(self._process.pid)
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()

    @property
    def points(self) -> list[Point]:
        """Steps that were redone are there each time."""
        return [Point(**json.loads(line)) for line in self._curve.read_text().split("\n")[:-1]]

    def kill_after(self, step: int) -> None:
        self._wait(lambda: any(each.step >= step for each in self.points[-1:]), f"step {step}")
        victim = self.points[-1].pid
        began = time.time()
        try:
            os.kill(victim, signal.SIGKILL)
        except ProcessLookupError:
            raise self._failure(f"the worker had gone before the kill after step {step}") from None
        self._wait(lambda: self.points[-1].pid != victim, f"a new worker's step after the kill at step {step}")
        last, first = next(pair for pair in pairwise(self.points) if pair[0].pid == victim != pair[1].pid)
        if psutil.pid_exists(victim):
            raise self._failure(f"the worker outlived the kill after step {step}")
        self.kills.append(Kill(began, first.time - began, last.step + 1 - first.step))

    def finish(self, steps: int) -> None:
        self._wait(lambda: self._process.poll() is not None, "the end")
        if self._process.returncode:
            raise self._failure(f"it exited with {self._process.returncode}")
        if {each.step for each in self.points} != set(range(1, steps + 1)):
            raise self._failure(f"it did not take all of its {steps} steps")
        if (workers := len({each.pid for each in self.points})) != len(self.kills) + 1:
            raise self._failure(f"{workers} workers trained, with {len(self.kills)} kills")

    def _wait(self, condition: Callable[[], bool], what: str) -> None:
        while True:
            has_ended = self._process.poll() is not None
            if condition():
                return
            if has_ended:
                raise self._failure(f"it exited with {self._process.returncode} before {what}")
            if time.monotonic() > self._deadline:
                raise self._failure(f"--limit-seconds ran out before {what}")
            time.sleep(0.02)

    def _failure(self, what: str) -> SystemExit:
        tail = self.log.read_text(errors="replace")[-4000:]
        return SystemExit(f"{tail}\n{self.name}: {what}. The end of its log is above. Its kills: {self.kills}")


def find_executable(parser: argparse.ArgumentParser, named: str | None) -> str:
    beside_python = Path(sys.executable).with_name("flexor")
    found = shutil.which(named) if named else shutil.which("flexor") or shutil.which(beside_python)
    if not found:
        parser.error(f"found no executable {named or 'flexor'}: name one with --flexor")
    return os.path.abspath(found)


def spread(values: Sequence[float], digits: int) -> str:
    """The median and the range."""
    return "{1:.{0}f} ({2:.{0}f}-{3:.{0}f})".format(digits, statistics.median(values), min(values), max(values))
