"""The four kinds of grouped matrix product in a layer of experts, on each path.

``tokens`` [tokens, width] always stands for its permutation. Rows past the last offset may hold anything, except in
the preactivation, which outlives the call.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from ._arguments import wide
from ._form import ExpertForm, activate, differentiate, encode
from ._library import launch
from ._movement import permute_op
from ._paths import HALVES, capability_of

GEMM_ALIGN = 64  # as in the crate
WHOLE = 1024  # the denominator of the share of rows to keep, since symbolic sizes are integers

_COLUMNS_PER_SHARE = 256  # as in the crate
_MAX_GROUPS = 1023  # of torch._grouped_mm

#: For each row: the preactivation's gradient, the activation again, and shares of the row weight's gradient.
RowGradients = tuple[Tensor, Tensor, Tensor]


def kept_rows(row_slots: Tensor, keep: int) -> int:
    """How many rows of the preactivation are kept for the backward pass, if ``keep`` in ``WHOLE`` are."""
    rows = row_slots.shape[0]
    return rows if keep == WHOLE else rows // GEMM_ALIGN * keep // WHOLE * GEMM_ALIGN


@dataclass
class TorchProducts:
    index_map: Tensor
    row_slots: Tensor
    offsets: Tensor
    row_weights: Tensor
    form: ExpertForm

    def within(self, start: int, stop: int) -> "TorchProducts":
        """Returns the products restricted to these rows."""
        if stop - start == len(self.row_slots):
            return self
        offsets = (self.offsets - start).clamp_(0, stop - start)
        row_weights = self.row_weights[start:stop]
        return type(self)(self.index_map - start, self.row_slots[start:stop], offsets, row_weights, self.form)

    def project(self, rows: Tensor, weights: Tensor, *, transposed: bool) -> Tensor:
        """``rows @ weights[expert]``, or its transpose."""
        weights = weights.mT if transposed else weights
        if self._can_group(rows):
            return torch._grouped_mm(rows, weights, self.offsets[1:])
        out = rows.new_zeros(len(rows), weights.shape[2])
        for span, matrix in zip(self.spans(), weights, strict=True):
            torch.mm(rows[span], matrix, out=out[span])
        return out

    def activate(self, tokens: Tensor, gate_up: Tensor, bias: Tensor | None, activation: Tensor) -> Tensor:
        """Returns the preactivation, and writes the activation times the row's weight."""
        preactivation = self.project(self.permute(tokens), gate_up, transposed=not self.form.transposed)
        if bias is not None:
            preactivation += bias[self._row_experts()]
        self.clear_padding(preactivation)
        self.apply_activation(preactivation, activation)
        return preactivation

    def apply_activation(self, preactivation: Tensor, out: Tensor) -> None:
        out.copy_(activate(self.form, preactivation.to(wide(out.dtype))) * self.row_weights[:, None])

    def new_gradients(self, like: Tensor, inner: int) -> RowGradients:
        rows = len(self.row_slots)
        shares = self.row_weights.new_empty(rows, self._shares(inner))
        return like.new_empty(rows, 2 * inner), like.new_empty(rows, inner), shares

    def differentiate(self, tokens: Tensor, down: Tensor, preactivation: Tensor, out: RowGradients) -> None:
        """``tokens`` is the layer's gradient."""
        grad = self.project(self.permute(tokens), down, transposed=self.form.transposed)
        self.differentiate_activation(grad, preactivation, out)

    def differentiate_activation(self, grad: Tensor, preactivation: Tensor, out: RowGradients) -> None:
        weights = self.row_weights[:, None]
        plain, gradient = differentiate(self.form, preactivation.to(wide(grad.dtype)), grad * weights)
        out[0].copy_(gradient)
        out[1].copy_(plain * weights)
        out[2].copy_((grad * plain).sum(1, keepdim=True))

    def bias_gradient(self, rows: Tensor) -> Tensor:
        """The sum of each expert's rows. A product adds them in a fixed order, which ``index_add`` does not."""
        ones = rows.new_ones(len(self.index_map), 8)
        return self.weight_gradient(ones, rows, tokens_first=True)[:, 0].clone(memory_format=torch.contiguous_format)

    def weight_gradient(self, tokens: Tensor, rows: Tensor, *, tokens_first: bool) -> Tensor:
        """``tokens.T @ rows`` for each expert, or ``rows.T @ tokens``."""
        left, right = (self.permute(tokens), rows) if tokens_first else (rows, self.permute(tokens))
        if self._can_group(rows):
            return torch._grouped_mm(left.T, right, self.offsets[1:])
        out = rows.new_empty(len(self.offsets) - 1, left.shape[1], right.shape[1])
        for span, matrix in zip(self.spans(), out, strict=True):
            torch.mm(left[span].T, right[span], out=matrix)
        return out

    def clear_padding(self, rows: Tensor) -> None:
        rows.masked_fill_(self.row_slots[:, None] < 0, 0)

    def permute(self, tokens: Tensor) -> Tensor:
        out: Tensor = permute_op(tokens, self.index_map, self.row_slots)
        return out

    def spans(self) -> list[slice]:
        """Each expert's rows. This waits for the device."""
        return [slice(*bounds) for bounds in itertools.pairwise(self.offsets.tolist())]

    def schedule(self) -> tuple[Tensor, Tensor]:
        """A grouped GEMM's ``offsets`` and ``scratch``."""
        return self.offsets, self.offsets.new_empty(1)

    @property
    def top_k(self) -> int:
        return self.index_map.shape[1]

    @property
    def encoded_form(self) -> bytes:
        return encode(self.form)

    def _shares(self, inner: int) -> int:
        return 1

    def _row_experts(self) -> Tensor:
        """The rows past the last offset count as the last expert's."""
        rows = torch.arange(len(self.row_slots), dtype=self.offsets.dtype, device=self.offsets.device)
        return (torch.bucketize(rows, self.offsets, right=True) - 1).clamp_(0, len(self.offsets) - 2)

    def _can_group(self, rows: Tensor) -> bool:
        recent = (capability_of(rows.device) or (0, 0)) >= (8, 0)
        return recent and rows.dtype in HALVES and len(rows) > 0 and len(self.offsets) - 1 <= _MAX_GROUPS


