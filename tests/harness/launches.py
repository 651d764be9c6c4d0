"""Runs the cases of several test modules in one launch for each size, since a launch costs more than any case."""

import fcntl
import json

import torch

from . import flexor


class Launches:
    """A module takes part by having `launched(folder)`, which returns its cases by size and name.

    `script CASES.json FOLDER` runs the cases, and leaves each rank's results in the folder. Larger launches come first,
    so that a smaller one can resume what they have saved. Processes of pytest share each launch: the first that needs
    it runs it.
    """

    def __init__(self, script, request, tmp_path_factory):
        own = tmp_path_factory.getbasetemp()
        self.folder = (own.parent if hasattr(request.config, "workerinput") else own) / f"{script.parent.name}-launches"
        self.folder.mkdir(exist_ok=True)
        items = (item for item in request.session.items if item.path.parent == script.parent)
        modules = dict.fromkeys(item.module for item in items if "launches" in item.fixturenames)
        self._script = script
        self._cases = {module.__name__: module.launched(self.folder) for module in modules}
        self._ranks = {}
        self.output = ""

    def results(self, module):
        """By size, case and rank."""
        cases = self._cases[module]
        sizes = {size for by_size in self._cases.values() for size in by_size if size >= min(cases)}
        for size in sorted(sizes - self._ranks.keys(), reverse=True):
            self._ranks[size] = self._ranks_of(size)
        return {
            size: {name: [rank[f"{module} {name}"] for rank in self._ranks[size]] for name in named}
            for size, named in cases.items()
        }

    def _ranks_of(self, size):
        folder = self.folder / f"{size} ranks"
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                folder.mkdir()
                self._launch(size, folder)
        assert (folder / "output").exists(), f"the launch of {size} ranks has failed in an earlier test"
        self.output += (folder / "output").read_text()
        return [torch.load(folder / f"{rank}.pt") for rank in range(size)]

    def _launch(self, size, folder):
        cases = {
            f"{module} {name}": case
            for module, by_size in self._cases.items()
            for name, case in by_size.get(size, {}).items()
        }
        (folder / "cases.json").write_text(json.dumps(cases, default=str))
        run = flexor("run", f"--nproc-per-node={size}", self._script, folder / "cases.json", folder, timeout=500)
        assert run.returncode == 0, run.stdout + run.stderr
        (folder / "output").write_text(run.stdout + run.stderr)
