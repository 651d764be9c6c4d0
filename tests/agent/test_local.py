"""`flexor local`: the operator's decisions and PID 1, with processes for pods."""

import json
import os
import shutil
import signal
import site
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
from harness import FLEXOR, SCRIPTS, condition, manifest, reasons, wait_for
from harness.processes import is_alive

TRAINER = SCRIPTS / "trainer.py"
SLEEPER = SCRIPTS / "sleeper.py"
BIN = Path(sys.executable).parent


def test_scaling_down_and_up_keeps_the_surviving_pods_and_costs_no_restart(local, trail):
    job = local(manifest(["python", TRAINER], replicas=3, spec={"maxRestarts": 0}))
    first = trail.round(3)
    survivors = {worker["pod"]: job.pods[worker["pod"]] for worker in first[:2]}

    job.scale(2)
    second = trail.round(2, after=first)
    wait_for(lambda: job.pods == survivors, "the third pod to go")
    job.scale(3)
    trail.round(3, after=second)
    assert survivors.items() < job.pods.items()
    trail.finish()

    assert job.code() == 0
    assert (job.status["phase"], job.status["incidents"]) == ("Succeeded", [])
    assert job.status["step"] == trail.events("done")[0]["step"] and 0 < job.status["goodput"] < 1
    trail.assert_trained_as_if_undisturbed()
    trail.assert_no_save_was_cut()


def test_growing_a_job_that_saves_every_twenty_seconds_loses_a_step_at_most_and_cuts_no_save(local, trail):
    job = local(manifest(["python", TRAINER, "--save-seconds=20", "--write-seconds=2"], replicas=2))
    first = trail.round(2)
    trail.steps_pass(first, 20)

    job.scale(3)
    wait_for(lambda: condition(job.status, "Resizing"), "the resize to wait for a save")
    second = trail.round(3, after=first)
    trail.finish()

    assert job.code() == 0
    reached = max(each["step"] for each in trail.events("step", round=first[0]["round"]))
    assert reached > 100 and reached - (second[0]["step"] - 1) <= 1
    trail.assert_no_save_was_cut()
    trail.assert_trained_as_if_undisturbed()


def test_a_resize_goes_ahead_at_its_deadline_and_says_what_it_lost(local, trail):
    job = local(manifest(["python", TRAINER, "--save-seconds=3600"], replicas=2, spec={"resizeDeadline": "2s"}))
    first = trail.round(2)
    trail.steps_pass(first, 5)
    asked = time.time()
    job.scale(1)
    (second,) = trail.round(1, after=first)
    assert second["step"] == 1 and trail.wait("start", round=second["round"])["time"] >= asked + 2
    taken = len(trail.events("step", round=first[0]["round"], rank=0))
    assert any(f"unsaved steps: {count})" in job.log for count in (taken, taken + 1))


def test_a_pod_that_is_told_to_stop_waits_for_the_save_of_another(local, trail):
    job = local(manifest(["python", TRAINER, "--write-seconds=1"], replicas=2, pool={"minReplicas": 1}), gated=True)
    first = trail.round(2)
    with job.newcomers_held():
        os.kill(job.pods[first[1]["pod"]], signal.SIGTERM)
        second = trail.round(1, after=first)
    trail.round(2, after=second)
    trail.finish()

    assert job.code() == 0 and reasons(job.status) == ["PodLeft"]
    trail.assert_no_save_was_cut()
    trail.assert_trained_as_if_undisturbed()


def test_a_killed_pod_takes_its_processes_along_and_is_one_free_incident(local, trail):
    job = local(manifest(["python", TRAINER], replicas=2, spec={"maxRestarts": 0}))
    first = trail.round(2)
    os.kill(job.pods[first[0]["pod"]], signal.SIGKILL)
    second = trail.round(2, after=first)
    trail.finish()

    assert job.code() == 0 and not is_alive(first[0]["pid"])
    assert second[0]["pod"] == first[1]["pod"], "the survivor takes rank 0"
    [incident] = job.status["incidents"]
    assert (incident["reason"], incident["pod"], incident["charged"]) == ("PodLost", first[0]["pod"], False)
    assert incident["downtimeSeconds"] > 0
    trail.assert_trained_as_if_undisturbed()


@pytest.mark.parametrize(
    "command",
    [
        ["bash", "-c", f"dlrover-run --network-check --nnodes=1:$NODE_NUM --nproc_per_node=2 {SLEEPER} | cat"],
        ["sh", "-c", f". {BIN}/activate && exec torchrun --standalone --nproc-per-node 2 {SLEEPER}"],
        ["bash", "-c", f"source {BIN}/activate; export PYTHONPATH=.; torchrun --nproc-per-node=2 {SLEEPER}"],
        ["python", "-m", "torch.distributed.run", "--nnodes=$(NODE_NUM)", "--nproc-per-node=2", SLEEPER],
        ["python", "-m", "torch.distributed.launch", "--nproc_per_node=2", SLEEPER],
        ["flexor", "run", "--nproc-per-node=2", SLEEPER],
    ],
    ids=["dlrover-run", "activated", "pythonpath-replaced", "module", "legacy-module", "flexor"],
)
def test_every_kind_of_launcher_joins_the_job(local, trail, command):
    job = local(manifest(command, replicas=2))
    trail.round(4, event="start")
    trail.finish()
    assert job.code() == 0 and len(trail.events("done")) == 4


