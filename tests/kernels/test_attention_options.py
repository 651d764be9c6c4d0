"""Windows, sinks, the log-sum-exp, wide heads and repeatable gradients, against float64 over all pairs."""

import itertools
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import pytest
import torch
from flexor import kernels
from torch import Tensor

from . import attention_checks
from .attention_checks import assert_alike, assert_ours_ran, in_both_orders, make_mask, several_tiles
from .conftest import Target
from .test_pytorch import Calls, opcheck_calls

target = attention_checks.target

NARROW = [(64, 64), (128, 128)]
WIDE = [(192, 128), (256, 256)]
Inputs = dict[str, Tensor]


def make_inputs(
    target: Target,
    batch: int,
    queries: int,
    keys: int,
    dims: tuple[int, int] = (64, 64),
    heads: tuple[int, int] = (4, 2),
    dtype: torch.dtype = torch.bfloat16,
    sinks: bool = False,
) -> Inputs:
    shapes = {"q": (queries, heads[0], dims[0]), "k": (keys, heads[1], dims[0]), "v": (keys, heads[1], dims[1])}
    inputs = {name: target.randn(batch, *shape, dtype=dtype) for name, shape in shapes.items()}
    return inputs | ({"sinks": torch.linspace(-1, 6, heads[0], device=target.device)} if sinks else {})


def exact_attention(
    visible: Tensor, real: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, bias: Any = 0
) -> tuple[Tensor, Tensor]:
    """``visible`` is [batch, queries, keys], and ``real`` [batch, queries]."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5 + bias
    powers = scores.exp() * visible[:, None]
    totals = powers.sum(3) + (0 if sinks is None else sinks.exp()[:, None] * real[:, None])
    divisors = totals.where(totals > 0, 1)
    return torch.einsum("bhqk,bkhd->bqhd", powers / divisors[..., None], v), divisors.log().where(
        totals > 0, -torch.inf
    )


def check(
    call: Callable[..., Any], inputs: Inputs, visible: Tensor, real_queries: Tensor, real_keys: Tensor, lse: bool
) -> None:
    """The call gets NaN in all that is not a real token: in its inputs, and in the gradients of its results."""
    doubles = {name: x.double().requires_grad_() for name, x in inputs.items()}
    exact = exact_attention(visible, real_queries, **doubles)[: 1 + lse]
    grads = [torch.randn_like(x).to(inputs["q"].dtype) for x in exact]
    exact = *exact, *torch.autograd.grad(exact, list(doubles.values()), [x.double() for x in grads])

    real = {"q": real_queries, "k": real_keys, "v": real_keys}
    leaves = {
        name: x.where(real[name][..., None, None], torch.nan) if name in real else x for name, x in inputs.items()
    }
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    grads[0] = grads[0].where(real_queries[..., None, None], torch.nan)
    grads[1:] = [x.float().where(real_queries[:, None], torch.nan) for x in grads[1:]]

    def run() -> tuple[Tensor, ...]:
        results = call(**leaves, return_lse=True) if lse else (call(**leaves),)
        return *results, *torch.autograd.grad(results, list(leaves.values()), grads)

    step = max(torch.finfo(inputs["q"].dtype).eps, 2e-6)
    for results in in_both_orders(run):
        for name, ours, wanted in zip([*["out", "lse"][: 1 + lse], *inputs], results, exact, strict=True):
            assert ours.shape == wanted.shape, name
            if name == "lse":
                torch.testing.assert_close(ours, wanted.float(), rtol=1e-5, atol=1e-5)
                continue
            # A sink's gradient is a sum over all queries, whose terms cancel and whose roundings do not.
            tolerance = step * (4 if name == "sinks" else 1)
            assert (ours - wanted).norm() <= tolerance * wanted.norm() + 1e-5 * wanted.numel() ** 0.5, name
            assert (ours - wanted).abs().max() <= 3 * tolerance * wanted.abs().max() + 1e-4, name


def in_reach(lead: Tensor, causal: bool, window: int | None) -> Tensor:
    """``lead`` is each query's position less each key's."""
    return ((lead >= 0) | (not causal)) & (lead < (window or 1 << 40))


def check_padded(
    target: Target,
    inputs: Inputs,
    causal: bool,
    window: int | None = None,
    kinds: tuple[str, str | None] = ("none", None),
    lse: bool = False,
) -> None:
    """``kinds`` are those of the keys' mask and, if it is another, of the queries'."""
    batch, queries = inputs["q"].shape[:2]
    keys = inputs["k"].shape[1]
    mask = make_mask(target, kinds[0], keys)
    query_mask = None if kinds[1] is None else make_mask(target, kinds[1], queries)
    everything = torch.ones(batch, max(queries, keys), dtype=torch.bool, device=target.device)
    real_keys = everything[:, :keys] if mask is None else mask
    real_queries = real_keys if queries == keys else everything[:, :queries]
    real_queries = real_queries if query_mask is None else query_mask
    lead = torch.arange(queries, device=target.device)[:, None] - torch.arange(keys, device=target.device)
    visible = in_reach(lead, causal, window) & real_queries[:, :, None] & real_keys[:, None]

    def call(**given: Any) -> Any:
        return kernels.attention(
            **given, causal=causal, padding_mask=mask, query_padding_mask=query_mask, window=window
        )

    check(call, inputs, visible, real_queries, real_keys, lse)


def check_packed(
    target: Target,
    inputs: Inputs,
    bounds: list[int],
    key_bounds: list[int],
    causal: bool,
    window: int | None,
    lse: bool,
) -> None:
    def places(bounds: list[int], rows: int) -> tuple[Tensor, Tensor]:
        """Each row's sequence, or -1, and its position there."""
        sequence, position = torch.full((2, rows), -1, device=target.device)
        for index, (start, end) in enumerate(itertools.pairwise(bounds)):
            sequence[start:end] = index
            position[start:end] = torch.arange(end - start)
        return sequence, position

    sequence, position = places(bounds, inputs["q"].shape[1])
    key_sequence, key_position = places(key_bounds, inputs["k"].shape[1])
    visible = in_reach(position[:, None] - key_position, causal, window)
    visible &= (sequence[:, None] == key_sequence) & (key_sequence >= 0)
    cu_seqlens = torch.tensor(bounds, device=target.device)
    cross = None if key_bounds == bounds else torch.tensor(key_bounds, device=target.device)

    def call(q: Tensor, k: Tensor, v: Tensor, **rest: Any) -> Any:
        out = kernels.packed_attention(
            q[0], k[0], v[0], cu_seqlens, causal, key_cu_seqlens=cross, window=window, **rest
        )
        return [x[None] for x in out] if lse else out[None]

    check(call, inputs, visible[None], sequence[None] >= 0, key_sequence[None] >= 0, lse)
    assert_ours_ran(target, "packed_attention")


