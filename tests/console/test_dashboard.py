"""The dashboard, in a real browser."""

import json
import re
import urllib.error
import urllib.request

import pytest
from harness import SCRIPTS, manifest, wait_for
from harness.browser import render, text_of
from harness.processes import Process

HOSTILE = "<img src=x onerror=\"document.title='run'\"></pre><script>document.title='run'</script>"


@pytest.fixture
def serve(trail, started):
    def serve(*arguments):
        started.append(process := Process(trail, "dashboard", arguments))
        return wait_for(lambda: re.search(r"http://\S+", process.log), "its address")[0]

    return serve


def test_a_local_job_shows_its_timeline_its_incident_and_what_that_cost(serve, trail):
    job = manifest(["python", SCRIPTS / "trainer.py"], replicas=2, spec={"totalSteps": 100_000})
    (trail.folder / "job.json").write_text(json.dumps(job))
    address = serve("local", "job.json", "--dashboard", "--status-file=status.json")
    first = trail.round(2)
    trail.steps_pass(first, 20)
    trail.plant("crash", first[1]["pod"])
    trail.steps_pass(trail.round(2, after=first), 20)
    wait_for(lambda: "stepSeconds" in (trail.folder / "status.json").read_text(), "a reading of the speed")

    assert re.search(
        r"job local Running 2 [\d,]+ of 100,000 [\d.]+/s [\d.]+ (min|h) [\d.]+% 1", text_of(render(address))
    )
    page = render(f"{address}#local/job")
    assert page.count('<path class="area"') == 2 and page.count('<line class="incident"') == 1 and "NaN" not in page
    for words in ("Where the lost time went Cause Time", "WorkerFailed", first[1]["pod"], "since the spec says so"):
        assert words in text_of(page)


def test_what_a_job_says_stays_text_and_only_the_key_opens_it(serve, trail):
    time = "2026-01-01T00:00:00Z"
    failed = {"type": "Failed", "status": "True", "reason": "A", "message": HOSTILE, "lastTransitionTime": time}
    incident = {"time": time, "round": 1, "reason": HOSTILE, "message": HOSTILE, "charged": True, "lostSteps": 0}
    status = {"phase": "Failed", "conditions": [failed], "incidents": [incident]}
    status["timeline"] = [{"time": time, "step": 0, "workers": 1}]
    (trail.folder / "status.json").write_text(json.dumps(manifest(["a"]) | {"status": status}))
    address = serve("dashboard", "--status-file=status.json")

    page = render(f"{address}#local/job")
    assert text_of(page).count(HOSTILE) == 4 and "<img" not in page and "<title>run" not in page
    assert not re.search(r'(src|href)="(https?:)?//', page), "it has no outside assets"

    root = address.partition("?")[0]
    assert "open the whole address" in text_of(render(root))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{root}jobs")
