"""Attention under PyTorch's compiler, CUDA graphs, autograd and transforms."""

import weakref

import pytest
import torch
from flexor import kernels

from . import attention_checks
from .attention_checks import assert_alike, assert_ours_ran, both_passes, make_mask, make_qkv, several_tiles
from .test_pytorch import Calls, opcheck_calls

target = attention_checks.target


def padded_and_packed(q, k, v, mask):
    bounds = torch.arange(0, 3, device=q.device) * (q.shape[1] // 2)
    return kernels.attention(q, k, v, True, mask) + kernels.packed_attention(q[0], k[0], v[0], bounds)


def test_it_compiles_with_autocast_and_checkpointing(target):
    def checkpointed(*inputs):
        return torch.utils.checkpoint.checkpoint(padded_and_packed, *inputs, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(
        checkpointed, fullgraph=True, backend="inductor" if target.path == "hopper" else "aot_eager"
    )
    for rows in (several_tiles(target), several_tiles(target) + 40):  # the second size makes it dynamic
        inputs = *make_qkv(target, 4, rows, rows, dtype=torch.float32), make_mask(target, "right", rows)
        with torch.autocast(target.device, torch.bfloat16):
            expected = both_passes(padded_and_packed, *inputs)
            assert expected[0].dtype == torch.bfloat16
            assert_alike(both_passes(checkpointed, *inputs), expected)
            assert_alike(both_passes(compiled, *inputs), expected)
        assert_ours_ran(target)


@pytest.mark.graph
def test_a_cuda_graph_follows_a_new_mask(hopper):
    q, k, v = make_qkv(hopper, 4, 300, 300)
    mask = make_mask(hopper, "right", 300)
    fresh = make_mask(hopper, "holes", 300)
    expected = both_passes(padded_and_packed, q, k, v, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both_passes(padded_and_packed, q, k, v, mask)
    mask.copy_(fresh)
    graph.replay()
    assert_alike(results, expected)


def test_the_ops_pass_opcheck(hopper, any_size):
    with Calls() as calls:
        both_passes(padded_and_packed, *make_qkv(hopper, 4, 100, 100), make_mask(hopper, "right", 100))
        kernels.attention(*make_qkv(hopper, 4, 1, 300), padding_mask=make_mask(hopper, "right", 300))
    assert len(calls.arguments) == 3
    opcheck_calls(calls, {"attention"})


def test_an_eager_call_goes_around_the_op_and_gives_the_same(hopper, monkeypatch):
    inputs = *make_qkv(hopper, 4, 100, 100), make_mask(hopper, "right", 100)
    with Calls():
        expected = both_passes(padded_and_packed, *inputs)
    for op in ("_forward_op", "_backward_op"):
        monkeypatch.setattr(kernels._attention_op, op, None)
    assert_alike(both_passes(padded_and_packed, *inputs), expected)


def test_an_eager_call_leaves_no_reference_cycle(hopper):
    q, k, v = make_qkv(hopper, 4, 100, 100)
    out = weakref.ref(kernels.attention(q.requires_grad_(), k, v, padding_mask=make_mask(hopper, "right", 100)))
    assert_ours_ran(hopper)
    assert out() is None


def test_a_second_derivative_is_refused(hopper):
    q, k, v = make_qkv(hopper, 4, 100, 100)
    out = kernels.attention(q.requires_grad_(), k, v, padding_mask=make_mask(hopper, "right", 100))
    [grad] = torch.autograd.grad(out, q, v, create_graph=True)
    with pytest.raises(RuntimeError, match="has no second derivative"):
        grad.sum().backward()


def test_vmap_reaches_our_kernel(hopper):
    q, k, v = make_qkv(hopper, 4, 100, 100)
    mask = make_mask(hopper, "right", 100)
    out = torch.vmap(lambda q: kernels.attention(q, k, v, True, mask))(torch.stack([k, q]))
    assert_ours_ran(hopper)
    assert torch.equal(out[1], kernels.attention(q, k, v, True, mask))


def test_one_query_gets_its_gradient_through_vmap(hopper):
    q, k, v = make_qkv(hopper, 4, 1, 100)
    mask = make_mask(hopper, "right", 100)
    outs = torch.vmap(lambda q: kernels.attention(q, k, v, False, mask))(q.requires_grad_()[None])[0]
    assert_alike(*(torch.autograd.grad(out.sum(), q) for out in (outs, kernels.attention(q, k, v, False, mask))))
