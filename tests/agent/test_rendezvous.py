"""Several `flexor run`s, off Kubernetes, that lose and gain nodes."""

import os
import re
import signal
import time

import pytest
from harness import SCRIPTS, wait_for
from harness.processes import free_port, is_alive, signal_tree

TRAINER = SCRIPTS / "trainer.py"
SLEEPER = SCRIPTS / "sleeper.py"


def start_in_order(node, names, *arguments):
    """The first hosts the coordinator, and ranks follow the order of arrival."""
    nodes = {}
    for name in names:
        nodes[name] = started = node(name, *arguments)
        wait_for(started.is_connected, f"{name} to join")
    return nodes


def pods(workers):
    return [worker["pod"] for worker in workers]


def test_the_others_resume_when_the_node_with_rank_zero_and_the_coordinator_is_killed(node, trail):
    nodes = start_in_order(node, "abc", "--nnodes=2:3", TRAINER)
    first = trail.round(3)
    assert pods(first) == ["a", "b", "c"] and "round 1 started" in nodes["a"].log

    nodes["a"].kill()
    second = trail.round(2, after=first)
    trail.finish()

    assert pods(second) == ["b", "c"] and second[0]["restarts"] == 0
    assert [nodes[name].code() for name in "bc"] == [0, 0]
    assert not is_alive(first[0]["pid"]), "a worker outlived its agent"
    trail.assert_trained_as_if_undisturbed()


def test_a_node_that_is_stopped_and_started_again_shrinks_and_grows_the_job(node, trail):
    nodes = start_in_order(node, "abc", "--nnodes=2:3", TRAINER)
    first = trail.round(3)

    nodes["b"].terminate()
    assert nodes["b"].code() == 128 + signal.SIGTERM
    second = trail.round(2, after=first)
    nodes["b"] = node("b", "--nnodes=2:3", TRAINER)
    third = trail.round(3, after=second)
    trail.finish()

    assert (pods(second), pods(third)) == (["a", "c"], ["a", "c", "b"])
    assert [each.code() for each in nodes.values()] == [0, 0, 0]
    trail.assert_trained_as_if_undisturbed()
    trail.assert_no_save_was_cut()


def test_a_silent_node_is_left_out_at_the_heartbeat_timeout_and_may_rejoin(node, trail):
    nodes = start_in_order(node, "abc", "--nnodes=2:3", "--heartbeat-timeout=3s", SLEEPER)
    first = trail.round(3, event="start")

    silenced = time.time()
    signal_tree(nodes["c"].pid, signal.SIGSTOP)
    second = trail.round(2, after=first, event="start")
    assert second[0]["time"] - silenced > 2, "it was given up before its time"
    assert "was silent for" in nodes["a"].log

    signal_tree(nodes["c"].pid, signal.SIGCONT)
    third = trail.round(3, after=second, event="start")
    assert not is_alive(first[2]["pid"]) and third[0]["restarts"] == 0


def test_a_silent_agent_is_not_dead_while_its_workers_train(node, trail):
    nodes = start_in_order(node, "ab", "--nnodes=1:2", "--heartbeat-timeout=2s", TRAINER)
    first = trail.round(2)

    nodes["b"].send_signal(signal.SIGSTOP)
    trail.steps_pass(first, 150)  # At 50 ms a step, nearly four timeouts.
    nodes["b"].send_signal(signal.SIGCONT)
    trail.finish()

    assert [each.code() for each in nodes.values()] == [0, 0]
    assert {each["round"] for each in trail.events("start")} == {1}
    trail.assert_trained_as_if_undisturbed()


def test_an_agent_stops_its_workers_once_it_has_lost_both_the_coordinator_and_a_peer(node, trail):
    nodes = start_in_order(node, "abc", "--nnodes=1:3", "--heartbeat-timeout=2s", SLEEPER)
    workers = trail.round(3, event="start")

    nodes["a"].send_signal(signal.SIGSTOP)
    wait_for(lambda: "has gone silent" in nodes["b"].log, "b to miss the coordinator")
    assert is_alive(workers[1]["pid"])
    nodes["c"].kill()
    wait_for(lambda: not is_alive(workers[1]["pid"]), "b to stop its worker", 30)
    assert nodes["b"].poll() is None and "both the coordinator and the next pod" in nodes["b"].log