def test_the_spec_wins_over_the_launchers_flags_and_idle_ones_are_named(local, trail):
    command = ["torchrun", "--nproc-per-node=4", "--max-restarts=0", "--master-port=1", SLEEPER]
    job = local(manifest(command, spec={"maxRestarts": 1}, pool={"processesPerPod": 2}, ports=[{"containerPort": 80}]))
    first = trail.round(2, event="start")
    trail.plant("crash", first[0]["pod"])
    trail.round(2, after=first, event="start")
    assert "--master-port has no effect" in condition(job.status, "SettingsIgnored")["message"]
    assert "have no effect: image, ports" in job.log


def test_a_launcher_may_train_twice_and_its_last_command_is_waited_for(local, trail, script):
    first = script("import os; open('first-' + os.environ['RANK'], 'w')")
    job = local(
        manifest(
            ["bash", "-c", f"torchrun {first} && torchrun {SLEEPER} && sleep $NODE_RANK && touch after-$NODE_RANK"],
            replicas=2,
        )
    )
    workers = trail.round(2, event="start")
    os.kill(job.pods[workers[0]["pod"]], signal.SIGTERM)
    trail.round(2, after=workers, event="start")
    trail.finish()

    assert job.code() == 0
    assert {path.name for path in trail.folder.glob("*-[01]")} == {"first-0", "first-1", "after-0", "after-1"}


@pytest.mark.parametrize(
    ("command", "reason", "words"),
    [
        (["bash", "-c", "torchrun --no-python false; echo done"], "RestartsExhausted", "rank 0 exited with code 1"),
        (["python", "-c", "raise KeyError('the cause')"], "RestartsExhausted", "KeyError: 'the cause'"),
        (["bash", "-c", "torchrun --no-python true && exit 4"], "CommandFailed", "exited with code 4"),
        (["true"], "RestartsExhausted", "exited with code 1"),
    ],
    ids=["hidden-by-the-shell", "exception", "after-training", "never-joins"],
)
def test_a_failure_ends_the_job_with_its_cause(local, command, reason, words):
    job = local(manifest(command, spec={"maxRestarts": 1}))
    assert job.code() == 1
    failed = condition(job.status, "Failed")
    assert (job.status["phase"], failed["reason"]) == ("Failed", reason) and words in failed["message"]


def test_a_data_loaders_end_does_not_hide_the_exception_that_is_being_reported(local, script):
    worker = script("""
        import signal

        def as_pytorch_does(*_):
            raise RuntimeError("DataLoader worker exited unexpectedly")

        class Broken(Exception):
            def __str__(self):
                signal.raise_signal(signal.SIGCHLD)
                return "record " + "seven"

        signal.signal(signal.SIGCHLD, as_pytorch_does)
        raise Broken
    """)
    job = local(manifest(["python", worker], spec={"maxRestarts": 0}))
    assert job.code() == 1
    assert "Broken: record seven" in condition(job.status, "Failed")["message"]


def test_a_resize_that_waits_for_a_save_does_not_rerun_a_script_whose_last_act_is_one(local, trail, script):
    worker = script(f"""
        import sys, time, torch
        sys.path.insert(0, {str(SCRIPTS)!r})
        import trail

        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
        while not trail.is_told_to_finish():
            optimizer.step()
            trail.record("step")
            time.sleep(0.05)
        torch.save({{}}, "final.pt")
    """)
    job = local(manifest(["python", worker]))
    trail.round(1)
    job.scale(2)
    wait_for(lambda: condition(job.status, "Resizing"), "the resize to wait for a save")
    trail.finish()
    assert job.code() == 0 and job.status["round"] == 1


def test_one_fault_that_ends_every_pod_is_charged_once(local):
    job = local(manifest(["./absent"], replicas=4, pool={"launch": "worker"}, spec={"maxRestarts": 2}))
    assert job.code() == 1 and job.status["round"] == 3


def test_a_command_that_is_cut_short_after_training_is_no_success(local, trail):
    line = "torchrun --no-python true && if [ $NODE_RANK = 0 ]; then touch uploading; sleep 600; fi"
    job = local(manifest(["bash", "-c", line], replicas=2))
    wait_for(lambda: (trail.folder / "uploading").exists() and len(job.pods) == 1, "one pod to be left")
    os.kill(job.pods["job-edljob-worker-0"], signal.SIGTERM)
    assert job.code() == 1 and "before its command had ended" in condition(job.status, "Failed")["message"]


def test_a_spare_whose_last_command_fails_does_not_fail_the_job(local, trail):
    line = f"torchrun {SLEEPER} && grep -q $POD_NAME events.jsonl && sleep 1"
    job = local(
        manifest(["bash", "-c", line], replicas=3, pool={"minReplicas": 2}, spec={"sizeUnit": 2, "maxRestarts": 0})
    )
    trail.round(2, event="start")
    wait_for(lambda: condition(job.status, "PodsReady")["status"] == "True", "the spare to join")
    trail.finish()
    assert job.code() == 0


