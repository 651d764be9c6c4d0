"""Edits that replace every pod, while storage cannot take the latest snapshot."""

import pytest
from harness import SCRIPTS, condition, flexor, manifest, pool_of, reasons, s3, wait_for

from .stored import break_folder, steps_in

SAVER = SCRIPTS / "saver.py"
POD = {"terminationGracePeriodSeconds": 2}


def saver(path, **fields):
    return manifest(["python", SAVER], replicas=2, spec={"checkpoint": {"path": str(path)}}, pod=POD, **fields)


def set_variables(job, **variables):
    container = pool_of(job.manifest)["template"]["spec"]["containers"][0]
    container["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    job.save()


def set_path(job, path):
    job.manifest["spec"]["checkpoint"] = {"path": str(path)}
    job.save()


def train_to(trail, step):
    (trail.folder / "allowed.new").write_text(str(step))
    (trail.folder / "allowed.new").replace(trail.folder / "allowed")


def next_round(job, trail, workers):
    """The round after that of `workers`, which must have resumed their last step from memory."""
    later = trail.round(len(workers), after=workers)
    reached = max(each["step"] for each in trail.events("step", round=workers[0]["round"]))
    [resume] = wait_for(
        lambda: [it for it in job.status.get("resumes", []) if it["round"] == later[0]["round"]], "the resume"
    )
    assert resume["source"] == "Memory" and resume["step"] == later[0]["step"] - 1 >= reached - 1
    return later


def replacement(job, trail, workers):
    later = next_round(job, trail, workers)
    wait_for(lambda: job.pods.keys().isdisjoint(worker["pod"] for worker in workers), "the old pods to go")
    return later


def finish(job, trail, path):
    trail.finish()
    assert job.code() == 0 and reasons(job.status) == []
    assert steps_in(path)[-1] == trail.wait("done")["step"]


def test_a_loop_with_no_path_keeps_its_steps_through_an_edit_and_takes_them_to_its_first_path(local, trail):
    train_to(trail, 4)
    job = local(manifest(["python", SCRIPTS / "gpt.py", "--gated", "--samples=240"], replicas=2, pod=POD))
    workers = trail.round(2)
    trail.wait("step", step=4)
    for edit, goal in [(lambda: set_variables(job, EDITED="1"), 10), (lambda: set_path(job, trail.folder / "new"), 16)]:
        edit()
        trail.round(2, after=workers, event="resume")
        train_to(trail, goal)
        workers = replacement(job, trail, workers)
        trail.wait("step", step=goal)

    finish(job, trail, trail.folder / "new")
    assert [each["step"] for each in trail.events("step", rank=0)] == list(range(1, 31))


def test_a_job_that_returns_to_its_path_goes_on_from_the_later_step_there(local, trail):
    train_to(trail, 12)
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}}
    job = local(manifest(["python", SCRIPTS / "gpt.py", "--gated", "--samples=240"], spec=spec, pod=POD))
    first = trail.round(1)
    trail.wait("step", step=12)
    train_to(trail, 3)
    del job.manifest["spec"]["checkpoint"]
    job.save()
    second = trail.round(1, after=first)
    trail.wait("step", step=3, round=second[0]["round"])

    set_path(job, trail.folder / "saved")
    assert trail.round(1, after=second, event="resume")[0]["step"] >= 12


def test_old_pods_stay_with_a_snapshot_whose_path_the_script_names_and_no_new_pod_can_write(local, trail):
    source = SAVER.read_text().replace("flexor.Checkpointer(", "flexor.Checkpointer(os.environ['OUT'], ")
    (trail.folder / "saver.py").write_text(source)
    variables = {"PYTHONPATH": str(SCRIPTS), "OUT": str(trail.folder / "old")}
    env = [{"name": name, "value": value} for name, value in variables.items()]
    job = local(manifest(["python", "saver.py"], pod=POD, env=env))
    first = trail.round(1)
    trail.steps_pass(first, 3)
    break_folder(trail.folder / "old")

    set_variables(job, **variables | {"OUT": str(trail.folder / "new")})
    wait_for(lambda: "script names" in condition(job.status, "Storing").get("message", ""), "the reason for the wait")
    (trail.folder / "old").unlink()
    wait_for(lambda: first[0]["pod"] not in job.pods, "the old pod to go")
    assert steps_in(trail.folder / "old")[-1] >= 3


