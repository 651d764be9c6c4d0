"""Faster ranks get more micro-batches. 23 samples in global batches of 20 make steps of 10 and 2 micro-batches."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from flexor.loop._assignment import LONGEST_TURN, even, weighted
from flexor.loop._balance import MEMORY_WINDOWS, WINDOW_STEPS, Balance
from flexor.loop._guards import CollectiveGuard
from flexor.runtime import collectives

from .comparing import distance, global_batches

UNLIKE = {"run": "paced", "costs": [2, 1, 1], "global_batch": 20, "micro_batch": 2, "steps": 26, "noisy": True}
EVEN = (4, 3, 3)
WEIGHTED = (2, 4, 4)
STYLES = {
    "plain": {"style": "plain"},
    "ddp": {"style": "ddp", "branches": True},
    "workers": {"style": "plain", "workers": 1},
    "exact": {"style": "plain", "exact": True, "branches": True},
    "ddp exact": {"style": "ddp", "exact": True},
}
STAY_EVEN = {
    **{f"{name} off": {**case, "balance": False, "workers": 0} for name, case in STYLES.items()},
    "alike": {"style": "plain", "costs": [1.1, 1, 1]},
    "fsdp": {"style": "fsdp", "steps": 17},
    "gathers": {"style": "plain", "gathers": True, "global_batch": 18, "drop_last": True},
}
OTHERS = {
    "recovers": {"style": "plain", "later": [1, 1, 1], "steps": 41},
    "idle": {"style": "plain", "exact": True, "costs": [20, 1, 5]},
    "idle off": {"style": "plain", "exact": True, "balance": False},
    "few": {"style": "plain", "micro_batch": 10, "drop_last": True, "workers": 1, "costs": [3, 1, 1]},
}


def launched(folder):
    return {3: {name: UNLIKE | case for name, case in (STYLES | STAY_EVEN | OTHERS).items()}}


@pytest.fixture(scope="module")
def results(launches):
    """By case and rank."""
    found = launches.results(__name__)[3]
    assert "2 on rank 0, 4 each on ranks 1-2" in launches.output
    return found


def deals(ranks):
    """The shares of the whole steps, each time that they change."""
    shares = ranks[0]["shares"]
    assert all(result["shares"] == shares for result in ranks)
    return [assignment for assignment, _ in itertools.groupby(each for each in shares if sum(each) == sum(shares[0]))]


@pytest.mark.parametrize("name", STYLES)
def test_a_rank_at_half_speed_gets_half_the_share_and_the_weights_stay_the_same(results, name):
    ranks = results[name]
    undisturbed = results[f"{name} off"]
    assert deals(ranks) == [EVEN, WEIGHTED]
    assert list(map(sorted, global_batches(ranks))) == list(map(sorted, global_batches(undisturbed)))
    for result, share in zip(ranks, WEIGHTED, strict=True):
        assert len(result["samples"][-2]) == 2 * share
        assert result["seen"] == [sample for step in result["samples"] for sample in step]
        assert distance(result, undisturbed[0]) <= (0 if "exact" in name else 1e-5)


def test_an_epochs_remainder_goes_to_the_fast_ranks_unless_ddp_would_pad_the_slow_one(results):
    assert results["plain"][0]["shares"][-1] == (0, 1, 1)
    assert results["ddp"][0]["shares"][-1] == (1, 1, 0)


@pytest.mark.parametrize("name", STAY_EVEN)
def test_shares_stay_even_if_asked_for_alike_or_tied_by_collectives(results, name):
    assert deals(results[name]) == [(3, 3, 3) if name == "gathers" else EVEN]


def test_a_rank_that_recovers_gets_its_share_back(results):
    assert deals(results["recovers"]) == [EVEN, WEIGHTED, EVEN]


def test_exact_holds_with_a_rank_that_has_no_work_and_one_that_sits_turns_out(results):
    assert deals(results["idle"]) == [EVEN, (0, 9, 1)]
    assert all(distance(result, results["idle off"][0]) == 0 for result in results["idle"])


def test_with_more_ranks_than_micro_batches_an_idle_rank_takes_over_from_a_slow_one(results):
    assert deals(results["few"]) == [(1, 1, 0), (0, 1, 1)]


def test_collectives_of_objects_are_counted_though_they_go_by_another_backend_than_the_groups(monkeypatch):
    class Group:
        _device_types = (torch.device("cpu"), torch.device("cuda"))

        def _get_sequence_number_for_group(self):
            return counts["cuda"]

        def _get_backend(self, device):
            return SimpleNamespace(_get_sequence_number_for_group=lambda: counts[device.type])

    counts = {"cpu": 2, "cuda": 5}
    monkeypatch.setattr(dist.distributed_c10d, "_world", SimpleNamespace(pg_map=[Group()]))
    assert collectives.count() == 7


def test_a_collective_that_another_rank_has_no_micro_batch_for_is_refused_before_it_begins():
    group = dist.ProcessGroup(0, 1)
    guard = CollectiveGuard()
    with guard.watching():
        guard.begin((3, 2))
        for guard.position, message in enumerate(["[Bb]ackend", "[Bb]ackend", "from 2 to 3 of them"]):
            with pytest.raises(RuntimeError, match=message):  # This group has no backend to pass it to.
                group.allgather([[torch.ones(1)]], [torch.ones(1)])


@pytest.mark.parametrize("minimum", [0, 1])
def test_a_weighted_deal_gives_out_each_micro_batch_once_and_none_is_faster(minimum):
    draw = random.Random(0)
    for _ in range(100):
        count = draw.randint(3, 12)
        costs = tuple(draw.lognormvariate(0, 1) for _ in range(3))
        assignment = weighted(count, costs, minimum)
        assert sorted(index for rank in range(3) for index in assignment.indices(rank)) == list(range(count))
        assert max(map(max, assignment.turns)) <= LONGEST_TURN
        others = (each for each in itertools.product(range(minimum, count + 1), repeat=3) if sum(each) == count)
        assert assignment.seconds(costs) == min(
            max(n * cost for n, cost in zip(it, costs, strict=True)) for it in others
        )


def test_the_even_deal_goes_round_the_ranks():
    assert [even(7, 3).indices(rank) for rank in range(3)] == [[0, 3, 6], [1, 4], [2, 5]]


def changes(costs, micro_batches, steps, noise=0.0, pools=()):
    """The steps at which the deal changes, with its shares. One measurement in fifty is a stall, given `noise`."""
    draw = random.Random(0)
    balance = Balance(micro_batches, len(costs), pools=pools)
    found = []
    for step in range(steps):
        shares = balance.assignment(micro_batches).shares
        factors = [draw.lognormvariate(0, noise) * (10 if noise and draw.random() < 0.02 else 1) for _ in costs]
        if balance.observe([cost * by * bool(share) for cost, by, share in zip(costs, factors, shares, strict=True)]):
            found.append((step, balance.assignment(micro_batches).shares))
    return found


@pytest.mark.parametrize(("size", "micro_batches"), [(2, 16), (3, 4), (8, 64)])
def test_noise_does_not_move_like_ranks(size, micro_batches):
    assert changes([1.0] * size, micro_batches, steps=3000, noise=0.1) == []


def test_noise_does_not_make_unlike_ranks_flap():
    assert [shares for _, shares in changes([1.0, 2.0], 12, steps=3000, noise=0.1)] == [(8, 4)]


def test_where_stragglers_are_replaced_only_whole_pools_are_weighed():
    found = changes([1.0, 1.0, 3.0, 2.0, 2.0], 16, steps=100, pools=[range(3), range(3, 5)])
    assert [shares for _, shares in found] == [(4, 4, 4, 2, 2)]


def test_a_rank_without_work_is_tried_again_now_and_then():
    found = changes([1.0, 10.0], 4, steps=(MEMORY_WINDOWS + 10) * WINDOW_STEPS)
    assert [shares for _, shares in found] == [(4, 0), (2, 2), (4, 0)]