class CudaProducts(TorchProducts):
    """PyTorch's grouped GEMM, with our kernels around it."""

    def apply_activation(self, preactivation: Tensor, out: Tensor) -> None:
        launch("weighted_swiglu", preactivation, self.row_weights, self.encoded_form, out)

    def differentiate_activation(self, grad: Tensor, preactivation: Tensor, out: RowGradients) -> None:
        launch("weighted_swiglu_backward", grad, preactivation, self.row_weights, self.encoded_form, *out)

    def clear_padding(self, rows: Tensor) -> None:
        launch("permute", rows[:0], self.index_map[:0], self.row_slots, rows)  # no tokens: only clears padding

    def _shares(self, inner: int) -> int:
        return (inner + _COLUMNS_PER_SHARE - 1) // _COLUMNS_PER_SHARE


class HopperProducts(CudaProducts):
    """Our grouped GEMM, which gathers the tokens as it loads them and applies the activation as it stores."""

    def project(self, rows: Tensor, weights: Tensor, *, transposed: bool) -> Tensor:
        out = rows.new_empty(len(rows), weights.shape[1 if transposed else 2])
        launch("grouped_gemm", rows, weights, *self.schedule(), transposed, out)
        return out

    def activate(self, tokens: Tensor, gate_up: Tensor, bias: Tensor | None, activation: Tensor) -> Tensor:
        preactivation = tokens.new_empty(len(self.row_slots), 2 * activation.shape[1])
        self.clear_padding(preactivation)
        routing = self.row_slots, *self.schedule(), self.row_weights, self.top_k, self.encoded_form
        launch("grouped_swiglu", tokens, gate_up, bias, *routing, preactivation, activation)
        return preactivation

    def differentiate(self, tokens: Tensor, down: Tensor, preactivation: Tensor, out: RowGradients) -> None:
        routing = self.row_slots, *self.schedule(), self.row_weights, self.top_k, self.encoded_form
        launch("grouped_swiglu_backward", tokens, down, preactivation, *routing, *out)

    def weight_gradient(self, tokens: Tensor, rows: Tensor, *, tokens_first: bool) -> Tensor:
        widths = tokens.shape[1], rows.shape[1]
        out = rows.new_empty(len(self.offsets) - 1, *(widths if tokens_first else widths[::-1]))
        launch("grouped_weight_gradient", tokens, rows, self.row_slots, *self.schedule(), self.top_k, tokens_first, out)
        return out


PRODUCTS = {"torch": TorchProducts, "cuda": CudaProducts, "hopper": HopperProducts}