def test_a_bad_edit_changes_nothing_and_an_interrupt_leaves_no_process(local, trail):
    job = local(manifest(["python", SLEEPER], replicas=2, pool={"minReplicas": 2}))
    workers = trail.round(2, event="start")
    job.scale(1)
    wait_for(lambda: "below minReplicas" in job.log, "the refusal")
    assert all(is_alive(worker["pid"]) for worker in workers)

    job.send_signal(signal.SIGINT)
    assert job.code() == 1 and not any(is_alive(worker["pid"]) for worker in workers)


@pytest.mark.parametrize(
    "optimizers",
    [
        "[torch.optim.SGD([a], lr=1), torch.optim.Adam([b])]",
        "[Subclass([a, b], lr=1)]",
        "[ZeroRedundancyOptimizer([a, b], torch.optim.Adam)]",
    ],
    ids=["two", "subclass", "zero"],
)
def test_a_turn_of_the_loop_is_one_step_whatever_the_optimizers(local, script, optimizers):
    worker = script(f"""
        import torch
        from torch.distributed.optim import ZeroRedundancyOptimizer

        class Subclass(torch.optim.SGD):
            def step(self):
                super().step()

        torch.distributed.init_process_group("gloo")
        a = torch.nn.Parameter(torch.ones(1))
        b = torch.nn.Parameter(torch.ones(1))
        torch.optim.SGD([a], lr=1)
        optimizers = {optimizers}
        for _ in range(7):
            (a * b).backward()
            for optimizer in optimizers:
                optimizer.step()
        del optimizer, optimizers
        torch.distributed.destroy_process_group()
    """)
    job = local(manifest(["python", worker]))
    assert job.code() == 0 and job.status["step"] == 7


@pytest.mark.parametrize(
    "save", ["dcp.save(state, checkpoint_id='saved')", "dcp.async_save(state, checkpoint_id='saved').result()"]
)
def test_a_distributed_checkpoint_counts_as_a_save_and_pickling_a_tensor_does_not(local, script, save):
    worker = script(f"""
        import pickle, torch
        import torch.distributed.checkpoint as dcp

        state = {{"weight": torch.nn.Parameter(torch.ones(1))}}
        optimizer = torch.optim.SGD(state.values(), lr=1)
        for step in range(1, 10):
            optimizer.step()
            pickle.dumps(state)
            if step == 4:
                {save}
        raise SystemExit(1)
    """)
    job = local(manifest(["python", worker], spec={"maxRestarts": 0}))
    assert job.code() == 1 and (job.status["step"], job.status["incidents"][0]["lostSteps"]) == (4, 5)


@pytest.fixture(scope="module")
def environments(tmp_path_factory):
    """Two virtual environments that borrow this one's PyTorch. The executable is installed only in `tool`."""
    folder = tmp_path_factory.mktemp("environments")
    for name in ["tool", "project"]:
        venv.create(folder / name, symlinks=True)
        [packages] = (folder / name).glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    (folder / "tool/bin/torchrun").touch()
    shutil.copy(FLEXOR, folder / "tool/bin/flexor")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("launcher", "variables", "expected"),
    [
        ("python", {"VIRTUAL_ENV": "{project}", "PATH": "{project}/bin:{system}"}, "project"),
        ("python", {"CONDA_PREFIX": "{project}"}, "project"),
        ("python", {"CONDA_PREFIX": "{tool}", "PATH": "{project}/bin:{tool}/bin:{system}"}, "project"),
        ("python", {"CONDA_PREFIX": "{project}", "CONDA_DEFAULT_ENV": "base"}, "tool"),
        ("python", {}, "tool"),
        ("python", {"PATH": "{project}/bin:{system}"}, "tool"),
        ("torchrun", {"VIRTUAL_ENV": "{project}", "PATH": "{project}/bin:{tool}/bin:{system}"}, "project"),
        ("torchrun", {}, "tool"),
    ],
    ids=[
        "activated",
        "named-by-conda",
        "first-on-path",
        "only-condas-base",
        "none-active",
        "only-on-path",
        "torchrun",
        "torchrun-alone",
    ],
)
def test_pods_use_the_active_environments_python_and_else_the_executables(
    environments, trail, script, launcher, variables, expected
):
    worker = script("import sys; open('prefix', 'w').write(sys.prefix)")
    script(json.dumps(manifest([launcher, worker], spec={"maxRestarts": 0})), "job.json")
    folders = {"tool": environments / "tool", "project": environments / "project", "system": os.defpath}
    env = {name: value.format(**folders) for name, value in {"PATH": "{system}", **variables}.items()}

    subprocess.run([environments / "tool/bin/flexor", "local", "job.json"], cwd=trail.folder, env=env, timeout=120)

    assert (trail.folder / "prefix").read_text() == str(environments / expected)