@pytest.mark.parametrize("fault", ["wrong key", "frozen"])
def test_an_edit_that_mends_the_way_to_storage_takes_effect(local, trail, bucket, link, s3_server, fault, request):
    broken = s3.Link(s3_server)
    request.addfinalizer(broken.close)
    variables = {**broken.variables, **({"AWS_SECRET_ACCESS_KEY": "wrong"} if fault == "wrong key" else {})}
    # It cannot read the path, so it must not load until there is a snapshot.
    source = SAVER.read_text().replace("store.load(state) or 0", "'EDITED' in os.environ and store.load(state) or 0")
    (trail.folder / "saver.py").write_text(source)
    variables["PYTHONPATH"] = str(SCRIPTS)
    env = [{"name": name, "value": value} for name, value in variables.items()]
    job = local(manifest(["python", "saver.py"], replicas=2, spec={"checkpoint": {"path": bucket}}, pod=POD, env=env))
    first = trail.round(2)
    trail.steps_pass(first, 3)
    if fault == "frozen":
        broken.hold()

    set_variables(job, EDITED="1", PYTHONPATH=str(SCRIPTS))
    second = replacement(job, trail, first)
    wait_for(lambda: second[0]["step"] - 1 in steps_in(bucket), "the new pods to store what they were given")
    finish(job, trail, bucket)
    trail.assert_trained_as_if_undisturbed()


def test_a_snapshot_that_its_path_cannot_take_moves_to_a_new_one_unless_that_is_another_runs(local, run, trail):
    old, taken, new = (trail.folder / name for name in ("old", "taken", "new"))
    (trail.folder / "other").mkdir()
    variables = {"TRAIL": str(trail.folder / "other"), "FLEXOR_CHECKPOINT_PATH": str(taken)}
    assert flexor("run", SAVER, "--steps=2", env=variables).returncode == 0
    claimed = trail.folder / "claimed"
    (trail.folder / "idle.py").write_text(
        f"import time, flexor; store = flexor.Checkpointer({str(claimed)!r}, will_save=True); time.sleep(600)"
    )
    run("idle.py")
    wait_for(lambda: list(claimed.rglob("*.json")), "a heartbeat of the run that has stored nothing")
    job = local(saver(old))
    first = trail.round(2)
    trail.steps_pass(first, 5)
    break_folder(old)

    workers = first
    for path in (taken, claimed):
        set_path(job, path)
        reason = f"{path} belongs to another run"
        wait_for(lambda reason=reason: reason in condition(job.status, "Storing").get("message", ""), reason)
        set_path(job, old)
        workers = next_round(job, trail, workers)
        assert [it["pod"] for it in workers] == [it["pod"] for it in first] and steps_in(taken) == [2]
        trail.steps_pass(workers, 3)

    set_path(job, new)
    replacement(job, trail, workers)
    finish(job, trail, new)
    trail.assert_trained_as_if_undisturbed()


def test_new_pods_whose_script_fails_store_what_they_were_given(local, trail):
    old = trail.folder / "old"
    new = trail.folder / "new"
    job = local(saver(old))
    first = trail.round(2)
    trail.steps_pass(first, 5)
    break_folder(old)

    pool_of(job.manifest)["template"]["spec"]["containers"][0]["args"] = ["--no-such-flag"]
    set_path(job, new)
    assert job.code() == 1
    assert steps_in(new) == [min(max(it["step"] for it in trail.events("saved", rank=rank)) for rank in (0, 1))]


def test_with_storage_in_order_a_new_path_is_a_new_start_and_the_old_one_has_the_last_step(local, trail):
    old = trail.folder / "old"
    new = trail.folder / "new"
    job = local(saver(old))
    first = trail.round(2)
    trail.steps_pass(first, 5)
    set_path(job, new)
    assert trail.round(2, after=first)[0]["step"] == 1
    assert steps_in(old)[-1] >= max(it["step"] for it in trail.events("step", round=first[0]["round"])) - 1
