import pytest
import torch
from flexor import kernels

from . import reference
from .reference import assert_matches

DEEPSEEK = {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}


def assert_sorted(routing, num_experts, local=None):
    """Builds the maps one slot at a time, and compares."""
    slots_of = [[] for _ in range(num_experts)]
    for slot, expert in enumerate(routing.experts.flatten().tolist()):
        if 0 <= expert < num_experts:
            slots_of[expert].append(slot)
    row_slots = []
    offsets = [0]
    index_map = [-1] * routing.experts.numel()
    for expert in local or range(num_experts):
        for slot in slots_of[expert]:
            index_map[slot] = len(row_slots)
            row_slots.append(slot)
        row_slots += [-1] * (-len(row_slots) % routing.align)
        offsets.append(len(row_slots))
    assert routing.counts.tolist() == [len(slots) for slots in slots_of]
    assert routing.offsets.tolist() == offsets
    assert routing.index_map.flatten().tolist() == index_map
    assert routing.row_slots.tolist() == row_slots + [-1] * (len(routing.row_slots) - len(row_slots))


def assert_best_chosen(logits, experts, bias=None, score="softmax", groups=1, top_groups=1, **_):
    """The choices score as the float64 ones do. Which of two near-equal experts or groups wins is left open."""
    keys = reference.scores(logits.double(), score) + (0 if bias is None else bias)
    clear = torch.ones(len(keys), dtype=torch.bool, device=keys.device)
    if groups > 1:
        grouped = keys.unflatten(1, (groups, -1))
        merit = grouped.topk(2).values.sum(2)
        ranked = merit.sort(descending=True).values
        clear = ranked[:, top_groups - 1] - ranked[:, top_groups] > 1e-6
        keys = grouped.masked_fill((merit < ranked[:, top_groups - 1, None])[..., None], -torch.inf).flatten(1)
    assert clear.float().mean() > 0.95
    best = keys.topk(experts.shape[1]).values
    torch.testing.assert_close(keys.gather(1, experts.long())[clear], best[clear], rtol=0, atol=1e-6)
    assert (experts.sort().values.diff() > 0).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "biased", "rule"),
    [
        (8192, 128, 8, False, {}),
        (8192, 256, 8, True, DEEPSEEK),
        (8192, 8, 2, False, {}),
        (333, 60, 4, False, {"renormalize": False}),
        (77, 45, 5, True, {"groups": 5, "top_groups": 2, "renormalize": False}),
        (50, 1024, 32, False, {"score": "sigmoid", "renormalize": False}),
        (1, 1, 1, False, {}),
    ],
)
def test_routing_and_its_gradient_match_float64(target, dtype, tokens, experts, top_k, biased, rule):
    logits = target.randn(tokens, experts, dtype=dtype).requires_grad_()
    bias = target.randn(experts, dtype=torch.float32, scale=0.1) if biased else None
    routing = kernels.route(logits, top_k, bias=bias, **rule)
    grad = torch.randn_like(routing.weights)
    routing.weights.backward(grad)
    target.assert_ran("route", "sort_slots", "route_backward")

    assert_best_chosen(logits.detach(), routing.experts, bias, **rule)
    assert_sorted(routing, experts)
    (exact,) = reference.doubles(logits)
    weights = reference.chosen_weights(exact, routing.experts, **rule)
    weights.backward(grad.double())
    assert_matches(routing.weights, weights)
    assert_matches(logits.grad, exact.grad)


@pytest.mark.parametrize("tokens", [0, 1, 1025, 70_000])
@pytest.mark.parametrize(("align", "local"), [(1, None), (7, range(3, 9)), (128, range(11, 12))])
def test_only_local_experts_get_rows(target, tokens, align, local):
    assert_sorted(kernels.route(target.randn(tokens, 12), 3, align=align, local_experts=local), 12, local)


@pytest.mark.parametrize("rule", [{}, DEEPSEEK])
def test_ties_go_to_the_lower_expert(target, rule):
    routing = kernels.route(torch.zeros(100, 64, device=target.device), 4, **rule)
    assert routing.experts.tolist() == [[0, 1, 2, 3]] * 100
    assert_sorted(routing, 64)


@pytest.mark.parametrize("rule", [{}, DEEPSEEK])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_choose_distinct_experts(target, rule, value):
    logits = target.randn(20, 40)
    logits[:10] = value
    logits[10:, ::3] = value
    routing = kernels.route(logits, 6, **rule)
    assert (routing.experts.sort().values.diff() > 0).all()
    assert routing.counts.sum() == 20 * 6
    assert_sorted(routing, 40)


def test_choices_made_elsewhere_may_drop_slots(target):
    experts = torch.randint(-2, 12, (500, 3), device=target.device)
    experts[0, 0] = 2**32
    routing = kernels.sort_slots(target.randn(500, 3), experts, 10)
    assert routing.index_map[0, 0] == -1
    assert_sorted(routing, 10)


def test_sizes_beyond_the_kernels_run_as_pytorch_and_say_why(gpu):
    assert_sorted(kernels.route(gpu.randn(10, 2000), 40), 2000)
    assert kernels.last_path("route").name == "torch"
    assert "1024 experts" in kernels.last_path("route").reason