@pytest.mark.parametrize("dims", NARROW + WIDE, ids=str)
@pytest.mark.parametrize("window", [1, 2, 63, 64, 65, 127, 128, 129, 130, 257, 532, 1 << 30])
def test_windows_around_a_tile(hopper: Target, window: int, dims: tuple[int, int]) -> None:
    check_padded(hopper, make_inputs(hopper, 2, 533, 533, dims), True, window)
    assert_ours_ran(hopper)


@pytest.mark.parametrize("dims", NARROW + WIDE, ids=str)
@pytest.mark.parametrize("kind", ["none", "right", "left", "holes"])
def test_a_window_with_sinks_and_the_lse(target: Target, kind: str, dims: tuple[int, int]) -> None:
    rows = several_tiles(target)
    inputs = make_inputs(target, 4, rows, rows, dims, sinks=True)
    check_padded(target, inputs, True, rows // 4, (kind, None), lse=True)
    assert_ours_ran(target)


@pytest.mark.parametrize(("sinks", "lse"), [(True, False), (False, True)])
@pytest.mark.parametrize(("kind", "causal"), [("none", False), ("left", True), ("holes", False)])
def test_sinks_or_the_lse_alone(target: Target, kind: str, causal: bool, sinks: bool, lse: bool) -> None:
    rows = several_tiles(target)
    inputs = make_inputs(target, 4, rows, rows, dtype=torch.float16, sinks=sinks)
    check_padded(target, inputs, causal, None, (kind, None), lse)
    assert_ours_ran(target)


@pytest.mark.parametrize("dims", NARROW + WIDE, ids=str)
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "kinds"), [(400, 70, ("none", None)), (70, 300, ("left", None)), (300, 129, ("right", "holes"))]
)
def test_queries_whose_window_holds_no_key(
    target: Target, queries: int, keys: int, kinds: tuple[str, str | None], sinks: bool, dims: tuple[int, int]
) -> None:
    check_padded(target, make_inputs(target, 4, queries, keys, dims, (2, 1), sinks=sinks), True, 40, kinds, lse=True)
    assert_ours_ran(target)


