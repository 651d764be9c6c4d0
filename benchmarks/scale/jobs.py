"""Times how the operator converges on many jobs against a real API server, and measures its memory and its writes.

The cluster is that of `scripts/cluster.sh`. The jobs name a scheduler that does not exist, so their pods stay pending:
this measures the operator and the API server, with no kubelet's work and no agent's connection in it.
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path[0] = str(Path(__file__).parents[2] / "tests")

from harness import clusters, manifest  # noqa: E402
from harness.kubernetes import Namespace, Operator  # noqa: E402

PODS = 10
QUIET_S = 20
WRITES = re.compile(
    r'^apiserver_request_total\{.*resource="(?:elasticjobs|pods|secrets|events)".*verb="(?:POST|PUT|PATCH|DELETE)"'
    r".*} (\S+)",
    re.MULTILINE,
)


def processor_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def measure(operator: Operator, jobs: int) -> None:
    def writes() -> float:
        return sum(map(float, WRITES.findall(operator.kubectl("get", "--raw", "/metrics").stdout)))

    uid = operator.leader()["metadata"]["uid"]
    candidates = [it for it in psutil.process_iter(["name"]) if it.info["name"] == "flexor"]
    [process] = [it for it in candidates if uid in Path(f"/proc/{it.pid}/cgroup").read_text()]
    team = Namespace(operator.cluster, "crowd")
    team.kubectl("create", "namespace", team.name)
    team.kubectl("wait", "--for=create", "serviceaccount/default")

    began = time.monotonic()
    spent = processor_seconds(process)
    pod = {"schedulerName": "nobody"}
    team.apply(*(manifest(["python", "train.py"], name=f"job-{n}", replicas=PODS, pod=pod) for n in range(jobs)))
    sizes = ["get", "elasticjobs", "-o", "jsonpath={.items[*].status.replicas}"]
    while team.kubectl(*sizes).stdout.split() != [str(PODS)] * jobs:
        time.sleep(jobs / 200)
    took = time.monotonic() - began
    spent = processor_seconds(process) - spent

    time.sleep(5)
    before = writes()
    idle = processor_seconds(process)
    assert before > jobs * PODS, "the API server's writes are not being counted"
    time.sleep(QUIET_S)
    idle = (processor_seconds(process) - idle) / QUIET_S
    written = writes() - before
    peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    print(
        f"{jobs} jobs of {PODS} pods: converged in {took:.0f} s, with {spent:.1f} s of the operator's processor time "
        f"and at most {int(peak) >> 10} MiB. Then {written:.0f} writes in {QUIET_S} s, at {idle:.1%} of a core",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=int, nargs="*", default=[100, 1000])
    for jobs in parser.parse_args().jobs:
        with tempfile.TemporaryDirectory() as folder:
            cluster = clusters.Namespaces(Path(folder))
            try:
                cluster.up()
                (operator := Operator(cluster)).install("--set=replicas=1")
                measure(operator, jobs)
            finally:
                cluster.down()


if __name__ == "__main__":
    main()
