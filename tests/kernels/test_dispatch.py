"""Who computes an attention call, and why, without a GPU: every device passes for a Hopper card."""

import contextlib
import math
from functools import partial

import pytest
import torch
from flexor import kernels
from flexor.kernels import _attention, _attention_op, _attention_torch, _paths
from torch.nn.functional import scaled_dot_product_attention

SMALL = "our kernel gains nothing on a small batch without padding; scaled_dot_product_attention ran"
OURS = "the kernel takes these arguments"


@pytest.fixture(autouse=True)
def hopper_everywhere(monkeypatch, poisoned_memory):
    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(_paths, "capability_of", lambda device: (9, 0))
    monkeypatch.setattr(_paths, "_missing_tools", lambda capability: None)


def call_of(batch=2, queries=3, keys=5, heads=4, key_heads=2, dim=64, dtype=torch.bfloat16, device="cpu"):
    shapes = {"q": (queries, heads), "k": (keys, key_heads), "v": (keys, key_heads)}
    return {name: torch.randn(batch, *shape, dim, dtype=dtype, device=device) for name, shape in shapes.items()}


def with_views(view, names="qkv"):
    return {name: view(x) if name in names else x for name, x in call_of().items()}


def outcome(call):
    """The result, the path and what SDPA or our kernels were given, or else the error."""
    given = []

    def spy(function, *arguments, **options):
        layouts = [(x.shape, x.stride(), x.storage_offset()) if torch.is_tensor(x) else x for x in arguments]
        given.append((function.__name__, layouts, options))
        return function(*arguments, **options) if function is scaled_dot_product_attention else arguments[0]

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_attention_torch, "scaled_dot_product_attention", partial(spy, scaled_dot_product_attention))
        for ours in (_attention.our_attention, _attention.our_decoding):
            patch.setattr(_attention, ours.__name__, partial(spy, ours))
        try:
            out = kernels.attention(**call)
        except (TypeError, ValueError) as error:
            return repr(error)
    return out.dtype, out.tolist(), kernels.last_path("attention"), given


def outcome_without_the_shortcut(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_attention, "_is_plain", lambda *_: False)
        return outcome(call)


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "padded", "reason"),
    [
        (1, 128, 128, False, SMALL),
        (1, 2, 2048, False, SMALL),
        (1, 1, 32768, False, SMALL),
        (32, 1, 512, False, SMALL),
        (512, 1, 8, False, SMALL),
        (1, 1, 2048, False, OURS),
        (8, 2047, 2048, False, SMALL),
        (8, 2048, 2047, False, SMALL),
        (3, 2048, 2048, False, SMALL),
        (4, 2048, 2048, False, OURS),
        (2, 10, 10, True, OURS),
        (2, 1, 2048, True, OURS),
        (1, 1, 32768, True, OURS),
    ],
)
def test_small_batches_go_to_pytorch_unless_they_are_padded_or_decode_briefly(batch, queries, keys, padded, reason):
    mask = torch.ones(batch, keys, dtype=torch.bool, device="meta") if padded else None
    kernels.attention(**call_of(batch, queries, keys, 32, 8, 128, device="meta"), padding_mask=mask)
    assert kernels.last_path("attention") == ("hopper" if reason == OURS else "torch", reason)


@pytest.mark.parametrize("asked", ["strictly", "with warnings", "of our kernels alone"])
def test_small_batches_that_must_repeat_go_to_our_kernels(asked, monkeypatch):
    launched = {}
    monkeypatch.setattr(_attention_op, "launch", lambda op, *arguments: launched.update({op: arguments}))
    torch.use_deterministic_algorithms(asked != "of our kernels alone", warn_only=asked == "with warnings")
    call = {name: x.requires_grad_() for name, x in call_of().items()}
    with kernels.deterministic() if asked == "of our kernels alone" else contextlib.nullcontext():
        kernels.attention(**call).sum().backward()
    assert kernels.last_path("attention") == ("hopper", OURS)
    assert launched["general_attention_backward"][15].dtype == torch.int32  # the turns

    torch.use_deterministic_algorithms(False)
    kernels.attention(**call)
    assert kernels.last_path("attention") == ("torch", SMALL)
    kernels.attention(**call, padding_mask=MASK).sum().backward()
    assert launched["general_attention_backward"][15] is None


@pytest.mark.parametrize("options", [{"window": 2}, {"sinks": torch.ones(4, device="meta")}, {"return_lse": True}])
def test_what_sdpa_lacks_goes_to_our_kernels_at_any_size(options):
    kernels.attention(**call_of(device="meta"), causal=True, **options)
    assert kernels.last_path("attention") == ("hopper", OURS)


PLAIN_CALLS = {
    "grouped heads": call_of(),
    "one query": call_of(queries=1, key_heads=4, dim=128, dtype=torch.float16) | {"causal": True},
    "wide heads": call_of(dim=256),
    "wide heads, one query": call_of(queries=1, dim=256),
    "causal, with a scale": call_of() | {"causal": True, "scale": 0.3},
    "heads first": with_views(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)),
    "unaligned": with_views(lambda x: torch.cat([x, x], 3)[..., 1:65]),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_the_shortcut_gives_sdpa_what_the_full_checks_would(name, autocast, monkeypatch):
    with torch.autocast("cpu", torch.bfloat16, autocast):
        expected = outcome_without_the_shortcut(PLAIN_CALLS[name])
        monkeypatch.setattr(_attention, "check", None)
        assert outcome(PLAIN_CALLS[name]) == expected
    assert kernels.last_path("attention") == ("torch", SMALL)