def test_no_round_sees_the_store_of_an_earlier_one(node, trail, script):
    worker = script(f"""
        import os, sys, time
        import torch.distributed as dist
        sys.path.insert(0, {str(SCRIPTS)!r})
        import trail

        rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if rank == attempt % 3:
            time.sleep(0.3)
        store, _, size = next(dist.rendezvous("env://"))
        trail.record("store", stale=store.check([f"mark/{{rank}}"]), port=os.environ["MASTER_PORT"])
        store.set(f"mark/{{rank}}", "here")
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        if attempt < 20 and rank == (attempt + 1) % 3:
            os._exit(1)
        dist.barrier()
    """)
    nodes = start_in_order(node, "abc", "--nnodes=3", "--max-restarts=20", worker)

    assert [each.code() for each in nodes.values()] == [0, 0, 0]
    stores = trail.events("store")
    assert {each["restarts"] for each in stores} == set(range(21))
    assert len(stores) == 63 and not any(each["stale"] for each in stores)


def test_all_nodes_share_one_count_of_restarts(node, trail):
    nodes = start_in_order(node, "abc", "--nnodes=3", "--max-restarts=2", TRAINER)
    workers = ()
    for count, name in enumerate("abc"):
        workers = trail.round(3, after=workers)
        assert [worker["restarts"] for worker in workers] == [count] * 3
        trail.plant("crash", name)

    assert [each.code() for each in nodes.values()] == [1, 1, 1]
    assert pods(trail.events("crash")) == ["a", "b", "c"]
    for each in nodes.values():
        error = each.log.rpartition("flexor: error: ")[2]
        assert "no restarts are left" in error and "rank 2 raised" in error and "a planted bug" in error


def test_a_round_forms_without_a_node_that_was_killed_after_it_joined(node, trail):
    nodes = start_in_order(node, "ab", "--nnodes=3", SLEEPER)
    nodes["b"].kill()
    nodes["b"].wait()

    start_in_order(node, "cd", "--nnodes=3", SLEEPER)
    workers = trail.round(3, event="start")
    assert pods(workers) == ["a", "c", "d"] and workers[0]["round"] == 1


def test_a_surplus_node_waits_for_a_whole_unit_and_steps_in_for_a_lost_one(node, trail):
    arguments = ["--nnodes=2:3", "--node-unit=2", SLEEPER]
    nodes = start_in_order(node, "ab", *arguments)
    first = trail.round(2, event="start")
    nodes["c"] = node("c", *arguments)
    wait_for(nodes["c"].is_connected, "c to join")

    nodes["b"].terminate()
    assert pods(trail.round(2, after=first, event="start")) == ["a", "c"]
    assert not trail.events("start", size=3)


def test_a_static_rendezvous_keeps_the_given_ranks_and_refuses_one_that_is_taken(run, trail):
    common = ["--nnodes=2", "--master_addr=localhost", f"--master_port={free_port()}", "--nproc_per_node=2"]
    late = run(*common, "--node_rank=1", TRAINER, name="one")
    wait_for(lambda: "waiting for the coordinator" in late.log, "the first attempt to connect")
    early = run(*common, "--node_rank=0", TRAINER, name="zero")
    assert pods(trail.round(4)) == ["zero", "zero", "one", "one"]

    twin = run(*common, "--node_rank=1", SLEEPER, name="twin")
    assert twin.code() == 1 and "--node-rank 1 is taken" in twin.log
    trail.finish()
    assert (early.code(), late.code()) == (0, 0)
    trail.assert_trained_as_if_undisturbed()


def test_a_node_that_nobody_joins_gives_up_with_advice(run):
    alone = run(
        "--nnodes=2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--rdzv-conf=join_timeout=1",
        SLEEPER,
    )
    assert alone.code() == 1 and "too few nodes have joined" in alone.log


@pytest.mark.parametrize("victim", ["worker", "standby"])
def test_a_killed_worker_is_restarted_warm_even_after_the_standby_was_killed(run, trail, victim):
    agent = run("--nproc-per-node=2", "--max-restarts=1", TRAINER)
    first = trail.round(2)
    if victim == "standby":
        agent.standby().kill()
        wait_for(lambda: "starting another standby" in agent.log, "a new standby")
        trail.steps_pass(first, 5)

    os.kill(first[1]["pid"], signal.SIGKILL)
    trail.round(2, after=first)
    trail.finish()

    assert agent.code() == 0
    assert "rank 1 was killed by SIGKILL" in agent.log and not re.search(r"^flexor: .*cold", agent.log, re.M)
    trail.assert_trained_as_if_undisturbed()
