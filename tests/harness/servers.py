"""Parameter-server jobs, and the tests' side of `scripts/task.py`."""

import copy
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from . import ROOT, pool_of, wait_for

#: An environment with TensorFlow, and neither PyTorch nor Flexor. `make tensorflow` makes it.
TENSORFLOW = Path(sys.prefix) / "tensorflow" / "bin" / "python"


def with_servers(manifest, servers=1, **pools):
    """Give a job servers like its workers, and other pools."""
    ps = {"replicas": servers, "template": copy.deepcopy(pool_of(manifest)["template"])}
    manifest["spec"]["replicaSpecs"] |= {"ps": ps, **pools}
    return manifest


class Tasks:
    def __init__(self, trail):
        self.trail = trail
        self._counted = 0

    def latest(self, role, index=0):
        return wait_for(lambda: self.trail.events("start", role=role, index=index), f"{role} {index}")[-1]

    def started(self, workers, **expected):
        """Wait for so many starts of each role since the last call, and for all `workers` to train. Assert no more."""
        starts = lambda: Counter(each["role"] for each in self.trail.events("start")[self._counted :])  # noqa: E731
        wait_for(lambda: starts() >= Counter(expected), f"the start of {expected}")
        self.trail.wait("directing", pid=self.latest("chief")["pid"], pod=self.latest("chief")["pod"], workers=workers)
        self.train(workers)
        assert starts() == expected
        self._counted += sum(expected.values())

    def train(self, workers):
        known = len(self.trail.events("shard"))
        trained = lambda: Counter(each["pod"] for each in self.trail.events("shard")[known:])  # noqa: E731
        wait_for(lambda: sum(count >= 5 for count in trained().values()) >= workers, f"{workers} workers to train")

    def finish(self):
        """Return the records that the final model was never trained on."""
        self.trail.finish()
        done = self.trail.wait("done")
        assert done["size"] > 100
        return done["missing"]


def deepfm(folder, *arguments, example=ROOT / "examples" / "deepfm", records=60_000):
    """Write its data into `folder`, and return the arguments of Python that train on it."""
    for seed, (name, count) in enumerate({"train": records, "test": 20_000}.items()):
        generate = [example / "generate.py", folder / f"{name}.tsv", f"--records={count}", f"--seed={seed}"]
        subprocess.run([sys.executable, *generate], check=True)
    return [example / "train.py", "--train=train.tsv", "--test=test.tsv", "--audit", *arguments]


def result_in(log):
    return json.loads(re.findall(r'\{"auc".*\}', log)[-1])
