"""Runs the cases of all test modules in one launch for each size, since a launch costs more than any case."""

import fcntl
import json
import subprocess
from pathlib import Path

import torch
from harness import FLEXOR

#: In this order, so that a smaller launch can resume what a larger one has saved.
SIZES = (3, 2, 1)


class Launches:
    """A module takes part by having `launched(folder)`, which returns its cases by size and name.

    Processes of pytest that are given the same folder share each launch: the first that needs it runs it.
    """

    def __init__(self, folder, modules):
        self._folder = folder
        self._cases = {module.__name__: module.launched(folder) for module in modules}
        self._ranks = {}
        self.output = ""

    def results(self, module):
        """By size, case and rank."""
        cases = self._cases[module]
        for size in SIZES:
            if size in cases and size not in self._ranks:
                self._ranks[size] = None
                self._ranks[size] = self._ranks_of(size)
            assert size not in cases or self._ranks[size], f"the launch of {size} ranks has failed"
        return {
            size: {name: [rank[f"{module} {name}"] for rank in self._ranks[size]] for name in named}
            for size, named in cases.items()
        }

    def _ranks_of(self, size):
        folder = self._folder / f"{size} ranks"
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                folder.mkdir()
                self._launch(size, folder)
        assert (folder / "output").exists(), f"the launch of {size} ranks has failed in another process"
        self.output += (folder / "output").read_text()
        return [torch.load(folder / f"{rank}.pt") for rank in range(size)]

    def _launch(self, size, folder):
        cases = {
            f"{module} {name}": case
            for module, by_size in self._cases.items()
            for name, case in by_size.get(size, {}).items()
        }
        (folder / "cases.json").write_text(json.dumps(cases, default=str))
        script = Path(__file__).with_name("paced.py")
        command = [FLEXOR, "run", f"--nproc-per-node={size}", script, folder / "cases.json", folder]
        run = subprocess.run(command, capture_output=True, text=True, timeout=400)
        assert run.returncode == 0, run.stdout + run.stderr
        (folder / "output").write_text(run.stdout + run.stderr)


def distance(one, other):
    return (one["weights"] - other["weights"]).abs().max().item()


def global_batches(ranks):
    return [
        [sample for share in step for sample in share] for step in zip(*(it["samples"] for it in ranks), strict=True)
    ]
