"""The GPU paths of the layer, on a CPU. Stand-ins do what the crate documents for each launch, and no more.

So rows that a kernel leaves unwritten keep their NaN. `test_library.py` checks that the library accepts the launches.
"""

import itertools
from typing import Any

import pytest
import torch
from flexor.kernels import ExpertForm, _form, _movement, _paths, _products, _routing
from torch import Tensor

from .conftest import Target
from .test_forms import check_against_float64, form_inputs, run


def permute(x: Tensor, index_map: Tensor, row_slots: Tensor, out: Tensor) -> None:
    token, k = ((index_map >= 0) & (index_map < len(out))).nonzero(as_tuple=True)
    out[row_slots < 0] = 0
    out[index_map[token, k]] = x[token]


def finalize(x: Tensor, index_map: Tensor, weights: None, out: Tensor) -> None:
    out.copy_(x[index_map].float().where(index_map[..., None] >= 0, 0).sum(1))


def gather_scales(scales: Tensor, index: Tensor, divisor: int, out: Tensor) -> None:
    out.copy_(scales[:, index // divisor].where(index >= 0, 0))


def weighted_swiglu(x: Tensor, row_weights: Tensor, form: ExpertForm, out: Tensor) -> None:
    out.copy_(_form.activate(form, x.float()) * row_weights[:, None])


def weighted_swiglu_backward(grad: Tensor, x: Tensor, row_weights: Tensor, form: ExpertForm, *out: Tensor) -> None:
    plain, gradient = _form.differentiate(form, x.float(), grad * row_weights[:, None])
    out[0].copy_(gradient)
    out[1].copy_(plain * row_weights[:, None])
    out[2].copy_((grad * plain).sum(1, keepdim=True))


def grouped_swiglu(tokens: Tensor, gate_up: Tensor, bias: Tensor | None, *rest: Any) -> None:
    row_slots, offsets, scratch, row_weights, top_k, form, preactivation, activation = rest
    grouped_gemm(gather(tokens, row_slots, top_k), gate_up, offsets, scratch, not form.transposed, preactivation)
    for expert, rows in enumerate(spans(offsets)):
        preactivation[rows] += 0 if bias is None else bias[expert]
        weighted_swiglu(preactivation[rows], row_weights[rows], form, activation[rows])


def grouped_swiglu_backward(tokens: Tensor, down: Tensor, preactivation: Tensor, *rest: Any) -> None:
    row_slots, offsets, scratch, row_weights, top_k, form, *out = rest
    grad = torch.empty_like(out[1])
    grouped_gemm(gather(tokens, row_slots, top_k), down, offsets, scratch, form.transposed, grad)
    weighted_swiglu_backward(grad, preactivation, row_weights, form, *out)


def grouped_gemm(x: Tensor, weights: Tensor, offsets: Tensor, scratch: Tensor, transposed: bool, out: Tensor) -> None:
    for rows, matrix in zip(spans(offsets), weights.mT if transposed else weights, strict=True):
        out[rows] = x[rows].float() @ matrix.float()


def grouped_weight_gradient(
    tokens: Tensor,
    other: Tensor,
    row_slots: Tensor,
    offsets: Tensor,
    scratch: Tensor,
    top_k: int,
    tokens_first: bool,
    out: Tensor,
) -> None:
    gathered = gather(tokens, row_slots, top_k)
    for rows, matrix in zip(spans(offsets), out if tokens_first else out.mT, strict=True):
        matrix.copy_(gathered[rows].T @ other[rows].float())


def gather(tokens: Tensor, row_slots: Tensor, top_k: int) -> Tensor:
    return tokens[row_slots // top_k].float().where(row_slots[:, None] >= 0, 0)


def spans(offsets: Tensor) -> list[slice]:
    assert not (offsets % _products.GEMM_ALIGN).any()
    return [slice(*bounds) for bounds in itertools.pairwise(offsets.tolist())]


def launch(op: str, *arguments: object) -> None:
    for tensor in arguments:
        assert not isinstance(tensor, Tensor) or tensor.is_contiguous()
    globals()[op](*arguments)


@pytest.fixture(params=["cuda", "hopper"])
def card(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Target:
    """The `cuda` path calls `torch._grouped_mm`, which checks its operands' strides on a CPU too."""
    capability = (9, 0) if request.param == "hopper" else (8, 0)
    for module in (_paths, _products):
        monkeypatch.setattr(module, "capability_of", lambda device: capability)
    for module in (_movement, _products):
        monkeypatch.setattr(module, "launch", launch)
    monkeypatch.setattr(_products, "encode", lambda form: form)
    monkeypatch.setattr(_paths, "_missing_tools", lambda capability: None)
    monkeypatch.setattr(_routing, "choose", lambda *_, **__: "torch")
    return Target("cpu", request.param)


@pytest.mark.parametrize("recompute", [False, 0.5])
@pytest.mark.parametrize("shape", [(130, 72, 40, 5), (9, 50, 21, 30)], ids=str)
@pytest.mark.parametrize("name", ["gpt-oss", "geglu by tanh"])
def test_results_and_gradients_match_float64(card: Target, name: str, shape: tuple[int, ...], recompute: float) -> None:
    inputs = form_inputs(card, name, *shape)
    check_against_float64(name, inputs, run(name, inputs, 3, recompute=recompute), 3)
    card.assert_ran("moe", "moe_backward", best="hopper")
