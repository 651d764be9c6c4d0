"""Which rounds a strategy allows, and what their workers are told."""

import json
import signal

from harness import SCRIPTS, condition, flexor, manifest, wait_for
from harness.processes import signal_tree

TELLER = ["python", SCRIPTS / "teller.py"]
PAIRS = {"version": 1, "mesh": {"pipeline": 2}}
SAVER = """
import sys, time, torch, flexor, trail
flexor.init()
store = flexor.Checkpointer()
strategy = flexor.strategy.current(*sys.argv[1:])
store.save(1, {"weight": torch.ones(3)}, persist=True)
store.wait()
trail.record("step", stages=strategy and strategy.mesh.pipeline)
while not trail.is_told_to_finish():
    time.sleep(0.05)
"""


def sizes(trail):
    return list({it["round"]: it["size"] for it in trail.events("step")}.values())


def degrees(worker):
    return [int(worker["env"][f"FLEXOR_{name}_PARALLEL_SIZE"]) for name in ("DATA", "TENSOR", "PIPELINE")]


def test_only_sizes_that_fit_are_formed_and_a_surplus_pod_steps_in(local, trail):
    spec = {"strategy": {**PAIRS, "layers": 5, "layerSplit": [2, 3]}}
    job = local(manifest(TELLER, replicas=5, pool={"minReplicas": 1}, spec=spec))
    first = trail.round(4)
    assert degrees(first[3]) == [2, 1, 2] and first[3]["env"]["FLEXOR_LAYER_SPLIT"] == "2 3"
    assert first[0]["strategy"]["document"] == spec["strategy"]

    wait_for(lambda: condition(job.status, "PodsReady").get("status") == "True", "all five pods")
    signal_tree(job.pods[first[0]["pod"]], signal.SIGKILL)
    second = trail.round(4, after=first)
    job.scale(3)
    third = trail.round(2, after=second)
    assert degrees(third[0]) == [1, 1, 2] and all(size % 2 == 0 for size in sizes(trail))
    assert third[0]["hostfile"] == "127.0.0.1 slots=1 type=worker\n" * 2

    pods = set(job.pods)
    job.manifest["spec"]["strategy"] = {**PAIRS, "alternatives": [{"mesh": {}}]}
    job.save()
    fourth = trail.round(3, after=third)
    job.manifest["spec"]["strategy"]["precision"] = "bf16"
    job.save()
    fifth = trail.round(3, after=fourth)
    assert degrees(fifth[0]) == [3, 1, 1] and fifth[0]["env"]["FLEXOR_PRECISION"] == "bf16"
    assert {it["pod"] for it in fifth} <= pods
    trail.finish()
    assert job.code() == 0 and (job.status["restarts"], job.status["round"]) == (0, fifth[0]["round"])


def test_the_first_pods_file_holds_for_later_ones_and_an_invalid_one_keeps_only_its_pod_out(local, trail):
    (file := trail.folder / "plan.yaml").write_text("version: 1\nsharding: fsdp")
    job = local(manifest(TELLER, pool={"minReplicas": 1}, spec={"strategyFrom": {"file": "plan.yaml"}}))
    first = trail.round(1)

    file.write_text("version: 1\nsharding: zero")
    job.scale(2)
    refusal = wait_for(lambda: condition(job.status, "StrategyRefused"), "the refusal")
    assert "plan.yaml: sharding" in refusal["message"] and job.status["round"] == first[0]["round"]

    file.write_text("version: 1\nsharding: zero1")
    assert [it["env"]["FLEXOR_SHARDING"] for it in trail.round(2)] == ["fsdp"] * 2
    wait_for(lambda: not condition(job.status, "StrategyRefused"), "the refusal to go")


def test_pods_whose_new_file_fits_no_size_do_not_take_over(local, trail):
    for name, stages in {"good": 1, "bad": 2, "better": "auto"}.items():
        (trail.folder / name).write_text(json.dumps({"version": 1, "mesh": {"pipeline": stages}}))
    job = local(manifest(TELLER, spec={"strategyFrom": {"file": "good"}}))
    first = trail.round(1)

    job.manifest["spec"]["strategyFrom"]["file"] = "bad"
    job.save()
    wait_for(lambda: condition(job.status, "StrategyRefused"), "the refusal")
    job.manifest["spec"]["strategyFrom"]["file"] = "better"
    job.save()
    assert trail.round(1, after=first)[0]["strategy"]["document"]["mesh"] == {"pipeline": "auto"}
    assert job.log.index("worker-2 is process") < job.log.index("round 1 ended")


def test_a_script_that_names_another_strategy_at_each_size_fails_and_does_not_loop(local, script):
    source = """
        import os, flexor
        flexor.strategy.adopt({"version": 1, "mesh": {"data": 3 - int(os.environ["WORLD_SIZE"])}})
    """
    job = local(manifest(["python", script(source)], replicas=2, pool={"minReplicas": 1}))
    assert job.code() == 1 and "another strategy at each size" in condition(job.status, "Failed")["message"]


def test_a_job_whose_file_fits_no_size_fails_before_it_trains(local, trail):
    (trail.folder / "plan.json").write_text(json.dumps(PAIRS))
    job = local(manifest(["flexor", "run", "--strategy=plan.json", TELLER[1]], replicas=3))
    assert job.code() == 1 and not trail.events("step")
    failure = condition(job.status, "Failed")
    assert failure["reason"] == "StrategyRefused" and "2 pods of 1 worker, or 4" in failure["message"]


def test_a_scripts_strategy_resizes_the_job_and_a_resumed_job_takes_it_from_the_checkpoint(local, trail, script):
    (trail.folder / "plan.json").write_text(json.dumps(PAIRS))
    saved = str(trail.folder / "saved")
    path = [{"name": "PYTHONPATH", "value": str(SCRIPTS)}]
    job = {"replicas": 3, "pool": {"minReplicas": 1}, "spec": {"checkpoint": {"path": saved}}, "env": path}
    first = local(manifest(["python", script(SAVER), "plan.json"], **job))
    workers = trail.round(2)
    trail.finish()
    assert first.code() == 0 and (first.status["restarts"], first.status["incidents"]) == (0, [])
    assert "pods: 3" in first.log and sizes(trail) == [2] and workers[0]["stages"] == 2
    assert flexor("strategy", "show", "--checkpoint", saved).stdout == "version: 1\nmesh:\n  pipeline: 2\n"

    (trail.folder / "events.jsonl").unlink()
    assert local(manifest(TELLER, **job)).code() == 0
    assert sizes(trail) == [2] and degrees(trail.round(2)[0]) == [1, 1, 2]

    (trail.folder / "events.jsonl").unlink()
    alone = local(manifest(["python", script(SAVER)], **{**job, "replicas": 1}))
    assert alone.code() == 0 and trail.round(1)[0]["stages"] is None
    assert "does not take the strategy of its latest checkpoint" in alone.log


def test_the_jobs_strategy_wins_over_the_scripts_and_says_so(run, trail, script):
    (trail.folder / "plan.json").write_text(json.dumps({"version": 1, "sharding": "fsdp"}))
    source = "import flexor, sys; sys.stdout.write(flexor.strategy.current({'version': 1}).sharding + '\\n')"
    agent = run("--strategy=plan.json", script(source))
    assert agent.code() == 0 and "fsdp\n" in agent.log and "the job has its own" in agent.log