@pytest.mark.parametrize("dims", [(64, 64), *WIDE], ids=str)
@pytest.mark.parametrize("sinks", [False, True])
def test_one_query(target: Target, sinks: bool, dims: tuple[int, int]) -> None:
    inputs = make_inputs(target, 4, 1, 300, dims, (8, 2), sinks=sinks)
    check_padded(target, inputs, False, None, ("left", None))
    mask = make_mask(target, "left", 300)
    with torch.no_grad():
        out = kernels.attention(**inputs, padding_mask=mask)
    assert_alike([out], kernels.attention(**inputs, padding_mask=mask, return_lse=True)[:1])
    assert_ours_ran(target)


@pytest.mark.parametrize("dims", NARROW + WIDE, ids=str)
@pytest.mark.parametrize(("causal", "window", "extras"), [(True, 30, True), (True, 150, False), (False, None, True)])
@pytest.mark.parametrize("cross", [False, True])
def test_packed_sequences(
    target: Target, cross: bool, causal: bool, window: int | None, extras: bool, dims: tuple[int, int]
) -> None:
    bounds = [3, 4, 4, 60, 77, 206, 480]
    key_bounds = [0, 150, 160, 160, 161, 400, 420] if cross else bounds
    inputs = make_inputs(target, 1, 500, 420 if cross else 500, dims, (2, 1), sinks=extras)
    check_packed(target, inputs, bounds, key_bounds, causal, window, extras)


@pytest.mark.parametrize("dims", NARROW + WIDE, ids=str)
def test_many_short_packed_sequences(hopper: Target, dims: tuple[int, int]) -> None:
    bounds = [0, *itertools.accumulate([1, 15, 16, 17, 0, 8, 33, 7, 64, 65, 2, 130] * 4)]
    inputs = make_inputs(hopper, 1, bounds[-1], bounds[-1], dims, (6, 3), sinks=True)
    check_packed(hopper, inputs, bounds, bounds, True, 9, True)


@pytest.mark.parametrize("dims", WIDE, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["none", "right", "left", "holes"])
def test_wide_heads(
    hopper: Target, any_size: None, kind: str, causal: bool, dtype: torch.dtype, dims: tuple[int, int]
) -> None:
    check_padded(hopper, make_inputs(hopper, 4, 533, 533, dims, (10, 5), dtype), causal, None, (kind, None))
    assert_ours_ran(hopper)


@pytest.mark.parametrize("dims", WIDE, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 63, 64, 65, 127, 128, 129, 192, 256])
def test_wide_heads_at_lengths_around_a_tile(hopper: Target, any_size: None, rows: int, dims: tuple[int, int]) -> None:
    check_padded(hopper, make_inputs(hopper, 3, rows, rows, dims), True)
    assert_ours_ran(hopper)


@pytest.mark.parametrize("dims", WIDE, ids=str)
@pytest.mark.parametrize("scale", [1e3, 1e25])
def test_huge_scores_in_wide_heads_give_the_best_key_all_the_weight(
    hopper: Target, scale: float, dims: tuple[int, int]
) -> None:
    q, _, v, sinks = make_inputs(hopper, 2, 300, 300, dims, (2, 2), sinks=True).values()
    q = torch.nn.functional.normalize(q.float(), dim=3).mul(8).to(v.dtype).requires_grad_()
    grad = torch.randn_like(v)
    out = kernels.attention(q, q, v.requires_grad_(), True, scale=scale, sinks=sinks)
    grad_q, grad_v = torch.autograd.grad(out, (q, v), grad)
    assert_ours_ran(hopper)
    assert torch.equal(out, v)
    assert torch.equal(grad_v, grad)
    assert grad_q.isfinite().all()


