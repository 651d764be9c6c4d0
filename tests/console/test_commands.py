"""The verbs, as far as they go with no cluster. `tests/cluster/test_console.py` has the rest."""

import json
import os
import subprocess

import pytest
import yaml
from harness import FLEXOR, SCRIPTS, condition, flexor, manifest, pool_of, wait_for
from harness.processes import free_port
from harness.servers import with_servers


def test_submit_writes_a_manifest_whose_words_reach_the_script_unchanged(local):
    words = ["$(POD_NAME)", "$$", "a b", "--image"]
    source = "import os, sys; print('got', [os.environ['A'], *sys.argv[1:]])"
    result = flexor("submit", "--image=app", "--env=A=$(POD_NAME)=1", "--dry-run", "--", "python", "-c", source, *words)
    job = local(yaml.safe_load(result.stdout))
    assert job.code() == 0 and f"got {['$(POD_NAME)=1', *words]}" in job.log


def test_submit_names_the_job_and_gives_the_brain_its_range():
    flags = ["--replicas=2:8", "--gpus=4", "--memory=8Gi", "--volume=data:/data", "--checkpoint=/data/c", "-n", "team"]
    result = flexor("submit", "--image=app", *flags, "--dry-run", "-o", "json", "--", "torchrun", "src/Train_GPT.py")
    job = json.loads(result.stdout)
    assert job["metadata"] == {"name": "train-gpt", "namespace": "team"}
    assert [pool_of(job)[it] for it in ("replicas", "minReplicas", "maxReplicas")] == [2, 2, 8]
    assert pool_of(job)["template"]["spec"]["containers"][0]["resources"]["limits"] == {
        "nvidia.com/gpu": 4,
        "memory": "8Gi",
    }
    assert flexor("validate", "-", input=result.stdout).returncode == 0


@pytest.mark.parametrize(
    ("flag", "advice"),
    [("--replicas=8:2", "as in 2:8"), ("--env=A", "NAME=VALUE"), ("--memory=8GB", "8Gi"), ("--name=Job", "lower-case")],
)
def test_a_wrong_flag_is_refused_with_the_cure(flag, advice):
    result = flexor("submit", "--image=app", flag, "--dry-run", "--", "python", "train.py")
    assert result.returncode != 0 and advice in result.stderr and not result.stdout


def test_with_no_cluster_each_verb_says_what_to_check(tmp_path):
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "gone",
        "clusters": [{"name": "gone", "cluster": {"server": f"http://127.0.0.1:{free_port()}"}}],
        "contexts": [{"name": "gone", "context": {"cluster": "gone"}}],
    }
    (file := tmp_path / "config").write_text(json.dumps(config))
    for arguments, words in [
        (["list", "--kubeconfig", tmp_path / "none"], "the same kubeconfig as kubectl"),
        (["list", "--kubeconfig", file, "--context=other"], "other"),
        (["status", "job", "--kubeconfig", file], "whether kubectl reaches"),
        (["logs", "job?watch=1", "--kubeconfig", file], "names no job"),
    ]:
        result = flexor(*arguments, env={"NO_PROXY": "127.0.0.1"})
        assert result.returncode == 1 and words in result.stderr, result.stderr


@pytest.mark.parametrize("command", ["crd", "completions bash", "simulate --json --svg=out.svg"])
def test_a_closed_pipe_is_no_error(command, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        result = subprocess.run([FLEXOR, *command.split()], stdout=pipe, stderr=subprocess.PIPE, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, b"") and (tmp_path / "out.svg").exists() == ("svg" in command)


def test_local_reports_fields_that_need_a_cluster_also_after_an_edit(local):
    job = with_servers(manifest(["python", SCRIPTS / "sleeper.py"], spec={"priority": 1}, pool={"maxReplicas": 4}))
    job = local(job)
    words = "the brain does not size the job: flexor local has none"
    assert words in condition(job.status, "SettingsIgnored")["message"] and words in job.log
    assert len(job.pods) == 3, "a server, a worker and the chief"

    job.manifest["spec"]["queue"] = {"scheduler": "Kueue", "name": "team"}
    del pool_of(job.manifest)["maxReplicas"]
    job.save()
    wait_for(lambda: not condition(job.status, "SettingsIgnored"), "the condition to go")
    assert [job.log.count(f"{field} has no effect") for field in ("priority", "queue")] == [1, 1]


def test_bash_completes_the_verbs():
    script = flexor("completions", "bash").stdout
    trial = 'COMP_WORDS=(flexor sta); COMP_CWORD=1; _flexor flexor sta flexor; echo "${COMPREPLY[@]}"'
    completed = subprocess.run(["bash"], input=f"{script}\n{trial}", capture_output=True, text=True).stdout.split()
    assert {"status", "stacks"} <= set(completed)


@pytest.mark.parametrize(("level", "is_warned_of"), [("verbose", True), ("DEBUG", False), ("", False)])
def test_an_unknown_log_level_is_named_and_stops_nothing(level, is_warned_of):
    result = flexor("validate", "-", input=json.dumps(manifest(["python", "train.py"])), env={"FLEXOR_LOG": level})
    assert result.returncode == 0 and (f"FLEXOR_LOG={level} is no level" in result.stderr) == is_warned_of
