"""The code that the manual prints, run through faults."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from harness import ROOT, flexor, manifest, reasons, wait_for

from .pages import lines_that_begin, listing

TUTORIAL = "docs/tutorial.md"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def disturbed(script, trail):
    """Write a script from the manual, with faults added and without the pause that it makes for a reader."""

    def write(name, source, **faults):
        shutil.copy(Path(__file__).with_name("faults.py"), trail.folder)
        source = re.sub(r" *time\.sleep\(.*\n", "", source)
        script(f"import faults\nfaults.inject(**{faults})\n{source}", name)

    return write


def test_the_readmes_example_survives_its_kill_exactly_as_printed(run, script):
    script(listing("README.md", "train.py"), "train.py")
    [command] = lines_that_begin("README.md", "$ flexor run ")
    node = run(*shlex.split(command)[3:])

    assert node.code() == 0
    assert "SIGKILL" in node.log and "resumes step 150 from memory" in node.log
    [printed] = lines_that_begin("README.md", "loss ")
    assert printed in node.log


def test_the_tutorials_ordinary_script_resumes_after_a_kill_and_reaches_the_printed_loss(run, disturbed):
    disturbed("train.py", listing(TUTORIAL, "train.py"), kill_at=212)
    [command] = lines_that_begin(TUTORIAL, "flexor run ")
    node = run(*shlex.split(command)[2:])

    assert node.code() == 0
    assert "SIGKILL" in node.log and "starts after step 200" in node.log
    assert_same_loss(node.log, lines_that_begin(TUTORIAL, "final loss")[0])


def test_the_tutorials_loop_reaches_the_printed_loss_through_a_kill_and_a_resize(local, disturbed, trail):
    disturbed("train_loop.py", listing(TUTORIAL, "train_loop.py"), kill_at=150, await_resize_at=10)
    job = local(yaml.safe_load(listing(TUTORIAL, "job.yaml").replace("train.py", "train_loop.py")))
    finish_after_a_shrink(job, trail)

    assert_same_loss(job.log, lines_that_begin(TUTORIAL, "final loss")[-1])
    exported = flexor("checkpoint", "export", "checkpoints/job", "model", cwd=trail.folder)
    assert lines_that_begin(TUTORIAL, "wrote ")[0] in exported.stdout + exported.stderr


def test_the_recipe_logs_each_step_once_and_keeps_the_best_weights_through_a_kill_and_a_resize(
    local, run, disturbed, script, trail
):
    source = listing("docs/evaluation.md", "evaluate.py")
    script(source.replace('Path("output")', 'Path("undisturbed")'), "undisturbed.py")
    reference = run("undisturbed.py")
    # The kill then goes back over an evaluation, from step 50 to step 30.
    source = source.replace("state=state,", "state=state, snapshot_every=30,")
    disturbed("evaluate.py", source, kill_at=50, await_resize_at=130)
    job = local(manifest(["python", "evaluate.py"], replicas=2, pool={"minReplicas": 1}))
    finish_after_a_shrink(job, trail)
    assert reference.code() == 0

    assert job.status["resumes"][1]["step"] == 30
    records = read_log(trail.folder / "output")
    assert [record["step"] for record in records] == list(range(1, 201))
    assert records == [pytest.approx(record, abs=1e-4) for record in read_log(trail.folder / "undisturbed")]
    best = torch.load(trail.folder / "output" / "best.pt")
    torch.testing.assert_close(best, torch.load(trail.folder / "undisturbed" / "best.pt"), rtol=0, atol=1e-3)


@pytest.mark.parametrize("file", sorted((ROOT / "examples" / "tutorial").glob("[!_]*")), ids=lambda file: file.name)
def test_the_tutorial_prints_its_files_as_they_are(file):
    assert listing(TUTORIAL, file.name) == file.read_text()


def test_the_tutorials_manifest_for_a_cluster_is_valid():
    result = flexor("validate", ROOT / "examples" / "tutorial" / "cluster.yaml")
    assert result.returncode == 0, result.stderr


def finish_after_a_shrink(job, trail):
    wait_for((trail.folder / "awaits-resize").exists, "the round after the kill")
    job.scale(1)
    assert job.code() == 0
    assert reasons(job.status) == ["WorkerFailed"]
    assert job.status["worldSize"] == 1
    assert [resume["source"] for resume in job.status["resumes"]] == ["Nothing", "Memory", "Memory"]


def assert_same_loss(log, printed):
    """Processors round differently, so the page's last digits need not be this machine's."""
    [loss] = re.findall(r"final loss ([\d.]+)", log)
    assert float(loss) == pytest.approx(float(printed.split()[-1]), rel=0.01)


def read_log(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
