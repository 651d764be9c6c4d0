"""The FP8 layer under FSDP2 and `mesh.expert`, against one process that rounds the same blocks."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from . import fp8_ranks, test_swap
from .fp8_ranks import CASES, RANKS, batch, both_passes, build

pytestmark = pytest.mark.filterwarnings("ignore:.*slower than 16 bits")

mesh = test_swap.mesh


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [sys.executable, fp8_ranks.__file__, folder], env=env, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def weigh_afterwards(experts, tokens, choices, weights):
    """As a divided layer does, on the token's own rank. Rounding then differs from the whole layer's."""
    rows = tokens.repeat_interleave(choices.shape[1], 0)
    results = experts(rows, choices.view(-1, 1), rows.new_ones(len(rows), 1))
    return (results.view(*choices.shape, -1) * weights[..., None]).sum(1).to(tokens.dtype)


def in_one_process(strategy, options, precision):
    """The results of all ranks' tokens, and the mean of their weights' gradients."""
    model = build(**options, precision=precision)
    batches = [batch(rank) for rank in range(RANKS)]
    if strategy["mesh"].expert > 1:  # An expert's blocks then span the ranks' tokens.
        model.layers[0].dispatcher = weigh_afterwards
        batches = [torch.cat(batches, 1)]
    halves = "precision" in strategy
    if halves and "sharding" in strategy:  # FSDP2 casts the weights as it gathers them.
        model.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, halves):
        passes = [both_passes(model, *each) for each in batches]
    gradients = {name: weight.grad.float() / RANKS for name, weight in model.named_parameters()}
    return joined(passes) | gradients


def joined(passes):
    return {name: torch.cat([each[name] for each in passes]) for name in ("out", "x")}


def distances(actual, expected):
    assert actual.keys() == expected.keys()
    return {name: ((actual[name] - x).norm() / x.norm()).item() for name, x in expected.items()}


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_compute_what_one_process_does(ranks, name):
    strategy, options = CASES[name]
    assert [rank[name]["held"] for rank in ranks] == [2, 2]
    results = [rank[name]["results"] for rank in ranks]
    actual = results[0] | joined(results)
    errors = distances(actual, in_one_process(strategy, options, "fp8"))
    unrounded = distances(actual, in_one_process(strategy, options, None))
    assert all(error < (5e-3 if "precision" in strategy else 1e-5) for error in errors.values()), errors
    assert all(0.02 < distance < 0.1 for distance in unrounded.values()), unrounded


@pytest.mark.parametrize("recompute", [False, True])
def test_fsdp_on_one_rank_changes_no_bit_though_it_frees_the_weights(target, mesh, recompute):
    sharded = build(precision="fp8", recompute=recompute).to(target.device)
    plain = copy.deepcopy(sharded).bfloat16()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (sharded.layers[0], sharded):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    x, grad = batch(0).to(target.device, torch.bfloat16)
    for _ in range(2):  # The second step must quantise the new weights.
        torch.testing.assert_close(both_passes(sharded, x, grad), both_passes(plain, x, grad), rtol=0, atol=0)
        for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
            assert torch.equal(ours.grad.full_tensor(), theirs.grad.float())
            for weight in (ours, theirs):
                weight.detach().mul_(2)
                weight.grad = None
