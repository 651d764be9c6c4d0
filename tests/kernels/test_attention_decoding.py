"""Attention for one query a sequence, with no gradient."""

import itertools

import pytest
import torch
from flexor import kernels

from . import attention_checks
from .attention_checks import (
    assert_ours_ran,
    check_padded,
    make_mask,
    make_qkv,
    several_tiles,
)

target = attention_checks.target


@pytest.mark.parametrize(("dim", "dtype"), list(itertools.product([64, 128], [torch.bfloat16, torch.float16])))
@pytest.mark.parametrize("kind", ["none", "right", "left", "holes"])
def test_decoding(target, kind, dim, dtype):
    keys = 2 * several_tiles(target)
    check_padded(make_qkv(target, 4, 1, keys, 8, 2, dim, dtype), False, make_mask(target, kind, keys), backward=False)
    assert_ours_ran(target)


@pytest.mark.parametrize(
    ("keys", "heads", "key_heads"), [(1, 3, 3), (15, 9, 1), (17, 32, 2), (257, 34, 2), (300, 130, 1), (40001, 2, 1)]
)
def test_decoding_at_any_length_and_with_any_group(hopper, keys, heads, key_heads):
    masks = make_mask(hopper, "left", keys).flip(0), torch.tensor([[True], [True], [False], [True]], device="cuda")
    check_padded(make_qkv(hopper, 4, 1, keys, heads, key_heads, 128), False, *masks, scale=0.2, backward=False)
    assert_ours_ran(hopper)


@pytest.mark.parametrize("batch", [1, 3, 5, 9])
def test_decoding_with_any_number_of_splits(hopper, batch):
    """The fewer sequences and key heads, the more blocks share each."""
    mask = torch.rand(batch, 4200, device="cuda") < 0.9
    check_padded(make_qkv(hopper, batch, 1, 4200, 8, 8), False, mask, backward=False)
    assert_ours_ran(hopper)


def test_decoding_reads_a_cache_in_place_and_repeats_to_the_bit(hopper):
    q, k, v = make_qkv(hopper, 4, 1, 700, 4, 2)
    cache = torch.full((2, 4, 2, 1024, 64), torch.nan, dtype=q.dtype, device="cuda").transpose(2, 3)[:, :, :700]
    cache[0] = k
    cache[1] = v
    mask = make_mask(hopper, "holes", 1024)[:, :700]
    assert torch.equal(kernels.attention(q, *cache, False, mask), kernels.attention(q, k, v, False, mask.contiguous()))


def test_decoding_keeps_a_nan_of_a_real_key_to_the_heads_that_see_it(hopper):
    q, k, v = make_qkv(hopper, 2, 1, 700, 4, 2)
    k[1, 333, 0, 5] = torch.nan
    assert kernels.attention(q, k, v).isnan().any(3).flatten().tolist() == [False] * 4 + [True, True, False, False]


@pytest.mark.graph
def test_decoding_compiles_and_follows_a_new_mask_in_a_cuda_graph(hopper):
    torch.compiler.reset()
    compiled = torch.compile(kernels.attention, fullgraph=True)
    for keys in (300, 700):  # the second size makes it dynamic
        inputs = *make_qkv(hopper, 4, 1, keys, 4, 2), False, make_mask(hopper, "right", keys)
        assert torch.equal(compiled(*inputs), kernels.attention(*inputs))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernels.attention(*inputs)
    inputs[4].copy_(make_mask(hopper, "holes", keys))
    graph.replay()
    assert torch.equal(out, kernels.attention(*inputs))
