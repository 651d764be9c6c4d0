"""Mixed pools, accelerators and strategies on real nodes."""

import pytest
from harness import condition, pool_of, reasons, wait_for
from harness.kubernetes import ONE_TO_A_NODE

INTEL = "gpu.intel.com/i915"
ZONE = "example.com/zone"


@pytest.fixture
def nodes(operator):
    """Their names in reverse, which is the order of their zones. Each has two simulated Intel GPUs."""
    names = sorted(operator.schedulable_nodes(), reverse=True)
    for place, name in enumerate(names):
        operator.kubectl("label", "node", name, "--overwrite", f"{ZONE}=zone-{place}")
        operator.advertise(name, INTEL, "2")
    yield names
    for name in names:
        operator.kubectl("label", "node", name, f"{ZONE}-")
        operator.advertise(name, INTEL, None)


def test_two_pools_with_their_own_variables_and_folders_train_as_one_and_go_on_without_a_pod(operator, job, trail):
    def pool(name, **fields):
        (folder := trail.folder / name).mkdir()
        (folder / "start.py").write_text(
            f"import os, runpy, sys; sys.path.append('..'); import trail\n"
            f"trail.record('told', source={name!r}, env=dict(os.environ))\n"
            f"runpy.run_path('../trainer.py')"
        )
        variables = [{"name": "BUILT_FOR", "value": name}]
        return pool_of(job(["python", "start.py"], workingDir=str(folder), env=variables, **fields).manifest)

    pools = {
        "fast": pool("fast", pool={"deviceType": "A800"}),
        "slow": pool("slow", replicas=2, pool={"minReplicas": 1}),
    }
    mixed = job([], spec={"replicaSpecs": pools}).apply()
    workers = trail.round(3)
    told = [
        (it["source"], it["env"]["BUILT_FOR"], it["env"]["FLEXOR_DEVICE_TYPE"]) for it in trail.round(3, event="told")
    ]
    assert told == [("fast", "fast", "A800"), *[("slow", "slow", "slow")] * 2]

    trail.steps_pass(workers, 5)
    with operator.newcomers_held():
        mixed.namespace.kubectl("delete", "pod", workers[1]["pod"], "--grace-period=0", "--force")
        survivors = trail.round(2, after=workers)
    assert [it["pod"] for it in survivors] == [workers[0]["pod"], workers[2]["pod"]]
    trail.steps_pass(trail.round(3, after=survivors), 5)
    trail.finish()
    status = mixed.wait_for_phase("Succeeded")
    assert status["restarts"] == 0 and len(reasons(status)) == 1
    trail.assert_trained_as_if_undisturbed()


def test_a_pool_that_asks_for_intel_gpus_is_set_up_for_them_in_the_order_of_its_nodes(job, trail, nodes, namespace):
    strategy = "\ufeffversion: 1\r\nmesh: {tensor: 2}  # in each pod\r\n"
    namespace.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "plan"}, "data": {"a": strategy}})
    spec = {"topologyKey": ZONE, "strategyFrom": {"configMap": "plan", "key": "a"}}
    resources = {"limits": {INTEL: 2}}
    intel = job(["python", "teller.py"], replicas=len(nodes), spec=spec, pod=ONE_TO_A_NODE, resources=resources).apply()

    workers = trail.round(2 * len(nodes))
    names = ["FLEXOR_DEVICE", "FLEXOR_BACKEND", "FLEXOR_VISIBLE_DEVICES_VARIABLE", "FLEXOR_TENSOR_PARALLEL_SIZE"]
    assert {tuple(map(it["env"].get, names)) for it in workers} == {("xpu", "xccl", "ZE_AFFINITY_MASK", "2")}
    assert [it["env"]["FLEXOR_NODE_NAME"] for it in workers[::2]] == nodes
    assert workers[-1]["hostfile"] == "".join(f"{it['env']['POD_IP']} slots=2 type=worker\n" for it in workers[::2])
    trail.finish()
    intel.wait_for_phase("Succeeded")


def test_a_strategy_that_fits_no_size_fails_a_new_job_and_leaves_a_running_one_alone(job, trail):
    spec = {"strategy": {"version": 1, "mesh": {"pipeline": 2}}}
    refused = job(["python", "teller.py"], name="refused", replicas=3, spec=spec).apply()
    failure = condition(refused.wait_for_phase("Failed"), "Failed")
    assert "pipeline 2 does not divide the number of ranks, 3" in failure["message"] and not refused.pods()

    running = job(["python", "teller.py"], replicas=2, pool={"minReplicas": 1}, spec=spec).apply()
    workers = trail.round(2)
    running.scale(1)
    assert "It would fit 2 pods" in running.wait_for_reason("StrategyRefused", "StrategyRefused")
    running.scale(2)
    running.patch(strategy={"layers": 4, "layerSplit": [1, 2]})
    wait_for(lambda: "1 + 2 = 3" in condition(running.status, "StrategyRefused").get("message", ""), "the sum")
    assert running.status["round"] == workers[0]["round"]

    running.patch(strategy={"layerSplit": [1, 3]})
    after = trail.round(2, after=workers)
    assert after[0]["env"]["FLEXOR_LAYER_SPLIT"] == "1 3" and after[1]["pod"] == workers[1]["pod"]