MASK = torch.ones(2, 5, dtype=torch.bool)
OUR_CALLS = {
    "padded keys": call_of() | {"padding_mask": MASK},
    "padded, causal": call_of(queries=5, dtype=torch.float16) | {"padding_mask": MASK, "causal": True, "scale": 0.3},
    "padded, wide heads": call_of(dim=256) | {"padding_mask": MASK},
    "decoding": call_of(queries=1),
    "decoding, padded": call_of(queries=1) | {"padding_mask": MASK},
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", OUR_CALLS)
def test_the_shortcut_gives_our_kernels_what_the_full_checks_would(name, autocast, monkeypatch):
    with torch.autocast("cpu", torch.bfloat16, autocast):
        expected = outcome_without_the_shortcut(OUR_CALLS[name])
        monkeypatch.setattr(_attention, "check", None)
        assert outcome(OUR_CALLS[name]) == expected
    assert kernels.last_path("attention") == ("hopper", OURS)


@pytest.mark.parametrize("options", [{"window": 2}, {"window": 0}, {"query_padding_mask": MASK[:, :3]}])
def test_options_need_no_second_check_of_plain_tensors(options, monkeypatch):
    call = call_of() | {"padding_mask": MASK, "causal": True} | options
    expected = outcome_without_the_shortcut(call)
    monkeypatch.setattr(_attention, "_check_rest", None)
    assert outcome(call) == expected


@pytest.mark.parametrize("learned", "qkv")
def test_one_query_that_needs_a_gradient_does_not_go_to_the_decoding_kernel(learned):
    call = call_of(queries=1) | {"padding_mask": MASK}
    call[learned].requires_grad_()
    assert outcome(call)[3][0][0] == "our_attention"
    with torch.no_grad():
        assert outcome(call)[3][0][0] == "our_decoding"


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("learned", [False, True])
def test_sinks_reach_the_kernel_and_get_a_gradient_when_nothing_else_learns(learned, return_lse, monkeypatch):
    launched = {}
    monkeypatch.setattr(_attention_op, "launch", lambda op, *arguments: launched.update({op: arguments}))
    monkeypatch.setattr(_attention_op, "_needs_the_op", lambda *_: False)  # as on a GPU
    sinks = torch.randn(4, requires_grad=learned)
    result = kernels.attention(**call_of(), sinks=sinks, return_lse=return_lse)
    out = result[0] if return_lse else result
    assert torch.equal(launched["general_attention"][5], sinks)
    assert out.requires_grad == learned
    if learned:
        out.sum().backward()
        assert sinks.grad.shape == sinks.shape


def test_decoding_traces_to_its_op():
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(kernels.attention, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(**call_of(queries=1, device="meta"))
    assert "attention_decode" in graphs[0].code


OTHER_CALLS = {
    "a mask of bytes": call_of() | {"padding_mask": MASK.byte()},
    "a mask of the queries' shape": call_of() | {"padding_mask": MASK[:, :3]},
    "a mask elsewhere": call_of() | {"padding_mask": MASK.to("meta")},
    "a mask that is a list": call_of() | {"padding_mask": MASK.tolist()},
    "a mask and a tiny scale": call_of() | {"padding_mask": MASK, "scale": 1e-40},
    "float32": call_of(dtype=torch.float32),
    "another head size": call_of(dim=40),
    "values as wide as keys of 192": call_of(dim=192) | {"padding_mask": MASK},
    "no heads": call_of(heads=0),
    "no key heads": call_of(key_heads=0),
    "key heads that do not divide": call_of(key_heads=3),
    "no queries": call_of(queries=0),
    "no keys": call_of(keys=0),
    "no batch": call_of(batch=0),
    "keys of another batch": with_views(lambda x: x[:1], "kv"),
    "keys of another size": with_views(lambda x: x[..., :32], "kv"),
    "fewer values": with_views(lambda x: x[:, :4], "v"),
    **{f"{name} is a list": with_views(torch.Tensor.tolist, name) for name in "qkv"},
    **{f"{name} has 3 dimensions": with_views(lambda x: x[0], name) for name in "qkv"},
    **{f"{name} has another type": with_views(torch.Tensor.half, name) for name in "qkv"},
    **{f"{name} is elsewhere": with_views(lambda x: x.to("meta"), name) for name in "qkv"},
    **{f"scale {scale}": call_of() | {"scale": scale} for scale in (0.0, -0.3, math.inf, math.nan, "1")},
    **{f"dropout {dropout}": call_of() | {"dropout": dropout} for dropout in (0.5, -0.5, torch.zeros(()))},
    "causal is a number": call_of() | {"causal": 1},
    "a bias": call_of() | {"bias": torch.randn(3, 5)},
    **{f"a bad {name}": call_of() | {name: torch.ones(1)} for name in ("padding_mask", "query_padding_mask")},
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_the_shortcut_changes_no_other_call_and_no_error(name):
    assert outcome(OTHER_CALLS[name]) == outcome_without_the_shortcut(OTHER_CALLS[name])


@pytest.mark.parametrize(
    ("capability", "limit", "reason"),
    [(None, "hopper", "on cpu"), ((7, 5), "hopper", "capability 8.0"), ((9, 0), "torch", "limit_path")],
)
def test_the_shortcut_hides_no_weightier_reason(capability, limit, reason, monkeypatch):
    monkeypatch.setattr(_paths, "capability_of", lambda device: capability)
    with kernels.limit_path(limit):
        kernels.attention(**call_of())
    assert reason in kernels.last_path("attention").reason


def test_a_small_call_compiles_to_the_same_result_and_reason():
    torch.compiler.reset()
    call = call_of()
    out = torch.compile(kernels.attention, fullgraph=True, backend="aot_eager")(**call)
    assert kernels.last_path("attention") == ("torch", SMALL)
    assert torch.equal(out, kernels.attention(**call))


@pytest.mark.parametrize("name", OUR_CALLS)
def test_autocast_to_float32_keeps_a_call_from_our_kernels(name, monkeypatch):
    # Only CUDA's autocast takes this type.
    monkeypatch.setattr(_attention, "autocast", torch.Tensor.float)
    monkeypatch.setattr(torch._C, "_is_any_autocast_enabled", lambda: True)
    dtype, _, path, _ = found = outcome(OUR_CALLS[name])
    assert (dtype, path.name) == (torch.float32, "torch")
    assert found == outcome_without_the_shortcut(OUR_CALLS[name])


def test_brief_decoding_on_another_card_takes_the_shortcut_to_sdpa(monkeypatch):
    monkeypatch.setattr(_paths, "capability_of", lambda device: (8, 0))
    expected = outcome_without_the_shortcut(OUR_CALLS["decoding"])
    monkeypatch.setattr(_attention, "check", None)
    assert outcome(OUR_CALLS["decoding"]) == expected
    assert kernels.last_path("attention").name == "torch"


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["export", "strict export", "trace"])
def test_a_graph_that_was_recorded_without_gradients_can_give_them(how):
    class Decoder(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return kernels.attention(q, k, v, padding_mask=mask)

    inputs = *call_of(queries=1, device="meta").values(), MASK.to("meta")
    q, *rest = inputs
    if how == "trace":
        graph = torch.jit.trace(Decoder(), inputs, check_trace=False)
    else:
        graph = torch.export.export(Decoder(), inputs, strict=how != "export").module()
    graph(q.requires_grad_(), *rest).sum().backward()
    assert q.grad.shape == q.shape


def loss_on_our_kernels(monkeypatch):
    monkeypatch.setattr(_attention_op, "launch", lambda *_: None)
    q, k, v = call_of().values()
    return kernels.attention(q.requires_grad_(), k, v, padding_mask=MASK).sum()


PYTORCH_CALLS = {
    "small": kernels.attention,
    "small, with every check": partial(kernels.attention, scale=1),
    "repeatable, off Hopper": lambda *x: on_the_cuda_path(*x),
    "a bias": partial(kernels.attention, bias=torch.ones(3, 5)),
    "only the log-sum-exp": lambda *x: kernels.attention(*x, dropout=0.1, return_lse=True)[1],
    "packed": lambda *x: packed_in_float32(*x)[0],
    "packed, only the log-sum-exp": lambda *x: packed_in_float32(*x)[1],
}


def on_the_cuda_path(q, k, v):
    with kernels.limit_path("cuda"), kernels.deterministic():
        return kernels.attention(q, k, v)


def packed_in_float32(q, k, v):
    return kernels.packed_attention(*(x[0, :3].float() for x in (q, k, v)), torch.tensor([0, 3]), return_lse=True)


@pytest.mark.parametrize("name", PYTORCH_CALLS)
def test_the_backward_path_is_that_of_the_latest_backward_pass(name, monkeypatch):
    q, k, v = call_of().values()
    theirs = PYTORCH_CALLS[name](q.requires_grad_(), k, v).sum()
    loss_on_our_kernels(monkeypatch).backward()
    PYTORCH_CALLS[name](q, k, v)
    assert kernels.last_path("attention_backward").name == "hopper"
    theirs.backward()
    assert kernels.last_path("attention_backward") == ("torch", "the forward pass ran there")


@pytest.mark.parametrize("learned", [False, True])
def test_a_compiled_call_records_pytorchs_backward_pass_only_if_it_has_one(learned, monkeypatch):
    loss_on_our_kernels(monkeypatch).backward()
    q, k, v = call_of().values()
    torch.compiler.reset()
    out = torch.compile(kernels.attention, fullgraph=True, backend="aot_eager")(q.requires_grad_(learned), k, v)
    if learned:
        out.sum().backward()
    assert kernels.last_path("attention_backward").name == ("torch" if learned else "hopper")
