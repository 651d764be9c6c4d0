"""The chart's alerts in a real Prometheus. The tests of `operator/src/metrics.rs` hold the operator to these series."""

import contextlib
import time

from harness import ROOT, wait_for
from harness.clusters import execute, unavailable
from harness.monitoring import Prometheus

TOOL = ROOT / "scripts" / "tool.sh"
HOUR = 3600


class Operator:
    """A fake operator. Each job is given as its `persistEvery`, and how long its snapshot has waited, or None."""

    def __init__(self, **jobs):
        self._jobs = jobs

    def helm(self, *arguments):
        return execute(TOOL, "helm", *arguments)

    def leader(self):
        return "leader"

    def fetch(self, pod, path):
        lines = []
        for name, (interval, waited) in self._jobs.items():
            labels = f'{{job_name="{name}",job_namespace="team"}}'
            lines.append(f"flexor_job_persist_interval_seconds{labels} {interval}\n")
            if waited is not None:
                lines.append(f"flexor_job_unstored_since_timestamp_seconds{labels} {time.time() - waited}\n")
        return "".join(lines)


def test_only_a_job_whose_snapshot_has_waited_three_of_its_intervals_is_not_persisted(tmp_path):
    for tool in (["helm", "version"], ["prometheus", "--version"]):
        if execute(TOOL, *tool, check=False).returncode:
            unavailable(f"put `{tool[0]}` on PATH, or install micromamba")
    operator = Operator(late=(HOUR, 3.1 * HOUR), due=(HOUR, 2.9 * HOUR), rare=(2 * HOUR, 4 * HOUR), stored=(HOUR, None))

    with contextlib.closing(Prometheus(operator, tmp_path, at_once=True)) as prometheus:

        def alerts():
            found = prometheus.get("alerts")["alerts"]
            return [each for each in found if each["labels"]["alertname"] == "FlexorJobIsNotPersisted"]

        [alert] = wait_for(alerts, "the alert")

    assert (alert["state"], alert["labels"]["severity"]) == ("firing", "critical")
    assert alert["annotations"]["summary"].startswith("team/late has stored nothing for 3h ")
    assert alert["annotations"]["description"] == "See `flexor status -n team late`."