@pytest.mark.parametrize("dims", NARROW + WIDE, ids=str)
@pytest.mark.parametrize(("kind", "window"), [("none", None), ("none", 200), ("holes", 700), ("left", 1500)])
@pytest.mark.large
def test_long_sequences(hopper: Target, any_size: None, kind: str, window: int | None, dims: tuple[int, int]) -> None:
    inputs = make_inputs(hopper, 4, 3100, 3100, dims, (6, 3), sinks=True)
    check_padded(hopper, inputs, True, window, (kind, None), lse=True)
    assert_ours_ran(hopper)


@pytest.mark.parametrize("dims", [(16, 24), (64, 128), (128, 64)], ids=str)
def test_other_sizes_of_values_run_as_pytorch(target: Target, dims: tuple[int, int]) -> None:
    rows = several_tiles(target)
    check_padded(target, make_inputs(target, 4, rows, rows, dims), True, None, ("right", None))
    assert kernels.last_path("attention").name == "torch"


@pytest.mark.parametrize("shape", [(4, 4, 50, 50), (1, 4, 1, 50), (1, 1, 50, 1)])
@pytest.mark.parametrize("chunk_scores", [5000, 1 << 26])
def test_a_bias_counts_in_the_lse(
    target: Target, chunk_scores: int, shape: tuple[int, ...], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(kernels._attention_lse, "_CHUNK_SCORES", chunk_scores)
    inputs = make_inputs(target, 4, 50, 50, (16, 16), dtype=torch.float32, sinks=True)
    check_padded(target, inputs | {"bias": target.randn(*shape).float()}, True, 9, ("holes", None), lse=True)


def test_halves_of_the_keys_merge_by_their_lse(target: Target) -> None:
    """As in context parallelism, by the manual's recipe. The last queries are padding."""
    q, k, v = leaves = [x.requires_grad_() for x in make_inputs(target, 2, 90, 200, dtype=torch.float16).values()]
    real = (torch.arange(90, device=target.device) < 80).repeat(2, 1)
    halves = (slice(70), slice(70, 200))
    parts = [kernels.attention(q, k[:, it], v[:, it], query_padding_mask=real, return_lse=True) for it in halves]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    merged = (outs * lses.clamp(min=-1e30).softmax(0).mT[..., None]).sum(0).half()
    grad = torch.randn_like(merged)
    whole = kernels.attention(q, k, v, query_padding_mask=real)
    assert_alike(*([out, *torch.autograd.grad(out, leaves, grad)] for out in (merged, whole)))


def test_the_lse_alone_has_gradients(target: Target) -> None:
    inputs = {name: x.requires_grad_() for name, x in make_inputs(target, 2, 90, 90, sinks=True).items()}
    doubles = {name: x.detach().double().requires_grad_() for name, x in inputs.items()}
    visible = torch.ones(2, 90, 90, dtype=torch.bool, device=target.device)
    ours = kernels.attention(**inputs, return_lse=True)
    exact = exact_attention(visible, visible[:, 0], **doubles)
    names = ["q", "k", "sinks"]
    assert_alike(
        *(torch.autograd.grad(lse.sum(), [x[n] for n in names]) for (_, lse), x in ((ours, inputs), (exact, doubles)))
    )


def test_a_sink_may_take_all_the_weight_or_none(target: Target) -> None:
    inputs = make_inputs(target, 4, 90, 90)
    mask = make_mask(target, "left", 90)
    sinks = torch.tensor([1e4, -1e4, -torch.inf, 200], device=target.device, requires_grad=True)
    out, lse = kernels.attention(**inputs, causal=True, padding_mask=mask, sinks=sinks, return_lse=True)
    plain = kernels.attention(**inputs, causal=True, padding_mask=mask)
    assert not out[:, :, [0, 3]].any()
    assert torch.equal(out[:, :, 1:3], plain[:, :, 1:3])
    torch.testing.assert_close(lse[0, 0], torch.full_like(lse[0, 0], 1e4))
    assert not torch.autograd.grad(out.sum(), sinks)[0].any()


def with_every_option(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: Tensor) -> Tensor:
    bounds = torch.arange(0, 3, device=q.device) * (q.shape[1] // 2)
    out, lse = kernels.attention(q, k, v, True, mask, window=20, sinks=sinks, return_lse=True)
    packed = kernels.packed_attention(q[0], k[0], v[0], bounds, True, window=7, sinks=sinks)
    return out * lse.sigmoid().mT[..., None] + packed


def step(function: Callable[..., Tensor], inputs: Inputs, mask: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs.values()]
    out = function(*leaves, mask)
    return [out, *torch.autograd.grad(out, leaves, out.detach())]


def test_every_option_compiles_to_one_graph(target: Target) -> None:
    torch.compiler.reset()
    backend = "inductor" if target.path == "hopper" else "aot_eager"
    compiled = torch.compile(with_every_option, fullgraph=True, backend=backend)
    inputs = make_inputs(target, 4, 90, 90, (192, 128), (6, 2), torch.float16, True)
    mask = make_mask(target, "right", 90)
    assert_alike(step(compiled, inputs, mask), step(with_every_option, inputs, mask))
    assert_ours_ran(target)


def test_the_ops_pass_opcheck_with_every_option(target: Target) -> None:
    with Calls() as calls:
        step(with_every_option, make_inputs(target, 4, 40, 40, sinks=True), make_mask(target, "right", 40))
    ours = ("flexor::attention", "flexor::log_sum_exp")
    calls.arguments = {op: arguments for op, arguments in calls.arguments.items() if op.name().startswith(ours)}
    assert len(calls.arguments) == 2
    opcheck_calls(calls, {"attention", "log_sum_exp"})


@pytest.mark.graph
@pytest.mark.parametrize("dims", [(64, 64), (256, 256)], ids=str)
def test_a_cuda_graph_replays_every_option_to_the_bit(hopper: Target, dims: tuple[int, int]) -> None:
    inputs = make_inputs(hopper, 4, 300, 300, dims, sinks=True)
    mask = make_mask(hopper, "holes", 300)
    expected = step(with_every_option, inputs, mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(with_every_option, inputs, mask)
    for _ in range(2):
        graph.replay()
        assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("dims", NARROW + WIDE, ids=str)
@pytest.mark.parametrize(
    ("kind", "causal", "window"),
    [("none", False, None), ("none", True, None), ("holes", True, 500), ("left", True, 900)],
)
def test_gradients_repeat_to_the_bit(
    hopper: Target, kind: str, causal: bool, window: int | None, dims: tuple[int, int]
) -> None:
    """Also beside another stream's work, and for a sequence that is alone in its batch."""
    torch.use_deterministic_algorithms(True)
    inputs = make_inputs(hopper, 4, 2100, 2100, dims, (6, 3), sinks=True)
    mask = make_mask(hopper, kind, 2100)

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: Tensor | None) -> Tensor:
        return kernels.attention(q, k, v, causal, mask, window=window, sinks=sinks)

    first = step(attend, inputs, mask)
    assert_ours_ran(hopper)
    other = torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        beside = step(attend, inputs, mask)
    again = step(attend, inputs, mask)
    torch.cuda.synchronize()
    assert all(map(torch.equal, first * 2, beside + again))

    alone = {name: x if name == "sinks" else x[1:2] for name, x in inputs.items()}
    for own, whole in zip(step(attend, alone, None if mask is None else mask[1:2])[:4], first, strict=False):
        assert torch.equal(own, whole[1:2])


def test_an_exact_loop_makes_our_backward_pass_repeat(hopper: Target) -> None:
    """In a process of its own, which has a process group, and PyTorch's deterministic mode off."""
    script = """if True:
        import torch
        import flexor
        from flexor import kernels

        world = flexor.init()
        model = torch.nn.Linear(64, 64, device=world.device, dtype=torch.bfloat16)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        data = torch.randn(2, 300, 2, 64, dtype=torch.bfloat16)
        mask = torch.ones(2, 300, dtype=torch.bool, device=world.device)
        for exact in (True, False):
            for step in flexor.Loop(model, optimizer, data, global_batch=2, micro_batch=2, steps=1, exact=exact):
                for batch in step.batches():
                    step.backward(kernels.attention(model(batch), batch, batch, True, mask).mean())
                optimizer.step()
                optimizer.zero_grad()
            print("repeat" in kernels.last_path("attention_backward").reason)
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["True", "False"], result.stderr
